"""The model that some LoRAs are for, worked out from the LoRAs alone."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.errors import WeightloomError
from ..core.hints import hint
from ..core.numbers import MAX_BLOCKS
from ..core.weights import Shape
from ..core.wording import first_few
from ..families import FAMILIES
from ..families.base import Depths, Family, template
from ..families.generic import generic_family
from ..files.shards import Tensors
from ..lora.conventions import UNETS, flatten, layer_names_of
from ..lora.depth import depth_of
from ..lora.file import Module, read_lora
from ..lora.guess import family_of, made_for, only_looks_like
from ..lora.names import Slot, Target, is_text_module, recognise
from ..lora.placement import all_fit
from ..lora.plan import open_lora
from ..recipe.lora import Lora
from .module_name import cut_up

NAME = "the new LoRA"


@dataclass(frozen=True)
class _Opened:
    lora: Lora
    tensors: Tensors
    modules: list[Module]
    """Only those for the model that is being inferred."""

    @property
    def module_names(self) -> list[str]:
        return [module.name for module in self.modules]


def infer_target(loras: Sequence[Lora], *, text: bool, taken: frozenset[str] = frozenset()) -> Target | None:
    """The text encoder that the LoRAs are for, or else the diffusion model. None if they have no modules for it.

    `taken` is the modules that have gone to the other model already.
    """
    files = _open_all(loras, text=text, taken=taken)
    if not files:
        return None
    family = _encoder_family(files) if text else _diffusion_family(files[0])
    if family is None:
        if not text:
            _refuse_what_needs_the_model(files)
        return _under_own_names(files, text=text, taken=taken)
    return Target(NAME, _shapes_in_family(family, files, text=text), family, text=text, taken=taken.__contains__)


def _open_all(loras: Sequence[Lora], *, text: bool, taken: frozenset[str]) -> list[_Opened]:
    """Open the LoRAs that have a strength and some modules for this kind of model."""
    files = []
    for lora in loras:
        if not lora.strength_for(text=text):
            continue
        tensors = open_lora(lora)
        modules = []
        for module in read_lora(tensors).modules:
            if is_text_module(module.name) != text or module.name in taken:
                continue
            if module.needs_weight:
                raise _needs_the_weights(tensors.name, module, text=text)
            modules.append(module)
        if modules:
            files.append(_Opened(lora, tensors, modules))
    return files


def _needs_the_weights(source: str, module: Module, *, text: bool) -> WeightloomError:
    remedy = f"Give the model that it is for as base_model{hint('--model')}."
    if text:
        remedy = f"Give the text encoder that it is for as base_clip{hint('--text-encoder')}."
    return WeightloomError(
        f"{source} is {module.label}, whose change depends on the weights that it is applied to. {remedy}"
    )


def _diffusion_family(file: _Opened) -> Family | None:
    family = _whole_model(family_of(file.module_names))
    if family and only_looks_like(family, file.tensors.weights, file.tensors.metadata):
        return None
    return family


def _encoder_family(files: Sequence[_Opened]) -> Family | None:
    """The family that knows every module of every file, if there is one."""
    names = []
    for file in files:
        names += file.module_names
    family = _whole_model(family_of(names))
    if family and all(family in recognise(name).families for name in names):
        return family
    return None


def _refuse_what_needs_the_model(files: Sequence[_Opened]) -> None:
    """For a model of no known family, refuse whatever cannot be worked out from the LoRAs alone."""
    for file in files:
        if file.lora.block_weights.strip():
            raise _needs_the_model(f"{file.tensors.name} has block weights, and a LoRA does not show every block")
        is_unet = layer_names_of(file.module_names) in UNETS
        for module in file.modules:
            if module.grows:
                raise _needs_the_model(f"{file.tensors.name} may widen {first_few([module.name])}")
            if is_unet and module.kind not in ("LoRA", "diff"):
                raise _needs_the_model(f"{file.tensors.name} is {module.label}, which does not show a layer's shape")
    first, *others = files
    for other in others:
        _refuse_unless_named_alike(first, other)


def _refuse_unless_named_alike(first: _Opened, other: _Opened) -> None:
    """Refuse two LoRAs that may call one layer by two names, or that are for two models."""
    both = f"{first.tensors.name} and {other.tensors.name}"
    models = [made_for(file.tensors.weights, {}) for file in (first, other)]
    if all(models) and models[0] != models[1]:
        raise WeightloomError(f"{both} are for different models, {models[0]} and {models[1]}. Leave one out.")
    if _kinds_of_layer(first) & _kinds_of_layer(other):
        return
    layer_names = layer_names_of(first.module_names)
    if layer_names is None or layer_names is not layer_names_of(other.module_names):
        raise _needs_the_host(f"{both} name their layers differently, so they cannot be matched")


def _kinds_of_layer(file: _Opened) -> set[str]:
    """Its layers' flattened names, without their numbers."""
    return {re.sub("[0-9]+", "", flatten(cut_up(name).layer)) for name in file.module_names}


