"""Check Weightloom on your GPU, and print a report to paste into a bug. It takes a few minutes.

Close ComfyUI, then run this with ComfyUI's own Python. It uses small test models, and none of yours.
"""

import argparse
import logging
import os
import platform
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE))  # the portable build's Python does not

from environment import ROOT, comfyui_path  # noqa: E402
from support.gpu_states import COMPUTE_TYPES, STATES, computing_in, dynamic_vram  # noqa: E402


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comfyui", type=Path, help="ComfyUI's folder, if this pack is not in its custom_nodes")
    parser.add_argument("--compute", choices=COMPUTE_TYPES, action="append", help="only this type; may be repeated")
    parser.add_argument("--blocks", type=int, default=8, help="the depth of the timed model; 0 skips the timing")
    parser.add_argument("--picture", type=Path, default=Path("card_check.png"), help="where to save what it draws")
    parser.add_argument("--stand-in", action="store_true", help="on the CPU, with the tests' stand-in for a GPU")
    return parser.parse_args()


def _start(base, stand_in):
    """The host, and whether it has dynamic VRAM. The order of these steps is that of ComfyUI's main.py."""
    if stand_in:
        from support import dynamic_vram as rig
    else:
        import comfy_aimdo.control

        comfy_aimdo.control.init()
    import torch
    from support.in_process import Host

    if not (stand_in or torch.cuda.is_available()):
        raise SystemExit("This Python's torch finds no NVIDIA GPU. Run it with the Python that ComfyUI uses.")
    (base / "custom_nodes").mkdir()
    host = Host(base, cpu=stand_in)
    logging.disable(logging.WARNING)
    if stand_in:
        rig.install()
        return host, True
    index = host.management.get_torch_device().index
    return host, bool(host.management.is_nvidia() and comfy_aimdo.control.init_devices([index]))


def _describe(args, has_dynamic):
    import comfyui_version
    import torch

    gpu = "a stand-in for a GPU, on the CPU"
    if not args.stand_in:
        properties = torch.cuda.get_device_properties(0)
        gpu = f"{properties.name}, {properties.total_memory / 2**30:.0f} GB"
    print(f"Weightloom on {gpu}; dynamic VRAM {'works' if has_dynamic else 'is NOT available'}")
    print(f"{platform.platform()}, Python {platform.python_version()}, torch {torch.__version__}, ", end="")
    print(f"ComfyUI {comfyui_version.__version__}\n")


def _print_table(host, computes, has_dynamic):
    """Returns the problems."""
    from support.blending import values_that_differ
    from support.gpu_table import run_table

    states = [*STATES[False], *STATES[True] * has_dynamic]
    print("The largest distance from the plain patcher's result: Weightloom's nodes / the stock nodes")
    print("Ours is as large as stock's where a row merges a LoRA into quantised layers, as the stock node does.")
    print(f"{'':32}" + "".join(f"{state:>20}" for state in states[1:]))
    differing = values_that_differ(host.management.get_torch_device())
    problems = [f"a blend in bf16 differs from float32's in {differing} values"] if differing else []
    for compute in computes:
        for group, cells in run_table(host, compute, dynamic=has_dynamic):
            line = f"{group:32}"
            for state in states[1:]:
                ours, stock = (
                    max((cell.error for cell in cells if (cell.state, cell.is_stock) == (state, kind)), default=0)
                    for kind in (False, True)
                )
                line += f"{f'{ours:.1%} / {stock:.1%}':>20}"
            found = [f"{group}, {cell.state}, {cell.row}: {cell.problem}" for cell in cells if cell.problem]
            print(f"{line}  {'FAILED' if found else 'ok'} ({len(cells)} runs)", flush=True)
            problems += found
    return problems + [f"{node} is in no row of the table" for node in host.nodes if node not in host.used]


def _draw(host, path, has_dynamic):
    """Save the miniature's pictures of each stage of the main job, and return the problems."""
    from support.gpu_pictures import FEW, draw_stages
    from support.pictures import save_sheet

    with dynamic_vram(has_dynamic):
        columns, problems = draw_stages(host)
    save_sheet(columns, [subject.prompt for subject in FEW], path)
    print(f"\nLook at {path.resolve()}: solid shapes, then outlines, then outlines on stripes.")
    return problems


def _print_costs(host, blocks, compute, has_dynamic):
    from support import step_cost

    step_cost.write_models(host.base / "models", blocks)
    print(f"\n{step_cost.LORAS} rank-{step_cost.RANK} LoRAs on {blocks} blocks of Anima, ", end="")
    print(f"{step_cost.PIXELS} pixels square, {compute}")
    print(f"{'':32}{'first step':>14}{'later steps':>14}{'on the GPU':>14}")
    for precision in ("keep", "fp8_scaled", "int8"):
        with computing_in(compute), dynamic_vram(has_dynamic):
            for label, cost in step_cost.measure(host, precision, steps=4, rounds=3).items():
                times = f"{cost.first_seconds:>12.3f} s{cost.step_seconds:>12.3f} s"
                print(f"{f'{precision}, {label}':32}{times}{cost.gpu_bytes / 1e9:>11.2f} GB", flush=True)


def main():
    args = _arguments()
    around = ROOT.parent.parent
    if args.comfyui or (around / "comfy/sd.py").is_file():
        os.environ["COMFYUI_PATH"] = str(args.comfyui or around)
    comfyui_path()
    # Windows keeps a model's file until the process ends.
    with tempfile.TemporaryDirectory(prefix="weightloom-gpu-", ignore_cleanup_errors=True) as folder:
        os.environ["WEIGHTLOOM_CACHE"] = folder
        host, has_dynamic = _start(Path(folder), args.stand_in)
        import torch
        from support import gpu_graphs

        _describe(args, has_dynamic)
        has_bf16 = args.stand_in or host.management.should_use_bf16(host.management.get_torch_device())
        computes = args.compute or [name for name in COMPUTE_TYPES if has_bf16 or name != "bf16"]
        gpu_graphs.write_models(host.base / "models")
        with torch.inference_mode():
            problems = _print_table(host, computes, has_dynamic)
            problems += _draw(host, args.picture, has_dynamic)
            print("", *problems, f"{len(problems)} problems" if problems else "No problems", sep="\n", flush=True)
            if args.blocks:
                _print_costs(host, args.blocks, "bf16" if has_bf16 else "fp16", has_dynamic)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
