"""Start a real ComfyUI on loopback and run the Anima example. Leaves a picture and a merged FP8 model."""

from __future__ import annotations

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from comfy_server import PromptError, serve
from environment import ROOT, copy_pack, enter
from workflows import as_prompt, example, lora_rows

EXAMPLE = "Anima with LoRAs"
# Each option, the folder that ComfyUI looks in for it, and the input that it sets.
FILES = {
    "model": ("diffusion_models", "model_name"),
    "text_encoder": ("text_encoders", "encoder_name"),
    "vae": ("vae", "vae_name"),
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="your Anima; give --text-encoder and --vae too")
    parser.add_argument("--text-encoder", type=Path, help="your Qwen3-0.6B")
    parser.add_argument("--vae", type=Path, help="your Qwen-Image VAE")
    parser.add_argument("--lora", type=Path, action="append", default=[], help="a LoRA of yours; repeat it for more")
    parser.add_argument("--folder", type=Path, default=ROOT / "demo_output", help="where everything is written")
    parser.add_argument("--stay", action="store_true", help="leave the server running, to explore in a browser")
    args = parser.parse_args()
    own = [getattr(args, option) for option in FILES]
    if (any(own) or args.lora) and not all(own):
        parser.error("give --model, --text-encoder and --vae together")
    if missing := [path for path in [*own, *args.lora] if path and not path.exists()]:
        parser.error(f"{missing[0]} does not exist")
    return args


def _use_random_models(args: argparse.Namespace) -> None:
    from random_models import STOCK_ANIMA, main_layers, random_lora, random_model, write

    folder = args.folder / "models"
    args.model = write(
        folder / "diffusion_models/random_anima.safetensors", random_model("anima", **STOCK_ANIMA), "net."
    )
    args.text_encoder = write(folder / "text_encoders/random_qwen3.safetensors", random_model("qwen3"), "model.")
    args.vae = write(folder / "vae/random_vae.safetensors", random_model("wan2.1_vae"))
    for seed in (1, 2):
        lora = random_lora(main_layers("anima", **STOCK_ANIMA), seed=seed) | random_lora(
            main_layers("qwen3"), "lora_te"
        )
        args.lora.append(write(folder / f"loras/random_lora_{seed}.safetensors", lora))


def _point_at_models(args: argparse.Namespace, paths_file: Path) -> dict[str, Any]:
    """Tell ComfyUI where the files are, and give the example's inputs for them."""
    chosen = [(*FILES[option], getattr(args, option)) for option in FILES]
    places = [*((folder, path) for folder, _, path in chosen), *(("loras", lora) for lora in args.lora)]
    sections = {f"demo{index}": {folder: str(path.absolute().parent)} for index, (folder, path) in enumerate(places)}
    paths_file.write_text(json.dumps(sections, ensure_ascii=False), "utf-8")  # JSON is valid YAML
    return {"loras": lora_rows(*(lora.name for lora in args.lora))} | {name: path.name for _, name, path in chosen}


def main() -> None:
    args = _arguments()
    enter(tools=False)
    import torch

    base = args.folder = args.folder.resolve()
    copy_pack(base / "custom_nodes" / "weightloom")
    changes: dict[str, Any] = {"WeightloomSaveModel.precision": "fp8_scaled"}
    if not args.model:
        print("No models were given, so small random-weight ones are used. The picture will be noise.", flush=True)
        _use_random_models(args)
        changes |= {"width": 256, "height": 256, "steps": 4}
    elif not torch.cuda.is_available():
        print("This torch has no GPU, so sampling real models will be very slow.", flush=True)
    changes |= _point_at_models(args, paths_file := base / "demo_model_paths.yaml")
    print("Starting ComfyUI", flush=True)
    with serve(
        base, cpu=not torch.cuda.is_available(), options=["--extra-model-paths-config", str(paths_file)]
    ) as server:
        schemas = server.request("/object_info")
        workflow = example(EXAMPLE, schemas, changes)
        try:
            outputs = server.run(as_prompt(workflow, schemas), workflow)
        except PromptError as error:
            raise SystemExit(str(error)) from None
        for output in outputs.values():
            for report in output.get("weightloom", []):
                print("\n  ".join([report["summary"], *report["warnings"]]))
            for image in output.get("images", []):
                print(f"Picture: {base / 'output' / image['subfolder'] / image['filename']}")
        print(f"Model: {max((base / 'output/diffusion_models').glob('*.safetensors'))}")
        if args.stay:
            (base / "user/default/workflows").mkdir(parents=True, exist_ok=True)
            (base / "user/default/workflows/Weightloom demo.json").write_text(json.dumps(workflow), "utf-8")
            print(f"Open {server.url} and choose 'Weightloom demo' under Workflows. Ctrl+C stops it.", flush=True)
            with suppress(KeyboardInterrupt):
                server.process.wait()


if __name__ == "__main__":
    main()
