"""The `weightloom` command's options."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .core.errors import WeightloomError
from .core.numbers import read_number
from .core.wording import one_line
from .merge.methods import BY_RATIO, METHODS
from .quant.precision import PLAIN, PRECISIONS
from .recipe.lora import Lora
from .recipe.lora_export import DEFAULT_RANK, read_size

FOR_MANY = ("weights", "base", "density", "seed")


def _lora(text: str) -> Lora:
    """FILE or FILE:STRENGTH, where FILE may itself hold a colon, as in C:\\loras\\a.safetensors."""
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


def _number(text: str) -> float:
    try:
        return read_number(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a number; write it like 0.5") from None


def _count(text: str) -> int:
    if not _number(text).is_integer():
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a whole number")
    return int(text) if text.isascii() and text.isdigit() else int(_number(text))


class _ForLastLora(argparse.Action):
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


def _add_device(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--device", default="cpu", help="where the arithmetic runs, such as cuda")


def _add_lora_options(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--lora", action="append", type=_lora, default=[], metavar="FILE[:STRENGTH]")
    sub.add_argument("--block-weights", action=_ForLastLora, metavar="TEXT", help="for the LoRA before it")
    about = "blocks that the LoRA before it was trained on"
    sub.add_argument("--lora-depth", dest="depth", action=_ForLastLora, type=_count, help=about)
    sub.add_argument("--allow-unmatched", action="store_true", help="go on when some LoRA layers have no place")


def _add_new_lora_options(sub: argparse.ArgumentParser, rank: int | None, about_rank: str) -> None:
    sub.add_argument("--rank", type=_count, default=rank, help=about_rank)
    sub.add_argument("--max-size", type=_size, metavar="SIZE", help="a limit such as 50MB, spent where it helps most")
    sub.add_argument("--no-diffs", dest="diffs", action="store_false", help="leave out norms, biases and tables")
    _add_device(sub)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="weightloom", description="Inspect, merge, quantise and save model files.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *, writes: bool = False, saves: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False)
        if writes or saves:
            sub.add_argument("-o", "--out", "--output", required=True, help="the file or folder to write")
            sub.add_argument("--force", action="store_true", help="replace OUT if it exists")
            about = "a field for the header, such as title=My model or thumbnail=picture.png"
            sub.add_argument("--meta", action="append", type=_field, default=[], metavar="KEY=VALUE", help=about)
        if saves:
            sub.add_argument("--precision", default="keep", choices=PRECISIONS)
            sub.add_argument("--layout", default="native", choices=("native", "diffusers"))
            sub.add_argument("--prefix", help="a key prefix instead of the published one, or none")
            sub.add_argument("--keep-layers", default="", metavar="TEXT", help="more layers to leave unquantised")
            sub.add_argument("--convrot", action="store_true", help="rotate columns before rounding to int8")
            sub.add_argument("--fast-fp8", action="store_true", help="let FP8 layers use the GPU's FP8 units")
            _add_device(sub)
        return sub

    sub = command("inspect", "say what a model or LoRA is, from its headers")
    sub.add_argument("paths", nargs="+", metavar="PATH")
    sub.add_argument("--json", action="store_true")

    sub = command("convert", "merge LoRAs into a model and change its precision or layout", saves=True)
    sub.add_argument("source")
    _add_lora_options(sub)
    sub.add_argument("--llm-adapter", metavar="FILE", help="take Anima's LLM adapter from this file")
    sub.add_argument("--component", help="which model to take from a file that holds several, such as vae")
    sub.add_argument("--text-encoder", metavar="FILE", help="with --vae, write an all-in-one checkpoint")
    sub.add_argument("--vae", metavar="FILE")

    sub = command("merge", "merge models of one kind", saves=True)
    sub.add_argument("models", nargs="+", metavar="MODEL")
    sub.add_argument("--method", default="blend", choices=METHODS)
    sub.add_argument("--ratio", type=_number, help="for blend and add_difference; 0.5 by default")
    sub.add_argument("--weights", metavar="LIST", help="for the other methods: one for each model, such as 1,1,2")
    sub.add_argument("--base", metavar="FILE", help="for ties and dare: what the models were trained from")
    sub.add_argument("--density", type=_number, help="for ties and dare: the share of each change to keep")
    sub.add_argument("--seed", type=_count, help="for dare")
    sub.add_argument("--block-ratios", default="", metavar="TEXT", help='such as "0-9=0.2, llm_adapter=0"')
    _add_lora_options(sub)

    sub = command("rebuild", "make a file again from its recipe", writes=True)
    sub.add_argument("source", metavar="FILE", help="a file that Weightloom saved, or its recipe as JSON")
    sub.add_argument("--search", action="append", default=[], metavar="FOLDER", help="where the sources are")
    sub.add_argument("--precision", choices=PRECISIONS, help="instead of the recipe's")
    _add_device(sub)

    sub = command("lora", "save LoRAs as one plain LoRA: to fix, combine or shrink them", writes=True)
    sub.add_argument("lora", nargs="+", action="extend", type=_lora, metavar="LORA[:STRENGTH]")
    _add_lora_options(sub)
    sub.add_argument("--model", metavar="BASE", help="the model that they are for; DoRA and OFT need it")
    sub.add_argument("--text-encoder", metavar="FILE", help="the same for their text-encoder layers")
    _add_new_lora_options(sub, 0, "the most for any layer; 0, the default, loses nothing")

    sub = command("extract", "save the difference of two models as a LoRA", writes=True)
    sub.add_argument("tuned", metavar="TUNED")
    sub.add_argument("base", metavar="BASE")
    sub.add_argument("--component", help="which model to take from files that hold several, such as text_encoder")
    _add_new_lora_options(sub, None, f"the most for any layer; {DEFAULT_RANK} unless --max-size is given")

    sub = command("repack", "join shards and components of any model into one file", writes=True)
    sub.add_argument("--precision", default="keep", choices=("keep", *PLAIN))
    sub.add_argument("sources", nargs="+", metavar="[PREFIX=]SOURCE[:PRECISION]")
    sub.add_argument("--remove-sources", action="store_true", help="delete shards and indexes once OUT is verified")

    sub = command("verify", "check saved files and folders against their proofs")
    sub.add_argument("paths", nargs="+", metavar="PATH")
    return parser


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _misused(args: argparse.Namespace) -> str | None:
    """An option that a merge's method would ignore."""
    if args.method in BY_RATIO and not 2 <= len(args.models) <= 3:
        return f"{args.method} takes two or three models; for more, use --method average"
    idle = (
        FOR_MANY
        if args.method in BY_RATIO
        else ("ratio", *["density", "seed"] * (not METHODS[args.method].against_base))
    )
    return next((f"--{name} does nothing with --method {args.method}" for name in given(args, *idle)), None)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command == "merge" and (problem := _misused(args)):
        parser.error(problem)
    return args
