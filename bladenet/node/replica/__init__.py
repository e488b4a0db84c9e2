"""All that a node decides, with no I/O. The daemon and the fault simulator both drive it."""
