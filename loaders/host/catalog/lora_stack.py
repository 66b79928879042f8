"""LORA_STACK, the list of (name, model strength, clip strength) that other packs use too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import WeightloomError
from ...core.numbers import read_number
from ...core.report import Report
from ...files.shards import Tensors
from ...lora.index import by_weights
from ...lora.plan import open_lora
from ...lora.sidecars import triggers_of
from ...lora.tags import Tag, as_text
from ...recipe.lora import Lora, check_count
from ...recipe.metadata import join_phrases
from ...recipe.steps import ALL_STEPS, StepRange, cannot_bake
from .dropdowns import in_model_folders, resolve
from .lora_tags import find_lora, library

Stack = Sequence[Sequence[Any]]
_EMPTY_SLOTS = (None, "", "None")
"""The names that other packs give a slot with no LoRA in it."""


class LoraName(str):
    """A name that carries our extra options, so that they survive a pack that rebuilds the triples."""

    block_weights: str
    depth: int | None
    allow_unmatched: bool
    trigger_words: str | None
    steps: StepRange

    def __new__(
        cls,
        name: str = "",
        *,
        block_weights: str = "",
        depth: int | None = None,
        allow_unmatched: bool = False,
        trigger_words: str | None = None,
        steps: StepRange = ALL_STEPS,
    ) -> LoraName:
        self = super().__new__(cls, name)
        self.block_weights = block_weights
        self.depth = depth
        self.allow_unmatched = allow_unmatched
        self.trigger_words = trigger_words
        self.steps = steps
        return self

    def found(self, report: Report) -> LoraName:
        """The same under the name that its file has here."""
        match = find_lora(self)
        if match.note:
            report.note(match.note)
        return LoraName(match.name, **vars(self))


class StackedLora(NamedTuple):
    """A LoRA of a stack, with its file found."""

    lora: Lora
    steps: StepRange
    name: str
    """As the stack has it."""


class _Entry(NamedTuple):
    name: str | None
    model_strength: float
    clip_strength: float


def loras_in(
    stack: Stack | None, report: Report, *, allow_unmatched: bool = False, for_encoder: bool = False
) -> tuple[Lora, ...]:
    """The LoRAs in a stack, to be baked in. One with a range of steps is refused, unless it is for a text encoder."""
    loras = []
    for lora, steps, _ in loras_with_steps(stack, report, allow_unmatched=allow_unmatched):
        name = Path(lora.source).name
        if steps != ALL_STEPS and for_encoder:
            report.note(f"A text encoder has no steps, so any layers of {name} for it are applied whole.")
        elif steps != ALL_STEPS:
            raise cannot_bake(name, steps)
        loras.append(lora)
    return tuple(loras)


def loras_with_steps(
    stack: Stack | None, report: Report, *, allow_unmatched: bool = False, strength: float = 1.0
) -> list[StackedLora]:
    """The LoRAs in a stack, with their files found. Empty slots and LoRAs of strength 0 are left out.

    `strength` multiplies every LoRA's.
    """
    loras = []
    for entry in stack or ():
        name, model_strength, clip_strength = _read_entry(entry)
        model_strength, clip_strength = model_strength * strength, clip_strength * strength
        if name in _EMPTY_SLOTS:
            continue
        if model_strength == clip_strength == 0:  # its file need not even exist
            report.note(f"{str(name)[:200]} has strength 0, so it was left out.")
            continue
        options = _options_of(name)
        lora = Lora(
            resolve("lora", str(name)),
            strength=model_strength,
            text_strength=clip_strength,
            block_weights=options.block_weights,
            depth=options.depth,
            allow_unmatched=allow_unmatched or options.allow_unmatched,
            trigger_words=options.trigger_words,
        )
        loras.append(StackedLora(lora, options.steps, str(name)))
    check_count(loras)
    return loras


def _options_of(name: object) -> LoraName:
    return name if isinstance(name, LoraName) else LoraName()


def our_settings_in(stack: Stack | None) -> list[str]:
    """Name each setting in a stack that only our own nodes act on."""
    settings = []
    for name, _, _ in entries_on(stack or ()):
        options = _options_of(name)
        if options.steps != ALL_STEPS:
            settings.append(range_setting(name, options.steps))
        if options.block_weights.strip():
            settings.append(f"the block weights of {name}")
    return settings


def range_setting(name: str, steps: StepRange) -> str:
    """What a LoRA's range is called among those settings."""
    return f"the range of {name}, {steps}"


def entries_on(stack: Stack) -> list[tuple[str, float, float]]:
    """The name and the two strengths of each LoRA in a stack that does anything."""
    entries = []
    for name, model_strength, clip_strength in map(_read_entry, stack):
        if name and name not in _EMPTY_SLOTS and (model_strength or clip_strength):
            entries.append((name, model_strength, clip_strength))
    return entries


def tags_of(stack: Stack) -> str:
    """Return a tag for each LoRA that is on. It has a folder only where a bare name would not tell."""
    known, tags = library(), []
    for name, model, clip in entries_on(stack):
        options = _options_of(name)
        tags.append(Tag(known.name_for_tag(name), model, clip, options.block_weights, options.steps, options.depth))
    return " ".join(map(as_text, tags))


def trigger_words_of(stack: Stack, opened: Mapping[str, Tensors], report: Report) -> str:
    """Return the trigger words of every LoRA that is on, each phrase once. `opened` has the headers read so far."""
    phrases = []
    for name, _, _ in entries_on(stack):
        typed = _options_of(name).trigger_words
        if typed is not None:
            phrases.append(typed)
            continue
        with suppress(WeightloomError):  # a bad file from another pack is for the node that applies it to refuse
            tensors = opened[name] if name in opened else open_lora(Lora(resolve("lora", name)))
            phrases.append(triggers_of(tensors, report))
    return join_phrases(phrases)


def warn_of_repeats(earlier: Stack, added: Stack, report: Report) -> None:
    """Warn of each added LoRA whose weights are in the stack already, for some of the same steps."""
    names = [name for name, _, _ in entries_on([*earlier, *added])]
    weights = _weights_by_name(names)
    for position in range(len(entries_on(earlier)), len(names)):
        name = names[position]
        for other in names[:position]:
            if weights[other] == weights[name] and _options_of(name).steps.overlaps(_options_of(other).steps):
                repeat = "is on twice" if _same_name(other, name) else f"has the same weights as {other}"
                report.warn(f"{name} {repeat}, so its strengths add up. Remove one, unless you mean that.")


def _same_name(one: str, other: str) -> bool:
    return one.replace("\\", "/") == other.replace("\\", "/")


def _weights_by_name(names: Sequence[str]) -> dict[str, object]:
    """For each name, a value that is equal for copies of one LoRA."""
    paths = {name: path for name in names if (path := in_model_folders("lora", name)) and path.is_file()}
    weights = by_weights(paths.values())
    return {name: weights[paths[name]] if name in paths else name for name in names}


def _read_entry(entry: Sequence[Any]) -> _Entry:
    """Check one entry of a stack, which any pack may have made. One strength serves for both."""
    if isinstance(entry, list | tuple) and len(entry) >= 2 and isinstance(entry[0], str | None):
        with suppress(TypeError, ValueError, LookupError):
            model_strength = read_number(entry[1])
            clip_strength = read_number(entry[2]) if len(entry) > 2 else model_strength
            return _Entry(entry[0], model_strength, clip_strength)
    raise WeightloomError(
        f"The LoRA stack holds {str(entry)[:80]}, which is not a name and two strengths. Use the LoRAs node."
    )
