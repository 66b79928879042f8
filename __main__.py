"""`python -m weightloom`, and `python custom_nodes/<folder>` for a pack that the Manager installed."""

import importlib
import importlib.util
import os
import sys

if __name__ == "__main__":
    if not __package__:
        # Run as a folder, which may have any name. Its nodes/ must not be importable as a top-level package.
        root = os.path.dirname(os.path.abspath(__file__))
        sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != root]
        spec = importlib.util.spec_from_file_location("weightloom", os.path.join(root, "__init__.py"))
        assert spec and spec.loader
        sys.modules["weightloom"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    importlib.import_module(f"{__package__ or 'weightloom'}.loaders.cli").main()
