// SPDX-License-Identifier: UNLICENSED
pragma solidity ^0.8.28;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Account, Status} from "./Accounts.sol";
import {Members} from "./Members.sol";

/// @notice Holds the buyers' money and the members' credits, and returns what is left.
/// There is no owner, nothing is pushed, and every wei that moves has an event.
abstract contract Escrow is Members {
    /// @dev About 300 million ether. With 1,024 stakes slashed on top, a credit still fits its 104 bits.
    uint256 private constant MAX_DEPOSITS = type(uint88).max;

    mapping(address => uint256) public depositOf;
    uint256 private _deposits; // Of the buyers who have not taken their refund.
    uint128 public inEscrow;
    uint128 public unpaidDebt;
    /// @notice Zero, or the block whose `Deferred` entries the accounts still lack. Until they are
    /// posted, nothing that reads a credit or a debt can be done.
    uint64 public deferredInBlock;

    event Funded(address indexed buyer, uint256 amount);
    event Slashed(address indexed member, uint256 amount);
    event Withdrawn(address indexed member, address to, uint256 credit, uint256 stake);
    event Refunded(address indexed buyer, address to, uint256 amount);

    error BadDeposit(uint256 amount);
    error EscrowInSurplus(uint256 surplus);
    error PostingAwaited(uint256 deferredInBlock);
    error NotAnOffence();
    error NothingAtStake(address member);
    error NothingOwed(address owner);
    error TransferFailed(address to, uint256 amount);

    /// @notice Adds to the escrow. What is left at closing goes back in proportion to deposits.
    /// @dev While slashed stakes exceed all pay so far, a deposit would come back with a profit,
    /// and an offender could buy its stake back that way.
    function fund() public payable whileOpen {
        if (msg.value == 0 || _deposits + msg.value > MAX_DEPOSITS) revert BadDeposit(msg.value);
        if (inEscrow > _deposits) revert EscrowInSurplus(inEscrow - _deposits);
        depositOf[msg.sender] += msg.value;
        _deposits += msg.value;
        inEscrow += uint128(msg.value);
        emit Funded(msg.sender, msg.value);
    }

    /// @notice Moves a member's stake to the escrow for signing two commitments, or two ballots,
    /// in one attempt. Endorsing several blocks is no offence: a split vote needs it.
    function slash(Statement calldata first, Signature calldata signed, bytes32 otherContent, Signature calldata otherSigned)
        external
        whileOpen
    {
        Statement memory second = Statement(first.kind, first.height, first.attempt, otherContent);
        address member = _signer(_digest(first), signed);
        if (
            (first.kind != Kind.Commitment && first.kind != Kind.Ballot) || first.content == otherContent
                || member != _signer(_digest(second), otherSigned)
        ) revert NotAnOffence();
        Account storage account = _accounts[member];
        uint88 stake = account.stake;
        if (stake == 0) revert NothingAtStake(member);
        if (account.status == Status.Active) _depart(member);
        account.stake = 0;
        inEscrow += stake;
        emit Slashed(member, stake);
    }

    /// @notice Sends `to` all that the caller can take: credit, a free stake and a refund.
    function withdraw(address payable to) external {
        _requirePosted();
        if (!_withdraw(msg.sender, to)) revert NothingOwed(msg.sender);
    }

    /// @dev Refunds round up, so that the escrow empties even if a buyer with a share of less
    /// than a wei never comes.
    function withdrawable(address owner) public view returns (uint256 credit, uint256 stake, uint256 refund) {
        Account storage account = _accounts[owner];
        credit = account.credit;
        if (closed || (account.status == Status.Gone && block.timestamp >= account.unbondsAt)) {
            stake = account.stake;
        }
        if (closed && depositOf[owner] != 0) refund = Math.ceilDiv(inEscrow * depositOf[owner], _deposits);
    }

    function _requirePosted() internal view {
        if (deferredInBlock != 0) revert PostingAwaited(deferredInBlock);
    }

    /// @return Whether there was anything to take.
    function _withdraw(address owner, address to) internal returns (bool) {
        Account storage account = _accounts[owner];
        (uint256 credit, uint256 stake, uint256 refund) = withdrawable(owner);
        uint256 amount = credit + stake + refund;
        if (amount == 0) return false;
        if (to == address(0)) revert TransferFailed(to, amount);
        if (credit + stake != 0) {
            account.credit = 0;
            account.stake -= uint88(stake);
            emit Withdrawn(owner, to, credit, stake);
        }
        if (refund != 0) {
            _deposits -= depositOf[owner];
            delete depositOf[owner];
            inEscrow -= uint128(refund);
            emit Refunded(owner, to, refund);
        }
        (bool sent,) = to.call{value: amount}("");
        if (!sent) revert TransferFailed(to, amount);
        return true;
    }
}
