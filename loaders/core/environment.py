"""Settings that a user gives through environment variables."""

from __future__ import annotations

import os.path


def setting(name: str) -> str:
    """A variable's value, or "" if it is not set. docs/releasing-weightloom.md says why it is read this way."""
    reference = f"${{{name}}}"
    value = os.path.expandvars(reference)
    return "" if value == reference else value
