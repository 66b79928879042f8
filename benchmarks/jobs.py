"""One benchmark job in a process of its own. The last line printed is JSON about the part that counts."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from environment import ROOT, comfyui_path, import_pack

BASE = Path(sys.argv[1])
MODELS = BASE / "models/diffusion_models"
RESULT: dict[str, float] = {}


@contextmanager
def measured():
    """The time of a stretch, and how far the resident memory rises above where it began."""
    import psutil

    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    yield
    RESULT["part_seconds"] = time.perf_counter() - start
    done.set()
    RESULT["rise"] = max(*samples, process.memory_info().rss) - samples[0]


def start_host():
    sys.path.insert(0, str(comfyui_path()))
    from comfy.cli_args import args

    args.cpu, args.base_directory = True, str(BASE)
    import torch

    import nodes

    torch.set_grad_enabled(False)
    return nodes


def our_nodes():
    start_host()
    import_pack()
    from weightloom.nodes.extension import NODES

    by_id = {node.ID.removeprefix("Weightloom"): node for node in NODES}
    return lambda node, **inputs: next(iter(by_id[node].execute(**inputs).args), None)


def copy(name: str) -> None:
    target = shutil.copyfile(MODELS / name, BASE / "output/copy")
    with open(target, "r+b") as file:
        os.fsync(file.fileno())


def stock_convert(weight_dtype: str) -> None:
    nodes = start_host()
    from comfy_extras.nodes_model_merging import ModelSave

    (model,) = nodes.UNETLoader().load_unet("anima.safetensors", weight_dtype)
    (model,) = nodes.LoraLoaderModelOnly().load_lora_model_only(model, "anima_0.safetensors", 1.0)
    assert len(model.patches) == 280
    ModelSave().save(model, "stock")


def stock_extract() -> None:
    """The stock LoraSave's own function, on the matrices of one block. The whole node would take an hour."""
    start_host()
    from comfy_extras.nodes_lora_extract import extract_lora
    from safetensors import safe_open

    with (
        safe_open(MODELS / "anima_b.safetensors", "pt") as tuned,
        safe_open(MODELS / "anima.safetensors", "pt") as base,
    ):
        names = [name for name in list(base.keys()) if name.startswith("net.blocks.0.") and "norm" not in name]
        with measured():
            for name in names:
                extract_lora(tuned.get_tensor(name).float() - base.get_tensor(name).float(), 32)


def encoders() -> None:
    """Q4_K on 34 million weights: ggml with a thread for each core, then ours."""
    from concurrent.futures import ThreadPoolExecutor

    import torch
    from ggml_oracle import ggml_encoded

    import_pack()
    from weightloom.loaders.quant.ggml_encoders import q4_k

    chunks = (torch.randn(16384, 2048) / 50).split(512)
    start = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda chunk: ggml_encoded(chunk, "q4_k"), chunks))
    RESULT["part_seconds"], start = time.perf_counter() - start, time.perf_counter()
    for chunk in chunks:
        q4_k(chunk)
    RESULT["result"] = time.perf_counter() - start


def mergekit(base: str, *models: str) -> None:
    sys.path.insert(0, str(BASE / "peer"))
    from mergekit.scripts.merge_raw_pytorch import main

    config = {"merge_method": "ties", "base_model": base, "models": [{"model": model} for model in models]}
    config |= {"parameters": {"density": 0.5, "weight": 1}, "dtype": "float32", "out_dtype": "bfloat16"}
    (BASE / "output/ties.yml").write_text(json.dumps(config))
    main([str(BASE / "output/ties.yml"), str(BASE / "output/mergekit")], standalone_mode=False)


def sd_mecha(base: str, *models: str) -> None:
    sys.path.insert(0, str(BASE / "peer"))
    import sd_mecha
    import torch

    # Its add_difference_ties does just this, but fails on a comparison of its own.
    start = sd_mecha.model(base)
    recipe = start + sd_mecha.ties_sum(*(sd_mecha.model(path) - start for path in models), k=0.5)
    types = {"merge_dtype": torch.float32, "output_dtype": torch.bfloat16}
    sd_mecha.merge(recipe, output=BASE / "output/out.safetensors", merge_device="cpu", **types)


def stock_load() -> None:
    nodes = start_host()
    with measured():
        nodes.UNETLoader().load_unet("anima.safetensors", "default")


def load(precision: str) -> None:
    run = our_nodes()
    with measured():
        model = run("AnimaLoader", model_name="anima.safetensors", precision=precision)
    RESULT["result"] = sum(tensor.nbytes for tensor in model.model.state_dict().values())


def whole_graph() -> None:
    """Load with a LoRA as FP8, run the denoiser once, save."""
    run = our_nodes()
    import comfy.model_management
    import torch

    with measured():
        stack = run("LoraStack", lora_name="anima_0.safetensors", strength_model=1.0, strength_clip=1.0)
        model = run("AnimaLoader", model_name="anima.safetensors", precision="fp8_scaled", lora_stack=stack)
        comfy.model_management.load_models_gpu([model])
        inputs = {"c_crossattn": torch.randn(1, 8, 1024), "t5xxl_ids": torch.tensor([[5, 1]])}
        assert model.model.apply_model(torch.randn(1, 16, 1, 8, 8), torch.tensor([0.5]), **inputs).isfinite().all()
        run("SaveModel", model=model, filename_prefix="graph", precision="keep", layout="native")


def merge_and_save() -> None:
    run = our_nodes()
    a, b = (
        run("ZImageLoader", model_name=f"{name}.safetensors", precision="fp8_scaled")
        for name in ("z_image", "z_image_b")
    )
    with measured():
        merged = run("Merge", model_a=a, model_b=b, method="blend", ratio=0.5)
        run("SaveModel", model=merged, filename_prefix="merged", precision="keep", layout="native")


def steps(compute: str) -> None:
    import_pack()
    import step_cost
    import torch
    from card_states import computing_in
    from in_process import Host

    host = Host(BASE)
    step_cost.write_models(BASE / "models", 2)
    with torch.inference_mode(), computing_in(compute):
        for precision in ("fp8_scaled", "int8"):
            for label, cost in step_cost.measure(host, precision, steps=4, rounds=3).items():
                RESULT[f"{precision}, {label}"] = cost.step_seconds


def load_into(precision: str) -> None:
    from accelerate import init_empty_weights
    from diffusers import ZImageTransformer2DModel

    fill = import_pack().load_into
    with init_empty_weights():
        module = ZImageTransformer2DModel()
    with measured():
        fill(module, MODELS / "z_image.safetensors", precision=precision)
    RESULT["result"] = sum(tensor.nbytes for tensor in module.state_dict().values())


def register() -> None:
    nodes = start_host()
    import server

    loop = asyncio.new_event_loop()
    server.PromptServer(loop)
    loop.run_until_complete(nodes.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False))
    with measured():
        assert loop.run_until_complete(nodes.load_custom_node(str(ROOT)))


if __name__ == "__main__":
    globals()[sys.argv[2]](*sys.argv[3:])
    print("\n" + json.dumps(RESULT))
