"""Splits a member's credits into pay for updates and fees for validating and mining.

The contract keeps one debt per member, so a credit does not record what it pays for. Here it pays
the member's claims, oldest first.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence

from bladenet.incentives.parameters import Claim, WorkKind
from bladenet.incentives.prices import PriceList, calculate_reward
from bladenet.primitives.types import Address


class EarningsTracker:
    """Attributes credits to kinds of work. `earned[member][work]` is in wei.

    Record every final block in order, and then the closing as a block with no claims. A share of
    the pool counts as `WorkKind.UPDATE` in any role.
    """

    def __init__(self, prices: PriceList) -> None:
        self.earned: defaultdict[Address, Counter[WorkKind]] = defaultdict(Counter)
        self._prices = prices
        self._unpaid: defaultdict[Address, deque[tuple[WorkKind, int]]] = defaultdict(deque)
        self._latest_claim_parts: dict[Address, Counter[WorkKind]] = {}

    def record_block(
        self, claims: Sequence[Claim], credited: Mapping[Address, int]
    ) -> dict[Address, Counter[WorkKind]]:
        """Record `claims`, and return each amount in `credited` split by the work it pays for."""
        for claim, cost in zip(claims, self._prices.calculate_costs(claims), strict=True):
            if cost:
                self._latest_claim_parts[claim.payee] = self._split_cost(claim, cost)
                self._unpaid[claim.payee].extend(self._latest_claim_parts[claim.payee].items())
        split = {
            member: self._attribute_credit(member, amount) for member, amount in credited.items()
        }
        for member, parts in split.items():
            self.earned[member].update(parts)
        return split

    def _split_cost(self, claim: Claim, cost: int) -> Counter[WorkKind]:
        if claim.work not in (WorkKind.BALLOT, WorkKind.PROPOSAL):
            return Counter({WorkKind.UPDATE: cost})
        for_updates = min(calculate_reward(self._prices.terms, claim), cost)
        return +Counter({WorkKind.UPDATE: for_updates, WorkKind(claim.work): cost - for_updates})

    def _attribute_credit(self, member: Address, amount: int) -> Counter[WorkKind]:
        parts: Counter[WorkKind] = Counter()
        unpaid = self._unpaid[member]
        while amount and unpaid:
            work, owed = unpaid.popleft()
            paid = min(owed, amount)
            if paid < owed:
                unpaid.appendleft((work, owed - paid))
            parts[work] += paid
            amount -= paid
        # Published FLI pays beyond all claims. The excess follows the member's latest claim.
        latest = self._latest_claim_parts.get(member, Counter({WorkKind.UPDATE: 1}))
        weight_left = latest.total()
        for work, weight in latest.items():
            excess = amount * weight // weight_left
            parts[work] += excess
            amount, weight_left = amount - excess, weight_left - weight
        return +parts
