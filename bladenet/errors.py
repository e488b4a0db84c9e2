"""The expected errors of bladenet. Each message names the cause in one line."""


class BladenetError(Exception):
    """Something failed for a reason that the message gives. The command exits with 1."""


class BadInput(BladenetError):
    """The user's files or settings cannot be used. The command exits with 2."""


class UnsupportedFormatVersionError(BadInput):
    """A later release wrote the file. An audit or report must not treat this as corruption."""
