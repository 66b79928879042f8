"""Start a real ComfyUI on loopback, and run the main job: load, merge, apply a LoRA, compare, save, load again.

It uses the miniature, a tiny trained test model, unless you give files of your own.
"""

from __future__ import annotations

import argparse
import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comfy_server import PromptError, Server, serve
from environment import ROOT, copy_pack, enter
from workflows import axis, example, lora_rows, node

Graph = dict[str, Any]


@dataclass
class Setup:
    """The files, by their names in ComfyUI's lists, and what to draw with them."""

    model: str
    fine_tune: str | None
    encoder: str
    vae: str
    loras: list[str]
    prompts: list[str]
    side: int
    sampler: dict[str, Any]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="your Anima; give --text-encoder and --vae too")
    parser.add_argument("--text-encoder", type=Path, help="your Qwen3-0.6B")
    parser.add_argument("--vae", type=Path, help="your Qwen-Image VAE")
    parser.add_argument("--lora", type=Path, action="append", default=[], help="a LoRA of yours; repeat it for more")
    parser.add_argument("--fine-tune", type=Path, help="a fine-tune of your model, to merge in")
    parser.add_argument("--folder", type=Path, default=ROOT / "demo_output", help="where everything is written")
    parser.add_argument("--stay", action="store_true", help="leave the server running, to explore in a browser")
    args = parser.parse_args()
    needed = [args.model, args.text_encoder, args.vae]
    given = [path for path in [*needed, *args.lora, args.fine_tune] if path]
    if given and not all(needed):
        parser.error("give --model, --text-encoder and --vae together")
    for path in given:
        if not path.exists():
            parser.error(f"{path} does not exist")
    return args


def _miniature(base: Path) -> Setup:
    from support import miniature
    from support.shapes import SIDE

    print("Using the miniature: a tiny test model that draws shapes. It is not Anima.", flush=True)
    miniature.install(base / "models")
    return Setup(
        model=miniature.MODELS["base"],
        fine_tune=miniature.MODELS["striped"],
        encoder=miniature.ENCODER,
        vae=miniature.VAE,
        loras=[miniature.LORA],
        prompts=["a red circle on white", "a yellow triangle on black", "a blue square on white"],
        side=SIDE,
        sampler=miniature.SAMPLER | {"seed": 1},
    )


def _own_files(args: argparse.Namespace, paths_file: Path) -> Setup:
    """Also writes the file that tells ComfyUI where they are."""
    places = [("diffusion_models", args.model), ("text_encoders", args.text_encoder), ("vae", args.vae)]
    places += [("loras", lora) for lora in args.lora]
    if args.fine_tune:
        places.append(("diffusion_models", args.fine_tune))
    sections = {f"demo{index}": {folder: str(path.absolute().parent)} for index, (folder, path) in enumerate(places)}
    paths_file.write_text(json.dumps(sections, ensure_ascii=False), "utf-8")  # JSON is valid YAML
    return Setup(
        model=args.model.name,
        fine_tune=args.fine_tune.name if args.fine_tune else None,
        encoder=args.text_encoder.name,
        vae=args.vae.name,
        loras=[lora.name for lora in args.lora],
        prompts=["masterpiece, best quality, safe, a red fox asleep in fresh snow"],
        side=1024,
        sampler={"seed": 1, "steps": 30, "cfg": 4.0, "sampler_name": "euler", "scheduler": "simple"},
    )


def _run(server: Server, graph: Graph) -> Graph:
    """Run a graph, and return each node's output."""
    try:
        return server.run(graph)
    except PromptError as error:
        raise SystemExit(str(error)) from None


def _print_report(output: Graph) -> None:
    report = output["weightloom"][0]
    print("\n  ".join([report["summary"], *report["warnings"]]), flush=True)


def _building(setup: Setup) -> tuple[Graph, list[Any], list[Any]]:
    """Return the nodes that merge and apply the LoRAs, and the links to their model and their text encoder."""
    graph = {
        "base": node("WeightloomAnimaLoader", model_name=setup.model, precision="keep"),
        "encoder": node("WeightloomQwen3Loader", encoder_name=setup.encoder, precision="keep"),
    }
    model, clip = ["base", 0], ["encoder", 0]
    if setup.fine_tune:
        graph["fine-tune"] = node("WeightloomAnimaLoader", model_name=setup.fine_tune, precision="keep")
        graph["merged"] = node("WeightloomMerge", method="blend", ratio=1.0, model_a=model, model_b=["fine-tune", 0])
        model = ["merged", 0]
    if setup.loras:
        graph["loras"] = node("WeightloomLoras", loras=lora_rows(*setup.loras))
        graph["applied"] = node("WeightloomApplyLoras", model=model, clip=clip, lora_stack=["loras", 0])
        model, clip = ["applied", 0], ["applied", 1]
    return graph, model, clip


