"""The `weightloom` command's options."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .core.errors import WeightloomError
from .core.numbers import read_number, read_whole_number
from .core.report import Report
from .core.wording import one_line
from .files.sources import locate
from .lora.library import Library, library_in
from .lora.named_loras import find_named
from .lora.picture_text import read_picture_text
from .lora.tag_context import TAG
from .merge.methods import BY_RATIO, METHODS
from .quant.precision import PLAIN, PRECISIONS
from .recipe.lora import Lora
from .recipe.lora_export import DEFAULT_RANK, NAMES, read_size
from .recipe.steps import ALL_STEPS, cannot_bake
from .sinks.options import LAYOUTS

FOR_MANY = ("weights", "base", "density", "seed")
"""The options of a merge that only merge_many takes."""


def _lora(text: str) -> Lora:
    """Read FILE or FILE:STRENGTH, where FILE may itself hold a colon, as in C:\\loras\\a.safetensors."""
    path, _, strength = text.rpartition(":")
    if os.path.exists(text) or not path:
        return Lora(text)
    try:
        return Lora(path, read_number(strength))
    except ValueError:
        if os.path.exists(path):
            hint = f"{strength[:40]!r} is not a strength; write it like {path}:0.8"
            raise argparse.ArgumentTypeError(one_line(hint)) from None
        return Lora(text)


class _Prompt(str):
    """A text that names LoRAs. It stands for them until the folders to search are known."""


class _AddLoras(argparse.Action):
    """Adds the LoRA in each argument, or those that its tags name."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        namespace.lora = list(namespace.lora or ())
        for text in [values] if isinstance(values, str) else values:
            if (TAG.search(text) or read_picture_text(text).rest) and not os.path.exists(text):
                namespace.lora.append(Lora(_Prompt(text)))
                continue
            try:
                namespace.lora.append(_lora(text))
            except argparse.ArgumentTypeError as error:
                parser.error(str(error))


def _loras_named_in(prompt: Lora, library: Library, remarks: Report) -> list[Lora]:
    """The LoRAs of a prompt. The options that followed it are for the last."""
    loras = []
    for named in find_named(str(prompt.source), library).checked(remarks):
        tag = named.tag
        if tag.steps != ALL_STEPS:
            raise cannot_bake(tag.name, tag.steps)
        text_strength = None if tag.strength_clip == tag.strength else tag.strength_clip
        loras.append(Lora(named.listed, tag.strength, text_strength, tag.block_weights, tag.depth))
    if loras:
        last = loras[-1]
        loras[-1] = replace(
            last, block_weights=prompt.block_weights or last.block_weights, depth=prompt.depth or last.depth
        )
    return loras


def _find_tagged_files(args: argparse.Namespace) -> None:
    """Put each prompt's LoRAs in its place."""
    if not any(isinstance(lora.source, _Prompt) for lora in args.lora):
        return
    library = library_in([locate(folder) for folder in args.search or ["."]])
    given, args.lora = args.lora, []
    for lora in given:
        args.lora += _loras_named_in(lora, library, args.remarks) if isinstance(lora.source, _Prompt) else [lora]


