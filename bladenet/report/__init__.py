"""Renders a run or a node as one self-contained HTML page."""
