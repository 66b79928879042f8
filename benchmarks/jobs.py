"""One benchmark job in a process of its own. The last line printed is JSON about the part that counts."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import statistics
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from environment import ROOT, comfyui_path, import_pack

BASE = Path(sys.argv[1])
MODELS = BASE / "models/diffusion_models"
RESULT: dict[str, object] = {}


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
    import server  # noqa: F401 - a running ComfyUI has it, and our nodes look at its queue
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
    from comfy.cli_args import args
    from comfy_extras.nodes_model_merging import ModelSave

    args.bf16_unet = weight_dtype == "default"  # on a CPU it would otherwise hold and save float32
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
    from support.ggml_oracle import ggml_encoded

    import_pack()
    from weightloom.loaders.quant.ggml_encoders import q4_k

    chunks = (torch.randn(16384, 2048) / 50).split(128)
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


def gpu_host(*, dynamic: bool):
    """The real host, computing in bf16 as on a GPU; with `dynamic`, under the tests' stand-in for one."""
    if dynamic:
        from support import dynamic_vram as rig
    import_pack()
    import torch
    from support import shortcuts
    from support.gpu_states import computing_in, dynamic_vram
    from support.in_process import Host

    host, settings = Host(BASE), ExitStack()
    import server  # noqa: F401 - as above

    if dynamic:
        rig.install()
    shortcuts.sum_in_float32()  # as a GPU does; most CPUs are so slow in bf16 that the step would hide all else
    for setting in (torch.inference_mode(), computing_in("bf16"), dynamic_vram(dynamic)):
        settings.enter_context(setting)
    return host, settings


def dynamic_load(who: str) -> None:
    """The host only maps the file here. Both then read it at the first step."""
    host, settings = gpu_host(dynamic=True)
    with settings, measured():
        model = host.stock_model("anima.safetensors") if who == "stock" else host.model("anima.safetensors")
    assert model.is_dynamic()


def strengths(patcher: str, precision: str) -> None:
    """The last of five LoRAs gets a new strength, which is stock's best case: only that node runs again."""
    host, settings = gpu_host(dynamic=patcher == "dynamic")
    from support import step_cost

    import nodes

    step_cost.write_models(BASE / "models", 4)
    *others, last = (f"wide_{seed}.safetensors" for seed in range(step_cost.LORAS))
    with settings:
        base = four = host.model("wide.safetensors", precision)
        stack, node = None, nodes.LoraLoaderModelOnly()  # which keeps its file, as it does in a workflow
        for name in others:
            stack = host.stack(name, 0.7, lora_stack=stack)
            four = host.stock("LoraLoaderModelOnly", model=four, lora_name=name, strength_model=0.7)
        ways = {
            "result": lambda strength: node.load_lora_model_only(four, last, strength),
            "part_seconds": lambda strength: host.ours(
                "ApplyLoras", model=base, lora_stack=host.stack(last, strength, lora_stack=stack)
            ),
        }
        ways["range_seconds"] = lambda end: host.ours(
            "ApplyLoras", model=base, lora_stack=host.stack(last, 0.7, end=end, lora_stack=stack)
        )
        for key, way in ways.items():
            seconds = []
            for strength in (0.1, 0.2, 0.3, 0.4):
                start = time.perf_counter()
                host.sample(model := way(strength)[0], steps=1, size=32)
                seconds.append(time.perf_counter() - start)
            RESULT[key] = statistics.median(seconds[1:])
            host.management.unload_all_models()
            del model


