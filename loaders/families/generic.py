"""Rules for a model of no known family, worked out from its names and shapes alone."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ..core.errors import WeightloomError
from ..core.numbers import MAX_BLOCKS
from ..core.report import Report
from ..core.weights import Described, Shape
from ..core.wording import counted, first_few
from .base import Blocks, Config, Detection, Family, GgufNaming, Kind, LoraNaming, Sizes
from .encoder_names import trainers_numbers, trainers_spellings

GENERIC = "generic"
GENERIC_ENCODERS = "generic_text_encoders"
"""In a recipe's `take`, the text encoders that a file of no known family holds."""
_LABELS = {"text_encoder": "Text encoder", "vae": "VAE"}
# What ComfyUI finds a diffusion model under, and what else an all-in-one file has.
DIFFUSION_PREFIXES = ("model.diffusion_model.", "model.model.", "diffusion_model.", "net.")
_OTHER_COMPONENTS = ("first_stage_model.", "vae.", "cond_stage_model.", "conditioner.", "text_encoders.", "embedder.")

_IN_A_STACK = re.compile(r"(?P<stack>.+?)\.(?P<number>[0-9]{1,6})\.(?P<rest>.+)", re.DOTALL)
_MAIN_SHARE = 0.05  # of all the stacks' parameters; a smaller stack is a refiner or the like
# The order in which data passes through stacks, which a file's sorted names do not show.
_ORDER = (("input", "down", "encoder", "double", "joint"), (), ("mid",), ("output", "up", "decoder", "single"))
_DEFAULT_PLACE = 1  # in that order, of a stack with none of those words
# The kinds of layer that are never quantised, by a word in their names.
_LEFT_ALONE = {
    "embedding": re.compile(r"emb|^pos|bias|table|^wte$|^wpe$"),
    "modulation": re.compile(r"^mod$|modulat|ada(ln)?$|^time|^film"),
    "norm": re.compile(r"norm|^ln[0-9]*$"),
    "router": re.compile(r"^router$"),
}
_TABLE = re.compile(r"(^|\.)(embed|embed_tokens|shared|wte|wpe|\w*_embeddings|token_embedding|\w*_bias)\.weight$")
_IN_A_FIRST_BLOCK = re.compile(r"(blocks?|layers)\.0\.")
# GGUF's name for a model, and a name that gives it away. The first to be found counts.
_ARCHITECTURES = {
    "hyvid": "txt_in.individual_token_refiner.",
    "flux": "double_blocks.",
    "sd3": "joint_blocks.",
    "aura": "double_layers.",
    "hidream": "double_stream_blocks.",
    "qwen_image": "transformer_blocks.0.img_mod.",
    "ltxv": "patchify_proj.",
    "wan": "head.modulation",
    "lumina2": "cap_embedder.",
    "cosmos": "blocks.0.adaln_modulation_mlp.",
    "sdxl": "label_emb.",
    "sd1": "input_blocks.",
}
# A smaller matrix is not quantised.
_MIN_SIDE = 32
_MIN_ELEMENTS = 4096
# diffusers layouts whose weights ComfyUI renames and fuses on loading, leaving their scales behind.
_CONVERTED_BY_HOST = ("single_transformer_blocks.", "down_blocks.", "pos_embed.proj.")
_SCALES_IGNORED = ("text_model.final_layer_norm.weight", "ln_final.weight", "decoder.conv_in.weight")
_IN_LLAMA_CPP = re.compile(r"((enc|dec|v)\.)?blk\.0\.(attn|ffn)_")


@dataclass(frozen=True, eq=False)
class _Generic(Family):
    """The family of one unknown model."""

    diffusion_prefix: str = ""
    """Where the diffusion model is in an all-in-one file."""
    is_all_in_one: bool = False
    encoder_numbers: dict[str, list[str]] = field(default_factory=dict)
    block_count: int = 0
    left_alone: Mapping[str, str] = field(default_factory=dict)
    """Why each matrix or convolution is not quantised."""
    quantised: Collection[str] = ()

    is_generic: ClassVar[bool] = True

    def may_quantise(self, name: str) -> bool:
        return name in self.quantised

    def may_pack(self, name: str) -> bool:
        return not _IN_A_FIRST_BLOCK.search(name)

    def explain_quantising(self, source: str, report: Report) -> None:
        if not self.quantised:
            report.warn(f"{source} has no large matrices in repeated blocks, so nothing in it was quantised.")
            return
        left_alone = "all norms and biases"
        if self.left_alone:
            counts = Counter(self.left_alone.values()).most_common()
            left_alone += ", and these layers: " + ", ".join(f"{count} {reason}" for reason, count in counts)
        report.note(
            f"Weightloom does not know this model, so a generic rule chose the {counted(len(self.quantised), 'layer')} "
            f"to quantise: the large matrices in {first_few(self._stack_names(), 6)}. It left alone {left_alone}."
        )
        if any(name.startswith(_CONVERTED_BY_HOST) for name in (*self.quantised, *self.left_alone)):
            report.warn(
                f"{source} has diffusers' names, and ComfyUI drops the scales when it converts such a file. "
                "For ComfyUI, load the source there and use Save Model."
            )

    def lora_names(self, names: Iterable[str]) -> dict[str, str]:
        return {
            name: name.removeprefix(self.diffusion_prefix)
            for name in names
            if _is_diffusion(name, self.diffusion_prefix)
        }

    def lora_aliases(self, name: str) -> list[str]:
        if self.kind != "text_encoder":
            return []
        return trainers_spellings(name, self.encoder_numbers)

    def describe(self, sizes: Sizes) -> list[str]:
        facts = ["All-in-one checkpoint" if self.is_all_in_one else self.label]
        if self.block_count:
            facts.append(counted(self.block_count, "block"))
        return facts

    def _stack_names(self) -> list[str]:
        return [stack.removeprefix(self.diffusion_prefix) for stack in (self.blocks.stack, *self.blocks.later_stacks)]

    def numbering(self) -> str:
        """Say which numbers each stack's blocks have in block weights."""
        starts = [0, *self.blocks.later_stacks.values()]
        stops = [*starts[1:], self.block_count]
        ranges = zip(self._stack_names(), starts, stops, strict=True)
        return ", ".join(f"{start}-{stop - 1} are {name}" for name, start, stop in ranges)


