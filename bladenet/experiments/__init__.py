"""Experiments that test published claims and the defaults."""
