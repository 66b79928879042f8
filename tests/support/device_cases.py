"""The cases of test_strict_device.py. Importing this installs the strict device, so it needs a process of its own."""

from support import dynamic_vram as rig  # isort: skip  (before torch, as in ComfyUI's main.py)

import os
import tempfile
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import weightloom
from support import gpu_graphs, shortcuts
from support.blending import values_that_differ
from support.files import relative_error
from support.gpu_states import STATES, computing_in, dynamic_vram, held
from support.gpu_table import digest_and_delete
from support.in_process import Host
from support.random_models import main_layers, random_lora, random_model, write
from support.strict_device import GPU, controls, state
from weightloom.loaders.core.devices import working_bytes
from weightloom.loaders.quant.precision import Precision

WORK = Path(tempfile.mkdtemp(dir=Path(os.environ["WEIGHTLOOM_CACHE"]).parent))
SIZES = {"depth": 1, "refiners": 1, "mlp_width": 512, "encoder_width": 256}
LAYERS = main_layers("z_image", **SIZES)
_NUMBERS = count()


def gpu_with(**settings):
    return patch.multiple(state, **settings)


@contextmanager
def chunks_of(values):
    with (
        patch("weightloom.loaders.core.weights.GPU_CHUNK_ELEMENTS", values),
        patch("weightloom.loaders.core.devices.GPU_CHUNK_ELEMENTS", values),
    ):
        yield


def new_path(precision="keep"):
    return WORK / f"{next(_NUMBERS)}{'.gguf' if Precision(precision).is_gguf else '.safetensors'}"


@cache
def inputs():
    """A base model, two fine-tunes of it, and a LoRA."""
    base = random_model("z_image", **SIZES)
    tunes = [random_model("z_image", seed=seed, **SIZES) for seed in (1, 2)]
    tunes = [{name: weight.lerp(tune[name], 0.3) for name, weight in base.items()} for tune in tunes]
    return [write(new_path(), tensors) for tensors in (base, *tunes, random_lora(LAYERS))]


def values_in(path):
    """A model's weights, or a LoRA's products, as one vector."""
    tensors = weightloom.open_checkpoint(path)
    values = []
    for name in sorted(tensors):
        if "lora_B" in name:
            values.append(tensors[name].float() @ tensors[name.replace("lora_B", "lora_A")].float())
        elif "lora_A" not in name:
            values.append(tensors[name].float())
    return torch.cat([tensor.flatten() for tensor in values])


def assert_as_on_the_cpu(job, precision="keep"):
    """job(out=, device=) must run on the device, leave little there, and give the CPU's values."""
    expected, found = new_path(precision), new_path(precision)
    job(out=expected, device="cpu")
    state.reset()
    used = state.used
    report = job(out=found, device="gpu")
    assert state.counts["kernels"] > 10 and "CPU" not in str(report), "it did not run on the device"
    assert state.used - used < 10_000  # the matrices of the rotation are kept
    assert relative_error(values_in(found), values_in(expected)) < 1e-6


def failed_controls():
    results = dict(controls())
    assert len(results) == 34
    return [name for name, holds in results.items() if not holds]


def write_and_read(precision):
    base, *_, lora = inputs()
    assert_as_on_the_cpu(partial(weightloom.convert, base, loras=[lora], precision=precision), precision)
    weightloom.convert(base, rounded := new_path(precision), precision=precision)
    assert_as_on_the_cpu(partial(weightloom.convert, rounded, loras=[lora], precision="fp32"))


def bake_and_factorise(adapter):
    layer, shape = next(iter(LAYERS.items()))
    tensors = gpu_graphs.adapters_for(*shape, torch.Generator().manual_seed(0))[adapter]
    lora = write(new_path(), {layer.removesuffix("weight") + role: tensor for role, tensor in tensors.items()})
    assert_as_on_the_cpu(partial(weightloom.convert, inputs()[0], loras=[(lora, 0.7)], precision="fp32"))
    assert_as_on_the_cpu(partial(weightloom.save_lora, [(lora, 0.7)], model=inputs()[0], rank=4))


def merge_job(method, base, a, b):
    if method in ("blend", "add_difference"):
        return partial(weightloom.merge, a, b, base if method == "add_difference" else None, method=method)
    return partial(weightloom.merge_many, [a, b], method=method, base=base if method in ("ties", "dare") else None)


def merge(method):
    with chunks_of(100 * 256):
        assert_as_on_the_cpu(partial(merge_job(method, *inputs()[:3]), precision="fp32"))


