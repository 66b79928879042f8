"""Open a model of no family that we know, keeping its names and its metadata."""

from __future__ import annotations

from collections.abc import Mapping

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Weight
from ..core.wording import first_few, with_article
from ..families import FAMILIES
from ..families.base import Family, template
from ..families.checkpoint import Checkpoint
from ..families.generic import GENERIC, block_numbering, diffusion_prefix, generic_family, is_marker
from ..families.relatives import relative_in
from ..families.survey import Contents, Opened
from ..quant.markers import HEADER_FIELD, cuts
from ..quant.unreadable import refuse_unreadable
from ..recipe.metadata import is_licence, is_made_anew, provenance
from ..recipe.tree import FromFile

_DIFFUSION_FOLDERS = ("transformer", "unet")
_ANOTHERS_WORKFLOW = ("prompt", "workflow")


def unknown_model(contents: Contents) -> Opened | None:
    """The set of shards whose main model is of no known family, if the source's is such a one."""
    if contents.is_lora or any(found.component.family.kind in ("model", "control") for found in contents.found):
        return None
    if len(contents.opened) > 1:
        return next((one for one in contents.opened if one.folder in _DIFFUSION_FOLDERS and one.outside), None)
    (only,) = contents.opened
    if not contents.found:
        return only
    # An all-in-one file may well have an encoder or a VAE that we know.
    shapes = {name: only.weights[name].shape for name in only.outside}
    is_most = 2 * sum(only.weights[name].numel for name in shapes) > sum(w.numel for w in only.weights.values())
    return only if generic_family(shapes).blocks.stack and (is_most or diffusion_prefix(shapes)) else None


def open_unknown(contents: Contents, opened: Opened, report: Report, *, diffusion_only: bool) -> Checkpoint:
    weights, tensors = dict(opened.weights), opened.tensors
    prefix = diffusion_prefix(weights)
    inside = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
    refuse_unreadable(inside if diffusion_only else weights)
    if not relative_in(inside):
        _refuse_remains(contents.name, inside)
    if len(inside) == len(weights):
        weights = inside
    elif diffusion_only:
        # Under a prefix ComfyUI would not see the markers.
        weights, prefix = inside | {name: weight for name, weight in weights.items() if is_marker(name)}, ""
    else:
        prefix = ""
    metadata = {
        key: value
        for key, value in tensors.metadata.items()
        if not (is_made_anew(key) or key in (HEADER_FIELD, *_ANOTHERS_WORKFLOW))
        if not tensors.containers[0].is_gguf or _is_text_in_gguf(key)
    }
    read = provenance(contents.path.name, tensors.files, tensors.metadata)
    recipe = FromFile(contents.path, (GENERIC,) * (diffusion_only and len(inside) < len(opened.weights)), read=read)
    checkpoint = Checkpoint(contents.name, weights, metadata, recipe, prefix=prefix)
    if others := [one.folder for one in contents.opened if one is not opened]:
        report.note(f"{contents.name} also holds {first_few(others)}, not used here.")
    if numbering := block_numbering(checkpoint.family_or_generic):
        report.note(f"In block weights and charts, blocks {numbering}.")
    return checkpoint


def _is_text_in_gguf(key: str) -> bool:
    """Its numbers describe the file, and would be written back as text."""
    return is_licence(key) or key in ("general.architecture", "config") or key.startswith("modelspec.")


def _is_named_as(family: Family, name: str) -> bool:
    return any(template(family.native_name(tail)) in family.templates for _, tail in cuts(name))


def _refuse_remains(source: str, weights: Mapping[str, Weight]) -> None:
    """A known model that has lost the very tensors that it is recognised by is damaged, and not unknown."""
    names = list({template(name): name for name in weights}.values())
    for family in (family for family in FAMILIES if family.detection.owns_its_names):
        if len(names) > 3 and sum(_is_named_as(family, name) for name in names) > 0.95 * len(names):
            raise WeightloomError(
                f"{source} is only part of {with_article(family.label)} model: "
                f"it is missing {first_few(family.detection.anchors)} or most of its layers. "
                "If it came in shards, download the rest; otherwise export it again."
            )


def open_as_is(contents: Contents) -> Checkpoint:
    """Any source under its own names, with each subfolder's name in front for a pipeline folder."""
    if contents.errors:
        raise contents.errors[0]
    weights = {
        f"{one.folder}.{name}" if one.folder else name: weight
        for one in contents.opened
        for name, weight in one.weights.items()
    }
    refuse_unreadable(weights)
    metadata = {key: value for tensors in contents.sets for key, value in tensors.metadata.items()}
    files = [file for tensors in contents.sets for file in tensors.files]
    recipe = FromFile(contents.path, read=provenance(contents.path.name, files, metadata))
    return Checkpoint(contents.name, weights, metadata, recipe)
