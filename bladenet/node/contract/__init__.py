"""How a node reads the contract and calls it."""
