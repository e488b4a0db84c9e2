"""Messages, blocks and the rules that every peer checks. Pure: no I/O, clock, torch or chain."""
