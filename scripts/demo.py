"""Start a real ComfyUI on loopback, and draw each stage of the main job: load, apply a LoRA, merge, save, load again.

It uses the miniature, a tiny trained test model, unless you give files of your own.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comfy_server import PromptError, Server, serve
from environment import ROOT, copy_pack, enter
from workflows import example, lora_rows, node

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
        sampler={"seed": 1, "steps": 30, "cfg": 4.0, "sampler_name": "er_sde", "scheduler": "simple"},
    )


def _run(server: Server, graph: Graph, shown: set[str]) -> Graph:
    """Run a graph, print the reports that are not in `shown` yet, and return each node's output."""
    try:
        outputs = server.run(graph)
    except PromptError as error:
        raise SystemExit(str(error)) from None
    for output in outputs.values():
        for report in output.get("weightloom", []):
            text = "\n  ".join([report["summary"], *report["warnings"]])
            if text not in shown:
                shown.add(text)
                print(text, flush=True)
    return outputs


def _stages(server: Server, setup: Setup, shown: set[str]) -> Iterator[tuple[str, Graph, list[Any], list[Any]]]:
    """Yields each stage's label, its graph, and the links to its model and its text encoder."""
    graph = {
        "base": node("WeightloomAnimaLoader", model_name=setup.model, precision="keep"),
        "encoder": node("WeightloomQwen3Loader", encoder_name=setup.encoder, precision="keep"),
    }
    model, clip = ["base", 0], ["encoder", 0]
    yield "The model", graph, model, clip

    if setup.loras:
        graph["loras"] = node("WeightloomLoras", loras=lora_rows(*setup.loras))
        graph["applied"] = node("WeightloomApplyLoras", model=model, clip=clip, lora_stack=["loras", 0])
        model, clip = ["applied", 0], ["applied", 1]
        yield "With the LoRA", graph, model, clip

    if setup.fine_tune:
        graph["fine-tune"] = node("WeightloomAnimaLoader", model_name=setup.fine_tune, precision="keep")
        models = {"model_a": model, "model_b": ["fine-tune", 0], "model_c": ["base", 0]}
        graph["merged"] = node("WeightloomMerge", method="add_difference", ratio=1.0, **models)
        model = ["merged", 0]
        yield "Merged with\nthe fine-tune", graph, model, clip

    save = node("WeightloomSaveModel", model=model, filename_prefix="demo", precision="fp8_scaled", layout="native")
    _run(server, graph | {"save": save}, shown)
    saved = max((server.base / "output/diffusion_models").glob("demo_*.safetensors"))
    print(f"Model: {saved}")
    graph["saved"] = node("WeightloomAnimaLoader", model_name=saved.name, precision="keep")
    yield "Saved as FP8,\nand loaded again", graph, ["saved", 0], clip


def _drawing(setup: Setup, label: str, model: list[Any], clip: list[Any]) -> Graph:
    """The nodes that draw every prompt. The one that saves a prompt's picture has the prompt for its id."""
    graph = {
        "vae": node("WeightloomVAELoader", vae_name=setup.vae),
        "latent": node("EmptyLatentImage", width=setup.side, height=setup.side, batch_size=1),
        "negative": node("CLIPTextEncode", clip=clip, text="worst quality, low quality, blurry"),
    }
    for index, prompt in enumerate(setup.prompts):
        text, sampler, decode = (f"{part} {index}" for part in ("text", "sampler", "decode"))
        links = {"model": model, "positive": [text, 0], "negative": ["negative", 0], "latent_image": ["latent", 0]}
        graph[text] = node("CLIPTextEncode", clip=clip, text=prompt)
        graph[sampler] = node("KSampler", denoise=1.0, **links, **setup.sampler)
        graph[decode] = node("VAEDecode", samples=[sampler, 0], vae=["vae", 0])
        graph[prompt] = node("SaveImage", images=[decode, 0], filename_prefix=f"{label} - {prompt}")
    return graph


def _draw_stages(server: Server, setup: Setup) -> None:
    import torch
    from support.pictures import read_picture, save_sheet

    columns, shown = {}, set[str]()
    for number, (label, graph, model, clip) in enumerate(_stages(server, setup, shown), 1):
        outputs = _run(server, graph | _drawing(setup, f"{number} {' '.join(label.split())}", model, clip), shown)
        files = [server.base / "output" / outputs[prompt]["images"][0]["filename"] for prompt in setup.prompts]
        columns[f"{number}. {label}"] = torch.stack([read_picture(file) for file in files])
    save_sheet(columns, setup.prompts, server.base / "stages.png", side=max(160, setup.side // 2))
    print(f"Pictures: {server.base / 'stages.png'}, and one by one in {server.base / 'output'}")


def _stay(server: Server, setup: Setup) -> None:
    """Leave the Anima template, set to these files, among the user's workflows, and wait."""
    changes = setup.sampler | {"model_name": setup.model, "encoder_name": setup.encoder, "vae_name": setup.vae}
    changes |= {"loras": lora_rows(*setup.loras), "string_a": setup.prompts[0]}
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
        _draw_stages(server, setup)
        if args.stay:
            _stay(server, setup)


if __name__ == "__main__":
    main()
