"""Resolves a defence's name to a built-in strategy, or to a plug-in with a replay check.

The miner, every endorser, a resumed run and the audit each repeat a block's aggregation. If their
results differ, no block with an update is ever endorsed, so such a plug-in is rejected.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name

import numpy as np

from bladenet.consensus.genesis import Genesis
from bladenet.consensus.ledger import LedgerState
from bladenet.consensus.messages import Vote
from bladenet.consensus.reputation import WorkerReputation
from bladenet.consensus.strategy import AggregationStrategy, WeightedUpdate
from bladenet.errors import BadInput
from bladenet.plugins import load_plugin, wrap_user_errors
from bladenet.primitives.signing import Domain
from bladenet.primitives.tensors import Tensors
from bladenet.strategies import STRATEGIES
from bladenet.strategies.base import FunctionStrategy, Scheme, build_baseline
from bladenet.strategies.vectors import (
    AggregationFunction,
)

PROBE_UPDATE_COUNT = 5
PROBE_SEEDS = (0, 1) * 3  # Alternating, so that state from another input shows too.


def find_defence(
    name: str, attacker_fraction: float = 0, allowed_plugins: Collection[object] = ()
) -> Scheme:
    """Return the built-in defence `name`, or load it if `allowed_plugins` lists it.

    A plug-in is a `Scheme` or an `AggregationFunction`. Only the informed baselines use
    `attacker_fraction`.
    """
    if name in STRATEGIES:
        build_scheme: Callable[[float], Scheme] = resolve_name(f"{__package__}.{STRATEGIES[name]}")
        return build_scheme(attacker_fraction)
    plugin = load_plugin("defence", name, STRATEGIES, allowed_plugins)
    if isinstance(plugin, Scheme):
        return Scheme(ReplayCheckedStrategy(name, plugin.defence), plugin.conduct)
    if not callable(plugin):
        raise BadInput(f"the defence {name} is neither a function nor a Scheme")
    function = wrap_user_errors(f"the defence {name} failed")(plugin)
    return build_baseline(ReplayCheckedStrategy(name, FunctionStrategy(function), function))


def create_genesis_ledger(
    genesis: Genesis,
    domain: Domain,
    attacker_fraction: float = 0,
    allowed_plugins: Collection[object] = (),
) -> LedgerState:
    """Return the state at height 0 in `domain`, with the strategy that `genesis` names.

    `attacker_fraction` and `allowed_plugins` are as in `find_defence`.
    """
    scheme = find_defence(genesis.rules.defence, attacker_fraction, allowed_plugins)
    return LedgerState.from_genesis(genesis, domain, scheme.defence)


class ReplayCheckedStrategy(AggregationStrategy):
    """Seeds the global generators from each call's arguments, and compares repeated calls.

    `name` identifies `strategy` in errors. `function` is the `AggregationFunction` behind it, if
    any.
    """

    def __init__(
        self, name: str, strategy: AggregationStrategy, function: AggregationFunction | None = None
    ) -> None:
        self._name, self._strategy, self._function = name, strategy, function
        self._result_hashes: dict[bytes, int] = {}

    def should_keep_update(
        self, genesis: Genesis, reputation: WorkerReputation, votes: Sequence[Vote]
    ) -> bool:
        """Return the wrapped strategy's decision, checked against earlier identical calls."""
        call = partial(self._strategy.should_keep_update, genesis, reputation, votes)
        return self._call_checked(call, (reputation, *votes))

    def aggregate(
        self,
        genesis: Genesis,
        height: int,
        worker_count: int,
        model: Tensors,
        updates: Sequence[WeightedUpdate],
        state: Tensors,
    ) -> tuple[Tensors, Tensors]:
        """Return the wrapped strategy's result, checked against earlier identical calls."""
        call = partial(
            self._strategy.aggregate, genesis, height, worker_count, model, updates, state
        )
        update_keys = [(u.member.address, u.weight, u.tensors.digest, u.votes) for u in updates]
        # Stored runs depend on these seeds, so an empty `state` adds nothing to the arguments.
        arguments = (height, worker_count, model.digest, update_keys)
        return self._call_checked(call, (*arguments, state.digest) if state else arguments)

    def probe_function(self, model: Tensors) -> None:
        """Check `function` on random updates of the size of `model`, before a run is founded."""
        if (function := self._function) is None:
            return
        shape = (PROBE_UPDATE_COUNT, model.to_vector().size)

        def combine_random_updates(seed: int) -> bytes:
            updates = np.random.default_rng(seed).normal(0, 0.01, shape)
            with suppress(BadInput):  # It may require another update count; a real call decides.
                return np.asarray(function(updates, np.full(len(updates), 100.0))).tobytes()
            return b""

        for seed in PROBE_SEEDS:
            self._call_checked(partial(combine_random_updates, seed), ("probe", seed))

    def _call_checked[Result](self, call: Callable[[], Result], arguments: object) -> Result:
        from bladenet.models.rng import use_seed  # Imports torch, which takes seconds.

        key = hashlib.sha256(repr(arguments).encode()).digest()
        with use_seed(int.from_bytes(key[:7])):
            result = call()
        if self._result_hashes.setdefault(key, hash(result)) != hash(result):
            raise BadInput(
                f"the defence {self._name} returned different results for the same updates, so "
                "peers cannot verify its blocks; keep no state between calls, and draw random "
                "numbers only from the global generators of numpy.random, random or torch"
            )
        return result
