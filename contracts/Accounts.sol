// SPDX-License-Identifier: UNLICENSED
pragma solidity ^0.8.28;

import {Fli} from "./Fli.sol";
import {Claim, Offer} from "./Terms.sol";

enum Status {
    Stranger,
    Admitted,
    Active,
    Gone
}

/// @dev A settlement writes the first two slots. `status` and `known` keep them non-zero, which
/// makes those writes cheap. `Accounts` depends on their layout.
struct Account {
    Status status;
    uint104 credit;
    uint24 turns;
    uint120 claimed;
    // Second slot.
    uint120 debt;
    uint120 wait;
    bool known;
    // Third and fourth slot.
    uint88 stake;
    uint64 unbondsAt;
    Offer offer;
}

/// @notice Moves an account's queues between storage and memory a whole slot at a time. The
/// compiler would go to storage once per field, for every member in every round.
/// @dev The limits on deposits and terms keep each value within its field: a claim costs less than
/// 2**91, and there are at most 2**20 of them. The assembly depends on the order of `Fli.Party`.
library Accounts {
    uint256 private constant STATUS_AND_CREDIT = (1 << 112) - 1;
    uint256 private constant KNOWN = 1 << 240;

    /// @param queues False only if every debt and wait is known to be zero, here and in `write`.
    function load(Account storage account, Fli.Party memory party, bool queues) internal view returns (bool active) {
        uint256 first;
        assembly ("memory-safe") {
            first := sload(account.slot)
        }
        party.turns = uint24(first >> 112);
        party.claimed = first >> 136;
        if (queues) (party.debt, party.wait) = (account.debt, account.wait);
        return uint8(first) == uint8(Status.Active);
    }

    /// @notice Three words for each party who is paid or owed: its address, and what the two slots
    /// are to hold, with its pay in place of status and credit.
    function entries(Claim[] memory claims, Fli.Party[] memory parties, uint256[] memory amounts)
        internal
        pure
        returns (uint256[] memory words, uint256 paid, uint256 debts)
    {
        assembly ("memory-safe") {
            words := mload(64)
            let end := add(words, 32)
            let last := shl(5, mload(claims))
            for { let offset := 32 } iszero(gt(offset, last)) { offset := add(offset, 32) } {
                let party := mload(add(parties, offset))
                let pay := mload(add(amounts, offset))
                if or(pay, mload(party)) {
                    paid := add(paid, pay)
                    debts := add(debts, mload(party))
                    mstore(end, shr(96, mload(add(claims, offset))))
                    let history := or(shl(112, mload(add(party, 96))), shl(136, mload(add(party, 64))))
                    mstore(add(end, 32), or(shl(8, pay), history))
                    mstore(add(end, 64), or(or(mload(party), shl(120, mload(add(party, 32)))), KNOWN))
                    end := add(end, 96)
                }
            }
            mstore(words, sub(shr(5, sub(end, words)), 1))
            mstore(64, end)
        }
    }

    /// @notice Adds each entry's pay to the credit, and keeps the status, which may have changed.
    function write(mapping(address => Account) storage accounts, uint256[] memory words, bool queues) internal {
        assembly ("memory-safe") {
            mstore(32, accounts.slot)
            let entry := add(words, 32)
            for { let end := add(entry, shl(5, mload(words))) } lt(entry, end) { entry := add(entry, 96) } {
                mstore(0, mload(entry))
                let slot := keccak256(0, 64)
                sstore(slot, add(and(sload(slot), STATUS_AND_CREDIT), mload(add(entry, 32))))
                if queues { sstore(add(slot, 1), mload(add(entry, 64))) }
            }
        }
    }
}
