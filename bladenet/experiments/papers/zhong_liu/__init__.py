"""Zhong & Liu: fair revenue under FLI, and fair models."""