def block_numbering(family: Family) -> str:
    """Say how an unknown model's blocks are numbered, if it has several stacks of them. Otherwise it is empty."""
    if isinstance(family, _Generic) and family.blocks.later_stacks:
        return family.numbering()
    return ""


def is_all_in_one(family: Family) -> bool:
    """True for an unknown model that has other models next to its diffusion model."""
    return isinstance(family, _Generic) and family.is_all_in_one


def diffusion_prefix(names: Collection[str]) -> str:
    """Return the prefix that ComfyUI would find a diffusion model under, or an empty one."""
    for prefix in DIFFUSION_PREFIXES:
        if any(name.startswith(prefix) for name in names):
            return prefix
    return ""


def is_marker(name: str) -> bool:
    """True for a tensor that is no weight, and tells ComfyUI how to sample the model."""
    name = name.removeprefix(diffusion_prefix([name]))
    return name in ("v_pred", "ztsnr") or name.startswith(("edm_vpred.", "edm_mean", "edm_std"))


def is_trainable(name: str, weight: Described) -> bool:
    """False for a marker, and for a table of indices, even one that a tool has saved as floats."""
    return weight.is_float and not is_marker(name) and not name.endswith("position_ids")


def shared_names(names: Collection[str]) -> dict[str, str]:
    """Return for each name one that is the same in any save of the model.

    That has no diffusion prefix, and calls Flux's norms .weight, as ComfyUI does. They are published as .scale.
    """
    prefix = diffusion_prefix(names)
    has_flux_norms = any(name.endswith("query_norm.scale") for name in names)
    shared = {}
    for name in names:
        shared[name] = name.removeprefix(prefix)
        if has_flux_norms and name.endswith(".scale") and _is_diffusion(name, prefix):
            shared[name] = shared[name].removesuffix("scale") + "weight"
    return shared


def has_its_scales_ignored(names: Collection[str]) -> bool:
    """True for a lone CLIP or VAE. ComfyUI loads a quantised one without its scales."""
    return any(name in names for name in _SCALES_IGNORED)


def refuse_llama_cpp(source: str, names: Collection[str]) -> None:
    """Refuse an unknown model with llama.cpp's names, since nothing would load a file that we made of it."""
    if any(_IN_LLAMA_CPP.match(name) for name in names):
        raise WeightloomError(
            f"{source} has llama.cpp's names, which Weightloom translates only for Qwen3, T5 and UMT5, so nothing "
            "would load the result. Use it as it is with ComfyUI-GGUF, or download this model's .safetensors file."
        )


def is_table(name: str) -> bool:
    """True if a matrix is looked up in, and not multiplied by."""
    return bool(_TABLE.search(name))


def _is_diffusion(name: str, prefix: str) -> bool:
    """True if a weight is the diffusion model's, and not a text encoder's or a VAE's."""
    if prefix:
        return name.startswith(prefix)
    return not name.startswith(_OTHER_COMPONENTS)


def _words(name: str) -> list[str]:
    return re.split(r"[._]", name.lower())


def _place_in_order(stack: str) -> int:
    words = _words(stack)
    for place, starts in enumerate(_ORDER):
        if any(word.startswith(starts) for word in words):
            return place
    return _DEFAULT_PLACE


@dataclass
class _Stack:
    """A numbered list of modules."""

    name: str
    length: int = 0
    parameters: int = 0
    has_layers: bool = False
    """Whether its members have named layers inside, as blocks do and a Sequential's members do not."""


