"""The first steps of the road: open a source, find the wanted model in it, and check it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Weight
from ..core.wording import counted, some, with_article
from ..families import FAMILIES
from ..families.anima import ADAPTER_FOLDERS, ADAPTER_PREFIX, ANIMA, ANIMA_ADAPTER
from ..families.base import Family
from ..families.checkpoint import Checkpoint
from ..families.identify import Component, check, find_components, is_stray
from ..families.t5 import TOKENIZER, TOKENIZER_FILES, UMT5
from ..files.shards import Tensors, open_set
from ..files.sources import Source, beside, components_of, locate, one_set
from ..files.stored import FileWeight, SourceFile, display_name
from ..lora.file import is_lora
from ..lora.guess import made_for
from ..quant.formats import attach_scales
from ..recipe.metadata import inherited, source_recipe

MAX_TOKENIZER_BYTES = 64 * 10**6


@dataclass(frozen=True)
class Found:
    tensors: Tensors
    component: Component


@dataclass
class Contents:
    """Everything in a source, from its headers."""

    path: Path
    sets: list[Tensors] = field(default_factory=list)
    found: list[Found] = field(default_factory=list)
    outside: list[str] = field(default_factory=list)
    errors: list[WeightloomError] = field(default_factory=list)
    """In a pipeline folder one broken component must not stop the others from loading."""

    @property
    def name(self) -> str:
        return display_name(self.path)

    @property
    def is_lora(self) -> bool:
        return not self.found and len(self.sets) == 1 and is_lora(self.sets[0].weights)

    def of(self, families: Collection[Family]) -> Found | None:
        matches = [found for found in self.found if found.component.family in families]
        matches.sort(key=lambda found: FAMILIES.index(found.component.family))
        twins = [found for found in matches if found.component.family is matches[0].component.family]
        if len(twins) > 1:
            places = some(found.component.prefix or found.tensors.name for found in twins)
            raise WeightloomError(
                f"{self.name} holds {len(twins)} {twins[0].component.family.label} models ({places}), "
                "and Weightloom will not guess between them. Use a file with just the one that you want."
            )
        return matches[0] if matches else None


def survey(source: Source) -> Contents:
    contents = Contents(locate(source))
    for path in components_of(contents.path).values():
        try:
            tensors = open_set(one_set(path))
            _refuse_clashes(tensors)
            weights = attach_scales(tensors.name, tensors.weights, tensors.metadata)
            components, outside = find_components(weights, tensors.metadata)
        except WeightloomError as error:
            contents.errors.append(error)
            continue
        contents.sets.append(tensors)
        contents.found += [Found(tensors, component) for component in components]
        contents.outside += outside if components else []
    if not contents.sets:
        raise contents.errors[0]
    return contents


def _refuse_clashes(tensors: Tensors) -> None:
    if clashing := [name for container in tensors.containers for name in container.clashing]:
        raise WeightloomError(
            f"{tensors.name} holds two tensors named {some(clashing, 2)}, and Weightloom will not guess between them. "
            "Export it again as a .safetensors file."
        )


def _what(family: Family) -> str:
    kind = {"model": " model", "text_encoder": " text encoder"}.get(family.kind, "")
    return with_article(family.label) + kind


def _wrong_kind(contents: Contents, families: Sequence[Family]) -> WeightloomError:
    if contents.errors:
        return contents.errors[0]
    kinds = {family.kind for family in families}
    wanted = "a model" if len(kinds) > 1 else "a VAE" if kinds == {"vae"} else _what(families[0])
    if contents.is_lora:
        model = made_for(contents.sets[0].weights, contents.sets[0].metadata)
        lora = with_article(f"{model} LoRA") if model else "a LoRA"
        return WeightloomError(f"{contents.name} is {lora}, not {wanted}; use LoRA Stack (or --lora) for it.")
    if not contents.found:
        return WeightloomError(
            f"{contents.name} is not {wanted} that Weightloom knows: its tensors have names such as "
            f"{some(list(contents.sets[0].weights)[:2])}. Use the stock loader for it."
        )
    found = min(contents.found, key=lambda found: FAMILIES.index(found.component.family)).component
    width = ""
    if found.family.kind == "text_encoder":
        norms = (
            weight for name, weight in found.weights.items() if name.endswith(("layer_norm.weight", "norm1.weight"))
        )
        width = next((f" ({norm.rows} wide)" for norm in norms), "")
    return WeightloomError(f"{contents.name} is {_what(found.family)}{width}, not {wanted}; {found.family.remedy}.")


def open_model(
    source: Source | Contents,
    report: Report,
    families: Sequence[Family] = FAMILIES,
    *,
    llm_adapter: Source | None = None,
    whole: bool = True,
) -> Checkpoint:
    """A checked model under our own names. With `whole` off, Anima may lack its adapter."""
    contents = source if isinstance(source, Contents) else survey(source)
    found = contents.of(families)
    if found is None or (contents.errors and len(families) == len(FAMILIES)):
        raise _wrong_kind(contents, families)
    tensors, family = found.tensors, found.component.family
    weights = family.to_native(contents.name, found.component.weights)
    metadata = inherited([tensors.metadata])
    recipe = source_recipe(contents.path.name, tensors.files, tensors.metadata)
    used = [found]

    if family is ANIMA:
        if adapter := _find_adapter(contents, llm_adapter):
            used.append(adapter)
            weights = {name: weight for name, weight in weights.items() if not name.startswith(ADAPTER_PREFIX)}
            checked, _ = check(adapter.tensors.name, ANIMA_ADAPTER, adapter.component.weights, report)
            weights |= {ADAPTER_PREFIX + name: weight for name, weight in checked.items()}
            if adapter.tensors is not tensors:
                other = adapter.tensors
                report.note(f"The LLM adapter comes from {other.name}.")
                recipe["llm_adapter"] = source_recipe(other.files[-1].path.name, other.files, other.metadata)
                metadata = inherited([metadata], licences_from=[other.metadata])
    elif llm_adapter is not None:
        raise WeightloomError(f"{contents.name} is {_what(family)}, which has no LLM adapter. Leave the adapter out.")
    if family is UMT5 and TOKENIZER not in weights and (tokenizer := _tokenizer_beside(contents.path)):
        weights[TOKENIZER] = FileWeight(tokenizer, TOKENIZER, "U8", (tokenizer.size,), 0)
        recipe["tokenizer"] = source_recipe(tokenizer.name, [tokenizer], {})

    weights, sizes = check(contents.name, family, weights, report)
    if family is ANIMA and "adapter_depth" not in sizes and whole:
        raise WeightloomError(
            f"{contents.name} has no LLM adapter, and Anima makes nonsense without one. Choose a file that has it "
            "(any complete Anima will do) as llm_adapter_name, or with --llm-adapter."
        )
    if family is UMT5 and TOKENIZER not in weights:
        report.warn(missing_tokenizer(contents.name))
    metadata |= _tags(contents.name, found, report)
    _note_leftovers(contents, used, report)
    return Checkpoint(contents.name, weights, metadata, recipe, family, sizes)


def missing_tokenizer(name: str) -> str:
    return (
        f"{name} has no tokenizer inside it or beside it, and ComfyUI needs one. "
        "Put spiece.model, from google/umt5-xxl, in the same folder."
    )


def _find_adapter(contents: Contents, chosen: Source | None) -> Found | None:
    if chosen is not None:
        other = survey(chosen)
        if adapter := other.of([ANIMA_ADAPTER]):
            return adapter
        if other.of([ANIMA]):
            raise WeightloomError(f"{other.name} has no LLM adapter. Choose a complete Anima file as the adapter.")
        raise _wrong_kind(other, [ANIMA_ADAPTER])
    if adapter := contents.of([ANIMA_ADAPTER]):
        return adapter
    sibling = beside(contents.path, *ADAPTER_FOLDERS)
    return survey(sibling).of([ANIMA_ADAPTER]) if sibling else None


def _tokenizer_beside(path: Path) -> SourceFile | None:
    found = beside(path, *TOKENIZER_FILES)
    if found is None:
        return None
    file = SourceFile.at(found)
    # A sentencepiece model opens with its first piece, which an HTML page or an LFS pointer does not.
    if not 2 < file.size <= MAX_TOKENIZER_BYTES or file.read_bytes(0, 3)[::2] != b"\n\n":
        raise WeightloomError(f"{file.name}, beside {path.name}, is not a sentencepiece model. Download it again.")
    return file


def _tags(name: str, found: Found, report: Report) -> dict[str, str]:
    """The family's identifying metadata, unless the source may be the model that it tells it from."""
    family, metadata = found.component.family, found.tensors.metadata

    def carries(key: str, value: str) -> bool:
        return "".join(value.split()).strip("{}").rpartition("{")[2] in "".join(metadata.get(key, "").split())

    if found.component.layout != "native" or all(carries(key, value) for key, value in family.tags.items()):
        return dict(family.tags)
    report.warn(
        f"{name} has {family.label}'s tensors but not its metadata, so it may be plain Wan 2.1 I2V. "
        "ComfyUI will take it, and anything made from it, for that."
    )
    return {}


