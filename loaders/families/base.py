"""What a family file has to say about its models."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from ..core.report import Report
from ..core.weights import Shape, Weight
from ..core.wording import counted
from .layout import NATIVE, Layout
from .shapes import ShapeProbe, Shapes

if TYPE_CHECKING:
    import torch

Sizes = Mapping[str, int]
Kind = Literal["model", "adapter", "control", "text_encoder", "vae"]
_BLOCK = re.compile(r"[0-9]{1,6}(?=\.)")
# The values of attention, and the second layer of an MLP, under every model's names for them.
_MOST_SENSITIVE = re.compile(r"\.(v|v_proj|to_v|layer2|w2|down_proj|wo|fc2|linear2|(\w*mlp|ffn|net)\.2)\.weight$")
_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")


def template(name: str) -> str:
    """Return a name with its numbers blanked: blocks.3.mlp.0.weight becomes blocks.#.mlp.#.weight."""
    return _NUMBER.sub("#", name)


class CheckpointLike(Protocol):
    """What a family's callbacks may ask of a `Checkpoint`, whose module imports this one."""

    @property
    def sizes(self) -> Sizes: ...

    @property
    def family_or_generic(self) -> Family: ...

    def __contains__(self, name: object) -> bool: ...

    def __getitem__(self, name: str) -> torch.Tensor: ...


@dataclass(frozen=True)
class Folder:
    """One component of a diffusers or transformers folder."""

    name: str
    config: Mapping[str, Any]
    prefix: str = ""
    """What this component's names start with in the family's diffusers layout."""


@dataclass(frozen=True)
class Depths:
    """The published depths of a family whose models grew by having blocks inserted."""

    known: tuple[int, ...]
    block_map: Callable[[int, int], dict[int, int] | None]
    """Where each block of one depth sits in another, or None if nobody has published that."""
    caveats: Mapping[int, str]
    """What to say when a map leads to or from one of them."""

    def note_caveats(self, report: Report, *depths: int) -> None:
        for depth in depths:
            if depth in self.caveats:
                report.note(self.caveats[depth])


@dataclass(frozen=True)
class Part:
    """A piece of a model that may come from another file, as Anima's LLM adapter does."""

    family: Family
    prefix: str
    """What its names start with inside the model."""
    folders: tuple[str, ...]
    """What a pipeline calls it."""
    label: str
    if_missing: Callable[[], str]
    """Gives the end of the error for a model without it."""

    def is_in(self, names: Iterable[str]) -> bool:
        return any(name.startswith(self.prefix) for name in names)


@dataclass(frozen=True)
class Tokenizer:
    """A sentencepiece model that ComfyUI wants as a tensor, and that others keep in a sidecar."""

    tensor: str
    files: tuple[str, ...]
    """Where the sidecar may be."""
    if_missing: str
    """The remedy for a model that has neither."""


@dataclass(frozen=True)
class AllInOne:
    """Where the stock checkpoint loader looks for a model's companions."""

    encoder_prefix: str
    vae_prefix: str
    vae_family: str


@dataclass(frozen=True)
class Detection:
    """How to tell that a file holds a model of this family."""

    anchors: tuple[str, ...]
    """Names that give away the family and, by what comes before them, the prefix."""
    accepts: Callable[[Mapping[str, Shape]], bool] = lambda shapes: True
    """Tells it from a family with the same anchors."""
    declared_by: Callable[[Mapping[str, str]], bool] = lambda metadata: False
    """Whether a header says that it is this family, which outranks `accepts`."""
    owns_its_names: bool = False
    """Whether a file of nothing but its names is one of its models, however little of it is left."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """Metadata without which ComfyUI takes the file for another model."""
    without_tags: str = ""
    """The label of that other model."""


@dataclass(frozen=True)
class Naming:
    """What the tensors are called in files, and which names a file may have besides the weights'."""

    prefix: str = ""
    """What the published single file puts before every name."""
    layouts: tuple[Layout, ...] = ()
    """The other namings that are read, such as diffusers'."""
    saved_layout: Layout = NATIVE
    """The naming of a single file that we write."""
    tied: Mapping[str, str] = field(default_factory=dict)
    """The second name of each tied weight, and its first."""
    unused: tuple[str, ...] = ()
    """Starts of names that belong in such a file but that the model does not use. They are left out."""
    idle: Callable[[CheckpointLike], str | None] = lambda checkpoint: None
    """The start of the names that ComfyUI's model holds but never runs. They are kept."""
    extras: tuple[str, ...] = ()
    """Optional tensors of any shape, which are not weights."""
    encoder_only: tuple[str, ...] = ()
    """Starts of names outside `encoder.` that a decoder-only VAE may have kept."""


