"""The contract's Python bindings, and the local chains that bladenet starts."""
