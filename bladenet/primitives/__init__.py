"""Addresses, digests, keys, signatures and tensors, which every other package uses."""