def _note_leftovers(contents: Contents, used: list[Found], report: Report) -> None:
    others = [found.component.family for found in contents.found if not any(found is one for one in used)]
    if labels := [family.label for family in others if family is not ANIMA_ADAPTER]:
        report.note(f"{contents.name} also holds {some(labels)}, not used here.")
    if strays := [name for name in used[0].tensors.weights if is_stray(name)]:
        report.note(f"Dropped {counted(len(strays), 'stray buffer')}: {some(strays, 2)}.")
    unused = tuple(f".{start}" for found in contents.found for start in found.component.family.unused)
    outside = [name for name in contents.outside if not any(start in f".{name}" for start in unused)]
    if len(outside) < len(contents.outside):
        report.note("Left out lm_head, which a text encoder does not use.")
    if outside:
        report.warn(
            f"{contents.name} has {counted(len(outside), 'tensor')} outside any model that Weightloom knows, "
            f"not used here: {some(outside, 2)}."
        )


def open_as_is(contents: Contents) -> Checkpoint:
    """Any source under its own names, with each subfolder's name in front for a pipeline folder."""
    if contents.errors:
        raise contents.errors[0]
    weights: dict[str, Weight] = {}
    for folder, tensors in zip(components_of(contents.path), contents.sets, strict=True):
        found = attach_scales(tensors.name, tensors.weights, tensors.metadata)
        weights |= {f"{folder}.{name}" if folder else name: weight for name, weight in found.items()}
    metadata = {key: value for tensors in contents.sets for key, value in tensors.metadata.items()}
    files = [file for tensors in contents.sets for file in tensors.files]
    return Checkpoint(contents.name, weights, metadata, source_recipe(contents.path.name, files, metadata))
