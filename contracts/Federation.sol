// SPDX-License-Identifier: UNLICENSED
pragma solidity ^0.8.28;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Prices} from "./Prices.sol";
import {Settlement} from "./Settlement.sol";
import {Admission, Claim, Terms} from "./Terms.sol";

/// @notice The one contract that a federation deploys: it makes one block final per height, pays
/// for it, and is the only clock that peers share. Anyone may call it; only a majority decides.
contract Federation is Settlement {
    /// @dev With these limits, sums of claims stay within the 120 bits that accounts give them.
    uint256 private constant MAX_ROUNDS = 1 << 20;
    uint256 private constant MAX_AMOUNT = 1 << 80;
    /// @dev So many are endorsed, priced and written well within 15 million gas.
    uint256 private constant MAX_POSTED_AT_ONCE = 512;

    /// @notice The hash of the last final block's header, or of the genesis.
    bytes32 public head;
    /// @notice The digest of the model after the last final block.
    bytes32 public model;
    /// @notice The number of final blocks. The next block has this height plus one.
    uint32 public height;
    uint32 public attempt;
    uint64 public deadline;
    uint64 public lastFinalAt;
    /// @notice Where a reader of the events starts.
    uint64 public foundedInBlock;
    /// @notice The last header whose endorsements came ahead of it.
    bytes32 public endorsed;

    event Founded(bytes32 genesis, bytes32 model, Terms terms);
    event Begun();
    event Endorsed(uint32 indexed height, uint32 attempt, bytes32 header);
    event Finalised(uint32 indexed height, uint32 attempt, bytes32 head, bytes32 body, bytes32 model, Claim[] claims);
    event Advanced(uint32 indexed height, uint32 attempt);
    event Closed(uint32 height, address[] debtors);

    error BadTerms();
    error NotTheFounder(address caller);
    error NotCurrent(uint32 height, uint32 attempt);
    error AllRoundsDone();
    error TooEarly(uint256 notBefore);

    /// @dev It goes on as `enrol`.
    constructor(bytes32 genesis, bytes32 initialModel, Terms memory posted, Admission[] memory founders, bool complete)
        payable
    {
        uint256 rates = uint256(posted.workerFee) + posted.validatorFee + posted.minerFee + posted.pool
            + posted.accuracyRate + posted.freshnessRate;
        if (
            posted.rounds == 0 || posted.rounds > MAX_ROUNDS || rates > MAX_AMOUNT || posted.minWorkMs == 0
                || posted.minStake == 0 || posted.roundSeconds == 0 || posted.postedAtOnce > MAX_POSTED_AT_ONCE
                || posted.stallSeconds <= uint256(posted.minIntervalSeconds) + posted.roundSeconds
        ) revert BadTerms();
        _terms = posted;
        claimCap = posted.pool;
        foundedInBlock = uint64(block.number);
        head = genesis;
        model = initialModel;
        founder = msg.sender;
        enrol(founders, complete);
    }

    /// @notice Lists more founders than one transaction could. No ether comes in, and nothing else
    /// can be done, until the list is `complete`. That call must fund the federation, so that there
    /// is always a buyer to take what is left.
    function enrol(Admission[] memory founders, bool complete) public payable {
        if (msg.sender != founder) revert NotTheFounder(msg.sender);
        Terms memory posted = _terms;
        uint256 cap = claimCap;
        for (uint256 i = 0; i < founders.length; ++i) {
            cap += Prices.highestFee(posted, _admit(founders[i], "")); // The genesis describes them.
        }
        _countAdmitted(founders.length);
        claimCap = complete ? Math.max(cap, posted.roundCap) : cap;
        if (complete) {
            if (admitted < MIN_MEMBERS) revert TooFewMembers(admitted);
            founder = address(0);
            _foundersAwaited = admitted;
            lastFinalAt = uint64(block.timestamp);
            emit Founded(head, model, posted);
            fund();
        } else if (msg.value != 0) {
            revert BadDeposit(msg.value);
        }
    }

    /// @notice Counts the endorsements of a block that is too large to be made final along with
    /// them. It decides nothing: any endorsed block of this attempt can still become final.
    function endorse(uint32 blockHeight, uint32 blockAttempt, bytes32 header, Signature[] calldata endorsements)
        external
        whileOpen
    {
        _requireCurrent(blockHeight, blockAttempt);
        _requireMajority(Statement(Kind.Endorsement, blockHeight, blockAttempt, header), endorsements);
        endorsed = header;
        emit Endorsed(blockHeight, blockAttempt, header);
    }

    /// @notice Makes a block final and settles its claims.
    /// @param endorsements Of the header, by more than half the members, in address order. None
    /// are needed for the header that is `endorsed`.
    function finalise(
        uint32 blockHeight,
        uint32 blockAttempt,
        bytes32 body,
        bytes32 newModel,
        Claim[] calldata claims,
        Signature[] calldata endorsements
    ) external whileOpen {
        _requireCurrent(blockHeight, blockAttempt);
        uint256 notBefore = uint256(lastFinalAt) + _terms.minIntervalSeconds;
        if (block.timestamp < notBefore) revert TooEarly(notBefore);
        bytes32 header =
            keccak256(abi.encode(blockHeight, blockAttempt, head, body, newModel, keccak256(abi.encodePacked(claims))));
        if (endorsements.length != 0 || header != endorsed) {
            _requireMajority(Statement(Kind.Endorsement, blockHeight, blockAttempt, header), endorsements);
        }
        head = header;
        model = newModel;
        height = blockHeight;
        lastFinalAt = uint64(block.timestamp);
        _openAttempt(0);
        emit Finalised(blockHeight, blockAttempt, header, body, newModel, claims);
        _settleRound(claims);
    }

    /// @notice After the deadline, starts the next attempt, with new roles and more time.
    function advance() external whileOpen {
        if (height == _terms.rounds) revert AllRoundsDone();
        _requireBegun();
        if (block.timestamp < deadline) revert TooEarly(deadline);
        _openAttempt(attempt + 1);
        emit Advanced(height + 1, attempt);
    }

    /// @notice Pays the debts and frees stakes and refunds. Anyone may close once all rounds are
    /// done or the network has stalled; before that it takes a majority. Their signatures name no
    /// height, because rounds go on while owners collect them.
    /// @param debtors Everyone who is owed, in address order.
    function close(address[] calldata debtors, Signature[] calldata signatures) external whileOpen {
        uint256 stallsAt = uint256(lastFinalAt) + _terms.stallSeconds;
        if (height < _terms.rounds && block.timestamp < stallsAt) {
            if (signatures.length == 0) revert TooEarly(stallsAt);
            _requireMajority(Statement(Kind.Closing, 0, 0, 0), signatures);
        }
        closed = true;
        emit Closed(height, debtors);
        _settleDebts(debtors);
    }

    /// @notice Withdraws to their own addresses for owners who have signed at the present height.
    /// One who is owed nothing is passed over.
    function withdrawFor(Signature[] calldata requests) external {
        _requirePosted();
        bytes32 digest = _digest(Statement(Kind.Withdrawal, height, 0, 0));
        for (uint256 i = 0; i < requests.length; ++i) {
            address owner = _signer(digest, requests[i]);
            _withdraw(owner, owner);
        }
    }

    function _begin() internal override {
        _openAttempt(0);
        emit Begun();
    }

    function _requireCurrent(uint32 blockHeight, uint32 blockAttempt) private view {
        if (height == _terms.rounds) revert AllRoundsDone();
        if (blockHeight != height + 1 || blockAttempt != attempt) revert NotCurrent(height + 1, attempt);
    }

    function _openAttempt(uint32 number) private {
        attempt = number;
        uint256 start = number == 0 ? block.timestamp + _terms.minIntervalSeconds : block.timestamp;
        deadline = uint64(start + (uint256(number) + 1) * _terms.roundSeconds);
    }
}
