// SPDX-License-Identifier: UNLICENSED
pragma solidity ^0.8.28;

/// @notice Shares one round's budget by cost, contribution and time spent waiting.
/// bladenet/incentives/fli.py is the same algorithm, to the wei, and is easier to read.
/// @dev The loops are in assembly because in Solidity they take nearly twice the gas. With 1,024
/// parties and every amount under 2**120, weights add up to less than 2**132, and so no product
/// here reaches 2**253.
library Fli {
    uint256 internal constant PPM = 1e6;
    uint256 private constant MAX_PASSES = 16;

    struct Party {
        uint256 debt; // Y: claimed and not yet paid.
        uint256 wait; // Q: grows while a debt stands.
        uint256 claimed; // The sum of all claims so far.
        uint256 turns; // The number of rounds with a claim.
        uint256 cost; // This round's.
        uint256 sharePpm; // This round's.
        uint256 weight; // Working value.
    }

    // Where a party's fields are. Its debt comes first.
    uint256 private constant WAIT = 32;
    uint256 private constant CLAIMED = 64;
    uint256 private constant TURNS = 96;
    uint256 private constant COST = 128;
    uint256 private constant SHARE = 160;
    uint256 private constant WEIGHT = 192;
    uint256 private constant PARTY_BYTES = 224;

    /// @notice As `new Party[](count)`.
    function newParties(uint256 count) internal pure returns (Party[] memory parties) {
        assembly ("memory-safe") {
            parties := mload(64)
            mstore(parties, count)
            let end := add(add(parties, 32), shl(5, count))
            let party := end
            calldatacopy(party, calldatasize(), mul(count, PARTY_BYTES))
            for { let slot := add(parties, 32) } lt(slot, end) { slot := add(slot, 32) } {
                mstore(slot, party)
                party := add(party, PARTY_BYTES)
            }
            mstore(64, party)
        }
    }

    /// @notice Queues each party's cost, returns its pay, and takes that off its queues.
    /// @param capped Whether pay stops at what a party is owed. If not, the whole budget is spent.
    function share(Party[] memory parties, uint256 budget, uint256 omega, bool capped)
        internal
        pure
        returns (uint256[] memory)
    {
        (uint256 debts, uint256 weights) = _enter(parties, omega, capped ? 0 : 1);
        if (capped) (budget, weights) = debts <= budget ? (0, 0) : _afterFullPay(parties, budget, weights);
        return _pay(parties, budget, weights, capped ? 1 : 0);
    }

    function _enter(Party[] memory parties, uint256 omega, uint256 uncapped)
        private
        pure
        returns (uint256 debts, uint256 weights)
    {
        assembly ("memory-safe") {
            for { let slot := add(parties, shl(5, mload(parties))) } gt(slot, parties) { slot := sub(slot, 32) } {
                let party := mload(slot)
                let debt := mload(party)
                if debt {
                    let meanCost := div(mload(add(party, CLAIMED)), mload(add(party, TURNS)))
                    mstore(add(party, WAIT), add(mload(add(party, WAIT)), meanCost))
                }
                let cost := mload(add(party, COST))
                if cost {
                    debt := add(debt, cost)
                    mstore(party, debt)
                    mstore(add(party, CLAIMED), add(mload(add(party, CLAIMED)), cost))
                    mstore(add(party, TURNS), add(mload(add(party, TURNS)), 1))
                }
                let weight := add(add(div(mul(omega, mload(add(party, SHARE))), PPM), debt), mload(add(party, WAIT)))
                if iszero(or(debt, uncapped)) { weight := 0 }
                mstore(add(party, WEIGHT), weight)
                debts := add(debts, debt)
                weights := add(weights, weight)
            }
        }
    }

    /// @dev The budget and weights that remain once everyone is settled whose share covers their
    /// debt. Settling one party only raises the others' shares, so each pass covers those before it.
    function _afterFullPay(Party[] memory parties, uint256 budget, uint256 weights)
        private
        pure
        returns (uint256 budgetLeft, uint256 weightsLeft)
    {
        (budgetLeft, weightsLeft) = (budget, weights);
        for (uint256 pass = 0; pass < MAX_PASSES; ++pass) {
            (uint256 debtsCovered, uint256 weightsCovered) = _covered(parties, budgetLeft, weightsLeft);
            if (weights - weightsCovered == weightsLeft) break;
            (budgetLeft, weightsLeft) = (budget - debtsCovered, weights - weightsCovered);
        }
    }

    function _covered(Party[] memory parties, uint256 budget, uint256 weights)
        private
        pure
        returns (uint256 debtsCovered, uint256 weightsCovered)
    {
        assembly ("memory-safe") {
            for { let slot := add(parties, shl(5, mload(parties))) } gt(slot, parties) { slot := sub(slot, 32) } {
                let party := mload(slot)
                if lt(mul(budget, mload(add(party, WEIGHT))), mul(mload(party), weights)) { continue }
                debtsCovered := add(debtsCovered, mload(party))
                weightsCovered := add(weightsCovered, mload(add(party, WEIGHT)))
            }
        }
    }

    /// @dev If no weights remain, every debt is paid in full.
    function _pay(Party[] memory parties, uint256 budget, uint256 weights, uint256 capped)
        private
        pure
        returns (uint256[] memory amounts)
    {
        amounts = new uint256[](parties.length);
        assembly ("memory-safe") {
            for { let offset := shl(5, mload(parties)) } offset { offset := sub(offset, 32) } {
                let party := mload(add(parties, offset))
                let debt := mload(party)
                let amount := div(mul(budget, mload(add(party, WEIGHT))), weights)
                if or(iszero(weights), and(capped, gt(amount, debt))) { amount := debt }
                mstore(add(amounts, offset), amount)
                mstore(party, mul(gt(debt, amount), sub(debt, amount)))
                let wait := mload(add(party, WAIT))
                mstore(add(party, WAIT), mul(gt(wait, amount), sub(wait, amount)))
            }
        }
    }
}
