"""Loads sensor data from files or the simulator, and turns it into model input windows."""
