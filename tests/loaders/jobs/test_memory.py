"""A deeper model needs no more memory, and a full GPU costs only time. Bytes are counted, not sampled."""

import itertools
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.files import relative_error
from support.random_models import main_layers, random_lora, random_model, write
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import weightloom
from weightloom.loaders.core.weights import InMemory
from weightloom.loaders.quant.codecs import CODECS
from weightloom.loaders.quant.quantised import WritableCodec
from weightloom.loaders.quant.rounding import Rounder

SIZES = {"width": 256, "mlp_width": 1024, "adapter_depth": 1}
SHALLOW, DEEP = 2, 5


class LiveTensors(TorchDispatchMode):
    """The most bytes that tensors made meanwhile have held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        for tensor in (t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and not t.is_meta):
            if id(storage := tensor.untyped_storage()) not in given:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage), None)
                self.peak = max(self.peak, sum(self.sizes.copy().values()))
        return result


def peak_of(job):
    with LiveTensors() as live:
        job()
    return live.peak


@pytest.fixture(autouse=True)
def _no_queue(monkeypatch):
    """The writer's queue has a fixed size, which is more than these models."""
    monkeypatch.setattr("weightloom.loaders.files.writer._QUEUE_BYTES", 0)


@pytest.fixture(scope="module")
def folders(base):
    """For each depth: a model, two fine-tunes of it, and a LoRA."""
    made = {}
    for depth in (SHALLOW, DEEP):
        folder = made[depth] = base / f"models/diffusion_models/depth_{depth}"
        model = random_model("anima", **SIZES, depth=depth)
        write(folder / "base.safetensors", model)
        for seed, name in enumerate("ab", 1):
            other = random_model("anima", **SIZES, depth=depth, seed=seed)
            write(folder / f"{name}.safetensors", {key: w.lerp(other[key], 0.1) for key, w in model.items()})
        write(folder / "lora.safetensors", random_lora(main_layers("anima", **SIZES, depth=depth), rank=16))
    return made


def check_flat(peaks, allowed=0):
    """Holding even a thirty-second of a byte for each weight would fail."""
    added = sum(rows * columns for rows, columns in main_layers("anima", **SIZES, depth=DEEP - SHALLOW).values())
    assert peaks[0] > 100_000
    assert peaks[1] - peaks[0] < added / 32 + allowed


def converting(precision, name="out.safetensors", **options):
    return lambda f, out: weightloom.convert(f.base, out / name, loras=[f.lora], precision=precision, **options)


def rebuilding(files, out):
    weightloom.merge(files.a, files.b, out=out / "first.safetensors")
    weightloom.rebuild(out / "first.safetensors", out / "out.safetensors", search=[files.a.parent])


