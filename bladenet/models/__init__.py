"""The Task interface and the models behind it."""
