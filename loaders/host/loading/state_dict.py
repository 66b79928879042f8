"""Hand a checkpoint to the host: tensors in the form that it takes, and a patcher around its model."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ...core import dtypes
from ...core.checksum import checksum
from ...core.errors import WeightloomError
from ...core.report import Report
from ...core.weights import Computed, Described, Plain, Shape, Stored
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
from .edits import LoadRecord, is_read_only
from .recycling import read_recycled

_UNPACKED = ("int8_convrot", "fp8_scaled", "bf16")


def refuse_packed(source: Checkpoint, precision: Precision) -> None:
    """Refuse to load a GGUF file with `keep`, since a loader cannot keep GGUF's blocks."""
    if precision.name == "keep" and wants_gguf(source, precision):
        packed = sum(weight.nbytes for weight in source.weights.values())
        sizes = ", ".join(f"{name} is {size_text(size_at(source, Precision(name)))}" for name in _UNPACKED)
        raise WeightloomError(
            f"{source.name} is a GGUF file, which only ComfyUI-GGUF runs as it is ({size_text(packed)}). "
            f"Use that pack's loader, or choose a precision here to unpack it: {sizes}."
        )


def store_for_host(source: Checkpoint, precision: Precision, report: Report, runs_on: torch.device) -> StoredModel:
    """Choose what each weight is stored as for the host to run on this device, and set the report's summary."""
    if runs_on.type == "cpu":
        sink = Capabilities("ComfyUI on a CPU", Runner.HOST_CPU, unscaled_fp8=True, stays_quantised=True)
    else:
        sink = Capabilities("ComfyUI on a GPU", Runner.HOST_GPU, unscaled_fp8=True, stays_quantised=True)
    model = store(source.without_extra_parts(report), precision, sink, report, compute_device())
    _refuse_newer_formats(model)
    report.summary = model.summary()
    if source.loras:
        report.summary += f" · {counted(len(source.loras), 'LoRA')}"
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
        if part is weight.data and _is_made_here(model.source.weights[name], weight):
            return read_recycled(part)
        return part.read()

    free_gpu_memory(model.policy.rounder.working_bytes)
    progress = progress_bar()
    done = 0
    total = sum(weight.numel for weight in model.weights.values())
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
        elif _is_made_here(model.source.weights[name], weight):
            record.checksums[name] = {"weight": checksum(parts[prefix + name])}
        done += weight.numel
        progress(done, total)
    model.policy.rounder.release()
    return tensors


def _is_made_here(source: Described, weight: Encoded) -> bool:
    """True if a weight is computed or rounded, and not just read."""
    return isinstance(source, Computed) or not isinstance(weight.data, Plain)


def computed_weights(model: StoredModel) -> list[Encoded]:
    """The weights that take RAM. The others are only read, and so can stay in their file."""
    return [weight for name, weight in model.weights.items() if _is_made_here(model.source.weights[name], weight)]


def meta_tensors(weights: Mapping[str, Described]) -> dict[str, torch.Tensor]:
    """Enough for the host to tell what a model is: shapes and types, and zeros for the vectors that it looks into."""
    tensors = {}
    for name, weight in weights.items():
        device = "cpu" if len(weight.shape) < 2 else "meta"
        tensors[name] = torch.zeros(weight.shape, dtype=dtypes.to_torch(weight.dtype), device=device)
    return tensors


def _map(file: SourceFile) -> Mapping[str, torch.Tensor]:
    """The host's own tensors of a file. Empty if only our reader takes it, as when it has another extension."""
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
    """Turn torch's size mismatch into our own error.

    It is for a host object that loads its weights as it is built, before check_fits can look at it.
    """
    try:
        yield
    except RuntimeError as error:
        names = re.findall(r"size mismatch for (\S+):", str(error))
        if not names:
            raise
        raise unbuildable(checkpoint, f"they differ at {first_few(names, 2)}") from None


def check_fits(module: torch.nn.Module, checkpoint: Checkpoint, absent: tuple[str, ...] = ()) -> None:
    """Make sure that the host built the model that we are holding, since it loads with strict=False.

    Names that start with one of `absent` are not compared.
    """
    built = _built_shapes(module)
    expected = checkpoint.shapes
    if checkpoint.family is None:  # an unknown model's buffers and markers are among its weights too
        expected = {name: shape for name, shape in expected.items() if name in built}
    ignored = (*absent, *checkpoint.family_or_generic.naming.extras)
    different = []
    for name in {**expected, **built}:
        if name.startswith(ignored) or is_attention_config(name):
            continue
        if expected.get(name) != built.get(name):
            different.append(name)
    if different:
        raise unbuildable(checkpoint, f"they differ at {first_few(different, 2)}")


def _built_shapes(module: torch.nn.Module) -> dict[str, Shape]:
    """The shape of each weight that a module of the host has, or will have once it is loaded."""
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
    return built


def unbuildable(checkpoint: Checkpoint, detail: str) -> WeightloomError:
    """The error for a model whose sizes the host cannot build."""
    return WeightloomError(
        f"{checkpoint.name} has sizes that ComfyUI's {checkpoint.family_or_generic.label} cannot take: {detail}. "
        "Use a model of the published size."
    )


def new_patcher(
    model: torch.nn.Module, source: Checkpoint, disable_dynamic: bool, device: torch.device | None = None
) -> Any:
    """Wrap a model in the host's patcher. It is loaded onto `device`, or else onto the host's usual one."""
    if disable_dynamic:
        patcher_class = host("comfy.model_patcher:ModelPatcher")
    else:
        patcher_class = host("comfy.model_patcher:CoreModelPatcher")
    options = {
        "load_device": device or host("comfy.model_management:get_torch_device")(),
        "offload_device": host("comfy.model_management:unet_offload_device")(),
    }
    if "fast_disk" in inspect.signature(patcher_class).parameters:
        with suppress(WeightloomError, TypeError):  # only a hint about streaming from the file
            paths = [str(file.path) for file in files_in(source.recipe)]
            options["fast_disk"] = host("comfy.storage:model_fast_disk")(paths)
    return patcher_class(model, **options)
