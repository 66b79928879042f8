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

from .arguments import FOR_MANY, format_keywords, given, parse, save_keywords
from .core.errors import WeightloomError
from .core.report import Progress, Report, no_progress
from .jobs.inspection import inspect_all
from .merge.methods import BY_RATIO
from .recipe.lora import Lora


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


# Each command imports its own job, since some of those import torch, which takes seconds.


def _convert(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs.api import convert

    options = given(args, "llm_adapter", "component", "text_encoder", "vae", "device")
    options |= format_keywords(args) | save_keywords(args)
    return convert(args.source, args.out, loras=_loras(args), progress=progress, **options)


def _merge(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs.api import merge, merge_many

    options = given(args, "method", "block_ratios", "ratio", *FOR_MANY, "device")
    options |= format_keywords(args) | save_keywords(args)
    if args.method in BY_RATIO:
        return merge(*args.models, out=args.out, loras=_loras(args), progress=progress, **options)
    return merge_many(args.models, args.out, loras=_loras(args), progress=progress, **options)


def _rebuild(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs.rebuild import rebuild

    options = given(args, "search", "precision", "device") | save_keywords(args)
    return rebuild(args.source, args.out, progress=progress, **options)


def _save_lora(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs.new_loras import save_lora

    options = given(args, "model", "text_encoder", "rank", "max_size", "diffs", "names", "device") | save_keywords(args)
    return save_lora(_loras(args), args.out, progress=progress, **options)


def _extract(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs.new_loras import extract_lora

    options = given(args, "component", "rank", "max_size", "diffs", "names", "device") | save_keywords(args)
    return extract_lora(args.tuned, args.base, args.out, progress=progress, **options)


def _repack(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs.repack import CASTS, Part, repack

    pattern = rf"(?:(?P<prefix>[\w.-]*)=)?(?P<source>.*?)(?::(?P<cast>{'|'.join(CASTS)}))?"
    parts = []
    for text in args.sources:
        match = re.fullmatch(pattern, text, re.DOTALL)
        if os.path.exists(text) or not match:  # a file's own name may hold = or :
            parts.append(Part(text))
        else:
            parts.append(Part(match["source"], match["prefix"] or "", match["cast"]))
    options = given(args, "precision", "remove_sources") | save_keywords(args)
    return repack(parts, args.out, progress=progress, **options)


def _verify(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs.verify import verify

    return verify(*args.paths, progress=progress)


_JOBS = {
    "convert": _convert,
    "merge": _merge,
    "rebuild": _rebuild,
    "lora": _save_lora,
    "extract": _extract,
    "repack": _repack,
    "verify": _verify,
}


def _loras(args: argparse.Namespace) -> list[Lora]:
    return [replace(lora, allow_unmatched=args.allow_unmatched) for lora in args.lora]


def _inspect(args: argparse.Namespace) -> int:
    """Describe each model, and return the exit status. Each one's first problem goes to stderr."""
    inspections = inspect_all(args.paths)
    if args.json:
        described = [inspection.as_dict() for inspection in inspections]
        print(json.dumps(described[0] if len(described) == 1 else described, indent=2))
    else:
        opened = [inspection for inspection in inspections if inspection.shards]
        reports = [replace(inspection, problems=inspection.problems[1:]).as_report() for inspection in opened]
        if reports:
            print(*reports, sep="\n\n")

    problems = [inspection.problems[0] for inspection in inspections if inspection.problems]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


def run(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        args = parse(argv)
        if args.command == "inspect":
            return _inspect(args)
        with _progress_bar() as progress:
            report = _JOBS[args.command](args, progress)
        print(report)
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
    spare_cores = (os.cpu_count() or 1) - 2
    os.environ.setdefault("OMP_NUM_THREADS", str(min(4, max(1, spare_cores))))
    gc.disable()  # a job makes no cycles worth collecting, and importing torch is a third faster
    try:
        status = run()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141  # as for SIGPIPE; 0 would pass a file whose problems were never printed
    gc.freeze()
    sys.exit(status)
