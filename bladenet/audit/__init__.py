"""Replays contract events and the ledger, and reports every inconsistency."""
