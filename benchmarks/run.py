"""Time whole processes side by side on real-size random-weight files. Needs 50 GB of disk and 20 GB of RAM."""

from __future__ import annotations

import argparse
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

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from environment import ROOT, cache, enter, run

HERE = Path(__file__).resolve().parent
GB = 1e9
PEER_PACKAGES = ("convert-to-quant", "prodigy-plus-schedule-free", "mergekit", "immutables", "sd-mecha", "fuzzywuzzy")
PEER_SECONDS = 250


@dataclass
class Measurement:
    seconds: float
    peak: float
    """Resident bytes."""
    part_seconds: float = 0
    rise: float = 0
    result: float = 0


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


def convert(bench: Bench) -> None:
    anima = bench.model("anima")
    commands = {
        "flushed copy": bench.job("copy", anima.name),
        "fp8_scaled": bench.convert("anima", "fp8_scaled"),
        "fp8_scaled again, hashes remembered": bench.convert("anima", "fp8_scaled"),
        "int8": bench.convert("anima", "int8"),
        "int8 with convrot": bench.convert("anima", "int8", 1, "--convrot"),
        "bf16": bench.convert("anima", "bf16"),
        "stock bf16": bench.job("stock_convert", "default"),
        "stock fp8": bench.job("stock_convert", "fp8_e4m3fn"),
    }
    copy, fp8, _, _, _, bf16, stock_bf16, stock_fp8 = bench.compare(commands, anima)
    target("fp8_scaled, times stock's speed", stock_fp8.seconds / fp8.seconds, at_least=8)
    target("fp8_scaled, times the copy's time", fp8.seconds / copy.seconds, at_most=1.25)
    target("fp8_scaled, peak GB", fp8.peak / GB, at_most=1.0)
    target("bf16, times stock's speed", stock_bf16.seconds / bf16.seconds, at_least=2)
    target("bf16, peak GB", bf16.peak / GB, at_most=1.0)
    z_image = bench.model("z_image")
    (large,) = bench.compare({"Z-Image, 3 LoRAs": bench.convert("z_image", "fp8_scaled", 3)}, z_image)
    per_byte = (large.seconds / z_image.stat().st_size) / (fp8.seconds / anima.stat().st_size)
    target("Z-Image, time per GB against Anima's", per_byte, at_most=1.2)
    target("Z-Image, peak GB", large.peak / GB, at_most=1.5)


def formats(bench: Bench) -> None:
    names = ("fp8_scaled", "int8_convrot", "mxfp8", "nvfp4", "w6a8", "w4a8", "q8_0", "q6_k", "q5_k", "q4_k")
    commands = {name: bench.convert("anima", name) for name in names}
    found = dict(zip(names, bench.compare(commands, bench.model("anima"), limit=1800), strict=True))
    target("the largest peak, GB", max(one.peak for one in found.values()) / GB, at_most=1.2)
    for name, most in (("int8_convrot", 1.2), ("nvfp4", 4)):
        target(f"{name}, times FP8's time", found[name].seconds / found["fp8_scaled"].seconds, at_most=most)
    if sys.platform == "linux":
        (encoders,) = bench.compare({"ggml's Q4_K encoder, then ours": bench.job("encoders")})
        target("q4_k, times ggml's speed", encoders.part_seconds / encoders.result, at_least=1)


def merge(bench: Bench) -> None:
    command = [
        ROOT,
        "merge",
        bench.model("z_image"),
        bench.model("z_image_b"),
        "-o",
        bench.out,
        "--device",
        bench.device,
    ]
    files, nodes = bench.compare(
        {"two Z-Image files": command, "Merge and Save nodes": bench.job("merge_and_save")}, limit=1800
    )
    target("merging files, peak GB", files.peak / GB, at_most=1.5)
    target("merging and saving from nodes, GB above what was in use", nodes.rise / GB, at_most=1.5)


def ties(bench: Bench) -> None:
    def files(name: str) -> list[str]:
        return [str(bench.model(name + suffix)) for suffix in ("", "_b", "_c", "_d")]

    def ours(name: str) -> list[object]:
        return [ROOT, "merge", "--method", "ties", "--base", *files(name), "-o", bench.out, "--device", bench.device]

    bench.peers()
    commands = {
        "three blocks": ours("short"),
        **{peer: bench.job(peer, *files("short")) for peer in ("mergekit", "sd_mecha")},
    }
    short, *peers, whole = bench.compare(commands | {"28 blocks": ours("anima")}, limit=1800)
    target("TIES, times the faster peer's speed", min(peer.seconds for peer in peers) / short.seconds, at_least=2)
    target("TIES, peak GB", whole.peak / GB, at_most=1.5)


