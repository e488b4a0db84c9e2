"""What a peer does in a round. Events go in and effects come out; there is no I/O."""
