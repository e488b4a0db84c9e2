// SPDX-License-Identifier: UNLICENSED
pragma solidity ^0.8.28;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Account, Accounts, Status} from "./Accounts.sol";
import {Escrow} from "./Escrow.sol";
import {Fli} from "./Fli.sol";
import {Prices} from "./Prices.sol";
import {Claim, Claims, Terms} from "./Terms.sol";

/// @notice Turns claims into credits and debts. One transaction always decides every amount. If it
/// has too many accounts to write as well, it leaves their entries for anyone to post.
abstract contract Settlement is Escrow {
    /// @dev Until a debt has stood, no account's second slot need be read or written.
    bool private _everOwed;
    /// @notice The most that one block can cost, paid and owed together. It is fixed at founding,
    /// so a majority cannot run up debts through new members and collect them by closing.
    uint256 public claimCap;
    bytes32 private _deferredEntries;

    /// @notice One amount for each claim in the `Finalised`, or debtor in the `Closed`, just before it.
    event Credited(uint256[] amounts);
    /// @notice What `post` is to be given: `Accounts.entries`.
    event Deferred(uint256[] entries);
    event Posted();

    error PayeesOutOfOrder(address payee);
    error NotAPayee(address payee);
    error DebtorOmitted(uint256 listedDebt, uint256 unpaidDebt);
    error SharesExceedOne(uint256 ppm);
    error NotDeferred();

    /// @notice Writes the entries of the last `Deferred` event to the accounts.
    function post(uint256[] memory entries) external {
        // slither-disable-next-line incorrect-equality
        if (deferredInBlock == 0 || _hash(entries) != _deferredEntries) revert NotDeferred();
        deferredInBlock = 0;
        Accounts.write(_accounts, entries, _everOwed);
        emit Posted();
    }

    /// @dev Prices a block's claims and pays what the round's cap allows.
    function _settleRound(Claim[] memory claims) internal {
        Terms memory posted = _terms;
        _settle(posted, claims, Math.min(posted.roundCap, inEscrow));
    }

    /// @dev Debts come before refunds.
    function _settleDebts(address[] calldata debtors) internal {
        Claim[] memory claims = new Claim[](debtors.length);
        for (uint256 i = 0; i < debtors.length; ++i) {
            claims[i] = Claims.empty(debtors[i]);
        }
        Terms memory posted = _terms;
        posted.capped = true;
        _settle(posted, claims, inEscrow);
    }

    function _settle(Terms memory posted, Claim[] memory claims, uint256 budget) private {
        _requirePosted();
        bool everOwed = _everOwed;
        Fli.Party[] memory parties = _parties(posted, claims, everOwed);
        uint256[] memory amounts = Fli.share(parties, budget, posted.omega, posted.capped);
        (uint256[] memory entries, uint256 paid, uint256 debt) = Accounts.entries(claims, parties, amounts);
        // Pay sums to at most the budget, and the casts are safe by the limits on deposits and terms.
        inEscrow -= uint128(paid);
        unpaidDebt = uint128(debt);
        if (debt != 0 && !everOwed) _everOwed = everOwed = true;
        _emit(Credited.selector, amounts);
        if (claims.length <= posted.postedAtOnce || entries.length == 0) {
            return Accounts.write(_accounts, entries, everOwed);
        }
        _deferredEntries = _hash(entries);
        deferredInBlock = uint64(block.number);
        _emit(Deferred.selector, entries);
    }

    /// @dev The list must name distinct members and everyone who is owed. One who has left is
    /// paid its debt but earns nothing new.
    function _parties(Terms memory posted, Claim[] memory claims, bool everOwed)
        private
        view
        returns (Fli.Party[] memory parties)
    {
        parties = Fli.newParties(claims.length);
        address previous = address(0);
        (uint256 listedDebt, uint256 shares, uint256 costs) = (0, 0, 0);
        unchecked {
            for (uint256 i = 0; i < claims.length; ++i) {
                Claim claim = claims[i];
                address payee = claim.payee();
                if (payee <= previous) revert PayeesOutOfOrder(payee);
                previous = payee;
                Account storage account = _accounts[payee];
                Fli.Party memory party = parties[i];
                if (Accounts.load(account, party, everOwed)) {
                    shares += party.sharePpm = claim.sharePpm();
                    costs += party.cost = Prices.cost(posted, claim, account.offer);
                } else if (account.status != Status.Gone) {
                    revert NotAPayee(payee);
                }
                listedDebt += party.debt;
            }
            if (listedDebt != unpaidDebt) revert DebtorOmitted(listedDebt, unpaidDebt);
            if (shares > Fli.PPM) revert SharesExceedOne(shares);
            uint256 cap = claimCap;
            if (costs <= cap) return parties;
            for (uint256 i = 0; i < parties.length; ++i) {
                Fli.Party memory party = parties[i];
                party.cost = (party.cost * cap) / costs;
            }
        }
    }

    /// @dev `emit` here, and `abi.encodePacked` below, would first copy the array word by word.
    function _emit(bytes32 topic, uint256[] memory words) private {
        assembly ("memory-safe") {
            let start := sub(words, 32)
            let borrowed := mload(start)
            mstore(start, 32)
            log1(start, shl(5, add(mload(words), 2)), topic)
            mstore(start, borrowed)
        }
    }

    function _hash(uint256[] memory entries) private pure returns (bytes32 digest) {
        assembly ("memory-safe") {
            digest := keccak256(add(entries, 32), shl(5, mload(entries)))
        }
    }
}
