"""`bladenet federation fund`: a deposit that is made once, even if the command must be repeated.

The contract accepts any number of deposits, so it cannot recognise a repeat. The buyer's total
from before the deposit is therefore stored until a receipt is seen.
"""

from pathlib import Path

from bladenet.chain.federation import FederationContract
from bladenet.chain.rpc import to_hex
from bladenet.chain.transaction_manager import TransactionUnconfirmedError
from bladenet.errors import BadInput, BladenetError
from bladenet.primitives.signing import SigningKey
from bladenet.storage.files import VersionedDocument, read_versioned, write_versioned

FORMAT = 1


class PendingDeposit(VersionedDocument):
    """A deposit of `amount_wei` by a buyer whose deposits had added up to `previous_total_wei`."""

    previous_total_wei: str
    amount_wei: str


def deposit_once(
    federation: FederationContract, buyer: SigningKey, amount_wei: int, directory: Path
) -> bool:
    """Deposit `amount_wei`, and keep a `PendingDeposit` in `directory` meanwhile.

    Return False, and send nothing, if an interrupted call has made this deposit already.
    """
    name = (
        f"deposit-{federation.rpc.get_chain_id()}-{federation.address.hex()}-{buyer.address.hex()}"
    )
    path = directory / f"{name}.json"
    total_wei = federation.call_view("depositOf", buyer.address)
    if path.exists():
        pending = read_versioned(path, PendingDeposit, FORMAT)
        is_mined = total_wei >= int(pending.previous_total_wei) + int(pending.amount_wei)
        if is_mined and int(pending.amount_wei) == amount_wei:
            path.unlink()
            return False
    if (balance := federation.rpc.get_balance(buyer.address)) <= amount_wei:
        raise BadInput(
            f"{to_hex(buyer.address)} holds {balance / 10**18:g} ETH, "
            f"short of {amount_wei / 10**18:g} and gas"
        )
    directory.mkdir(parents=True, exist_ok=True)
    write_versioned(path, PendingDeposit(FORMAT, str(total_wei), str(amount_wei)))
    try:
        federation.fund_up_to(buyer, total_wei + amount_wei)
    except TransactionUnconfirmedError as error:
        raise BladenetError(f"{error}. Repeat this command: it will not deposit twice") from error
    path.unlink()
    return True