def tries(what: str, name: str) -> None:
    """Four runs under dynamic VRAM, each with a new value and sampled for one step; or Compare with six cells."""
    host, settings = gpu_host(dynamic=True)
    from executor import Executor
    from support.gpu_states import STREAMED, held
    from support.prompts import loader, node, stack

    family = "z_image" if "z_image" in name else "anima"
    base = {"a": loader(family, f"{name}.safetensors"), "b": loader(family, f"{name}_b.safetensors")}
    base["picture"] = node("OneStep", model=["model", 0])

    def graph(value: float) -> dict:
        if what == "stock":
            return {"model": node("ModelMergeSimple", model1=["a", 0], model2=["b", 0], ratio=value)}
        if what == "loader":
            lora = stack(f"{name}_0")
            lora["inputs"]["strength_model"] = value
            return {"stack": lora, "model": loader(family, f"{name}.safetensors", lora_stack=["stack", 0])}
        return {"model": node("WeightloomMerge", model_a=["a", 0], model_b=["b", 0], method="blend", ratio=value)}

    with settings, held(STREAMED):  # so that the stand-in's "VRAM" is never written to, and takes no RAM
        executor = Executor(host)
        executor.run(base | {"picture": node("OneStep", model=["a", 0])}, "picture")  # what any sampling takes
        host.management.unload_all_models()
        before = executor.private_bytes()
        seconds = []
        if what == "cells":
            axis = json.dumps({"node": "model", "input": "ratio", "values": [0.1, 0.2, 0.3, 0.4, 0.6, 0.7]})
            compare = node("WeightloomCompare", image=["picture", 0], x=axis, y="")
            with measured():
                executor.run(base | graph(0.5) | {"compare": compare}, "compare")
        else:
            for value in (0.2, 0.3, 0.4, 0.6):
                start = time.perf_counter()
                executor.run(base | graph(value), "picture")
                seconds.append(time.perf_counter() - start)
            RESULT["part_seconds"] = statistics.median(seconds[1:])
        RESULT["result"] = (max(executor.held_bytes[1:]) - before) / (MODELS / f"{name}.safetensors").stat().st_size


def doras(count: str) -> None:
    """On one block of the real width."""
    weightloom = import_pack()
    import torch
    from support.random_models import BY_NAME, main_layers, random_lora, random_model, write

    sizes = {**BY_NAME["anima"].published[0], "depth": 1, "adapter_depth": 1}
    layers = main_layers("anima", **sizes)
    lora = {}
    for name, shape in layers.items():
        module = name.removesuffix("weight")
        lora |= {module + key.partition(".")[2]: tensor for key, tensor in random_lora({"": shape}, rank=32).items()}
        lora[module + "dora_scale"] = torch.ones(1, shape[1])
    model = write(BASE / "output/block.safetensors", random_model("anima", **sizes))
    loras = [(write(BASE / "output/dora.safetensors", lora), 0.5)] * int(count)
    with measured():
        weightloom.convert(model, BASE / "output/out.safetensors", loras=loras, device="cpu")


def merge_and_save() -> None:
    run = our_nodes()
    a, b = (
        run("ZImageLoader", model_name=f"{name}.safetensors", precision="fp8_scaled")
        for name in ("z_image", "z_image_b")
    )
    with measured():
        merged = run("Merge", model_a=a, model_b=b, method="blend", ratio=0.5)
        run("SaveModel", model=merged, filename_prefix="merged", precision="keep", layout="native")


def steps(measure: str) -> None:
    """With torch's own kernels: the tests' shortcuts would slow the plain step, and so hide what a LoRA costs."""
    import_pack()
    import torch
    from support import step_cost
    from support.gpu_states import computing_in
    from support.in_process import Host

    host = Host(BASE)
    step_cost.write_models(BASE / "models", 2)
    compute = "bf16" if torch.cpu._is_avx512_bf16_supported() else "float32"  # or it would time an emulation
    with torch.inference_mode(), computing_in(compute):
        for precision in ("keep", "fp8_scaled", "int8"):
            for label, cost in getattr(step_cost, measure)(host, precision, steps=3, rounds=5, most_rounds=30).items():
                RESULT[f"{precision} in {compute}, {label}"] = vars(cost)


