"""Persistent storage: blocks, tensors, models, keys and run directories."""
