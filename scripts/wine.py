"""Run Windows' own Python, torch and ComfyUI under Wine: `python scripts/wine.py ARGS` is `python ARGS` on Windows.

Wine keeps drive letters, code pages and the rules on open files. It is not NTFS, and it has no antivirus and no GPU.
The first call installs about 3 GB into the development cache. It needs Linux with micromamba, and Debian's wine, wine64
and binutils-mingw-w64-x86-64, which it installs itself when it runs as root.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from environment import ROOT, cache, comfyui_path, prepare, python_in, requirements, run

HOME = cache() / "windows"
PYTHON = HOME / "python"
_PROGRAMS = {"wine": "wine wine64", "x86_64-w64-mingw32-ld": "binutils-mingw-w64-x86-64"}
_NOT_NEEDED = ("mlx", "mypy", "ruff", "playwright")
# numpy needs Microsoft's C runtime, and with Wine's C++ one some of torch's errors corrupt the heap.
_MICROSOFTS = "ucrtbase,msvcp140,msvcp140_atomic_wait,vcruntime140,vcruntime140_1"


def as_windows(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def _wine_environment() -> dict[str, str]:
    return os.environ | {
        "WINEPREFIX": str(HOME / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": f"mscoree,mshtml=;winedbg.exe=;{_MICROSOFTS}=n,b",
        "WINEPATH": f"{as_windows(PYTHON)};{as_windows(PYTHON / 'Library/bin')}",
        "KMP_AFFINITY": "disabled",  # Wine 8 has no NUMA calls
        "COMFYUI_PATH": as_windows(comfyui_path()),
        "WEIGHTLOOM_PREPARED": "1",
    }


def _install_programs() -> None:
    packages = [name for program, names in _PROGRAMS.items() if not shutil.which(program) for name in names.split()]
    if not shutil.which("micromamba") or (packages and (os.geteuid() or not shutil.which("apt-get"))):
        raise SystemExit(f"The Windows check needs micromamba, and Debian's {' '.join(_PROGRAMS.values())}.")
    if packages:
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages)


def _make_prefix() -> None:
    shutil.rmtree(HOME, ignore_errors=True)
    HOME.mkdir(parents=True)
    # Python 3.12 makes two calls that Wine 8 lacks.
    run("micromamba", "create", "-y", "-q", "--platform", "win-64", "-p", PYTHON, "-c", "conda-forge", "python=3.11")
    run(sys.executable, "-m", "venv", HOME / "uv")
    run(python_in(HOME / "uv"), "-m", "pip", "install", "-q", "uv")
    for command in (["wineboot", "-i"], ["wine", "winecfg", "-v", "win10"]):
        subprocess.run(
            command, env=_wine_environment(), check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
    # Rust extensions import ProcessPrng, which Wine 8 has only under its older name.
    (HOME / "random.def").write_text(
        "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"
    )
    library = HOME / "prefix/drive_c/windows/system32/bcryptprimitives.dll"
    run("x86_64-w64-mingw32-as", "-o", HOME / "empty.o", os.devnull)
    run("x86_64-w64-mingw32-ld", "--shared", "-e", "0", "-o", library, HOME / "random.def", HOME / "empty.o")
    (HOME / "ready").touch()


def _install_packages() -> None:
    wanted = "\n".join(line for line in requirements(tools=True) if not line.startswith(_NOT_NEEDED))
    done = HOME / f"installed-{hashlib.sha256(wanted.encode()).hexdigest()[:16]}.txt"
    if not done.exists():
        (HOME / "wanted.txt").write_text(wanted, "utf-8")
        target = ("--python-platform", "x86_64-pc-windows-msvc", "--python-version", "3.11")
        options = ("-q", "--compile-bytecode", "--target", PYTHON / "Lib/site-packages", "-r", HOME / "wanted.txt")
        run(HOME / "uv/bin/uv", "pip", "install", *target, *options)
        (HOME / "wanted.txt").replace(done)


def windows_python(*arguments: str, cwd: Path = ROOT) -> int:
    _install_programs()
    if not (HOME / "ready").exists():
        _make_prefix()
    _install_packages()
    command = ["wine", str(PYTHON / "python.exe"), "-u", *arguments]
    # Python under Wine needs pipes, not files, for its standard streams.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=_wine_environment(), cwd=cwd, **pipes) as process:
        for line in process.stdout:
            print(line.decode(errors="replace").rstrip(), flush=True)
    return process.returncode


if __name__ == "__main__":
    prepare(tools=False)  # for ComfyUI itself
    sys.exit(windows_python(*sys.argv[1:]))