@dataclass(frozen=True)
class Blocks:
    """The numbered blocks and named groups of layers that users can select."""

    stack: str = ""
    """Where the main, numbered blocks are."""
    later_stacks: Mapping[str, int] = field(default_factory=dict)
    """More stacks of main blocks, each with the number that its first block gets."""
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each group's name, and the parts of tensor names that put a weight in it."""
    depths: Depths | None = None


@dataclass(frozen=True)
class Quantising:
    """Which layers may be quantised."""

    layers: str = ""
    """A regular expression for their native names. Empty is none."""
    four_bit_warning: str = ""


def base_model_fields(version: str, architecture: str) -> dict[str, str]:
    """Return the header fields that state a LoRA's base model. Lora-Manager reads the first, and SwarmUI the second."""
    return {"ss_base_model_version": version, "modelspec.architecture": f"{architecture}/lora"}


@dataclass(frozen=True)
class LoraNaming:
    """The names in a LoRA that we write, and what its header says."""

    prefix: Callable[[Mapping[str, Shape]], str] = lambda shapes: "diffusion_model."
    """What ComfyUI has before each layer's name."""
    layout: Layout = NATIVE
    """The layers' names for ComfyUI and for the trainers."""
    kohya_prefix: str = "lora_unet_"
    diffusers_prefix: str = ""
    """Empty if diffusers is best given ComfyUI's names, which it converts."""
    base_model: Mapping[str, str] = field(default_factory=dict)
    """The header fields with which trainers state that a LoRA is for this model."""
    label: str = ""
    """What LoRAs with these names are for, if other models have the same names."""
    relatives_layers: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """For each weight that a close relative has with another number of inputs, that relative and that number."""


@dataclass(frozen=True)
class GgufNaming:
    """How a GGUF file names the model and its tensors."""

    architecture: str = ""
    """Empty if it cannot be written as GGUF."""
    layout: Layout = NATIVE


