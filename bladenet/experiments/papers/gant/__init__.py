"""GANT: contribution measured on a generated test set, and a game that prices compute."""
