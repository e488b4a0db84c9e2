"""Job pools: runs the peers' jobs in forked or spawned processes, or on a Ray cluster."""
