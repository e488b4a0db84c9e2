"""A peer's ledger state and model tensors after a final block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from bladenet.consensus.ledger import (
    LedgerState,
    ModelState,
    TensorsByDigest,
    apply_block,
    verify_models,
)
from bladenet.consensus.membership import MembershipChange
from bladenet.consensus.messages import Block, Message
from bladenet.consensus.strategy import EMPTY_STRATEGY_STATE
from bladenet.primitives.protocol_errors import MissingTensors
from bladenet.primitives.tensors import Tensors
from bladenet.primitives.types import Address, Digest
from bladenet.roles.copy_detection import RecentUpdate, find_copiers, record_recent_updates


@dataclass(frozen=True, eq=False)
class PeerState:
    """A member's state. `model`, `client_models` and `strategy_state` are as in `ModelState`."""

    ledger: LedgerState
    model: Tensors
    recent_updates: tuple[RecentUpdate, ...] = ()
    client_models: Mapping[Address, Tensors] = field(default_factory=dict)
    strategy_state: Tensors = EMPTY_STRATEGY_STATE
    _copy_cache: dict[tuple[Address, Digest], bool] = field(default_factory=dict, init=False)

    def find_copiers(self, updates: Mapping[Address, Tensors]) -> set[Address]:
        """Return the workers in `updates` who copied a recent update.

        Results are cached for the peers that share this state.
        """
        unchecked = {
            w: update for w, update in updates.items() if (w, update.digest) not in self._copy_cache
        }
        new_copiers = find_copiers(
            unchecked, self.recent_updates, self.ledger.genesis.rules.max_cosine
        )
        self._copy_cache.update(
            {(w, update.digest): w in new_copiers for w, update in unchecked.items()}
        )
        return {
            worker for worker, update in updates.items() if self._copy_cache[worker, update.digest]
        }

    @staticmethod
    def from_storage(
        ledger: LedgerState, owner: Address | None, load: Callable[[Digest], Tensors]
    ) -> PeerState:
        """Rebuild the state of `owner` at `ledger`, reading its `models` with `load`.

        An `owner` of None stands for any member.
        """
        if owner and owner in ledger.member_set.client_addresses:
            return ClientState(ledger, load(ledger.get_model_digest(owner)), client=owner)
        stored = ModelState.from_storage(ledger, load)
        return PeerState(ledger, stored.model, client_models=stored.client_models)

    @property
    def model_state(self) -> ModelState:
        """The tensors from which the next block's are calculated."""
        return ModelState(self.model, self.client_models, self.strategy_state)

    @property
    def models(self) -> TensorsByDigest:
        """The joint model and all client models, by digest."""
        return {model.digest: model for model in (self.model, *self.client_models.values())}

    def get_model(self, worker: Address) -> Tensors:
        """Return the model that `worker` trains from."""
        return self.client_models.get(worker, self.model)

    def restrict_to(self, peer: Address) -> PeerState:
        """Return the part of this state that `peer` may see."""
        if peer not in self.ledger.member_set.client_addresses:
            return self
        return ClientState(self.ledger, self.get_model(peer), client=peer)

    def list_required_tensors(self, block: Block) -> list[Digest]:
        """Return the digests of the tensors that are needed to apply `block`."""
        return [update.payload.tensors for update in block.body.updates]

    def apply_block(
        self,
        proposal: Message[Block],
        tensors: TensorsByDigest,
        change: MembershipChange | None = None,
    ) -> PeerState:
        """Return the state after the final `proposal` and the membership `change`.

        Raise a `ProtocolError` if the block or its `tensors` are invalid.
        """
        ledger = apply_block(self.ledger, proposal)
        tensors_by_digest = {value.digest: value for value in tensors.values()}
        models = verify_models(ledger, self.model_state, tensors_by_digest)
        recent_updates = record_recent_updates(
            self.recent_updates, ledger, tensors_by_digest, self.model, models.model
        )
        return PeerState(
            ledger.apply_membership_change(change or MembershipChange()),
            models.model,
            recent_updates,
            models.client_models,
            models.strategy_state,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ClientState(PeerState):
    """A client's state: it has every block, but no tensors except its own `model`."""

    client: Address

    def list_required_tensors(self, block: Block) -> list[Digest]:
        """Return the digest of this client's model in `block`."""
        return [
            entry.model for entry in block.body.client_model_digests if entry.client == self.client
        ]

    def apply_block(
        self,
        proposal: Message[Block],
        tensors: TensorsByDigest,
        change: MembershipChange | None = None,
    ) -> PeerState:
        """Return the state after `proposal`, taking this client's model from `tensors`."""
        ledger = apply_block(self.ledger, proposal)
        expected_digest = ledger.get_model_digest(self.client)
        for model in tensors.values():
            if model.digest == expected_digest:
                return ClientState(
                    ledger.apply_membership_change(change or MembershipChange()),
                    model,
                    client=self.client,
                )
        raise MissingTensors(f"client model {expected_digest.hex()}")
