"""A node's log, health and metrics."""
