"""The pack's version. A test holds it equal to pyproject.toml's."""

VERSION = "0.2.0"