JOBS = {
    **{precision: converting(precision) for precision in ("bf16", "fp8_scaled", "int8_convrot", "nvfp4", "w4a8")},
    "gguf": converting("q6_k", "out.gguf"),
    "diffusers": converting("bf16", "out", layout="diffusers"),
    "merge": lambda f, out: weightloom.merge(f.a, f.b, out=out / "out.safetensors"),
    "ties": lambda f, out: weightloom.merge_many([f.a, f.b], out / "out.safetensors", method="ties", base=f.base),
    "rebuild": rebuilding,
    "repack": lambda f, out: weightloom.repack([f.base], out / "out.safetensors", precision="fp16"),
    "save_lora": lambda f, out: weightloom.save_lora([f.lora], out / "out.safetensors", rank=2),
    "extract_lora": lambda f, out: weightloom.extract_lora(f.a, f.base, out / "out.safetensors", rank=2),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_file_jobs_memory_does_not_grow_with_depth(job, folders, tmp_path):
    peaks, sizes = [], []
    for depth, folder in folders.items():
        (out := tmp_path / str(depth)).mkdir()
        files = SimpleNamespace(**{path.stem: path for path in folder.iterdir()})
        peaks.append(peak_of(partial(JOBS[job], files, out)))
        sizes.append(sum(path.stat().st_size for path in out.iterdir()))
    # A new LoRA is held until its last rank is known, since those go in its header.
    check_flat(peaks, 2 * (sizes[1] - sizes[0]) if job.endswith("lora") else 0)


@pytest.mark.parametrize("node", ["SaveModel", "SaveCheckpoint"])
def test_saving_a_live_merge_needs_no_more_memory_for_a_deeper_one(node, folders, host):
    others = {}
    if node == "SaveCheckpoint":
        encoder = host.put("text_encoders", "qwen3", random_model("qwen3", vocabulary=64, depth=1), "model.")
        others["clip"] = host.ours("Qwen3Loader", encoder_name=encoder, precision="keep")
        others["vae"] = host.ours("VAELoader", vae_name="wan.safetensors")
    peaks = []
    for folder in folders.values():
        a, b = (host.model(f"{folder.name}/{name}.safetensors", "fp8_scaled") for name in "ab")
        merged = host.ours("Merge", model_a=a, model_b=b, method="blend", ratio=0.5)
        peaks.append(peak_of(partial(host.save, node, model=merged, **others)))
    check_flat(peaks)


def test_each_dora_by_column_is_worked_out_twice_however_many_there_are(tmp_path, monkeypatch):
    name = "blocks.0.mlp.layer1"
    model, values = (
        write(tmp_path / "model.safetensors", random_model("anima")),
        random_model("anima")[f"{name}.weight"],
    )
    generator = torch.Generator().manual_seed(1)
    up, down = torch.randn(256, 2, generator=generator) / 20, torch.randn(2, 64, generator=generator) / 20
    tensors = {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down, f"{name}.dora_scale": torch.ones(1, 64)}
    dora, products, add = write(tmp_path / "dora.safetensors", tensors), [], torch.Tensor.addmm_
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda *args, **options: products.append(1) or add(*args, **options))
    weightloom.convert(model, tmp_path / "out.safetensors", loras=[(dora, 0.5)] * 20, precision="fp32")
    assert len(products) == 2 * 20
    expected = values.double()
    for _ in range(20):
        merged = expected + up.double() @ down.double()
        expected = expected.lerp(merged / merged.norm(dim=0), 0.5)
    assert relative_error(weightloom.open_checkpoint(tmp_path / "out.safetensors")[f"{name}.weight"], expected) < 1e-5


class Gpu(str):
    """Stands in for a GPU: torch takes it for the CPU, and Weightloom does not."""

    type = "cuda"


class FillsTheCard(InMemory):
    """It runs out of memory at its third chunk. Its last bits differ there, as a GPU's sums do."""

    def filler(self, reading):
        fill, calls = super().filler(reading), itertools.count(1)

        def on_the_gpu(out, start):
            if next(calls) == 3:
                raise torch.OutOfMemoryError("CUDA out of memory")
            fill(out, start)
            out.mul_(1 + 2**-9)

        return on_the_gpu if isinstance(reading.device, Gpu) else fill


@pytest.mark.parametrize(
    "codec", [None, *(c for c in CODECS if isinstance(c, WritableCodec))], ids=lambda c: c and c.label
)
def test_running_out_of_memory_inside_a_tensor_loses_no_row_and_mixes_no_scales(codec, small_chunks, monkeypatch):
    monkeypatch.setattr("weightloom.loaders.core.weights.GPU_CHUNK_ELEMENTS", 32 * 256)  # edges unlike the CPU's
    values = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))

    def stored(device):
        rounder = Rounder("model", "cpu", report := weightloom.Report())
        rounder.device = device
        weight = FillsTheCard(values)
        if codec is None:
            return {"": rounder.cast("w", weight, "F16").read()}, report
        parts = rounder.quantise("weight", weight, codec, codec.quant(0)).parts("weight")
        return {name: part.read() for name, part in parts.items()}, report

    (found, report), (expected, _) = stored(Gpu("cpu")), stored(torch.device("cpu"))
    assert "ran out of memory" in report.notes[0]
    carries_on = len(expected) < 3  # a cast, or GGUF, whose scales are inside its rows
    if carries_on:
        name = next(iter(expected))
        assert not torch.equal(found[name][:64], expected[name][:64])
        found[name], expected[name] = found[name][64:], expected[name][64:]
    for name, tensor in expected.items():
        assert torch.equal(found[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name
