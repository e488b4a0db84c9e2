// SPDX-License-Identifier: UNLICENSED
pragma solidity ^0.8.28;

enum Rule {
    Fli,
    Crowd,
    Compute
}

/// @notice What a federation posts when it is founded. Nobody can change it. Amounts are wei.
struct Terms {
    uint32 rounds;
    uint32 roundSeconds; // Attempt n, counted from 0, lasts n + 1 times this long.
    uint32 minIntervalSeconds; // Between final blocks.
    uint32 stallSeconds; // With no final block for this long, anyone may close.
    uint32 unbondSeconds;
    uint88 minStake;
    uint88 roundCap; // The most that one block can pay out.
    uint88 workerFee;
    uint88 validatorFee;
    uint88 minerFee;
    Rule rule;
    bool capped; // FLI's variant: if false, every round spends its whole cap.
    uint88 omega; // FLI's weight on contribution when the cap does not cover all debts.
    uint88 pool; // Rule.Fli: the reward for a contribution share of one.
    uint88 accuracyRate; // Rule.Crowd: for accuracy 1, delivered in one second.
    uint88 freshnessRate; // Rule.Crowd: for freshness 1.
    uint32 minWorkMs; // Rule.Crowd: no work counts as faster than this.
    uint32 maxWorkMs; // Rule.Compute: time saved is counted from this.
    uint32 postedAtOnce; // A settlement with more payees writes their accounts in a second transaction.
}

/// @notice An admitted member and, under Rule.Compute, the offer made to it.
struct Admission {
    address member;
    uint88 pricePerSecond;
    uint88 turnBudget;
}

/// @notice The priced part of an admission, in one storage slot.
struct Offer {
    uint88 pricePerSecond;
    uint88 turnBudget;
}

/// @notice One payee's endorsed measurements for a block, packed to keep large blocks cheap.
/// From the top: payee (160 bits), work (4), share ppm (20), accuracy ppm (20),
/// freshness ppm (20), elapsed ms (32).
type Claim is uint256;

using Claims for Claim global;

library Claims {
    uint256 internal constant NO_WORK = 0;
    uint256 internal constant UPDATE = 1;
    uint256 internal constant BALLOT = 2;
    uint256 internal constant SEAL = 3;
    /// @notice A perfect update, delivered at once, with no share of the pool.
    Claim internal constant BEST = Claim.wrap((UPDATE << 92) | (1e6 << 52) | (1e6 << 32));

    function payee(Claim claim) internal pure returns (address) {
        return address(uint160(Claim.unwrap(claim) >> 96));
    }

    function work(Claim claim) internal pure returns (uint256) {
        return (Claim.unwrap(claim) >> 92) & 0xf;
    }

    function sharePpm(Claim claim) internal pure returns (uint256) {
        return (Claim.unwrap(claim) >> 72) & 0xfffff;
    }

    function accuracyPpm(Claim claim) internal pure returns (uint256) {
        return (Claim.unwrap(claim) >> 52) & 0xfffff;
    }

    function freshnessPpm(Claim claim) internal pure returns (uint256) {
        return (Claim.unwrap(claim) >> 32) & 0xfffff;
    }

    function elapsedMs(Claim claim) internal pure returns (uint256) {
        return uint32(Claim.unwrap(claim));
    }

    /// @notice A claim that lists a payee and claims nothing.
    function empty(address owner) internal pure returns (Claim) {
        return Claim.wrap(uint256(uint160(owner)) << 96);
    }
}
