"""The cases of test_gpu_table.py. Importing this installs the stand-in for a GPU, so it needs a process of its own."""

from support import dynamic_vram as rig  # isort: skip  (before torch, as in ComfyUI's main.py)

import gc
import logging
import os
import tempfile
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load

from support import shortcuts
from support.files import relative_error
from support.gpu_graphs import GROUPS, SIZES, write_models
from support.gpu_states import PARTLY_UNLOADED, STATES, computing_in, dynamic_vram, held
from support.gpu_table import digest_and_delete, run_group
from support.in_process import Host
from support.loras import apply, everywhere
from support.other_models import OTHERS, know_small_models, load_checkpoint, published
from support.random_models import random_lora


@cache
def _host():
    base = Path(tempfile.mkdtemp(dir=Path(os.environ["WEIGHTLOOM_CACHE"]).parent))
    (base / "custom_nodes").mkdir()
    host = Host(base)
    logging.disable(logging.WARNING)
    rig.install()
    shortcuts.install()
    write_models(base / "models")
    return host


@cache
@torch.inference_mode()
def cells(group, compute):
    """Run one of GROUPS, by its position."""
    return run_group(_host(), *GROUPS[group], compute)


@torch.inference_mode()
def types_computed_in(compute):
    host = _host()
    with computing_in(compute):
        models = [host.model(f"{family}.safetensors") for family in ("anima", "z_image")]
        models.append(host.stock_model("flux.safetensors"))
    return {model.model.get_dtype_inference() for model in models}


def unused_nodes():
    for group in range(len(GROUPS)):
        cells(group, "float32")
    return sorted(_host().nodes.keys() - _host().used - {"Compare"})  # which needs a server; it has the rig's


@torch.inference_mode()
def sdxl_saved_and_extracted(dynamic):
    """The usual SDXL job, after sampling. It gives the digests of the checkpoint and the LoRA, and the warnings."""
    host = _host()
    with pytest.MonkeyPatch.context() as monkeypatch, computing_in("bf16"), dynamic_vram(dynamic):
        know_small_models(monkeypatch)
        base = host.base / "models/checkpoints" / host.put("checkpoints", f"sdxl_{dynamic}", published("sdxl"))
        model, clip, vae = load_checkpoint(base)
        assert model.is_dynamic() == clip.patcher.is_dynamic() == dynamic
        lora = random_lora({"input_blocks.1.1.transformer_blocks.0.attn1.to_q": (64, 64)})
        for wrapper, width in (("lora_te1", 32), ("lora_te2", 64)):
            lora |= random_lora({"text_model.encoder.layers.0.mlp.fc1": (64, width)}, wrapper)
        stack = host.stack(host.put("loras", f"sdxl_{dynamic}", lora))
        tuned, tuned_clip = host.ours("ApplyLoras", model=model, clip=clip, lora_stack=stack)
        assert host.encode(tuned_clip)[0].isfinite().all()
        assert host.sample(tuned, foreign=OTHERS["sdxl"]).isfinite().all()

        results = [digest_and_delete(host.save("SaveCheckpoint", model=tuned, clip=tuned_clip, vae=vae)[0])]
        warnings = host.report["warnings"]
        pairs = {"model": tuned, "base_model": model, "clip": tuned_clip, "base_clip": clip}
        results.append(digest_and_delete(host.save("ExtractLora", rank=4, **pairs)[0]))
        return results, warnings + host.report["warnings"]


@torch.inference_mode()
def first_steps_on_int8(state):
    """Sample one step with a plain LoRA: alone, beside adapters outside their range, and beside them inside it."""
    host = _host()
    with computing_in("bf16"), dynamic_vram(state in STATES[True]), held(state):
        model, plain = host.model("z_image.safetensors", "int8"), host.stack("z_image.safetensors")
        idle = host.stack("z_image_mixed.safetensors", start=0.9, lora_stack=plain)
        acting = host.stack("z_image_mixed.safetensors", end=0.9, lora_stack=plain)
        models = [host.ours("ApplyLoras", model=model, lora_stack=stack)[0] for stack in (plain, idle, acting)]
        return [host.sample(one, steps=1, size=32).tolist() for one in models]


