"""What every loader shares: the job that it can repeat, and tensors in the form that the host takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from ..building.opening import open_model
from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.report import Progress, Report
from ..core.wording import some
from ..families.base import Family
from ..families.checkpoint import Checkpoint
from ..files.stored import FileWeight, SourceFile
from ..lora.apply import with_loras
from ..quant.choices import KEEP, Precision
from ..quant.plan import Rounded, with_precision
from ..recipe.lora import Lora
from ..recipe.metadata import files_in
from .api import host
from .edits import Handed, checksum, is_read_only

ORIGIN = "weightloom"


class Job(Protocol):
    """How a model's weights came about."""

    @property
    def precision(self) -> Precision: ...

    def open(self, report: Report) -> Checkpoint: ...


@dataclass(frozen=True)
class LoadJob:
    """Enough to load the same thing again, for a deep clone or a save. It holds no file open."""

    path: Path
    families: tuple[Family, ...]
    precision: Precision = KEEP
    loras: tuple[Lora, ...] = ()
    llm_adapter: Path | None = None

    def open(self, report: Report) -> Checkpoint:
        checkpoint = open_model(self.path, report, self.families, llm_adapter=self.llm_adapter)
        return with_loras(checkpoint, self.loras, report)

    def round(self, checkpoint: Checkpoint, report: Report, runs_on: torch.device) -> Rounded:
        on_cpu = runs_on.type == "cpu"
        rounded = with_precision(checkpoint, self.precision, report, device=compute_device(), row_scales=on_cpu)
        report.summary = rounded.checkpoint.summary()
        if checkpoint.loras:
            report.summary += f" · {len(checkpoint.loras)} LoRA{'s' * (len(checkpoint.loras) > 1)}"
        return rounded


def attach(
    job: Job, patcher: Any, checkpoint: Checkpoint, factory: Callable[..., Any], *arguments: object, handed: Handed
) -> None:
    patcher.cached_patcher_init = (factory, (job, *arguments))
    patcher.set_attachments(ORIGIN, Origin(job, tuple(files_in(checkpoint.recipe)), dict(checkpoint.metadata), handed))


@dataclass(frozen=True)
class Origin:
    """Travels with a model and its clones, so that a save can start from the unrounded source."""

    job: Job
    files: tuple[SourceFile, ...]
    metadata: Mapping[str, str]
    handed: Handed


def compute_device() -> torch.device:
    """The host's GPU, if it is of a kind that can convert to FP8."""
    device: torch.device = host("comfy.model_management:get_torch_device")()
    return device if device.type in ("cuda", "xpu") else torch.device("cpu")


def progress_bar() -> Progress:
    bar, shown = host("comfy.utils:ProgressBar")(1000), -1
    stop_if_asked = host("comfy.model_management:throw_exception_if_processing_interrupted")

    def show(done: int, total: int) -> None:
        nonlocal shown
        stop_if_asked()  # the bar itself looks only now and then
        if (step := done * 1000 // max(total, 1)) != shown:
            shown = step
            bar.update_absolute(step)

    return show


def state_dict(
    checkpoint: Checkpoint, handed: Handed, prefix: str = "", cast: Callable[[str], torch.dtype] | None = None
) -> dict[str, torch.Tensor]:
    """Read a rounded checkpoint for the host, and note in `handed` what it was given.

    An unchanged tensor is the host's own mapped one, which its offloader can stream from the file.
    With `cast`, each is instead read into memory in the type that the model will hold it in.
    """
    mapped: dict[SourceFile, Mapping[str, torch.Tensor]] = {}
    progress, done, total = progress_bar(), 0, sum(weight.numel for weight in checkpoint.weights.values())
    tensors = {}
    for name, weight in checkpoint.weights.items():
        for key, part in weight.parts(name).items():
            tensor = None
            if cast is None and isinstance(part, FileWeight):
                if part.file not in mapped:
                    mapped[part.file] = _map(part.file)
                tensor = mapped[part.file].get(part.key)
            elif cast and not weight.quant and cast(key) != dtypes.to_torch(part.dtype):
                tensor = part.read_as(cast(key))
            tensors[prefix + key] = part.read() if tensor is None else tensor
        handed.dtypes[name] = weight.dtype
        if weight.quant:
            data, *scales = (tensors[prefix + key] for key in weight.parts(name) if not key.endswith("comfy_quant"))
            handed.checksums[name] = checksum(scales if is_read_only(data) else [data, *scales])
        done += weight.numel
        progress(done, total)
    return tensors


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


def check_fits(module: torch.nn.Module, checkpoint: Checkpoint) -> None:
    """The host loads with strict=False, so we make sure that it built the model that we are holding."""
    built = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    for name, layer in module.named_modules():
        # The host's lazy and quantised linear layers have no weight until they are loaded.
        if hasattr(layer, "in_features") and hasattr(layer, "out_features"):
            built[f"{name}.weight"] = (layer.out_features, layer.in_features)
            if getattr(layer, "comfy_need_lazy_init_bias", False):
                built[f"{name}.bias"] = (layer.out_features,)
    ours = {name: weight.shape for name, weight in checkpoint.weights.items()}
    if different := [name for name in {**ours, **built} if ours.get(name) != built.get(name)]:
        raise unbuildable(checkpoint, f"they differ at {some(different, 2)}")


def unbuildable(checkpoint: Checkpoint, detail: str) -> WeightloomError:
    return WeightloomError(
        f"{checkpoint.name} has sizes that ComfyUI's {checkpoint.known_family.label} cannot take: {detail}. "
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
