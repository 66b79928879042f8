"""Open a model of no family that we know, keeping its names and its metadata."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Weight
from ..core.wording import first_few, with_article
from ..families import FAMILIES
from ..families.base import Family, template
from ..families.bundled_encoders import encoders_in
from ..families.checkpoint import Checkpoint
from ..families.generic import GENERIC, GENERIC_ENCODERS, block_numbering, diffusion_prefix, generic_family, is_marker
from ..families.relatives import relative_in
from ..families.survey import Contents, Opened
from ..files.shards import Tensors
from ..files.stored import SourceFile
from ..quant.markers import HEADER_FIELD, cuts
from ..quant.unreadable import refuse_unreadable
from ..recipe.metadata import is_licence, is_made_anew, provenance, provenance_of
from ..recipe.tree import FromFile

_DIFFUSION_FOLDERS = ("transformer", "unet")
_WORKFLOW_FIELDS = ("prompt", "workflow")  # of whoever made the source
# A file is what is left of a known model if it has this many kinds of name, and over this share are that model's.
_REMAINS_MIN_NAMES = 4
_REMAINS_SHARE = 0.95


def unknown_model(contents: Contents) -> Opened | None:
    """Return the set of shards that holds the source's main model, if that model is of no known family."""
    if contents.is_lora:
        return None
    if any(model.component.family.kind in ("model", "control") for model in contents.found):
        return None
    if len(contents.opened) > 1:
        return _unknown_in_pipeline(contents)
    (opened,) = contents.opened
    # An all-in-one file may well have an encoder or a VAE that we know.
    if not contents.found or _has_model_outside(opened):
        return opened
    return None


def _unknown_in_pipeline(contents: Contents) -> Opened | None:
    for opened in contents.opened:
        if opened.folder in _DIFFUSION_FOLDERS and opened.outside:
            return opened
    return None


def _has_model_outside(opened: Opened) -> bool:
    """True if the tensors outside the known models have blocks, and are most of the file or a diffusion model."""
    shapes = {name: opened.weights[name].shape for name in opened.outside}
    if not generic_family(shapes).blocks.stack:
        return False
    elements_outside = sum(opened.weights[name].numel for name in shapes)
    elements = sum(weight.numel for weight in opened.weights.values())
    return 2 * elements_outside > elements or bool(diffusion_prefix(shapes))


def open_unknown(contents: Contents, opened: Opened, report: Report, *, diffusion_only: bool) -> Checkpoint:
    """Return the model that `unknown_model` gave. `diffusion_only` leaves out the rest of an all-in-one file."""
    weights = dict(opened.weights)
    prefix = diffusion_prefix(weights)
    diffusion = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
    refuse_unreadable(diffusion if diffusion_only else weights)
    if not relative_in(diffusion):
        _refuse_remains(contents.name, diffusion)

    take: tuple[str, ...] = ()
    if len(diffusion) == len(weights):
        weights = diffusion
    elif diffusion_only:
        markers = {name: weight for name, weight in weights.items() if is_marker(name)}
        weights = diffusion | markers
        prefix = ""  # under a prefix ComfyUI would not see the markers
        take = (GENERIC,)
    else:
        prefix = ""  # every component keeps its full names

    tensors = opened.tensors
    metadata = _carried_metadata(tensors)
    read = provenance_of(contents.path.name, tensors)
    recipe = FromFile(contents.path, take=take, read=read)
    checkpoint = Checkpoint(contents.name, weights, metadata, recipe, prefix=prefix)

    other_folders = [other.folder for other in contents.opened if other is not opened]
    if other_folders:
        report.note(f"{contents.name} also holds {first_few(other_folders)}, not used here.")
    numbering = block_numbering(checkpoint.family_or_generic)
    if numbering:
        report.note(f"In block weights and charts, blocks {numbering}.")
    return checkpoint


def open_encoders(contents: Contents, report: Report) -> Checkpoint | None:
    """Return the text encoders in an all-in-one file of no known family, or a lone CLIP. None if it is neither."""
    opened = unknown_model(contents)
    if opened is None:
        return None
    encoders = encoders_in(open_unknown(contents, opened, report, diffusion_only=False))
    if encoders is None:
        return None
    assert isinstance(encoders.recipe, FromFile)
    return replace(encoders, recipe=replace(encoders.recipe, take=(GENERIC_ENCODERS,)))


def _carried_metadata(tensors: Tensors) -> dict[str, str]:
    """Return the header fields that will still be true of a file made from this one."""
    metadata = {}
    for key, value in tensors.metadata.items():
        if is_made_anew(key) or key == HEADER_FIELD or key in _WORKFLOW_FIELDS:
            continue
        if tensors.containers[0].is_gguf and not _is_text_in_gguf(key):
            continue
        metadata[key] = value
    return metadata


def _is_text_in_gguf(key: str) -> bool:
    """True for a GGUF field that holds text. Its numbers describe the file, and would be written back as text."""
    return is_licence(key) or key in ("general.architecture", "config") or key.startswith("modelspec.")


def _is_named_as(family: Family, name: str) -> bool:
    """True if the family has such a name, under any prefix and in any layout."""
    return any(template(family.native_name(tail)) in family.templates for _, tail in cuts(name))


def _refuse_remains(source: str, weights: Mapping[str, Weight]) -> None:
    """Refuse a known model that has lost the very tensors that it is recognised by: it is damaged, not unknown."""
    name_by_template = {template(name): name for name in weights}
    names = list(name_by_template.values())
    if len(names) < _REMAINS_MIN_NAMES:
        return
    for family in FAMILIES:
        if not family.detection.owns_its_names:
            continue
        known_names = [name for name in names if _is_named_as(family, name)]
        if len(known_names) > _REMAINS_SHARE * len(names):
            raise WeightloomError(
                f"{source} is only part of {with_article(family.label)} model: "
                f"it is missing {first_few(family.detection.anchors)} or most of its layers. "
                "If it came in shards, download the rest; otherwise export it again."
            )


def open_as_is(contents: Contents) -> Checkpoint:
    """Return any source under its own names, with each subfolder's name in front for a pipeline folder."""
    if contents.errors:
        raise contents.errors[0]
    weights: dict[str, Weight] = {}
    metadata: dict[str, str] = {}
    files: list[SourceFile] = []
    for opened in contents.opened:
        prefix = f"{opened.folder}." if opened.folder else ""
        for name, weight in opened.weights.items():
            weights[prefix + name] = weight
        metadata |= opened.tensors.metadata
        files += opened.tensors.files
    refuse_unreadable(weights)
    recipe = FromFile(contents.path, read=provenance(contents.path.name, files, metadata))
    return Checkpoint(contents.name, weights, metadata, recipe)
