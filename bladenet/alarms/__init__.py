"""Turns a trained sensor model's output into alarms, on files and live on a node."""
