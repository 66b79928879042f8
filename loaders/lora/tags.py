"""LoRA tags in a prompt, such as <lora:name:0.8>, as A1111, Forge and ComfyUI's packs write them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from ..core.errors import WeightloomError
from ..core.numbers import DASHES, MAX_BLOCKS, MAX_FACTOR, is_factor, read_number
from ..families.blocks import LBW, lbw_numbers, parse_weights
from ..recipe.lora import MAX_LORAS
from ..recipe.steps import ALL_STEPS, StepRange
from .tag_context import TAG, in_context, is_a_step, without_tags

# A name has a colon only after a drive's letter, or after hf.
_NAME = re.compile(r"\s*((?:[A-Za-z]:(?=[\\/])|hf:(?=[^:]*/))?[^:]*)(.*)", re.DOTALL)
_MISTYPED = re.compile(
    r"[<(\[{]\s*(lora|lyco)\b\s*[:;=][^\n,<]{0,80}|<\s*lora\s[^\n,<]{0,80}|\b(lora|lyco)\s*:[^\n,<:]{1,80}(>|:[-0-9.]+>?)"
    r"|<[a-z]{3,5}:[^\n<>:]{1,80}:[-0-9.]+>",
    re.IGNORECASE,
)
_DECIMAL_COMMA = re.compile(r"(?<=[0-9]),(?=[0-9]+$)")
_IN_A_ROW = "in a row of the LoRAs node"
_EXAMPLES = f"Write <lora:name:0.8>, or <lora:name:unet=0.8:te=0.5>, within ±{MAX_FACTOR:,}"


@dataclass(frozen=True)
class Tag:
    """One tag, with its name as it was typed."""

    name: str
    strength: float
    strength_clip: float
    block_weights: str = ""
    steps: StepRange = ALL_STEPS
    depth: int | None = None
    may_be_swapped: bool = False
    """Whether it has two bare numbers that differ. A1111 and ComfyUI's packs disagree on which is which."""

    def how_it_was_read(self) -> str:
        return (
            f"In the tag for {self.name[:120]}, {self.strength:g} was taken for the model and {self.strength_clip:g} "
            "for the text encoder. A1111 and Forge mean them the other way round."
        )


@dataclass
class Tagged:
    """What a prompt says of LoRAs."""

    tags: list[Tag] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """One for each tag that cannot be followed."""
    warnings: list[str] = field(default_factory=list)


def read_tags(text: str, *, is_from_a1111: bool = False) -> Tagged:
    """Parse the tags in a prompt."""
    count = len(TAG.findall(text))
    if count > MAX_LORAS:
        raise WeightloomError(f"The text has {count:,} LoRA tags, over the limit of {MAX_LORAS}. Remove some.")
    tagged = Tagged()
    for found in in_context(text):
        shown = f"<lora:{found.inside[:120]}>"
        if found.is_commented:
            tagged.warnings.append(f"The tag {shown} is in a comment, so it was left out.")
            continue
        try:
            if found.problem:
                raise ValueError(found.problem)
            tag = _read_tag(found.inside, is_from_a1111)
            tag = replace(tag, steps=tag.steps.within(found.steps))
            if tag.steps.has_both_kinds:
                raise ValueError("has both a count of steps and a fraction. Use one kind of range")
            if tag.steps.is_empty:
                raise ValueError("would act in no step. Correct its schedule, or remove it")
            tagged.tags.append(tag)
        except ValueError as error:
            tagged.problems.append(f"The tag {shown} {error}.")
    mistyped = _MISTYPED.search(without_tags(text))
    if mistyped:
        tagged.warnings.append(
            f"{mistyped[0].strip()!r} looks like a mistyped LoRA tag. It loads nothing, and stays in the prompt. "
            "Write it like <lora:name:0.8>."
        )
    return tagged


def _read_tag(inside: str, is_from_a1111: bool) -> Tag:
    """Raises ValueError, worded to follow the tag."""
    parts = _NAME.fullmatch(inside.replace("\uff1a", ":"))
    assert parts is not None
    name = parts[1].strip()
    bare = []
    named = {}
    for part in parts[2].split(":")[1:]:
        key, equals, value = part.partition("=")
        if equals:
            named[key.strip().lower()] = value.strip()
        else:
            bare.append(part.strip())
    if not name:
        raise ValueError(f"cannot be read. {_EXAMPLES}")
    _refuse_what_we_cannot_do(bare, named)

    numbers = [_strength(text or "1") for text in bare] or [1.0]
    if not named and not is_from_a1111:
        return Tag(name, numbers[0], numbers[-1], may_be_swapped=numbers[0] != numbers[-1])
    # Only A1111 has names, so its rules hold: the text encoder comes first, and the model follows it.
    text_encoder = numbers[0]
    if "te" in named:
        text_encoder = _strength(named["te"])
    if "unet" in named:
        model = _strength(named["unet"])
    elif len(numbers) == 2:
        model = numbers[1]
    else:
        model = text_encoder
    return Tag(
        name, model, text_encoder, named.get("blocks") or _block_weights(named.get("lbw")), _steps(named), _depth(named)
    )


