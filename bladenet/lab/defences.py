"""The public import path of `Scheme`, for a custom defence."""

from bladenet.strategies.base import Scheme as Scheme
