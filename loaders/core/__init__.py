"""Weights, errors, reports and the other things that every part uses."""