@dataclass(frozen=True)
class Config:
    """The model's config.json in a diffusers or transformers folder."""

    folders: Callable[[CheckpointLike], tuple[Folder, ...]] | None = None
    """Gives each component to write. None for a family that is recognised but never saved."""
    class_names: tuple[str, ...] = ()
    """What the config's class name or model type starts with."""
    settings: Callable[[Sizes], Mapping[str, Any]] = lambda sizes: {}
    """The config's fields that change the model's results and not its tensors, with their usual values."""
    implied: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Extra parts that a variant keeps outside the model, and the settings that this variant has."""


@dataclass(frozen=True)
class Companions:
    """The other models and files that this one is used with."""

    goes_with: Callable[[Sizes], Mapping[str, str]] = lambda sizes: {}
    """Gives the label of each, by its kind."""
    serves: Callable[[Mapping[str, Shape]], str | None] = lambda shapes: None
    """The label of the one model that a text encoder of these shapes is for."""
    part: Part | None = None
    tokenizer: Tokenizer | None = None
    all_in_one: AllInOne | None = None


@dataclass(frozen=True, eq=False)
class Family:
    """One architecture, at any size. A family file fills in only the groups that apply to it."""

    name: str
    """What recipes call it."""
    label: str
    """What messages call it."""
    kind: Kind
    measure: Callable[[ShapeProbe], Sizes]
    """Gives a model's sizes from its tensors."""
    shapes: Callable[[Sizes], Shapes]
    """Gives every tensor of a model of these sizes."""
    published: tuple[Sizes, ...]
    """The sizes of the published models."""
    remedy: str
    """What to do with such a file, for someone who gave it to the wrong node."""
    detection: Detection
    naming: Naming = Naming()
    blocks: Blocks = Blocks()
    quantising: Quantising = Quantising()
    lora: LoraNaming = LoraNaming()
    gguf: GgufNaming = GgufNaming()
    config: Config = Config()
    companions: Companions = Companions()
    stock_trouble: Callable[[Sizes], str | None] = lambda sizes: None
    """What the stock loaders get wrong about a model of these sizes."""

    is_generic: ClassVar[bool] = False

    def may_quantise(self, name: str) -> bool:
        """True if a weight, named in any layout, is one of the layers that may be quantised."""
        if not self.quantising.layers:
            return False
        return bool(re.fullmatch(self.quantising.layers, self.native_name(name)))

    def may_pack(self, name: str) -> bool:
        """True if a weight may be stored with several values to a byte.

        ComfyUI tells what a model is from some of its shapes, and packing changes a shape.
        """
        return True

    def sensitivity(self, name: str) -> int:
        """Return how much rounding harms a layer, from 0 to 2. A mixed precision picks its format by that."""
        if _MOST_SENSITIVE.search(name):
            return 2
        if name.endswith("qkv.weight"):
            return 1
        return 0

    def explain_quantising(self, source: str, report: Report) -> None:
        """Report what a user who asked for quantisation should know about the choice of layers."""
        if not self.quantising.layers:
            report.warn(f"{source} is too sensitive to quantise, so it stays in high precision.")

    def block_of(self, name: str) -> int | None:
        """Return the number of the main block that a weight is in, or None if it is in none."""
        for stack, first in ((self.blocks.stack, 0), *self.blocks.later_stacks.items()):
            if not stack or not name.startswith(stack + "."):
                continue
            number = _BLOCK.match(name, len(stack) + 1)
            if number:
                return first + int(number[0])
        return None

    def lora_names(self, names: Iterable[str]) -> dict[str, str]:
        """Return the weights that LoRAs can land on, and what a LoRA calls each."""
        return {name: name for name in names}

    def lora_aliases(self, name: str) -> list[str]:
        """Return what else trainers call a weight, apart from its names in the layouts."""
        return []

    @property
    def diffusers(self) -> Layout:
        """Its diffusers layout, or the native one if diffusers has the same names."""
        for layout in self.naming.layouts:
            if layout.name == "diffusers":
                return layout
        return NATIVE

    def native_name(self, name: str) -> str:
        """Return our name for a name in any of its layouts."""
        for layout in self.naming.layouts:
            native = layout.native_name(name)
            if native:
                return native
        return name

    def to_native(self, source: str, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """Return the weights under our names. Every layout's rules apply, so a file that mixes two is read too."""
        result = dict(weights)
        for layout in self.naming.layouts:
            result = layout.to_native(source, result)
        for stand_in, name in self.naming.tied.items():
            if stand_in in result:
                result.setdefault(name, result.pop(stand_in))
        return result

    @cached_property
    def templates(self) -> frozenset[str]:
        """The names of its tensors, with their numbers blanked."""
        return frozenset(template(name) for name in self.sample_names)

    @cached_property
    def _top_modules(self) -> frozenset[str]:
        """The first part of each of its names, in every layout."""
        names = list(self.naming.extras)
        for layout in (NATIVE, *self.naming.layouts):
            for native in self.sample_names:
                names += layout.names(native)
        return frozenset(name.partition(".")[0] for name in names)

    def extra_part(self, name: str) -> str | None:
        """Return the top module that a weight is in, if a variant has added that one and ComfyUI does not run it."""
        if self.is_generic or self.kind not in ("model", "text_encoder"):
            return None
        module = name.partition(".")[0]
        return None if module in self._top_modules else module

    @cached_property
    def sample_names(self) -> list[str]:
        """One of each kind of name that the published models have."""
        shapes: Shapes = {}
        for sizes in self.published:
            shapes |= self.shapes({**sizes, "depth": 2})
        return list(shapes)

    def describe(self, sizes: Sizes) -> list[str]:
        """Return a few short facts about a model of these sizes, starting with its label."""
        facts = [self.label]
        if self.kind == "text_encoder" and "width" in sizes:
            facts.append(f"width {sizes['width']}")
        if "depth" in sizes:
            facts.append(counted(sizes["depth"], "block"))
        if sizes.get("encoder") == 0:
            facts.append("decoder only")
        if self.kind in ("text_encoder", "vae") and sizes:
            model = self.companions.goes_with(sizes).get("model")
            if model:
                facts.append(f"for {model}")
        return facts