def _refuse_what_we_cannot_do(bare: list[str], named: dict[str, str]) -> None:
    if any("@" in text for text in (*bare, *named.values())):
        raise ValueError(f"changes its strength as the steps go by. Use one strength, with a range {_IN_A_ROW}")
    if any(text.count(",") > 1 for text in bare):
        raise ValueError("has a list of numbers with no name. If they are block weights, write lbw= before them")
    if "dyn" in named or len(bare) > 2:
        raise ValueError(
            "cannot be read as it is: dyn=, or a third number, cuts the LoRA's rank. Leave that out, or save a copy "
            "of that rank with Save LoRA"
        )
    for key in named:
        if key not in ("te", "unet", "lbw", "blocks", "depth", "start", "stop", "end", "step"):
            raise ValueError(f"has {key[:20]}=, which Weightloom cannot follow. Leave it out, or set it {_IN_A_ROW}")


def _strength(text: str) -> float:
    try:
        number = read_number(_DECIMAL_COMMA.sub(".", text))
    except ValueError:
        if text.isalnum() and text.isupper():
            raise ValueError(_is_a_preset(text)) from None
        raise ValueError(f"cannot be read. {_EXAMPLES}") from None
    if not is_factor(number):
        raise ValueError(f"cannot be read. {_EXAMPLES}")
    return number


def _is_a_preset(name: str) -> str:
    return (
        f"names the preset {name[:40]!r}, which is in someone's A1111 and not here. "
        f"Give lbw= one number for each block, or set the block weights {_IN_A_ROW}"
    )


def _block_weights(lbw: str | None) -> str:
    if lbw is None:
        return ""
    numbers = [part.strip() for part in lbw.strip(",").split(",")]
    try:
        for number in numbers:
            read_number(number)
    except ValueError:
        raise ValueError(_is_a_preset(lbw)) from None
    return LBW + ",".join(numbers)


def _depth(named: dict[str, str]) -> int | None:
    if "depth" not in named:
        return None
    if not is_a_step(named["depth"]) or not 0 < int(named["depth"]) <= MAX_BLOCKS:
        raise ValueError("has a depth that cannot be read. Write a number of blocks, such as depth=28")
    return int(named["depth"])


def _steps(named: dict[str, str]) -> StepRange:
    """The block-weight extension's start=5, stop=10 and step=5-10 count steps. A fraction is part of the denoising."""
    edges = dict(named)
    if "step" in named:
        edges["start"], _, edges["stop"] = named["step"].translate(str.maketrans(DASHES)).partition("-")
    steps = ALL_STEPS
    for key, side in (("start", "start"), ("stop", "end"), ("end", "end")):
        if key not in edges:
            continue
        is_the_very_end = (key, edges[key]) == ("end", "1")
        if is_a_step(edges[key]) and not is_the_very_end:
            steps = steps._replace(**{f"{side}_at_step": int(read_number(edges[key]))})
        elif edges[key] and 0 <= _strength(edges[key]) <= 1:
            steps = steps._replace(**{side: _strength(edges[key])})  # type: ignore[arg-type]
        else:
            raise ValueError("has a range that cannot be read. Write start=0.2, start=5 or step=5-10")
    return steps


def as_text(tag: Tag) -> str:
    """Write a tag that `read_tags` reads back. It starts with the model's strength, which is what image savers take."""
    named = []
    if lbw_numbers(tag.block_weights):
        named.append(LBW + ",".join(map(_number, lbw_numbers(tag.block_weights))))
    elif parts := parse_weights(tag.block_weights, f"block weights of {tag.name}"):
        named.append("blocks=" + ",".join(f"{part.selector}={_number(part.value)}" for part in parts))
    if tag.depth:
        named.append(f"depth={tag.depth}")
    for key, field_name in (("start", "start"), ("end", "end"), ("start", "start_at_step"), ("stop", "end_at_step")):
        edge = getattr(tag.steps, field_name)
        if edge != getattr(ALL_STEPS, field_name):
            named.append(f"{key}={edge!r}")

    strengths = [_number(tag.strength)]
    if tag.strength_clip != tag.strength and named:  # beside names, a second bare number would be the model's
        strengths += [f"unet={_number(tag.strength)}", f"te={_number(tag.strength_clip)}"]
    elif tag.strength_clip != tag.strength:
        strengths.append(_number(tag.strength_clip))
    return f"<lora:{':'.join([tag.name, *strengths, *named])}>"


def _number(value: float) -> str:
    return repr(float(value)).removesuffix(".0")
