"""The weights that a live model had before any patch, wherever the host is keeping them now."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from .. import dtypes
from ..checkpoint import Checkpoint
from ..errors import WeightloomError, counted, some
from ..families import FAMILIES
from ..families.base import Family
from ..families.identify import check, find_components, is_stray
from ..opening import open_model
from ..precision.choices import Precision
from ..precision.formats import attach_scales
from ..precision.quantised import PACKED_FORMATS, SCALE, Quant, Quantised
from ..report import Report
from ..weights import Derived, Fill, InMemory, Weight
from .api import host
from .handover import ORIGIN, Origin
from .patches import layer_of

_CPU = torch.device("cpu")
_LABELS = {"model": "The MODEL", "text_encoder": "The CLIP", "vae": "The VAE"}


def _original(patcher: Any, key: str) -> Any:
    """The module's own tensor may already be patched, by this clone or by another."""
    if key in patcher.backup:
        return patcher.backup[key].weight
    if key in patcher.hook_backup:
        return patcher.hook_backup[key][0]
    if key in patcher.object_patches_backup:
        return patcher.object_patches_backup[key]
    return host("comfy.utils:get_attr")(patcher.model, key)


def _dtype_in_use(patcher: Any, key: str, tensor: torch.Tensor) -> torch.dtype:
    """Under dynamic VRAM a weight loaded as FP8 stays as the file has it, and is cast on its way to the GPU."""
    cast = getattr(layer_of(patcher, key), f"{key.rpartition('.')[2]}_comfy_model_dtype", None)
    return cast if isinstance(cast, torch.dtype) and cast.is_floating_point and cast.itemsize == 1 else tensor.dtype


class _Held(Weight):
    """Looked up at each read: holding the tensor itself would pin it on the GPU."""

    def __init__(self, patcher: Any, key: str, part: str | None = None) -> None:
        self._patcher, self._key, self._part = patcher, key, part
        tensor = self._tensor()
        self.shape = tuple(tensor.shape)
        self.dtype = dtypes.from_torch(tensor.dtype if part else _dtype_in_use(patcher, key, tensor))

    def _tensor(self) -> torch.Tensor:
        original = _original(self._patcher, self._key)
        tensor: torch.Tensor = original if self._part is None else original.state_dict(self._key)[self._part]
        return tensor

    def raw(self, start: int, stop: int) -> torch.Tensor:
        return InMemory(self._tensor()).raw(start, stop).cpu().to(dtypes.to_torch(self.dtype))


def _held_weights(patcher: Any, label: str) -> dict[str, Weight]:
    quantised = host("comfy.quant_ops:QuantizedTensor")
    parameters = dict(patcher.model.named_parameters(remove_duplicate=False))
    weights: dict[str, Weight] = {}
    for key, tensor in patcher.model.state_dict().items():
        if key not in parameters:  # markers and buffers
            weights.setdefault(key, InMemory(tensor))
        elif isinstance(original := _original(patcher, key), quantised):
            weights |= {part: _Held(patcher, key, part) for part in original.state_dict(key)}
        elif type(original) in (torch.Tensor, torch.nn.Parameter):
            weights[key] = _Held(patcher, key)
        else:
            raise WeightloomError(
                f"{label} holds {key} as another pack's {type(original).__name__}, which Weightloom cannot read. "
                "Load it from a safetensors file instead."
            )
    return attach_scales(label, weights, {})


@dataclass(frozen=True)
class Live:
    label: str
    family: Family | None
    prefix: str
    """What the patcher's keys have in front of our names."""
    weights: dict[str, Weight]
    elsewhere: dict[str, Weight]
    """Other models in the same patcher, such as a CLIP's second encoder."""

    def unidentified(self) -> Live:
        weights = {self.prefix + name: weight for name, weight in self.weights.items()}
        return Live(self.label, None, "", weights | self.elsewhere, {})


def read_live(patcher: Any, kind: str) -> Live:
    return _identified(_held_weights(patcher, _LABELS[kind]), kind)


def _identified(tensors: dict[str, Weight], kind: str) -> Live:
    label = _LABELS[kind]
    held = {key: weight for key, weight in tensors.items() if not is_stray(key)}
    components = [component for component in find_components(held)[0] if component.family.kind == kind]
    found = min(components, key=lambda component: FAMILIES.index(component.family), default=None)
    prefix = found.prefix if found else "diffusion_model." if kind == "model" else ""
    weights = {key.removeprefix(prefix): weight for key, weight in held.items() if key.startswith(prefix)}
    elsewhere = {key: weight for key, weight in held.items() if not key.startswith(prefix)}
    return Live(label, found.family if found else None, prefix, weights, elsewhere)


