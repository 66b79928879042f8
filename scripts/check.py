"""Set everything up, then run the linters, mypy and the tests. Other arguments go to pytest."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys

from environment import ROOT, copy_pack, enter, eslint_packages, run


def lint() -> None:
    run(sys.executable, "-m", "ruff", "check", cwd=ROOT)
    run(sys.executable, "-m", "ruff", "format", "--check", cwd=ROOT)
    packages = eslint_packages()
    os.environ["NODE_PATH"] = str(packages)  # where its configuration finds the rules
    run("node", packages / "eslint/bin/eslint.js", "--config", "scripts/eslint.config.cjs", "js", cwd=ROOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="leave out the tests that run ComfyUI or are marked slow")
    args, for_pytest = parser.parse_known_args()
    enter(tools=True)
    lint()
    if args.quick:
        for_pytest += ["-m", "not comfyui and not slow"]
    copy_pack(ROOT / ".typecheck" / "weightloom")  # mypy needs the package under its own name
    mypy = [sys.executable, "-m", "mypy", "--config-file", str(ROOT / "pyproject.toml"), "-p", "weightloom"]
    in_parallel = ("-n", "2", "--dist", "loadgroup", "--no-loadscope-reorder")  # tests/conftest.py makes the groups
    with subprocess.Popen(mypy, cwd=ROOT / ".typecheck") as type_check:  # it uses one core, so the tests need not wait
        run(sys.executable, "-m", "pytest", *in_parallel, *for_pytest, cwd=ROOT)
    if type_check.returncode:
        raise SystemExit("The tests passed, but mypy did not. Its errors are above.")


if __name__ == "__main__":
    main()
