"""Which messages and tensors a linked peer may get: all for a member, its own for a client."""

from collections.abc import Collection

from bladenet.node.replica.replica_storage import ReplicaStorage
from bladenet.primitives.signing import StatementKind
from bladenet.primitives.types import Address, Digest


class AccessPolicy:
    """Restricts what is sent to `clients`, by the final blocks in `storage`."""

    def __init__(self, clients: Collection[Address], storage: ReplicaStorage) -> None:
        self._clients, self._storage = clients, storage
        self._client_model_digests: set[tuple[Address, Digest]] = set()
        self._height = 0

    def may_receive(self, peer: Address, kind: StatementKind) -> bool:
        """Return whether `peer` may receive messages of `kind`.

        A client gets only commitment lists, which tell it when to reveal. It learns the rest from
        the final block.
        """
        return peer not in self._clients or kind is StatementKind.ROSTER

    def may_fetch(self, peer: Address, tensors: Digest, height: int) -> bool:
        """Return whether `peer` may fetch `tensors` while `height` blocks are final.

        A client may fetch only its models in final blocks: each competing proposal would show it
        other entries.
        """
        if peer not in self._clients:
            return True
        while self._height < height and (proposal := self._storage.get_block(self._height + 1)):
            self._client_model_digests.update(
                (entry.client, entry.model) for entry in proposal.payload.body.client_model_digests
            )
            self._height += 1
        return (peer, tensors) in self._client_model_digests
