"""Derives a federation's keys, genesis and contract parameters from the settings."""
