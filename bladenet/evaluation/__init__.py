"""Compares a run's model with baselines that its owners could have used instead."""
