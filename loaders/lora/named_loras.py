"""The LoRAs that a prompt or a picture's text names, found among someone's files."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.wording import counted, first_few
from ..recipe.lora import check_count
from .library import Library, MayRead, NoMatchError, read_all
from .picture_text import PictureText, Resource, read_picture_text, search_page
from .tag_context import TAG, without_tags
from .tags import Tag, read_tags

_MOST_NAMED = 20


@dataclass
class NamedLora:
    """One LoRA of a text."""

    tag: Tag
    listed: str = ""
    """Its name in the library. Empty if it was not found."""
    problem: str = ""
    """Why not."""
    page: str = ""
    """Where to look for it, if the text tells."""


@dataclass
class NamedLoras:
    """All that a text says of LoRAs."""

    prompt: str
    """Without its tags."""
    loras: list[NamedLora] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """One for each tag that cannot be followed."""
    remarks: Report = field(default_factory=Report)

    def checked(self, report: Report) -> list[NamedLora]:
        """Return the LoRAs, or raise one error that names each that cannot be used."""
        report.take_over(self.remarks)
        problems = list(self.problems)
        for lora in self.loras:
            if lora.problem:
                problems.append(f"{lora.problem} Look for it at {lora.page}" if lora.page else lora.problem)
            if lora.tag.may_be_swapped:
                report.warn(f"{lora.tag.how_it_was_read()} To say which, write unet= and te= before them.")
        if problems:
            raise WeightloomError(" ".join(problems))
        return self.loras


def find_named(text: str, library: Library, may_read: MayRead = read_all) -> NamedLoras:
    """Find the LoRAs of a prompt. Of a picture's whole text, they are those of its first prompt, once each."""
    picture = read_picture_text(text)
    check_count(picture.resources)
    tagged = read_tags(picture.prompt, is_from_a1111=picture.is_from_a1111)
    named = NamedLoras(without_tags(picture.prompt), problems=tagged.problems, remarks=Report(warnings=tagged.warnings))
    library.look_again()
    for tag in tagged.tags:
        lora = _find_tag(tag, picture, library, may_read, named.remarks)
        if not (picture.rest and any(_is_repeat(lora, earlier) for earlier in named.loras)):
            named.loras.append(lora)
    _add_resources(picture.resources, library, named)
    _name_the_others(picture, named.remarks)
    if any(lora.problem and lora.page for lora in named.loras) and not may_read(0, 1) and library.count_unread():
        named.remarks.warn(
            f"The hashes of {counted(library.count_unread(), 'LoRA')} are not known yet, so a missing one may be "
            f"among them. Paste again to read more."
        )
    return named


def _is_repeat(lora: NamedLora, earlier: NamedLora) -> bool:
    is_the_same = (lora.listed or lora.tag.name) == (earlier.listed or earlier.tag.name)
    return is_the_same and lora.tag.steps.overlaps(earlier.tag.steps)


def _find_tag(tag: Tag, picture: PictureText, library: Library, may_read: MayRead, remarks: Report) -> NamedLora:
    sha256 = picture.hashes.get(tag.name.replace(",", "").casefold(), "")  # A1111 lists it without its commas
    try:
        match = library.find(tag.name, sha256, may_read)
    except NoMatchError as error:
        return NamedLora(tag, problem=str(error), page=search_page(sha256) if sha256 else "")
    if match.note:
        remarks.note(match.note)
    if match.warning:
        remarks.warn(match.warning)
    return NamedLora(tag, match.name)


def _add_resources(resources: list[Resource], library: Library, named: NamedLoras) -> None:
    """Add the LoRAs that Civitai lists. One that has no tag's file, but a tag's strength, is taken to be that tag's."""
    files = {resource: library.with_version(resource.version) for resource in resources}
    tagged_files = {lora.listed for lora in named.loras}
    unclaimed = [lora for lora in named.loras if lora.listed not in files.values()]
    for resource, listed in files.items():
        if listed in tagged_files:
            continue
        alike = [lora for lora in unclaimed if lora.tag.strength == resource.strength and not (listed and lora.listed)]
        if alike:
            lora = alike[0]
            unclaimed.remove(lora)
        else:
            tag = Tag(resource.name, resource.strength, resource.strength)
            lora = NamedLora(tag, problem=f"No LoRA here has a sidecar that says it is {resource.name}. Download it.")
            named.loras.append(lora)
        if listed:
            lora.listed, lora.problem = listed, ""
            named.remarks.note(f"{lora.tag.name} was found by the id in its sidecar: {listed}.")
        elif len(alike) < 2:  # or the page may be another tag's
            lora.page = resource.page


def _name_the_others(picture: PictureText, remarks: Report) -> None:
    """Name the LoRAs that only the negative prompt or a later pass has."""

    def names_in(text: str) -> list[str]:
        return [inside.partition(":")[0].strip() for inside in TAG.findall(text)]

    in_the_prompt = set(names_in(picture.prompt))
    others = [name for name in dict.fromkeys(names_in(picture.rest)) if name not in in_the_prompt]
    if others:
        remarks.warn(
            f"Left out, since only the negative prompt or a later pass has it: {first_few(others, _MOST_NAMED)}."
        )
