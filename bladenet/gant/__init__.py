"""GANT in a run: entries before deployment, scores after the last block, and their use."""
