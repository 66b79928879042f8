"""Set everything up, then run ruff, mypy and the tests. Other arguments go to pytest."""

from __future__ import annotations

import subprocess
import sys

from environment import ROOT, copy_pack, enter, run


def main() -> None:
    enter(tools=True)
    run(sys.executable, "-m", "ruff", "check", cwd=ROOT)
    run(sys.executable, "-m", "ruff", "format", "--check", cwd=ROOT)
    copy_pack(ROOT / ".typecheck" / "weightloom")  # mypy needs the package under its own name
    mypy = [sys.executable, "-m", "mypy", "--config-file", str(ROOT / "pyproject.toml"), "-p", "weightloom"]
    in_parallel = ("-n", "2", "--dist", "loadgroup", "--no-loadscope-reorder")  # tests/conftest.py makes the groups
    with subprocess.Popen(mypy, cwd=ROOT / ".typecheck") as type_check:  # it uses one core, so the tests need not wait
        run(sys.executable, "-m", "pytest", *in_parallel, *sys.argv[1:], cwd=ROOT)
    if type_check.returncode:
        raise SystemExit("The tests passed, but mypy did not. Its errors are above.")


if __name__ == "__main__":
    main()