def extract(options):
    wide = [write(new_path(), random_model("z_image", seed=seed, width=384, **SIZES)) for seed in (1, 2)]
    assert_as_on_the_cpu(partial(weightloom.extract_lora, *wide, **options))


def jobs_of_each_kind():
    base, a, b, lora = inputs()
    return [
        partial(weightloom.convert, base, loras=[lora], precision="fp8_scaled"),
        partial(weightloom.merge_many, [a, b], method="slerp"),
        partial(weightloom.extract_lora, a, base, rank=8),
    ]


@cache
def results_on_the_cpu():
    """What each of jobs_of_each_kind gives."""
    results = []
    for job in jobs_of_each_kind():
        job(out=(path := new_path()))
        results.append(values_in(path))
    return results


def full_gpu(error_type, message):
    def no_room(size):
        if size > 200_000:
            raise getattr(torch, error_type, RuntimeError)(message)

    for job, expected in zip(jobs_of_each_kind(), results_on_the_cpu(), strict=True):
        with patch("support.strict_device._spend", no_room):
            report = job(out=(found := new_path()), device="gpu")
        assert "ran out of memory, so the rest was computed on the CPU" in str(report)
        assert torch.equal(values_in(found), expected)


def another_fault_is_not_taken_for_a_full_gpu():
    with pytest.raises(RuntimeError, match="illegal memory access"):
        full_gpu("RuntimeError", "CUDA error: an illegal memory access was encountered")


def device_without_float64_and_fp8():
    with gpu_with(lacks=(torch.float64, torch.float8_e4m3fn)):
        for job, expected in zip(jobs_of_each_kind(), results_on_the_cpu(), strict=True):
            assert "done on the CPU" in str(job(out=(found := new_path()), device="gpu"))
            assert torch.equal(values_in(found), expected)
        block = torch.nn.ModuleDict({"q": torch.nn.Linear(64, 64)})
        module = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([block])})
        source = write(new_path(), module.state_dict())
        with pytest.raises(weightloom.WeightloomError, match=r"in FP8\. Choose precision int8 or bf16"):
            weightloom.load_into(module, source, precision="fp8_scaled", device="gpu")
        weightloom.load_into(module, source, precision="int8", device="gpu")
        assert module.blocks[0].q.weight.device == GPU


def rebuild_on_another_device():
    with gpu_with(sums="other"):
        weightloom.convert(inputs()[0], saved := new_path(), loras=[inputs()[3]], precision="int8", device="gpu")
        assert weightloom.rebuild(saved, new_path(), device="gpu").warnings == []
        assert "Try --device cuda" in weightloom.rebuild(saved, new_path()).warnings[0]


def peak_is_within_the_estimate(kind):
    """On one weight of several chunks, as a real model's largest are."""
    name, shape = "blocks.0.attn.qkv.weight", (1024, 512)
    generator = torch.Generator().manual_seed(0)
    base, a, b = (write(new_path(), {name: torch.randn(shape, generator=generator).bfloat16()}) for _ in range(3))
    rotation = write(new_path(), {"blocks.0.attn.qkv.oft_blocks": torch.randn(256, 4, 4, generator=generator)})
    job = {
        "ties": merge_job("ties", base, a, b),
        "OFT to FP8": partial(weightloom.convert, base, loras=[rotation], precision="fp8_scaled"),
        "q4_k": partial(weightloom.convert, base, precision="q4_k"),
        "extract": partial(weightloom.extract_lora, a, base, rank=8),
    }[kind]
    with chunks_of(256 * 512):
        state.reset()
        used = state.used
        job(out=new_path("q4_k" if kind == "q4_k" else "keep"), device="gpu")
        estimate = working_bytes(1024 * 512, whole=True)
    assert estimate / 5 < state.peak - used <= estimate, (state.peak - used, estimate)


@cache
def real_host():
    (WORK / "host/custom_nodes").mkdir(parents=True)
    host = Host(WORK / "host")
    gpu_graphs.write_models(host.base / "models")
    rig.install()
    shortcuts.install(gpu=False)
    return host


