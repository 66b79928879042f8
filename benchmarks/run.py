"""Time whole processes side by side on real-size random-weight files. Needs 55 GB of disk and 24 GB of RAM."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from bench import GB, HERE, Bench, target
from environment import ROOT, cache, enter, run

PEER_SECONDS = 600


def convert(bench: Bench) -> None:
    anima = bench.model("anima")
    commands = {
        "flushed copy": bench.job("copy", anima.name),
        "fp8_scaled": bench.convert("anima", "fp8_scaled"),
        "fp8_scaled again, hashes remembered": bench.convert("anima", "fp8_scaled"),
        "int8_convrot": bench.convert("anima", "int8_convrot"),
        "nvfp4": bench.convert("anima", "nvfp4"),
        "bf16": bench.convert("anima", "bf16"),
        "stock bf16": bench.job("stock_convert", "default"),
        "stock fp8": bench.job("stock_convert", "fp8_e4m3fn"),
    }
    copy, fp8, _, int8, nvfp4, bf16, stock_bf16, stock_fp8 = bench.compare(commands, anima)
    target("fp8_scaled, times stock's speed", stock_fp8.seconds / fp8.seconds, at_least=10)
    target("fp8_scaled, times the copy's time", fp8.seconds / copy.seconds, at_most=1.25)
    target("fp8_scaled, peak GB", fp8.peak / GB, at_most=1.0)
    target("int8_convrot, times FP8's time", int8.seconds / fp8.seconds, at_most=1.2)
    target("nvfp4, times FP8's time", nvfp4.seconds / fp8.seconds, at_most=4)
    target("bf16, times stock's speed", stock_bf16.seconds / bf16.seconds, at_least=2)
    target("bf16, peak GB", bf16.peak / GB, at_most=1.0)
    z_image = bench.model("z_image")
    (large,) = bench.compare({"Z-Image, 3 LoRAs": bench.convert("z_image", "fp8_scaled", 3)}, z_image)
    per_byte = (large.seconds / z_image.stat().st_size) / (fp8.seconds / anima.stat().st_size)
    target("Z-Image, time per GB against Anima's", per_byte, at_most=1.2)
    target("Z-Image, peak GB", large.peak / GB, at_most=1.5)


def formats(bench: Bench) -> None:
    names = ("fp8_scaled", "int8", "mxfp8", "w6a8", "w4a8", "q8_0", "q6_k", "q5_k", "q4_k")
    commands = {name: bench.convert("anima", name) for name in names}
    found = dict(zip(names, bench.compare(commands, bench.model("anima"), limit=1800), strict=True))
    target("the largest peak, GB", max(one.peak for one in found.values()) / GB, at_most=1.2)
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
    stock, keep, fp8 = bench.compare(commands, bench.model("anima"))
    target("keep, times stock's time", keep.part_seconds / stock.part_seconds, at_most=1)
    target("keep, times stock's peak", keep.peak / stock.peak, at_most=1.05)
    target(f"fp8_scaled, GB above the model's {fp8.result / GB:.2f}", (fp8.rise - fp8.result) / GB, at_most=1.0)
    commands = {f"dynamic VRAM, {who}": bench.job("dynamic_load", who) for who in ("stock", "keep")}
    stock, keep = bench.compare(commands, bench.model("anima"))
    target("keep under dynamic VRAM, times stock's time", keep.part_seconds / stock.part_seconds, at_most=1)


def modules(bench: Bench) -> None:
    commands = {
        f"load_into, Z-Image, {precision}": bench.job("load_into", precision) for precision in ("keep", "fp8_scaled")
    }
    for label, found in zip(commands, bench.compare(commands, bench.model("z_image"), limit=1800), strict=True):
        target(f"{label}, GB above the module's {found.result / GB:.2f}", (found.rise - found.result) / GB, at_most=1.0)


def _step_costs(bench: Bench, measure: str) -> dict[str, dict]:
    command = [sys.executable, *map(str, bench.job("steps", measure))]
    # As a GPU's allocator does, glibc keeps what is freed. Or page faults, by the luck of the heap, add up to 20%.
    keeping = os.environ | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}
    output = subprocess.run(command, capture_output=True, text=True, check=True, env=keeping).stdout
    costs = json.loads(output.splitlines()[-1])
    for label, cost in costs.items():
        low, high = cost["spread"]
        print(
            f"  {label}: {cost['step_seconds']:.3f} s a step, {cost['ratio']:.3f} +- {cost['noise']:.3f} times a plain "
            f"one ({low:.2f} to {high:.2f} in {cost['rounds']} rounds)",
            flush=True,
        )
    target("noise", max(cost["noise"] for cost in costs.values()), at_most=0.05)
    return costs


def steps(bench: Bench) -> None:
    for label, cost in _step_costs(bench, "measure").items():
        if label.endswith(("Apply LoRAs", "with ranges")):
            target(f"{label}, a step with five LoRAs against one with none", cost["ratio"], at_most=1.15)


def regions(bench: Bench) -> None:
    for label, cost in _step_costs(bench, "measure_regions").items():
        if label.endswith(("two regions", "an empty one")):
            target(f"{label}, a pass against a plain step", cost["ratio"] / 2, at_most=1.15)
    jobs = [("hooks", "keep"), *itertools.product(("none", "ours"), ("keep", "fp8_scaled", "int8"))]
    commands = {", ".join(job): bench.job("region_ram", *job) for job in jobs}
    for label, found in zip(commands, bench.compare(commands, limit=1800), strict=True):
        print(f"  {label}: a new mask and strength, and one step: {found.result:.2f} s")


def strengths(bench: Bench) -> None:
    for patcher in ("plain", "dynamic"):
        for precision in ("keep", "fp8_scaled"):
            (found,) = bench.compare(
                {f"{patcher}, {precision}": bench.job("strengths", patcher, precision)}, limit=1800
            )
            print(f"  a new strength and one step: {found.part_seconds:.2f} s, stock {found.result:.2f} s")
            target(f"{patcher}, {precision}, times stock's time", found.part_seconds / found.result, at_most=1)
            print(f"  a new range and one step: {found.range_seconds:.2f} s")
            target("a new range, times a new strength's time", found.range_seconds / found.part_seconds, at_most=1.05)


def tries(bench: Bench) -> None:
    for name in ("z_image_small", "anima"):
        bench.model(f"{name}_b")
        commands = {f"{name}, {what}": bench.job("tries", what, name) for what in ("merge", "stock", "loader", "cells")}
        merge, stock, loader, cells = bench.compare(commands, bench.model(name))
        if name == "anima":  # the other is so small that its RAM is lost in the noise
            print(f"  ModelMergeSimple holds {stock.result:.2f} models")
            target("four merges, models' worth of RAM", merge.result, at_most=1.3)
            target("four loads with another LoRA strength, models' worth of RAM", loader.result, at_most=1.3)
            target("six cells, models' worth of RAM", cells.result, at_most=1.3)
        ratio = merge.part_seconds / stock.part_seconds
        target("a new ratio's first step, times ModelMergeSimple's time", ratio, at_most=1)


def cells(bench: Bench) -> None:
    from cells import measure

    for label, (ten, hundred) in measure().items():
        print(f"  {label}: 10 cells {ten:.2f} s, 100 cells {hundred:.2f} s")
        target(f"{label}, 100 cells against 10", hundred / ten, at_most=12)


def doras(bench: Bench) -> None:
    few, many = bench.compare({f"{count} DoRAs": bench.job("doras", str(count)) for count in (5, 20)})
    target("20 DoRAs by column, times 5's time", many.part_seconds / few.part_seconds, at_most=4)


def library(bench: Bench) -> None:
    from library import measure

    for (label, (stock, ours)), most in zip(measure().items(), (1.5, 1.3, 1), strict=True):
        print(f"  {label}: {ours:.4f} s against {stock:.4f} s")
        target(f"{label}, the ratio", ours / stock, at_most=most)


def paste(bench: Bench) -> None:
    from library import measure_paste

    seconds = measure_paste()
    print(f"  the first paste, which reads every header: {seconds['first']:.2f} s")
    target("ten missing tags among 50,000 LoRAs, seconds", seconds["later"], at_most=2)


def overlap(bench: Bench) -> None:
    bench.model("anima")
    (found,) = bench.compare({"twenty LoRAs, their overlaps and their total": bench.job("overlap")})
    print(f"  with a new strength: {found.range_seconds:.3f} s; the largest error in an overlap: {found.result:.4f}")
    target("seconds added to Apply LoRAs", found.part_seconds, at_most=1)


def problems(bench: Bench) -> None:
    from library import LAYOUTS, LORAS, fill_with_real_headers

    def seconds_for(count: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            fill_with_real_headers(Path(folder), count)
            began = time.perf_counter()
            command = [sys.executable, ROOT, "inspect", folder, "--problems"]
            output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
            seconds = time.perf_counter() - began
        assert output.splitlines()[-1] == f"{math.ceil(count / 101)} of {count} files will not load.", output[-200:]
        return seconds

    few, unlike, whole = (seconds_for(count) for count in (3, LAYOUTS, LORAS))
    target("inspect --problems on a LoRA like no other, ms", 1000 * (unlike - few) / (LAYOUTS - 3), at_most=12)
    target("inspect --problems on 5,000 LoRAs, seconds", whole, at_most=60)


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
    ours = bench.convert("anima", "fp8_scaled", 0)
    commands = {
        "convert-to-quant --simple, no LoRA": command,
        "with --low-memory": [*command, "--low-memory"],
        "the same job here": ours,
    }
    bench.compare(commands, bench.model("anima"), PEER_SECONDS)


def fidelity(bench: Bench) -> None:
    run(sys.executable, HERE / "fidelity.py")
    run(sys.executable, HERE / "picture_error.py")


PARTS = {
    part.__name__: part
    for part in (
        convert,
        peer,
        formats,
        depth,
        doras,
        merge,
        ties,
        lora,
        load,
        modules,
        steps,
        regions,
        strengths,
        overlap,
        tries,
        cells,
        library,
        paste,
        problems,
        start,
        fidelity,
    )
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
    # In this order, since the last few make this process large, and a child's peak memory starts from its parent's.
    for name in [part for part in PARTS if part in (args.parts or PARTS)]:
        print(f"\n{name}", flush=True)
        PARTS[name](Bench(args.folder.resolve(), args.repeats, args.device))
    shutil.rmtree(args.folder / "output", ignore_errors=True)


if __name__ == "__main__":
    main()
