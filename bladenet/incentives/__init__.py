"""Payout rules and the contract's accounting. Pure: no I/O, clock, torch or chain."""
