"""Quantised formats, and the one policy that says what each weight is stored as."""
