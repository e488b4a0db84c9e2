"""Errors for invalid messages and blocks. The class name identifies the violated rule."""

from bladenet.errors import BladenetError


class ProtocolError(BladenetError):
    """An invalid message or block. `peer` is the address of the member at fault, if known."""

    def __init__(self, detail: str, peer: bytes | None = None) -> None:
        super().__init__(f"{type(self).__name__}: {detail}")
        self.detail = detail
        self.peer = peer


class MalformedMessage(ProtocolError):
    """The bytes are not a message, or a field is out of range."""


class WrongSignature(ProtocolError):
    """The signature is not the named sender's, or is for another federation."""


class ReplayedMessage(ProtocolError):
    """The message was signed for another height or attempt."""


class WrongRole(ProtocolError):
    """The sender was not assigned the role that sends this kind of message."""


class Equivocation(ProtocolError):
    """The sender has already signed a different message of this kind in this attempt."""


class NotAMember(ProtocolError):
    """The other end of a link is not admitted to this federation."""


class Flood(ProtocolError):
    """A link carries more than an honest member could have to send."""


class TooManyProposals(ProtocolError):
    """A miner has proposed more blocks in this attempt than an honest one could need."""


class MissingTensors(ProtocolError):
    """The tensors that a digest names were not supplied."""


class NonFiniteUpdate(ProtocolError):
    """The update contains NaN or infinity."""


class MisshapenUpdate(ProtocolError):
    """The update's names, shapes or types differ from the model's."""


class ReplayedUpdate(ProtocolError):
    """A recent block already holds the same tensors."""


class WrongParent(ProtocolError):
    """The block does not follow the ledger's last one."""


class WrongSeal(ProtocolError):
    """The block's proposer is not its sender, or its nonce misses the difficulty."""


class WrongClaims(ProtocolError):
    """The block's claims do not follow from its ballots."""


class WrongAggregate(ProtocolError):
    """The block's model does not follow from its updates."""


class WrongGrant(ProtocolError):
    """A client's model is not its previous one plus its allocation of the step."""


class WorseModel(ProtocolError):
    """A peer's veto: on its own data, the block's model is clearly worse than its best so far."""


class NoMajority(ProtocolError):
    """Half of the members or fewer have endorsed the block."""
