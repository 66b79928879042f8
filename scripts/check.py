"""Set everything up, then run ruff, mypy and the tests. Other arguments go to pytest."""

from __future__ import annotations

import sys

from environment import ROOT, copy_pack, enter, run


def main() -> None:
    enter(tools=True)
    run(sys.executable, "-m", "ruff", "check", cwd=ROOT)
    run(sys.executable, "-m", "ruff", "format", "--check", cwd=ROOT)
    copy_pack(ROOT / ".typecheck" / "weightloom")  # mypy needs the package under its own name
    run(
        sys.executable,
        "-m",
        "mypy",
        "--config-file",
        ROOT / "pyproject.toml",
        "-p",
        "weightloom",
        cwd=ROOT / ".typecheck",
    )
    # Two processes, each taking whole files, since the tests of one file share their servers and models.
    in_parallel = ("-n", "2", "--dist", "loadfile", "--no-loadscope-reorder")
    run(sys.executable, "-m", "pytest", *in_parallel, *sys.argv[1:], cwd=ROOT)


if __name__ == "__main__":
    main()
