"""Whole jobs, from paths to a result. The Python API and the command call these."""
