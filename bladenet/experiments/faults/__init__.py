"""Drives real replicas through seeded faults, on a simulated network, disk, clock and chain."""
