"""The `weightloom` command. Exit 0 on success, 1 for a refused input, 2 for wrong usage."""

from __future__ import annotations

import argparse
import gc
import io
import json
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from .core.environment import setting
from .core.errors import WeightloomError
from .core.numbers import read_number
from .core.report import Progress, Report, no_progress
from .core.wording import one_line
from .jobs.inspection import inspect_all
from .merge.methods import BY_RATIO, METHODS
from .quant.precision import PLAIN, PRECISIONS
from .recipe.export import DEFAULT_RANK, read_size
from .recipe.lora import Lora

_SAVE_OPTIONS = ("precision", "layout", "prefix", "keep_layers", "convrot", "fast_fp8", "device", "force")
_FOR_MANY = ("weights", "base", "density", "seed")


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


def _add_lora_options(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--lora", action="append", type=_lora, default=[], metavar="FILE[:STRENGTH]")
    sub.add_argument("--block-weights", action=_ForLastLora, metavar="TEXT", help="for the LoRA before it")
    about = "blocks that the LoRA before it was trained on"
    sub.add_argument("--lora-depth", dest="depth", action=_ForLastLora, type=_count, help=about)
    sub.add_argument("--allow-unmatched", action="store_true", help="go on when some LoRA modules have no place")


def _add_new_lora_options(sub: argparse.ArgumentParser, rank: int | None, about_rank: str) -> None:
    sub.add_argument("--rank", type=_count, default=rank, help=about_rank)
    sub.add_argument("--max-size", type=_size, metavar="SIZE", help="a limit such as 50MB, spent where it helps most")
    sub.add_argument("--no-diffs", dest="diffs", action="store_false", help="leave out norms, biases and tables")
    sub.add_argument("--device", default="cpu", help="where the arithmetic runs, such as cuda")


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
            sub.add_argument("--fast-fp8", action="store_true", help="let FP8 layers use the card's FP8 units")
            sub.add_argument("--device", default="cpu", help="where the arithmetic runs, such as cuda")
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
    sub.add_argument("--device", default="cpu", help="where the arithmetic runs, such as cuda")

    sub = command("lora", "save LoRAs as one plain LoRA: to fix, combine or shrink them", writes=True)
    sub.add_argument("lora", nargs="+", action="extend", type=_lora, metavar="LORA[:STRENGTH]")
    _add_lora_options(sub)
    sub.add_argument("--model", metavar="BASE", help="the model that they are for; DoRA and OFT need it")
    sub.add_argument("--text-encoder", metavar="FILE", help="the same for their text-encoder modules")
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


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield no_progress
        return
    from tqdm import tqdm

    with tqdm(unit="B", unit_scale=True, leave=False) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show


def _repack(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs.repack import CASTS, Part, repack

    parts = []
    for text in args.sources:
        match = re.fullmatch(rf"(?:([\w.-]*)=)?(.*?)(?::({'|'.join(CASTS)}))?", text, re.DOTALL)
        parts.append(Part(text) if os.path.exists(text) or not match else Part(match[2], match[1] or "", match[3]))
    return repack(
        parts,
        args.out,
        precision=args.precision,
        remove_sources=args.remove_sources,
        force=args.force,
        progress=progress,
        metadata=dict(args.meta),
    )


def _loras(args: argparse.Namespace) -> list[Lora]:
    return [replace(lora, allow_unmatched=args.allow_unmatched) for lora in args.lora]


def _new_lora(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs.new_loras import extract_lora, save_lora

    options = {name: getattr(args, name) for name in ("rank", "max_size", "diffs", "device", "force")}
    options["metadata"] = dict(args.meta)
    if args.command == "extract":
        return extract_lora(args.tuned, args.base, args.out, component=args.component, progress=progress, **options)
    bases = {"model": args.model, "text_encoder": args.text_encoder}
    return save_lora(_loras(args), args.out, progress=progress, **bases, **options)


def _run_job(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs import api
    from .jobs.verify import verify

    if args.command == "verify":
        return verify(*args.paths, progress=progress)
    if args.command == "repack":
        return _repack(args, progress)
    if args.command in ("lora", "extract"):
        return _new_lora(args, progress)
    common: dict[str, Any] = {"progress": progress, "metadata": dict(args.meta)}
    if args.command == "rebuild":
        from .jobs.rebuild import rebuild

        return rebuild(args.source, args.out, **_given(args, "search", "precision", "device", "force"), **common)
    options: dict[str, Any] = _given(args, *_SAVE_OPTIONS) | common | {"loras": _loras(args)}
    if args.command == "convert":
        return api.convert(
            args.source, args.out, **_given(args, "llm_adapter", "component", "text_encoder", "vae"), **options
        )
    options |= _given(args, "method", "block_ratios", "ratio", *_FOR_MANY)
    if args.method in BY_RATIO:
        return api.merge(*args.models, out=args.out, **options)
    return api.merge_many(args.models, args.out, **options)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _misused(args: argparse.Namespace) -> str | None:
    """An option that a merge's method would ignore."""
    if args.method in BY_RATIO and not 2 <= len(args.models) <= 3:
        return f"{args.method} takes two or three models; for more, use --method average"
    idle = (
        _FOR_MANY
        if args.method in BY_RATIO
        else ("ratio", *["density", "seed"] * (not METHODS[args.method].against_base))
    )
    return next((f"--{name} does nothing with --method {args.method}" for name in _given(args, *idle)), None)


def _inspect(args: argparse.Namespace) -> list[str]:
    """Returns the first problem of each model."""
    found = inspect_all(args.paths)
    if args.json:
        described = [one.as_dict() for one in found]
        print(json.dumps(described[0] if len(found) == 1 else described, indent=2))
    elif reports := [str(replace(one, problems=one.problems[1:]).as_report()) for one in found if one.shards]:
        print("\n\n".join(reports))
    return [one.problems[0] for one in found if one.problems]


def run(argv: Sequence[str] | None = None) -> int:
    try:
        parser = _parser()
        args = parser.parse_args(argv)
        if args.command == "merge" and (problem := _misused(args)):
            parser.error(problem)
        if args.command != "inspect":
            with _progress_bar() as progress:
                report = _run_job(args, progress)
            print(report)
        elif problems := _inspect(args):
            print(*problems, sep="\n", file=sys.stderr)
            return 1
    except WeightloomError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Cancelled.", file=sys.stderr)
        return 130
    return 0


def main() -> None:
    """Run as a program, with the settings that only the owner of a process may change."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a Windows console may not know a name's script
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Hashing, writing and reading back need cores too, and torch's idle threads spin.
    os.putenv("OMP_NUM_THREADS", setting("OMP_NUM_THREADS") or str(min(4, max(1, (os.cpu_count() or 1) - 2))))
    gc.disable()  # a job makes no cycles worth collecting, and importing torch is a third faster
    try:
        status = run()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141  # as for SIGPIPE; 0 would pass a file whose problems were never printed
    gc.freeze()
    sys.exit(status)
