"""Reads a keystore's password. It is never an option, which other users could see in `ps`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from bladenet.errors import BadInput

if TYPE_CHECKING:
    from bladenet.primitives.signing import SigningKey

PASSWORD_VARIABLE = "BLADENET_PASSWORD"
PASSWORD_FILE_VARIABLE = "BLADENET_PASSWORD_FILE"
HELP = (
    f"The password is asked for, or comes from ${PASSWORD_VARIABLE} or ${PASSWORD_FILE_VARIABLE}."
)


def read_password(*, new: bool = False) -> str:
    """Read the password from a file, the environment or a prompt, in that order.

    A `new` password must not be empty, and the prompt asks for it twice.
    """
    if file := os.environ.get(PASSWORD_FILE_VARIABLE):
        try:
            password_text = Path(file).read_text(encoding="utf-8-sig").rstrip("\r\n")
        except OSError as error:
            raise BadInput(f"cannot read the password in {file}: {error.strerror}") from error
        except UnicodeError as error:
            raise BadInput(f"the password in {file} is not UTF-8 text") from error
    elif PASSWORD_VARIABLE in os.environ:
        password_text = os.environ[PASSWORD_VARIABLE]
    elif sys.stdin.isatty():
        password_text = typer.prompt(
            "Keystore password", hide_input=True, confirmation_prompt=new, err=True
        )
    else:
        raise BadInput(
            f"there is no terminal to ask for a password; set {PASSWORD_VARIABLE} or "
            f"{PASSWORD_FILE_VARIABLE}"
        )
    if new and not password_text:
        raise BadInput("the password is empty, which would leave the key unprotected")
    return password_text


def prompt_and_unlock(keystore: Path) -> SigningKey:
    """Read the password and return the decrypted key of `keystore`."""
    from bladenet.storage.keystore import read_keystore

    return read_keystore(keystore, read_password())
