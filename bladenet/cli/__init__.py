"""One thin module per command. Slow imports are deferred until a command runs."""
