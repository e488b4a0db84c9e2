"""Signs transactions with eth_account, whose import is slow and has a side effect."""

import sys
from typing import Any

from eth_account import Account

from bladenet.primitives.signing import SigningKey

__all__ = ["Account", "sign_transaction"]

_PY_ECC_RECURSION_LIMIT, _DEFAULT_RECURSION_LIMIT = 100_000, 1000

# Its py_ecc raises the limit so far that deeply nested input overflows a decoder's stack, which
# kills the process where it should raise RecursionError.
if sys.getrecursionlimit() == _PY_ECC_RECURSION_LIMIT:
    sys.setrecursionlimit(_DEFAULT_RECURSION_LIMIT)


def sign_transaction(fields: dict[str, Any], key: SigningKey) -> tuple[bytes, bytes]:
    """Sign the transaction `fields` with `key`, and return its hash and raw bytes."""
    signed = Account.sign_transaction(fields, key.secret)
    return bytes(signed.hash), bytes(signed.raw_transaction)
