"""The public import path of `Scheme`."""
