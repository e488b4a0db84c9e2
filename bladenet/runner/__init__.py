"""`bladenet run`: the launch steps, the backends that host the peers, and the recorder."""