def _drawing(setup: Setup, model: list[Any], clip: list[Any]) -> Graph:
    links = {"model": model, "positive": ["prompt", 0], "negative": ["negative", 0], "latent_image": ["latent", 0]}
    return {
        "vae": node("WeightloomVAELoader", vae_name=setup.vae),
        "latent": node("EmptyLatentImage", width=setup.side, height=setup.side, batch_size=1),
        "prompt": node("CLIPTextEncode", clip=clip, text=setup.prompts[0]),
        "negative": node("CLIPTextEncode", clip=clip, text="worst quality, low quality, blurry"),
        "sampler": node("KSampler", denoise=1.0, **links, **setup.sampler),
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["vae", 0]),
    }


def _compare(server: Server, graph: Graph, name: str, x: str, y: str) -> None:
    """Leave a labelled grid under this name, and its cells one by one in the output folder."""
    comparing = {
        "compare": node("WeightloomCompare", image=["decode", 0], x=x, y=y),
        "cells": node("SaveImage", images=["compare", 1], filename_prefix=name),
    }
    output = _run(server, graph | comparing)["compare"]
    _print_report(output)
    (grid,) = output["images"]
    kept = shutil.copy(server.base / "temp" / grid["subfolder"] / grid["filename"], server.base / f"{name}.png")
    print(f"Pictures: {kept}", flush=True)


def _run_main_job(server: Server, setup: Setup) -> None:
    graph, model, clip = _building(setup)
    ratios = axis("merged", "ratio", [0, 0.25, 0.5, 0.75, 1]) if setup.fine_tune else ""
    strengths = axis("loras", "loras", [0, 1], row=0, field="strength") if setup.loras else ""
    if ratios or strengths:
        _compare(server, graph | _drawing(setup, model, clip), "merges", ratios, strengths)

    save = node("WeightloomSaveModel", model=model, filename_prefix="demo", precision="fp8_scaled", layout="native")
    output = _run(server, graph | {"save": save})["save"]
    _print_report(output)
    saved = server.base / "output" / output["weightloom"][0]["notes"][0].partition(": ")[2]
    print(f"Model: {saved}")

    graph["saved"] = node("WeightloomAnimaLoader", model_name=saved.name, precision="keep")
    prompts = axis("prompt", "text", setup.prompts)
    files = axis("saved", "model_name", [setup.model, saved.name])
    _compare(server, graph | _drawing(setup, ["saved", 0], clip), "saved", prompts, files)


def _stay(server: Server, setup: Setup) -> None:
    """Leave the Anima template, set to these files, among the user's workflows, and wait."""
    changes = setup.sampler | {"model_name": setup.model, "encoder_name": setup.encoder, "vae_name": setup.vae}
    changes |= {"loras": lora_rows(*setup.loras), "Prompt.text": setup.prompts[0]}
    changes |= {"width": setup.side, "height": setup.side, "WeightloomSaveModel.precision": "fp8_scaled"}
    workflow = example("Anima with LoRAs", server.request("/object_info"), changes)
    folder = server.base / "user/default/workflows"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "Weightloom demo.json").write_text(json.dumps(workflow), "utf-8")
    print(f"Open {server.url} and choose 'Weightloom demo' under Workflows. Ctrl+C stops it.", flush=True)
    with suppress(KeyboardInterrupt):
        server.process.wait()


def main() -> None:
    args = _arguments()
    enter(tools=False)
    import torch

    base, has_gpu, options = args.folder.resolve(), torch.cuda.is_available(), []
    copy_pack(base / "custom_nodes" / "weightloom")
    if args.model:
        setup = _own_files(args, base / "demo_model_paths.yaml")
        options = ["--extra-model-paths-config", str(base / "demo_model_paths.yaml")]
        if not has_gpu:
            print("This torch has no GPU, so sampling real models will be very slow.", flush=True)
    else:
        setup = _miniature(base)
    print("Starting ComfyUI", flush=True)
    with serve(base, cpu=not has_gpu, options=options) as server:
        _run_main_job(server, setup)
        if args.stay:
            _stay(server, setup)


if __name__ == "__main__":
    main()
