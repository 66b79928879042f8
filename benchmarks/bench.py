"""Run commands in turn, each as a process of its own, and measure them."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from environment import ROOT, run

HERE = Path(__file__).resolve().parent
GB = 1e9
PEER_PACKAGES = ("convert-to-quant", "prodigy-plus-schedule-free", "mergekit", "immutables", "sd-mecha", "fuzzywuzzy")


@dataclass
class Measurement:
    seconds: float
    peak: float
    """Resident bytes."""
    part_seconds: float = 0
    rise: float = 0
    result: float = 0
    range_seconds: float = 0


def _wait(process: subprocess.Popen[bytes]) -> int:
    """Returns the process's peak resident memory."""
    if hasattr(os, "wait4"):
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    import psutil

    peak = 0
    while process.poll() is None:
        try:  # on Windows a virtual environment's python.exe starts the real one
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            peak = max(peak, *(member.memory_info().peak_wset for member in family))
        except psutil.Error:
            continue
        time.sleep(0.02)
    return peak


class Bench:
    def __init__(self, folder: Path, repeats: int, device: str) -> None:
        self.folder, self.repeats, self.device = folder, repeats, device
        self.out = folder / "output/out.safetensors"

    def model(self, name: str) -> Path:
        path = self.folder / "models/diffusion_models" / f"{name}.safetensors"
        if not path.exists():
            run(sys.executable, HERE / "inputs.py", self.folder / "models", name)
        return path

    def peers(self) -> Path:
        if not (self.folder / "peer").exists():
            run(
                sys.executable,
                "-m",
                "pip",
                "install",
                "-q",
                "--no-deps",
                "--target",
                self.folder / "peer",
                *PEER_PACKAGES,
            )
        return self.folder / "peer"

    def once(self, command: list[object], source: Path | None, remembered: bool, limit: float | None) -> Measurement:
        for name in ("output", *([] if remembered else ["cache"])):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        self.out.parent.mkdir(parents=True)
        if source:  # every route starts with its source in the system's cache
            with source.open("rb") as file:
                while file.read(1 << 24):
                    pass
        if hasattr(os, "sync"):
            os.sync()
        environment = os.environ | {"WEIGHTLOOM_CACHE": str(self.folder / "cache")}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # users do not compile every module at every start
        with tempfile.TemporaryFile() as log:
            start = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, *map(str, command)], stdout=log, stderr=log, env=environment, cwd=self.folder
            )
            timer = threading.Timer(limit or 3600, process.kill)
            timer.start()
            peak = _wait(process)
            seconds = time.perf_counter() - start
            timer.cancel()
            log.seek(0)
            output = log.read().decode(errors="replace")
        if process.returncode and not (limit and seconds >= limit):
            raise SystemExit(f"{command} failed:\n{output[-3000:]}")
        last = [line for line in output.splitlines() if line.startswith('{"part_seconds"')]
        return Measurement(seconds, peak, **(json.loads(last[-1]) if last else {}))

    def compare(
        self, commands: dict[str, list[object]], source: Path | None = None, limit: float | None = None
    ) -> list[Measurement]:
        """Medians. The commands take turns, so that a slow minute of the machine slows them all."""
        rounds = [
            [self.once(command, source, "again" in label, limit) for label, command in commands.items()]
            for _ in range(1 if limit else self.repeats)
        ]
        medians = []
        for label, runs in zip(commands, zip(*rounds, strict=True), strict=True):
            found = Measurement(*map(statistics.median, zip(*(vars(one).values() for one in runs), strict=True)))
            spread = f"{min(one.seconds for one in runs):.2f}-{max(one.seconds for one in runs):.2f}"
            part = f"; the part: {found.part_seconds:.2f} s, +{found.rise / GB:.2f} GB" if found.part_seconds else ""
            print(f"  {label}: {found.seconds:.2f} s ({spread}), peak {found.peak / GB:.2f} GB{part}", flush=True)
            medians.append(found)
        return medians

    def job(self, *arguments: str) -> list[object]:
        return [HERE / "jobs.py", self.folder, *arguments]

    def convert(self, name: str, precision: str, loras: int = 1, *options: str) -> list[object]:
        files = [f"--lora={self.folder / 'models/loras' / f'{name}_{number}.safetensors'}" for number in range(loras)]
        return [
            ROOT,
            "convert",
            self.model(name),
            "-o",
            self.out.with_suffix(".gguf") if precision.startswith("q") else self.out,
            *files,
            "--precision",
            precision,
            "--device",
            self.device,
            *options,
        ]


def target(label: str, value: float, *, at_most: float | None = None, at_least: float | None = None) -> None:
    met = value <= at_most if at_most is not None else value >= (at_least or 0)
    bound = f"at most {at_most}" if at_most is not None else f"at least {at_least}"
    print(f"{'met   ' if met else 'MISSED'} {label}: {value:.3g} ({bound})", flush=True)