class Unreadable(Weight):
    """A weight in a format that we cannot read, of which a LoRA needs only the shape."""

    def __init__(self, patcher: Any, key: str, tensor: torch.Tensor) -> None:
        self.shape, self.dtype = tuple(getattr(tensor, "tensor_shape", tensor.shape)), "F32"
        in_use = _dtype_in_use(patcher, key, tensor)
        is_fp8 = in_use.is_floating_point and in_use.itemsize == 1
        if is_fp8 or isinstance(tensor, host("comfy.quant_ops:QuantizedTensor")):
            self.quant = Quant("unknown")


def outline(patcher: Any, kind: str) -> Live:
    """Like read_live, for a caller that can do with shapes and so can serve any pack's tensors."""
    try:
        return read_live(patcher, kind)
    except WeightloomError:
        parameters = patcher.model.named_parameters()
        return _identified({key: Unreadable(patcher, key, tensor) for key, tensor in parameters}, kind)


def unpatched(patcher: Any, live: Live, report: Report) -> Checkpoint:
    """The best source there is for a live model's own weights."""
    if live.family is None:
        raise WeightloomError(f"{live.label} is not of a family that Weightloom knows. Use the stock nodes for it.")
    if live.elsewhere:
        report.warn(f"Only the {live.family.label} in it is used; left out: {some(live.elsewhere, 2)}.")
    weights, sizes = check(live.label, live.family, live.weights, report)
    held = Checkpoint(live.label, weights, {}, {"source": "a model in memory"}, live.family, sizes)
    origin = patcher.attachments.get(ORIGIN)
    return _from_origin(held, origin, report) if origin else _from_stock_loader(held, patcher)


def _from_origin(held: Checkpoint, origin: Origin, report: Report) -> Checkpoint:
    precision = origin.job.precision
    if changed := [file.name for file in origin.files if file.changed()]:
        report.warn(
            f"{some(changed)} changed on disk after loading, so the weights in memory were used, and they are "
            "already rounded. Run the loader again to start from the file."
        )
        return replace(held, metadata=origin.metadata, loaded_as=precision)
    source = origin.job.open(report)
    edited = {name: weight for name, weight in held.weights.items() if not _agrees(weight, source.weights.get(name))}
    if edited:
        report.warn(
            f"Another node changed {counted(len(edited), 'weight')} in place ({some(edited, 2)}), "
            "so those were taken from memory."
        )
    return replace(source, weights={**source.weights, **edited}, loaded_as=precision)


def _agrees(held: Weight, source: Weight | None) -> bool:
    """Whether a held weight is still its source, give or take rounding, judged by its first rows."""
    if source is None or source.shape != held.shape:
        return False
    if held.quant.format in PACKED_FORMATS if held.quant else held.dtype in dtypes.FP8:
        return True  # these have no bound on their error, or no cheap way to read a few rows
    rows = min(held.rows, max(1, 4096 // held.columns))
    ours, theirs = torch.empty(2, rows, held.columns, dtype=torch.float32)
    held.filler(_CPU)(ours, 0)
    source.filler(_CPU)(theirs, 0)
    peak = float(theirs.abs().max())
    if isinstance(held, Quantised):  # a faint row may be below the smallest step of its whole tensor
        tolerance = torch.full_like(theirs, peak / 8 + float(held.scales[SCALE].read().max()) / 256)
    else:
        tolerance = theirs.abs() / 128 + peak * 1e-4 + 1e-7
    return not bool(((ours - theirs).abs() > tolerance).any())


class _AsInFile(Derived):
    """A weight that a stock loader converted: the file's finer values, wherever they round to the held ones."""

    def filler(self, device: torch.device) -> Fill:
        from_file, from_memory = (source.filler(device) for source in self.sources)
        held_as = dtypes.to_torch(self.sources[1].dtype)

        def fill(out: torch.Tensor, start: int) -> None:
            finer = torch.empty_like(out)
            from_file(finer, start)
            from_memory(out, start)
            if torch.equal(finer.to(held_as).float(), out):
                out.copy_(finer)

        return fill


def _from_stock_loader(held: Checkpoint, patcher: Any) -> Checkpoint:
    """A stock loader leaves its file's path in cached_patcher_init, and the file has the licence and the precision."""
    arguments = patcher.cached_patcher_init[1] if patcher.cached_patcher_init else ()
    first = arguments[0] if arguments else None
    for path in first if isinstance(first, list) else [first]:
        if not isinstance(path, str) or not Path(path).is_file():
            continue
        try:
            source = open_model(path, Report(), [held.known_family])
        except WeightloomError:
            continue
        if not all(_agrees(weight, source.weights.get(name)) for name, weight in held.weights.items()):
            break
        weights = dict(source.weights)
        loaded_as = None
        for name, weight in held.weights.items():
            original = source.weights[name]
            converted = original.dtype != weight.dtype and not (weight.quant or original.quant)
            weights[name] = _AsInFile(weight.shape, [original, weight]) if converted else weight
            if converted and weight.narrow:
                loaded_as = Precision("fp8_scaled")
        return replace(source, weights=weights, loaded_as=loaded_as)
    return held
