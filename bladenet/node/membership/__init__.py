"""How owners create, join, govern and inspect a federation."""