def _needs_the_model(cause: str) -> WeightloomError:
    return WeightloomError(f"{cause}. Give the model as base_model{hint('--model')}.")


def _needs_the_host(cause: str) -> WeightloomError:
    return WeightloomError(f"{cause}. Use Save LoRA in ComfyUI, which knows both, with the model as base_model.")


def _whole_model(family: Family | None) -> Family | None:
    """The family that has this one as its separable part, as Anima has its adapter, or else the family itself."""
    for owner in FAMILIES:
        part = owner.companions.part
        if part and part.family is family:
            return owner
    return family


def _under_own_names(files: Sequence[_Opened], *, text: bool, taken: frozenset[str]) -> Target:
    """A model that has a weight for each of the LoRAs' layers, however they spell it, and a bias where one is changed.

    Its weights are called PART.LAYER.weight, with the first spelling of the layer.
    """
    modules = []
    for file in files:
        modules += file.modules
    modules.sort(key=lambda module: not module.factors)  # one that changes only the bias does not show the weight

    shapes: dict[str, Shape] = {}
    slots: dict[tuple[str, str], Slot] = {}
    aliases = {}
    for module in modules:
        part, _, layer = cut_up(module.name)
        slot = slots.setdefault((part, flatten(layer)), Slot(f"{part}.{layer}.weight", 0, module.own_shape))
        aliases[module.name] = slot
        shapes[slot.weight] = slot.shape
        if module.changes_bias:
            shapes[slot.bias] = slot.shape[:1]
    return Target(NAME, shapes, generic_family({}), text=text, aliases=aliases, taken=taken.__contains__)


def _shapes_in_family(family: Family, files: Sequence[_Opened], *, text: bool) -> dict[str, Shape]:
    """The published model's shapes, except where the LoRAs show that theirs is another size."""
    depth = max(sizes.get("depth", 0) for sizes in family.published)
    if family.blocks.depths:
        depth = _deepest(files, family.blocks.depths)
    published = Target(NAME, family.shapes({**family.published[0], "depth": depth}), family, text=text)
    resized = _resized_weights(files, published)
    # A block that no LoRA shows is like one that they do, which a remapped LoRA may land on.
    by_template = {template(name): shape for name, shape in reversed(resized.items())}
    alike = {name: by_template.get(template(name), shape) for name, shape in published.shapes.items()}
    return {name: resized.get(name, shape) for name, shape in alike.items()}


def _deepest(files: Sequence[_Opened], depths: Depths) -> int:
    """The greatest depth that any of the LoRAs is for, or the first known depth if none has a main block."""
    lora_depths = []
    for file in files:
        depth = depth_of(file.tensors, file.module_names, file.lora.depth, depths)
        if depth:
            lora_depths.append(depth)
    return min(MAX_BLOCKS, max(lora_depths, default=depths.known[0]))


def _resized_weights(files: Sequence[_Opened], published: Target) -> dict[str, Shape]:
    """The shapes shown by the LoRAs that do not fit the published model."""
    shapes: dict[str, Shape] = {}
    for file in files:
        if _fits(file.modules, published):
            continue
        for module in file.modules:
            place = published.find(module.name)
            if place is None:
                continue
            slot = place.slot
            own_shape = module.own_shape
            published_shape = published.shapes[slot.weight]
            bias_shape: Shape = ()
            if own_shape and published_shape:
                pieces = published_shape[0] // slot.rows  # 3 for a module that is the q of a fused qkv
                bias_shape = (own_shape[0] * pieces,)
            shapes.setdefault(slot.bias, bias_shape)
            if module.factors:
                shapes.setdefault(slot.weight, (*bias_shape, *own_shape[1:]))
    return shapes


def _fits(modules: Sequence[Module], target: Target) -> bool:
    """Whether all the modules fit the whole model, or all fit its separable part."""
    places = [target.find(module.name) for module in modules]
    if all_fit(modules, places):
        return True
    part = target.family.companions.part
    if not part:
        return False
    places_in_part = [target.find_in_part(module.name, part) for module in modules]
    return all_fit(modules, places_in_part)