def region_ram(who: str, precision: str) -> None:
    """Under dynamic VRAM: the rise in RAM over two steps, and the time from a new mask and strength to a step."""
    host, settings = gpu_host(dynamic=True)
    from support import step_cost
    from support.regions import Scene

    step_cost.write_models(BASE / "models", 4)
    with settings:
        scene = Scene(host, host.model("wide.safetensors", precision), 32, steps=1, cfg=1.0)

        def graph(strength: float, left: str):
            rows = [{"name": f"wide_{seed}.safetensors", "strength": strength} for seed in range(step_cost.LORAS)]
            if who == "hooks":
                return scene.with_hooks({left: rows[:3], "right half": rows[3:]})
            if who == "none":
                return scene.plain
            return scene.region(scene.region(scene.plain, left, *rows[:3]), "right half", *rows[3:])

        with measured():
            scene.sample(graph(0.7, "left half"), steps=2)
        start = time.perf_counter()
        scene.sample(graph(0.6, "left third"))
        RESULT["result"] = time.perf_counter() - start


def load_into(precision: str) -> None:
    from accelerate import init_empty_weights
    from diffusers import ZImageTransformer2DModel

    fill = import_pack().load_into
    with init_empty_weights():
        module = ZImageTransformer2DModel()
    with measured():
        fill(module, MODELS / "z_image.safetensors", precision=precision)
    RESULT["result"] = sum(tensor.nbytes for tensor in module.state_dict().values())


def overlap() -> None:
    """What Apply LoRAs does to compare twenty rank-32 LoRAs. Each shares more with the first than the one before."""
    start_host()
    sys.path.insert(0, str(ROOT / "tests"))
    import torch
    from support.random_models import main_layers, random_lora, write

    weightloom = import_pack()
    from weightloom.loaders.core.report import Report
    from weightloom.loaders.host.lora.stack_report import report_on_stack
    from weightloom.loaders.host.patcher.patches import LoraChange
    from weightloom.loaders.lora.apply import target_of
    from weightloom.loaders.lora.maths import read_factors
    from weightloom.loaders.lora.overlap import Imprint, grids_for
    from weightloom.loaders.lora.plan import plan_loras

    model = weightloom.open_checkpoint(MODELS / "anima.safetensors")
    layers, target = main_layers("anima", **model.sizes), target_of(model)
    first, loras = random_lora(layers, rank=32), []
    for number in range(20):
        own = random_lora(layers, rank=32, seed=number)
        mixed = {name: one.lerp(first[name], number / 30) for name, one in own.items()}
        loras.append(weightloom.Lora(write(BASE / f"output/{number}.safetensors", mixed)))
    plans = plan_loras(loras, target, Report())
    factors = [[(update, read_factors(update)) for update in plan.updates] for plan in plans]
    patcher = SimpleNamespace(model=torch.nn.Module(), patches={}, attachments={})  # a model with no LoRAs yet

    start = time.perf_counter()
    imprints = [Imprint(of_lora, 1.0, grids_for(target.shapes)) for of_lora in factors]
    changes = [
        LoraChange(plan, update, tensors, imprint=imprint)
        for plan, of_lora, imprint in zip(plans, factors, imprints, strict=True)
        for update, tensors in of_lora
    ]
    report_on_stack(patcher, target, changes, Report())
    again = time.perf_counter()
    report_on_stack(patcher, target, changes, Report())
    RESULT.update(part_seconds=again - start, range_seconds=time.perf_counter() - again)

    def product(one: int, other: int) -> float:
        pairs = ((a, b) for (_, a), (_, b) in zip(factors[one], factors[other], strict=True))
        grams = ((a["up"].float().T @ b["up"].float()) * (a["down"].float() @ b["down"].float().T) for a, b in pairs)
        return float(sum(gram.sum() for gram in grams))

    exact = {number: product(0, number) / (product(0, 0) * product(number, number)) ** 0.5 for number in range(1, 20)}
    RESULT["result"] = max(abs(imprints[0].overlap_with(imprints[number]) - value) for number, value in exact.items())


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
    print("\n" + json.dumps(RESULT, sort_keys=True))
