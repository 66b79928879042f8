"""Hand a checkpoint to the host: tensors in the form that it takes, and a patcher around its model."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ...core import dtypes
from ...core.errors import WeightloomError
from ...core.report import Report
from ...core.weights import Computed, Described, Stored
from ...core.wording import counted, first_few, size_text
from ...families.attention_config import is_attention_config
from ...families.checkpoint import Checkpoint
from ...families.sizing import size_at
from ...files.stored import FileWeight, SourceFile
from ...quant.codecs import CODECS
from ...quant.markers import SIDE_TENSORS
from ...quant.policy import Capabilities
from ...quant.precision import Precision
from ...quant.quantised import Encoded, Runner
from ...recipe.tree import files_in
from ...sinks.gguf_file import wants_gguf
from ...sinks.stored_model import StoredModel, store
from ..api import host
from ..execution import compute_device, free_gpu_memory, progress_bar
from .edits import LoadRecord, checksum, is_read_only

_UNPACKED = ("int8_convrot", "fp8_scaled", "bf16")


def refuse_packed(source: Checkpoint, precision: Precision) -> None:
    """For a loader, whose `keep` cannot keep GGUF's blocks."""
    if precision.name == "keep" and wants_gguf(source, precision):
        packed = sum(weight.nbytes for weight in source.weights.values())
        sizes = ", ".join(f"{name} is {size_text(size_at(source, Precision(name)))}" for name in _UNPACKED)
        raise WeightloomError(
            f"{source.name} is a GGUF file, which only ComfyUI-GGUF runs as it is ({size_text(packed)}). "
            f"Use that pack's loader, or choose a precision here to unpack it: {sizes}."
        )


def store_for_host(source: Checkpoint, precision: Precision, report: Report, runs_on: torch.device) -> StoredModel:
    runner = Runner.HOST_CPU if runs_on.type == "cpu" else Runner.HOST_GPU
    sink = Capabilities(
        f"ComfyUI on a {'CPU' if runs_on.type == 'cpu' else 'GPU'}", runner, unscaled_fp8=True, stays_quantised=True
    )
    model = store(source.without_extra_parts(report), precision, sink, report, compute_device())
    _refuse_newer_formats(model)
    report.summary = " · ".join([model.summary(), *[counted(len(source.loras), "LoRA")] * bool(source.loras)])
    return model


def _refuse_newer_formats(model: StoredModel) -> None:
    formats = {weight.quant.format for weight in model.weights.values() if weight.quant}
    for codec in CODECS:
        if formats.intersection(codec.formats).difference(host("comfy.quant_ops:QUANT_ALGOS")):
            needs = f"ComfyUI {codec.since} or later" if codec.since else "a newer ComfyUI or torch"
            raise WeightloomError(
                f"{model.source.name} would run as {codec.label}, which needs {needs}, and this is "
                f"{host('comfyui_version:__version__')}. Update ComfyUI, or choose another precision, such as int8."
            )


def state_dict(
    model: StoredModel, record: LoadRecord, prefix: str = "", cast: Callable[[str], torch.dtype] | None = None
) -> dict[str, torch.Tensor]:
    """Read a model for the host, and note in `record` what it was given.

    An unchanged tensor is the host's own mapped one, which its offloader can stream from the file.
    With `cast`, each is instead read into memory in the type that the model will hold it in.
    """
    mapped: dict[SourceFile, Mapping[str, torch.Tensor]] = {}

    def read(name: str, weight: Encoded, part: Stored) -> torch.Tensor:
        if cast is None and isinstance(part, FileWeight):
            if part.file not in mapped:
                mapped[part.file] = _map(part.file)
            if part.key in mapped[part.file]:
                return mapped[part.file][part.key]
        elif cast and weight.is_float and not weight.quant and cast(name) != dtypes.to_torch(part.dtype):
            return part.read_as(cast(name))
        return part.read()

    free_gpu_memory(model.policy.rounder.working_bytes)
    progress, done, total = progress_bar(), 0, sum(weight.numel for weight in model.weights.values())
    tensors: dict[str, torch.Tensor] = {}
    for name, weight in model.weights.items():
        parts = {prefix + key: read(name, weight, part) for key, part in weight.parts(name).items()}
        tensors |= parts
        record.dtypes[name] = weight.dtype
        if weight.quant:
            data, *scales, _marker = parts.values()
            record.checksums[name] = dict(zip(weight.scales, map(checksum, scales), strict=True))
            if not is_read_only(data):
                record.checksums[name]["weight"] = checksum(data)
        elif isinstance(model.source.weights[name], Computed):
            record.checksums[name] = {"weight": checksum(parts[prefix + name])}
        done += weight.numel
        progress(done, total)
    model.policy.rounder.release()
    return tensors


