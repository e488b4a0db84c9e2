"""GANT: scores models on a test set that is generated from a few samples of each owner."""
