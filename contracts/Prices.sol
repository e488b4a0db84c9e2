// SPDX-License-Identifier: UNLICENSED
pragma solidity ^0.8.28;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Claim, Claims, Offer, Rule, Terms} from "./Terms.sol";

/// @notice What a claim is worth under the posted terms. bladenet/incentives/prices.py mirrors it.
/// @dev Rates have 88 bits and measurements at most 32, so nothing here overflows.
library Prices {
    uint256 private constant PPM = 1e6;
    uint256 private constant MS_PER_SECOND = 1000;

    function cost(Terms memory terms, Claim claim, Offer storage offer) internal view returns (uint256 amount) {
        unchecked {
            amount = (terms.pool * claim.sharePpm()) / PPM;
            uint256 work = claim.work();
            if (work == Claims.BALLOT) return amount + terms.validatorFee;
            if (work == Claims.SEAL) return amount + terms.minerFee;
            if (work != Claims.UPDATE) return amount;
            amount += terms.workerFee;
            if (terms.rule == Rule.Compute) amount += _compute(terms, claim, offer);
            else if (terms.rule == Rule.Crowd) amount += _crowd(terms, claim);
        }
    }

    /// @notice The most that a member can claim in one block, apart from the pool.
    function highestFee(Terms memory terms, Offer storage offer) internal view returns (uint256) {
        return Math.max(Math.max(terms.validatorFee, terms.minerFee), cost(terms, Claims.BEST, offer));
    }

    /// @dev iFedCrowd: r1 * accuracy / time + r2 * freshness.
    function _crowd(Terms memory terms, Claim claim) private pure returns (uint256) {
        unchecked {
            uint256 elapsedMs = Math.max(claim.elapsedMs(), terms.minWorkMs);
            return (terms.accuracyRate * Math.min(claim.accuracyPpm(), PPM) * MS_PER_SECOND) / (PPM * elapsedMs)
                + (terms.freshnessRate * Math.min(claim.freshnessPpm(), PPM)) / PPM;
        }
    }

    /// @dev GANT: the member's price for each second saved, up to its budget.
    function _compute(Terms memory terms, Claim claim, Offer storage offer) private view returns (uint256) {
        unchecked {
            (uint256 price, uint256 budget) = (offer.pricePerSecond, offer.turnBudget);
            (uint256 allowedMs, uint256 elapsedMs) = (terms.maxWorkMs, claim.elapsedMs());
            if (elapsedMs >= allowedMs) return 0;
            return Math.min((price * (allowedMs - elapsedMs)) / MS_PER_SECOND, budget);
        }
    }
}