def meta_tensors(weights: Mapping[str, Described]) -> dict[str, torch.Tensor]:
    """Enough for the host to tell what a model is: shapes and types, and zeros for the vectors that it looks into."""
    return {
        name: torch.zeros(
            weight.shape, dtype=dtypes.to_torch(weight.dtype), device="cpu" if len(weight.shape) < 2 else "meta"
        )
        for name, weight in weights.items()
    }


def _map(file: SourceFile) -> Mapping[str, torch.Tensor]:
    """Empty for a file that only our own reader takes, such as one under another extension."""
    load = host("comfy.utils:load_torch_file")
    if file.path.suffix.lower() not in (".safetensors", ".sft") or file.changed():
        return {}
    try:
        tensors: Mapping[str, torch.Tensor] = load(str(file.path))
    except Exception:
        return {}
    return tensors


@contextmanager
def loading(checkpoint: Checkpoint) -> Iterator[None]:
    """For a host object that loads its weights as it is built, before check_fits can look at it."""
    try:
        yield
    except RuntimeError as error:
        if not (names := re.findall(r"size mismatch for (\S+):", str(error))):
            raise
        raise unbuildable(checkpoint, f"they differ at {first_few(names, 2)}") from None


def check_fits(module: torch.nn.Module, checkpoint: Checkpoint, absent: tuple[str, ...] = ()) -> None:
    """The host loads with strict=False, so we make sure that it built the model that we are holding.

    Names that start with one of `absent` are not compared.
    """
    built = {}
    for name, parameter in module.named_parameters():
        # A loaded layer has tensors such as input_scale as parameters. We count them as part of its weight.
        if name.rpartition(".")[2] not in SIDE_TENSORS:
            built[name] = tuple(parameter.shape)
    for name, layer in module.named_modules():
        # The host's lazy and quantised linear layers have no weight until they are loaded.
        if hasattr(layer, "in_features") and hasattr(layer, "out_features"):
            built[f"{name}.weight"] = (layer.out_features, layer.in_features)
            if getattr(layer, "comfy_need_lazy_init_bias", False):
                built[f"{name}.bias"] = (layer.out_features,)
    # An unknown model's buffers and markers are among its weights too.
    ours = {name: shape for name, shape in checkpoint.shapes.items() if checkpoint.family or name in built}
    names = (
        name
        for name in {**ours, **built}
        if not name.startswith((*absent, *checkpoint.family_or_generic.naming.extras))
    )
    names = (name for name in names if not is_attention_config(name))
    if different := [name for name in names if ours.get(name) != built.get(name)]:
        raise unbuildable(checkpoint, f"they differ at {first_few(different, 2)}")


def unbuildable(checkpoint: Checkpoint, detail: str) -> WeightloomError:
    return WeightloomError(
        f"{checkpoint.name} has sizes that ComfyUI's {checkpoint.family_or_generic.label} cannot take: {detail}. "
        "Use a model of the published size."
    )


def new_patcher(
    model: torch.nn.Module, source: Checkpoint, disable_dynamic: bool, device: torch.device | None = None
) -> Any:
    kind = host("comfy.model_patcher:ModelPatcher" if disable_dynamic else "comfy.model_patcher:CoreModelPatcher")
    options = {
        "load_device": device or host("comfy.model_management:get_torch_device")(),
        "offload_device": host("comfy.model_management:unet_offload_device")(),
    }
    if "fast_disk" in inspect.signature(kind).parameters:
        with suppress(WeightloomError, TypeError):  # only a hint about streaming from the file
            paths = [str(file.path) for file in files_in(source.recipe)]
            options["fast_disk"] = host("comfy.storage:model_fast_disk")(paths)
    return kind(model, **options)
