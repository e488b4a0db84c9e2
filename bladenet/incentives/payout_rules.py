"""The payout rules that `--incentive` selects. Help, validation and pricing follow this table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from bladenet.incentives.parameters import PayoutRule


@dataclass(frozen=True)
class PayoutRuleSpec:
    """How one payout rule is priced, settled and validated.

    Attributes:
        pricing_function: `module:function` of a function from `PricingRequest` to `Pricing`
            (see `bladenet.bootstrap.pricing`). It is imported on use, so `--help` loads no solver.
        contract_rule: The formula by which the contract prices an update; see `prices.py`.
        contribution_use: What the contribution shares divide: the reward `pool`, the buyer's
            `budget`, the `model`, or nothing (None).
        setting_defaults: Settings whose defaults differ under this rule.
    """

    pricing_function: str
    contract_rule: PayoutRule
    contribution_use: Literal["pool", "budget", "model"] | None
    setting_defaults: Mapping[str, object] = field(default_factory=dict)

    @property
    def has_clients(self) -> bool:
        """Whether the peers split into staked aggregators and clients who are paid in models."""
        return self.contribution_use == "model"


PAYOUT_RULES = {
    "fli": PayoutRuleSpec("bladenet.bootstrap.pricing:price_fli", PayoutRule.FLI, "pool"),
    "crowd": PayoutRuleSpec("bladenet.bootstrap.pricing:price_crowd", PayoutRule.CROWD, None),
    "compute": PayoutRuleSpec(
        "bladenet.bootstrap.pricing:price_compute", PayoutRule.COMPUTE, "budget"
    ),
    "model-fair": PayoutRuleSpec(
        "bladenet.bootstrap.pricing:price_model_fair",
        PayoutRule.FLI,
        "model",
        {"contribution": "standalone"},  # Its shares vary least between rounds.
    ),
}
DEFAULT_PAYOUT_RULE = "fli"