def _numbered_lists(shapes: Mapping[str, Shape], prefix: str) -> list[_Stack]:
    """Measure each outermost numbered list of modules in the diffusion model."""
    stacks: dict[str, _Stack] = {}
    for name, shape in shapes.items():
        if not _is_diffusion(name, prefix):
            continue
        match = _IN_A_STACK.fullmatch(name)
        if match is None or int(match["number"]) >= MAX_BLOCKS:
            continue
        stack = stacks.setdefault(match["stack"], _Stack(match["stack"]))
        stack.length = max(stack.length, int(match["number"]) + 1)
        stack.parameters += math.prod(shape)
        modules_inside = match["rest"].split(".")[:-1]
        if not all(module.isdigit() for module in modules_inside):
            stack.has_layers = True
    return list(stacks.values())


class _Stacks(NamedTuple):
    """A model's stacks of blocks, in the order that data passes through them."""

    main: dict[str, int]
    """Each one's name and length."""
    minor: list[str]


def _find_stacks(shapes: Mapping[str, Shape], prefix: str) -> _Stacks:
    candidates = []
    for stack in _numbered_lists(shapes, prefix):
        is_embedder = "emb" in stack.name.removeprefix(prefix).lower()
        if stack.has_layers and not is_embedder:
            candidates.append(stack)
    candidates.sort(key=lambda stack: (_place_in_order(stack.name), stack.name))

    min_parameters = _MAIN_SHARE * sum(stack.parameters for stack in candidates)
    stacks = _Stacks(main={}, minor=[])
    for stack in candidates:
        if stack.parameters >= min_parameters:
            stacks.main[stack.name] = stack.length
        else:
            stacks.minor.append(stack.name)
    return stacks


def _why_left_alone(name: str, shape: Shape, main_stacks: Iterable[str], prefix: str) -> str | None:
    """Return why a weight is not quantised, worded to follow a count, or None if it is quantised."""
    if not _is_diffusion(name, prefix):
        return "of other components"
    for stack in main_stacks:
        if name.startswith(stack + "."):
            return _why_left_alone_in_block(name.removeprefix(stack), shape)
    return "outside the blocks"


def _why_left_alone_in_block(name_in_stack: str, shape: Shape) -> str | None:
    layer = name_in_stack.removesuffix(".weight")
    words = _words(layer)
    for kind, pattern in _LEFT_ALONE.items():
        if any(pattern.search(word) for word in words):
            return f"for {kind}s"
    if layer.endswith(".gate"):
        return "for routers"
    if len(shape) != 2 or not name_in_stack.endswith(".weight"):
        return "convolutions and tables"
    if min(shape) < _MIN_SIDE or math.prod(shape) < _MIN_ELEMENTS:
        return "small ones"
    return None


def _blocks(stacks: _Stacks, prefix: str) -> Blocks:
    """Number the main stacks' blocks in one run, and make every stack a group."""
    first_stack = ""
    later_stacks = {}
    next_number = 0
    for stack, length in stacks.main.items():
        if first_stack:
            later_stacks[stack] = next_number
        else:
            first_stack = stack
        next_number += length
    all_stacks = [*stacks.main, *stacks.minor]
    return Blocks(
        stack=first_stack,
        later_stacks=later_stacks,
        groups={stack.removeprefix(prefix).lower(): (stack + ".",) for stack in all_stacks},
    )


def _gguf_architecture(names: Collection[str]) -> str:
    for architecture, start in _ARCHITECTURES.items():
        if any(name.startswith(start) for name in names):
            return architecture
    return ""


def generic_family(shapes: Mapping[str, Shape], kind: Kind = "model") -> Family:
    """Work out a family for a model from its tensors: its blocks, and which of its layers may be quantised."""
    prefix = diffusion_prefix(shapes)
    is_text = kind == "text_encoder"
    stacks = _find_stacks(shapes, prefix)
    left_alone = {}
    quantised = set()
    for name, shape in shapes.items():
        if len(shape) < 2:
            continue
        reason = _why_left_alone(name, shape, stacks.main, prefix)
        if reason is None:
            quantised.add(name)
        else:
            left_alone[name] = reason
    return _Generic(
        name=GENERIC,
        label=_LABELS.get(kind, "Unknown model"),
        kind=kind,
        measure=lambda probe: {},
        shapes=lambda sizes: dict(shapes),
        published=(),
        remedy="use the node that the page it came from names",
        diffusion_prefix=prefix,
        is_all_in_one=any(not name.startswith(prefix) and not is_marker(name) for name in shapes),
        encoder_numbers=trainers_numbers(shapes) if is_text else {},
        lora=LoraNaming(prefix=lambda shapes: "text_encoders.") if is_text else LoraNaming(),
        block_count=sum(stacks.main.values()),
        left_alone=left_alone,
        quantised=frozenset(quantised),
        detection=Detection(anchors=()),
        blocks=_blocks(stacks, prefix),
        gguf=GgufNaming(architecture=_gguf_architecture(shapes)),
        config=Config(folders=lambda checkpoint: ()),
    )
