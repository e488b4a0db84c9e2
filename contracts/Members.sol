// SPDX-License-Identifier: UNLICENSED
pragma solidity ^0.8.28;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {Account, Status} from "./Accounts.sol";
import {Admission, Offer, Terms} from "./Terms.sol";

/// @notice Who belongs to the federation, what they have at stake, and what they have signed.
abstract contract Members is EIP712 {
    /// @dev Numbered as `Kind` in bladenet/primitives/signing.py.
    enum Kind {
        Commitment,
        Roster,
        Update,
        Ballot,
        Proposal,
        Endorsement,
        Admission,
        Removal,
        Closing,
        Joining,
        Withdrawal
    }

    struct Statement {
        Kind kind;
        uint32 height;
        uint32 attempt;
        bytes32 content;
    }

    /// @dev EIP-2098 form.
    struct Signature {
        bytes32 r;
        bytes32 vs;
    }

    /// @dev To found a federation, and to make a block final.
    uint256 internal constant MIN_MEMBERS = 3;
    /// @dev To admit, remove or close. Both must then sign, as they could have with a third member.
    uint256 private constant MIN_GOVERNORS = 2;
    /// @dev A block that pays this many is priced within 15 million gas.
    uint256 internal constant MAX_ACCOUNTS = 1024;
    uint256 private constant MAX_CONTACT_BYTES = 1024;
    bytes32 private constant STATEMENT_TYPE =
        keccak256("Statement(uint8 kind,uint32 height,uint32 attempt,bytes32 content)");

    Terms internal _terms;
    mapping(address => Account) internal _accounts;
    uint16 public activeMembers;
    uint16 public admitted;
    uint16 internal _foundersAwaited;
    bool public closed;
    /// @notice Whoever is still listing the founders. From `Founded` on it is nobody.
    address public founder;

    event Admitted(address indexed member, uint256 pricePerSecond, uint256 turnBudget, bytes profile);
    event Announced(address indexed member, bytes contact);
    event Joined(address indexed member, uint256 stake);
    event Left(address indexed member, uint256 unbondsAt);

    error NotFounded();
    error AlreadyClosed();
    error AlreadyKnown(address member);
    error ContactTooLong(uint256 length);
    error TooManyAccounts();
    error TooFewMembers(uint256 members);
    error FoundersAwaited(uint256 founders);
    error NotAdmitted(address member);
    error NotAMember(address member);
    error BadStake(uint256 offered, uint256 least);
    error SignersOutOfOrder(address signer);
    error NoMajority(uint256 signers, uint256 members);

    modifier whileOpen() {
        _requireOpen();
        _;
    }

    constructor() EIP712("bladenet", "1") {}

    /// @notice Admits a member by majority. An address is admitted once, so this cannot be replayed.
    /// @param profile What the ledger is to know of the member, such as its sample count.
    function admit(Admission calldata admission, bytes calldata profile, Signature[] calldata signatures)
        external
        whileOpen
    {
        bytes32 content = keccak256(abi.encode(admission, keccak256(profile)));
        _requireMajority(Statement(Kind.Admission, 0, 0, content), signatures);
        _admit(admission, profile);
        _countAdmitted(1);
    }

    /// @notice Tells the others how to reach the caller's node, and by which certificate to know it.
    function announce(bytes calldata contact) external {
        if (founder != address(0)) revert NotFounded();
        Status status = _accounts[msg.sender].status;
        if (status != Status.Admitted && status != Status.Active) revert NotAMember(msg.sender);
        if (contact.length > MAX_CONTACT_BYTES) revert ContactTooLong(contact.length);
        emit Announced(msg.sender, contact);
    }

    /// @notice Removes a member by majority, or cancels an admission that has not been taken up.
    /// The member keeps its stake and all that it is owed.
    function remove(address member, Signature[] calldata signatures) external whileOpen {
        _requireMajority(Statement(Kind.Removal, 0, 0, keccak256(abi.encode(member))), signatures);
        _depart(member);
    }

    /// @notice An admitted member stakes, and from then on counts towards every majority.
    function join() external payable whileOpen {
        _join(msg.sender, msg.value, _terms.minStake);
        _countJoined(1);
    }

    /// @notice The caller pays equal stakes for members who have signed for that amount. Each
    /// stake is then the member's own.
    function joinFor(Signature[] calldata consents) external payable whileOpen {
        uint256 least = _terms.minStake;
        if (consents.length == 0 || msg.value % consents.length != 0) revert BadStake(msg.value, least);
        uint256 stake = msg.value / consents.length;
        bytes32 digest = _digest(Statement(Kind.Joining, 0, 0, bytes32(stake)));
        for (uint256 i = 0; i < consents.length; ++i) {
            _join(_signer(digest, consents[i]), stake, least);
        }
        _countJoined(uint16(consents.length));
    }

    /// @notice Leaves. The stake can be slashed until it has unbonded, and withdrawn after that.
    function resign() external whileOpen {
        if (_accounts[msg.sender].status != Status.Active) revert NotAMember(msg.sender);
        _depart(msg.sender);
    }

    function terms() external view returns (Terms memory) {
        return _terms;
    }

    function accountOf(address member) external view returns (Account memory) {
        return _accounts[member];
    }

    /// @dev The last founder has staked.
    function _begin() internal virtual;

    function _requireOpen() private view {
        if (founder != address(0)) revert NotFounded();
        if (closed) revert AlreadyClosed();
    }

    function _requireBegun() internal view {
        if (_foundersAwaited != 0) revert FoundersAwaited(_foundersAwaited);
    }

    function _depart(address member) internal {
        Account storage account = _accounts[member];
        if (account.status == Status.Active) --activeMembers;
        else if (account.status != Status.Admitted) revert NotAMember(member);
        account.status = Status.Gone;
        account.unbondsAt = uint64(block.timestamp + _terms.unbondSeconds);
        emit Left(member, account.unbondsAt);
    }

    /// @dev Ascending order rules out counting a signer twice. A signer who has just left is
    /// passed over, so that leaving cannot void a majority that stands without it.
    function _requireMajority(Statement memory statement, Signature[] calldata signatures) internal view {
        _requireBegun();
        uint256 fewest = statement.kind == Kind.Endorsement ? MIN_MEMBERS : MIN_GOVERNORS;
        if (activeMembers < fewest) revert TooFewMembers(activeMembers);
        bytes32 digest = _digest(statement);
        address previous = address(0);
        uint256 signers = 0;
        for (uint256 i = 0; i < signatures.length; ++i) {
            address signer = _signer(digest, signatures[i]);
            if (_accounts[signer].status != Status.Active) continue;
            if (signer <= previous) revert SignersOutOfOrder(signer);
            previous = signer;
            ++signers;
        }
        if (2 * signers <= activeMembers) revert NoMajority(signers, activeMembers);
    }

    function _digest(Statement memory statement) internal view returns (bytes32) {
        return _hashTypedDataV4(keccak256(abi.encode(STATEMENT_TYPE, statement)));
    }

    function _signer(bytes32 digest, Signature calldata signature) internal pure returns (address) {
        return ECDSA.recover(digest, signature.r, signature.vs);
    }

    /// @dev Callers count a whole batch at once, here and in `_join`.
    function _admit(Admission memory admission, bytes memory profile) internal returns (Offer storage offer) {
        Account storage account = _accounts[admission.member];
        if (account.known) revert AlreadyKnown(admission.member);
        account.status = Status.Admitted;
        account.known = true;
        if (admission.pricePerSecond | admission.turnBudget != 0) {
            account.offer = Offer(admission.pricePerSecond, admission.turnBudget);
        }
        emit Admitted(admission.member, admission.pricePerSecond, admission.turnBudget, profile);
        return account.offer;
    }

    function _countAdmitted(uint256 members) internal {
        if (admitted + members > MAX_ACCOUNTS) revert TooManyAccounts();
        admitted += uint16(members);
    }

    function _join(address member, uint256 stake, uint256 least) private {
        Account storage account = _accounts[member];
        if (account.status != Status.Admitted) revert NotAdmitted(member);
        if (stake < least || stake > type(uint88).max) revert BadStake(stake, least);
        account.status = Status.Active;
        account.stake = uint88(stake);
        emit Joined(member, stake);
    }

    /// @dev Nobody but a founder is admitted before all founders have staked.
    function _countJoined(uint16 members) private {
        activeMembers += members;
        if (_foundersAwaited != 0 && (_foundersAwaited -= members) == 0) _begin();
    }
}
