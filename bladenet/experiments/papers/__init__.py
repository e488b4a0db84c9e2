"""The papers' experiments, each with its claims as checks."""