@contextmanager
def host_on_the_gpu(size=8 << 30):
    """ComfyUI takes the device for a GPU of this many bytes, and Weightloom for one that it may compute on."""
    management = real_host().management

    def free_memory(device=None, torch_free_too=False):
        room = 64 << 30 if device is not None and device.type == "cpu" else size - state.used
        return (room, 0) if torch_free_too else room

    as_a_gpu = {
        "get_torch_device": lambda: GPU,
        "text_encoder_device": lambda: GPU,
        "get_free_memory": free_memory,
        "get_total_memory": lambda device=None: size,
        "device_supports_non_blocking": lambda device: False,
        "vram_state": management.VRAMState.NORMAL_VRAM,
    }
    with patch.multiple(management, **as_a_gpu), patch("weightloom.loaders.host.execution._GPU_KINDS", ("gpu",)):
        try:
            yield
        finally:
            management.unload_all_models()


@torch.inference_mode()
def nodes(family, precision, held_as):
    """Every graph of one group of the GPU table gives the CPU's result, and saves the CPU's tensors."""
    host = real_host()
    (rows_of,) = (group[0] for group in gpu_graphs.GROUPS if group[1:] == (family, precision))
    runs = []
    for where in (nullcontext, host_on_the_gpu):
        with where(), computing_in("float32"), dynamic_vram(held_as in STATES[True]), held(held_as):
            results = {}
            for row in rows_of(host, family, precision):
                state.reset()
                output = row.run()
                assert bool(state.counts["kernels"]) == (where is host_on_the_gpu), row.name
                results[row.name] = output, row.save and digest_and_delete(row.save()), row.tolerance
            runs.append(results)
    host.reset()
    runs[0].pop("Regions, two devices", None)  # there is only one strict device
    for name, (expected, expected_file, tolerance) in runs[0].items():
        found, found_file, _ = runs[1][name]
        assert relative_error(found, expected) < 1e-4 + tolerance, name
        assert found_file == expected_file, name


def _ties_of_two_loras(host):
    """Among millions of values, last bits decide which few lie on either side of TIES's limit."""
    sizes = {"depth": 1, "refiners": 1, "mlp_width": 4096}
    layers = {name: shape for name, shape in main_layers("z_image", **sizes).items() if name.startswith("layers")}
    base = host.model(host.put("diffusion_models", "z_image_wide", random_model("z_image", **sizes)))
    loras = [host.put("loras", f"wide{seed}", random_lora(layers, rank=32, seed=seed)) for seed in range(3)]
    tuned = {f"model{n}": host.ours("ApplyLoras", model=base, lora_stack=host.stack(loras[n]))[0] for n in (1, 2)}
    return host.ours("MergeMany", models=tuned, base_model=base, method="ties", weights=""), loras[0]


@torch.inference_mode()
def a_merge_from_the_gpu_is_not_taken_for_edited(saved_on_cpu):
    host = real_host()
    with host_on_the_gpu(), gpu_with(sums="other"):
        merged, lora = _ties_of_two_loras(host)
        model = host.stock("LoraLoaderModelOnly", model=merged, lora_name=lora, strength_model=0.5)
        host.sample(model, steps=1)
        with gpu_with(limit=state.used) if saved_on_cpu else nullcontext():
            host.save(model=model)
        assert ("ran out of memory" in host.report["text"]) == saved_on_cpu
        assert "in place" not in host.report["text"]
        host.management.unload_all_models()
        merged.model.diffusion_model.layers[0].feed_forward.w1.weight[-1] += 0.5
        host.save(model=model)
        assert "changed layers.0.feed_forward.w1.weight in place" in host.report["text"]
    host.reset()


@torch.inference_mode()
def the_host_makes_room(job):
    """A sampled model fills the GPU. A job that computes has it unloaded, and one that only copies does not."""
    host = real_host()
    with host_on_the_gpu():
        model, other = host.model("z_image.safetensors"), host.model("z_image_b.safetensors")
        host.sample(model, steps=1)
        loaded_bytes, size = model.loaded_size(), state.used + 100_000
        run = {
            "load": partial(host.model, "z_image.safetensors", "int8"),
            "save": partial(host.save, model=other, precision="int8"),
            "extract": partial(host.save, "ExtractLora", model=other, base_model=model, rank=4),
            "copy": partial(host.save, "Convert", file_name="diffusion_models/z_image.safetensors"),
        }[job]
        # With small chunks a job needs less room than the model takes, as it does at a real size.
        with host_on_the_gpu(size), gpu_with(limit=size), chunks_of(128 * 256):
            run()
            assert "ran out of memory" not in host.report["text"]
            assert (model.loaded_size() == loaded_bytes) == (job == "copy")
    host.reset()


def blend_differences():
    return [values_that_differ(device) for device in ("cpu", GPU)]
