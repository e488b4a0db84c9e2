"""Parses SCADA and sensor exports, in any supported format and layout, into records."""
