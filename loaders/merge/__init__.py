"""Merging whole models."""