def _number(text: str) -> float:
    try:
        return read_number(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a number; write it like 0.5") from None


def _count(text: str) -> int:
    try:
        return read_whole_number(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a whole number") from None


class _ForLastLora(argparse.Action):
    """Sets a field of the LoRA that came before this option."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if not namespace.lora:
            parser.error(f"{option_string} must follow the LoRA that it is for")
        namespace.lora[-1] = replace(namespace.lora[-1], **{self.dest: values})


def _field(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} has no value; write it like title=My model")
    return key, value


def _size(text: str) -> int:
    try:
        return read_size(text)
    except WeightloomError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_save_options(command: argparse.ArgumentParser) -> None:
    """Add the options of every command that writes. save_keywords passes them on."""
    command.add_argument("-o", "--out", "--output", required=True, help="the file or folder to write")
    command.add_argument("--force", action="store_true", help="replace OUT if it exists")
    about = "a field for the header, such as title=My model or thumbnail=picture.png"
    command.add_argument("--meta", action="append", type=_field, default=[], metavar="KEY=VALUE", help=about)


def save_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options of every command that writes, as the Python functions take them."""
    return {"force": args.force, "metadata": dict(args.meta)}


def _add_format_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--precision", default="keep", choices=PRECISIONS)
    command.add_argument("--layout", default="native", choices=LAYOUTS)
    command.add_argument("--prefix", help="a key prefix instead of the published one, or none")
    command.add_argument("--keep-layers", default="", metavar="TEXT", help="more layers to leave unquantised")
    command.add_argument("--convrot", action="store_true", help="rotate columns before rounding to int8")
    command.add_argument("--fast-fp8", action="store_true", help="let FP8 layers use the GPU's FP8 units")


def format_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that choose a model's format, as the Python functions take them."""
    return given(args, "precision", "layout", "prefix", "keep_layers", "convrot", "fast_fp8")


def _add_device(command: argparse.ArgumentParser) -> None:
    command.add_argument("--device", default="cpu", help="where the arithmetic runs, such as cuda")


def _add_lora_options(command: argparse.ArgumentParser) -> None:
    about = "a LoRA, or a prompt with tags such as <lora:name:0.8>"
    command.add_argument("--lora", action=_AddLoras, default=[], metavar="FILE[:STRENGTH]", help=about)
    about = "where the LoRAs that tags name are; the current folder by default"
    command.add_argument("--search", action="append", default=[], metavar="FOLDER", help=about)
    command.set_defaults(remarks=Report())
    command.add_argument("--block-weights", action=_ForLastLora, metavar="TEXT", help="for the LoRA before it")
    about = "blocks that the LoRA before it was trained on"
    command.add_argument("--lora-depth", dest="depth", action=_ForLastLora, type=_count, help=about)
    command.add_argument("--allow-unmatched", action="store_true", help="go on when some LoRA layers have no place")


def _add_new_lora_options(command: argparse.ArgumentParser, rank: int | None, about_rank: str) -> None:
    command.add_argument("--rank", type=_count, default=rank, help=about_rank)
    about = "a limit such as 50MB, spent where it helps most"
    command.add_argument("--max-size", type=_size, metavar="SIZE", help=about)
    command.add_argument("--no-diffs", dest="diffs", action="store_false", help="leave out norms, biases and tables")
    about = "how tensors are named: kohya is for the trainers, and source keeps the input's own"
    command.add_argument("--names", default=NAMES[0], choices=NAMES, help=about)
    _add_device(command)


def _inspect_command(command: argparse.ArgumentParser) -> None:
    command.add_argument("paths", nargs="+", metavar="PATH")
    command.add_argument("--json", action="store_true")
    either = command.add_mutually_exclusive_group()
    either.add_argument("--problems", action="store_true", help="list only the files that will not load")
    either.add_argument("--hash", action="store_true", help="read each file whole, for the hash that Civitai shows")


def _add_keep_training(command: argparse.ArgumentParser) -> None:
    about = "keep what the trainer recorded, such as folders and captions; not for a file that you share"
    command.add_argument("--keep-training", action="store_true", help=about)


def _add_each(command: argparse.ArgumentParser) -> None:
    about = "save each file, and each in a folder, on its own into the folder OUT; skips what is done"
    command.add_argument("--each", action="store_true", help=about)


def _edit_command(command: argparse.ArgumentParser) -> None:
    _add_save_options(command)
    command.add_argument("source", metavar="FILE")
    about = "a field to take out; or workflow; or recipe; or training, for its folders, captions and settings"
    command.add_argument("--remove", action="append", default=[], metavar="KEY", help=about)


def _convert_command(command: argparse.ArgumentParser) -> None:
    _add_save_options(command)
    _add_format_options(command)
    _add_device(command)
    command.add_argument("sources", nargs="+", metavar="SOURCE")
    _add_each(command)
    _add_keep_training(command)
    _add_lora_options(command)
    command.add_argument("--llm-adapter", metavar="FILE", help="take Anima's LLM adapter from this file")
    command.add_argument("--component", help="which model to take from a file that holds several, such as vae")
    command.add_argument("--text-encoder", metavar="FILE", help="with --vae, write an all-in-one checkpoint")
    command.add_argument("--vae", metavar="FILE")


def _merge_command(command: argparse.ArgumentParser) -> None:
    _add_save_options(command)
    _add_format_options(command)
    _add_device(command)
    command.add_argument("models", nargs="+", metavar="MODEL")
    command.add_argument("--method", default="blend", choices=METHODS)
    command.add_argument("--ratio", type=_number, help="for blend and add_difference; 0.5 by default")
    command.add_argument("--weights", metavar="LIST", help="for the other methods: one for each model, such as 1,1,2")
    command.add_argument("--base", metavar="FILE", help="for ties and dare: what the models were trained from")
    command.add_argument("--density", type=_number, help="for ties and dare: the share of each change to keep")
    command.add_argument("--seed", type=_count, help="for dare")
    command.add_argument("--block-ratios", default="", metavar="TEXT", help='such as "0-9=0.2, llm_adapter=0"')
    _add_lora_options(command)


def _rebuild_command(command: argparse.ArgumentParser) -> None:
    _add_save_options(command)
    command.add_argument("source", metavar="FILE", help="a file that Weightloom saved, or its recipe as JSON")
    command.add_argument("--search", action="append", default=[], metavar="FOLDER", help="where the sources are")
    command.add_argument("--precision", choices=PRECISIONS, help="instead of the recipe's")
    _add_device(command)


def _lora_command(command: argparse.ArgumentParser) -> None:
    _add_save_options(command)
    command.add_argument("lora", nargs="+", action=_AddLoras, metavar="LORA[:STRENGTH]")
    _add_each(command)
    _add_keep_training(command)
    _add_lora_options(command)
    command.add_argument("--model", metavar="BASE", help="the model that they are for; DoRA and OFT need it")
    command.add_argument("--text-encoder", metavar="FILE", help="the same for their text-encoder layers")
    _add_new_lora_options(command, 0, "the most for any layer; 0, the default, loses nothing")


def _extract_command(command: argparse.ArgumentParser) -> None:
    _add_save_options(command)
    command.add_argument("tuned", metavar="TUNED")
    command.add_argument("base", metavar="BASE")
    command.add_argument("--component", help="which model to take from files that hold several, such as text_encoder")
    _add_new_lora_options(command, None, f"the most for any layer; {DEFAULT_RANK} unless --max-size is given")


def _repack_command(command: argparse.ArgumentParser) -> None:
    _add_save_options(command)
    command.add_argument("--precision", default="keep", choices=("keep", *PLAIN))
    command.add_argument("sources", nargs="+", metavar="[PREFIX=]SOURCE[:PRECISION]")
    command.add_argument("--remove-sources", action="store_true", help="delete shards and indexes once OUT is verified")
    _add_keep_training(command)


def _verify_command(command: argparse.ArgumentParser) -> None:
    command.add_argument("paths", nargs="+", metavar="PATH")


# Each command's summary, and the function that adds its options.
_COMMANDS = {
    "inspect": ("say what a model or LoRA is, from its headers", _inspect_command),
    "convert": ("merge LoRAs into a model and change its precision or layout", _convert_command),
    "merge": ("merge models of one kind", _merge_command),
    "rebuild": ("make a file again from its recipe", _rebuild_command),
    "lora": ("save LoRAs as one plain LoRA: to fix, combine or shrink them", _lora_command),
    "extract": ("save the difference of two models as a LoRA", _extract_command),
    "edit": ("change a file's title, trigger words or other fields, and nothing else", _edit_command),
    "repack": ("join shards and components of any model into one file", _repack_command),
    "verify": ("check saved files and folders against their proofs", _verify_command),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="weightloom", description="Inspect, merge, quantise and save model files.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (summary, add_options) in _COMMANDS.items():
        description = summary.capitalize() + "."
        add_options(commands.add_parser(name, help=summary, description=description, allow_abbrev=False))
    return parser


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return those of these options that have a value, so that the rest take the Python function's default."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _merge_misuse(args: argparse.Namespace) -> str | None:
    """Return what is wrong with a merge's options: too many models, or an option that its method would ignore."""
    if args.method in BY_RATIO and not 2 <= len(args.models) <= 3:
        return f"{args.method} takes two or three models; for more, use --method average"
    if args.method in BY_RATIO:
        ignored = given(args, *FOR_MANY)
    elif METHODS[args.method].against_base:
        ignored = given(args, "ratio")
    else:
        ignored = given(args, "ratio", "density", "seed")
    if ignored:
        return f"--{next(iter(ignored))} does nothing with --method {args.method}"
    return None


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Read a command line, or exit with status 2."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command == "merge":
        problem = _merge_misuse(args)
        if problem:
            parser.error(problem)
    if args.command == "convert" and len(args.sources) > 1 and not args.each:
        parser.error("convert takes one source; for several, add --each")
    if "remarks" in args:
        _find_tagged_files(args)
    return args