def lora(bench: Bench) -> None:
    anima, options = bench.model("anima"), ["-o", bench.out, "--device", bench.device]
    commands = {
        "extract rank 32": [ROOT, "extract", bench.model("anima_b"), anima, "--rank", 32, *options],
        "stock LoraSave, one block of 28": bench.job("stock_extract"),
        "resize rank 128 to 32": [
            ROOT,
            "lora",
            bench.folder / "models/loras/anima_large.safetensors",
            "--rank",
            32,
            *options,
        ],
    }
    ours, stock, resize = bench.compare(commands, anima, limit=1800)
    target("extracting, times stock's speed", 28 * stock.part_seconds / ours.seconds, at_least=10)
    target("extracting, peak GB", ours.peak / GB, at_most=1.2)
    target("resizing, seconds", resize.seconds, at_most=20)


def load(bench: Bench) -> None:
    commands = {
        "stock": bench.job("stock_load"),
        "keep": bench.job("load", "keep"),
        "fp8_scaled": bench.job("load", "fp8_scaled"),
    }
    commands["load with a LoRA as FP8, one step, save"] = bench.job("whole_graph")
    stock, keep, fp8, _ = bench.compare(commands, bench.model("anima"))
    target("keep, times stock's time", keep.part_seconds / stock.part_seconds, at_most=1.05)
    target("keep, times stock's peak", keep.peak / stock.peak, at_most=1.05)
    target(f"fp8_scaled, GB above the model's {fp8.result / GB:.2f}", (fp8.rise - fp8.result) / GB, at_most=1.0)
    commands = {
        f"load_into, Z-Image, {precision}": bench.job("load_into", precision) for precision in ("keep", "fp8_scaled")
    }
    for label, found in zip(commands, bench.compare(commands, bench.model("z_image"), limit=1800), strict=True):
        target(f"{label}, GB above the module's {found.result / GB:.2f}", (found.rise - found.result) / GB, at_most=1.0)


def steps(bench: Bench) -> None:
    for compute in ("float32", "bf16"):
        command = [sys.executable, *map(str, bench.job("steps", compute))]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        seconds = json.loads(output.splitlines()[-1])
        for label, value in seconds.items():
            print(f"  {compute}, {label}: {value:.3f} s a step")
        ratio = seconds["fp8_scaled, Apply LoRAs"] / seconds["fp8_scaled, no LoRA"]
        target(f"{compute}, an FP8 step with five LoRAs against one with none", ratio, at_most=1.15)


def start(bench: Bench) -> None:
    commands = {"inspect": [ROOT, "inspect", bench.model("anima")], "import torch": ["-c", "import torch"]}
    inspect, torch, host = bench.compare(commands | {"host start-up, then the pack": bench.job("register")})
    target("inspect, against importing torch", inspect.seconds / torch.seconds, at_most=0.2)
    target("registering, against the host's start-up", host.part_seconds / host.seconds, at_most=0.02)


def depth(bench: Bench) -> None:
    for blocks in (28, 70, 140, 280):
        name = f"narrow_{blocks}"
        bench.compare({f"{blocks} blocks at width 512": bench.convert(name, "fp8_scaled")}, bench.model(name))


def peer(bench: Bench) -> None:
    packages = bench.peers()
    code = f"import sys; sys.path.insert(0, {str(packages)!r}); from convert_to_quant.cli.main import main; main()"
    command = ["-c", code, "-i", bench.model("anima"), "-o", bench.out, "--comfy_quant", "--simple"]
    bench.compare(
        {f"convert-to-quant --simple, no LoRA, stopped at {PEER_SECONDS} s": command},
        bench.model("anima"),
        PEER_SECONDS,
    )


def fidelity(bench: Bench) -> None:
    run(sys.executable, HERE / "fidelity.py")


PARTS = {
    part.__name__: part for part in (convert, formats, merge, ties, lora, load, steps, start, depth, peer, fidelity)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--folder", type=Path, default=cache() / "benchmark", help="where the files are kept")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="for Weightloom's own commands")
    args = parser.parse_args()
    if not set(args.parts) <= set(PARTS):
        parser.error(f"choose from {', '.join(PARTS)}")
    enter(tools=True)
    (args.folder / "custom_nodes").mkdir(parents=True, exist_ok=True)
    for name in args.parts or PARTS:
        print(f"\n{name}", flush=True)
        PARTS[name](Bench(args.folder.resolve(), args.repeats, args.device))
    shutil.rmtree(args.folder / "output", ignore_errors=True)


if __name__ == "__main__":
    main()
