"""Quantised formats, and the one place where values are rounded."""
