"""An owner's key, in Ethereum's encrypted keystore format."""

import json
from pathlib import Path

from bladenet.chain.wallet import Account
from bladenet.errors import BadInput
from bladenet.primitives.signing import SigningKey
from bladenet.storage.files import write_atomically

OWNER_ONLY_MODE = 0o600


def write_keystore(
    keystore: Path, key: SigningKey, password: str, *, guessable: bool = True
) -> None:
    """Encrypt `key` with `password` into the file `keystore`.

    Only a `guessable` password needs the slow key derivation.
    """
    encrypted = Account.encrypt(key.secret, password, "scrypt", None if guessable else 2)
    write_atomically(keystore, json.dumps(encrypted).encode(), OWNER_ONLY_MODE)


def read_keystore(keystore: Path, password: str) -> SigningKey:
    """Return the key in the file `keystore`, decrypted with `password`."""
    try:
        return SigningKey(bytes(Account.decrypt(keystore.read_text(), password)))
    except OSError as error:
        raise BadInput(f"cannot read {keystore}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise BadInput(f"{keystore} is no Ethereum keystore, or the password is wrong") from error