def names_of_unloaded_models(dynamic):
    """The names that the host accepts in a LoRA, for each other model's file."""
    from weightloom import convert, open_checkpoint
    from weightloom.loaders.host.lora.spellings import spellings_for_file

    host, names = _host(), {}
    with pytest.MonkeyPatch.context() as monkeypatch, dynamic_vram(dynamic):
        know_small_models(monkeypatch)
        for kind in OTHERS:
            path = host.base / "models/checkpoints" / host.put("checkpoints", f"names_{kind}", published(kind))
            names[kind] = sorted(spellings_for_file(open_checkpoint(path)))
        flux = path.with_name("names_flux.safetensors")
        convert(flux, flux.with_stem("names_int8"), precision="int8", force=True)
        names["flux as int8"] = sorted(spellings_for_file(open_checkpoint(flux.with_stem("names_int8"))))
    return names


@torch.inference_mode()
def blend_from_maps():
    """How many weights are read from their files while a merge is computed, and whether its file equals it."""
    from weightloom.loaders.files.stored import FileWeight

    host, read = _host(), FileWeight.raw
    with computing_in("bf16"), dynamic_vram(True):
        a, b = (host.model(f"{name}.safetensors") for name in ("z_image", "z_image_b"))
        merged = host.ours("Merge", model_a=a, model_b=b, method="blend", ratio=0.3)
        with patch.object(FileWeight, "raw", autospec=True, side_effect=read) as raw:
            live = {name: weight.clone() for name, weight in merged.model.diffusion_model.named_parameters()}
        host.sample(merged, size=32)
        saved = load(host.save(model=merged)[0].read_bytes())
    return raw.call_count, all(torch.equal(saved[name], weight) for name, weight in live.items())


@torch.inference_mode()
def ram_counted_and_given_back(dynamic, option):
    """After a run: the bytes of pins, those that count as free RAM, and those that the host frees when asked."""
    from weightloom.loaders.host.loading import ram

    host = _host()
    with computing_in("bf16"), dynamic_vram(dynamic), held(STATES[dynamic][1]), pytest.MonkeyPatch.context() as changed:
        model = host.model("z_image.safetensors")
        host.sample(model, size=32)
        host.management.reset_cast_buffers()  # as after each node
        pinned = host.management.TOTAL_PINNED_MEMORY
        if option:
            changed.setattr(f"comfy.cli_args.args.{option}", True)
        changed.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=0, total=16 << 30))
        counted, models = ram.free_ram(), host.management.loaded_models()  # an earlier case may have left one
        before = sum(one.loaded_ram_size() for one in models)
        host.management.ensure_pin_budget(1 << 30)
        return pinned, counted, before - sum(one.loaded_ram_size() for one in models)


@torch.inference_mode()
def pins_after_runs_and_after_unloading():
    """With a range, on a partly offloaded model, and with no help from the garbage collector."""
    host, counts = _host(), []
    gc.disable()
    try:
        with computing_in("bf16"), dynamic_vram(False), held(PARTLY_UNLOADED):
            stack = host.stack("z_image.safetensors", end=0.5)
            model = host.ours("ApplyLoras", model=host.model("z_image.safetensors"), lora_stack=stack)[0]
            before = len(host.management.PINNED_MEMORY)
            for job in (partial(host.sample, model, size=32),) * 2 + (host.management.unload_all_models,):
                job()
                counts.append(len(host.management.PINNED_MEMORY) - before)
    finally:
        gc.enable()
    return counts


@torch.inference_mode()
def error_of_a_range_on_every_weight(state):
    """With norms and biases, against one sampler with the LoRA and one without."""
    host = _host()
    with computing_in("float32"), dynamic_vram(state in STATES[True]), held(state):
        base, row = host.model("z_image.safetensors", "fp32"), {"name": everywhere(host, "z_image", **SIZES["z_image"])}
        expected = host.sample_in_turn([apply(host, base, row), base])
        return relative_error(host.sample_in_turn([apply(host, base, row | {"end": 0.5})]), expected)
