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

from .arguments import FOR_MANY, given, parse
from .core.errors import WeightloomError
from .core.report import Progress, Report, no_progress
from .jobs.inspection import inspect_all
from .merge.methods import BY_RATIO
from .recipe.lora import Lora

_SAVE_OPTIONS = ("precision", "layout", "prefix", "keep_layers", "convrot", "fast_fp8", "device", "force")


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

        return rebuild(args.source, args.out, **given(args, "search", "precision", "device", "force"), **common)
    options: dict[str, Any] = given(args, *_SAVE_OPTIONS) | common | {"loras": _loras(args)}
    if args.command == "convert":
        return api.convert(
            args.source, args.out, **given(args, "llm_adapter", "component", "text_encoder", "vae"), **options
        )
    options |= given(args, "method", "block_ratios", "ratio", *FOR_MANY)
    if args.method in BY_RATIO:
        return api.merge(*args.models, out=args.out, **options)
    return api.merge_many(args.models, args.out, **options)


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
        args = parse(argv)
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
