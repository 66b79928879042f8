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
from pathlib import Path
from typing import Any

from .arguments import FOR_MANY, format_keywords, given, parse, save_keywords
from .core.errors import WeightloomError
from .core.report import Progress, Report, no_progress
from .core.requirements import requirements_named
from .core.wording import counted, first_few, one_line
from .files.container import GGUF_SUFFIX
from .files.hashes import hashing_ahead
from .files.output import SUFFIX
from .files.sources import Source, locate
from .files.stored import SourceFile
from .jobs.each import Batch, Ending, each, state_of
from .jobs.inspection import inspect, models_among
from .jobs.problems import find_problems
from .merge.methods import BY_RATIO
from .quant.precision import Precision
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

    options = given(args, "llm_adapter", "component", "text_encoder", "vae", "device", "keep_training")
    options |= format_keywords(args) | save_keywords(args)
    return convert(args.sources[0], args.out, loras=_loras(args), progress=progress, **options)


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

    options = given(args, "model", "text_encoder", "rank", "max_size", "diffs", "names", "device", "keep_training")
    options |= save_keywords(args)
    return save_lora(_loras(args), args.out, progress=progress, **options)


def _extract(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs.new_loras import extract_lora

    options = given(args, "component", "rank", "max_size", "diffs", "names", "device") | save_keywords(args)
    return extract_lora(args.tuned, args.base, args.out, progress=progress, **options)


def _edit(args: argparse.Namespace, progress: Progress) -> Report:
    from .jobs.edit import edit

    return edit(args.source, args.out, remove=args.remove, progress=progress, **save_keywords(args))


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
    options = given(args, "precision", "remove_sources", "keep_training") | save_keywords(args)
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
    "edit": _edit,
    "repack": _repack,
    "verify": _verify,
}


def _loras(args: argparse.Namespace) -> list[Lora]:
    return [replace(lora, allow_unmatched=args.allow_unmatched) for lora in args.lora]


def _main_files(args: argparse.Namespace) -> list[SourceFile]:
    """The models that a convert or a merge reads, where each is plainly one file."""
    names = {"convert": "sources", "merge": "models"}
    paths = [Path(source) for source in getattr(args, names.get(args.command, ""), ())]
    return [SourceFile.at(locate(path)) for path in paths if os.path.isfile(path)]


def _run_job(args: argparse.Namespace) -> Report:
    with _progress_bar() as progress, hashing_ahead(_main_files(args)):
        report = _JOBS[args.command](args, progress)
    report.take_over(getattr(args, "remarks", Report()))
    empty = [key for key, value in getattr(args, "meta", ()) if not value.strip()]
    if empty and args.command != "edit":
        report.warn(f"The empty {first_few(empty)} changed nothing. To take a field out, use weightloom edit.")
    return report


def _batch(args: argparse.Namespace, given: str | Lora) -> Batch:
    """The command's job for one of the files or folders that follow it. A LoRA's options go for all in its folder."""

    def for_one(model: Source, output: Path | None) -> argparse.Namespace:
        inputs = {"lora": [replace(given, source=model)]} if isinstance(given, Lora) else {"sources": [model]}
        return argparse.Namespace(**vars(args) | inputs | {"out": output})

    def suffix(model: Path) -> str:
        if args.command == "lora":
            return SUFFIX
        if args.layout == "diffusers":
            return ""
        stays_gguf = args.precision == "keep" and model.suffix.lower() == GGUF_SUFFIX
        return GGUF_SUFFIX if stays_gguf or Precision(args.precision).is_gguf else SUFFIX

    settings: dict[str, Any] = vars(for_one("", None)) | {"force": None, "device": None}
    shared_files = [settings.get(name) for name in ("model", "text_encoder", "vae", "llm_adapter")]
    shared_files += [lora.source for lora in settings["lora"]]
    shared_files += [value for key, value in args.meta if "thumbnail" in key.lower() and os.path.isfile(value)]
    states = [state_of(locate(file)) for file in shared_files if file]
    source = given.source if isinstance(given, Lora) else given
    return Batch(source, lambda model, output: _run_job(for_one(model, output)), suffix, ascii([settings, states]))


def _each(args: argparse.Namespace) -> int:
    """Run the job for each file, and return the exit status. Those that fail go to stderr."""
    gc.enable()  # thousands of jobs do leave cycles
    batches = [_batch(args, given) for given in (args.lora if args.command == "lora" else args.sources)]
    counts = dict.fromkeys(Ending, 0)
    for outcome in each(batches, args.out, force=args.force):
        counts[outcome.ending] += 1
        name = one_line(outcome.name)
        if outcome.ending is Ending.FAILED:
            print(f"{name}: {one_line(outcome.report.summary)}", file=sys.stderr, flush=True)
        elif outcome.ending is Ending.SAVED:
            print(f"{name}: {Report(outcome.report.summary, outcome.report.warnings)}", flush=True)
    tally = ", ".join(f"{count} {ending.value}" for ending, count in counts.items())
    print(f"{counted(sum(counts.values()), 'file')}: {tally}.")
    return 1 if counts[Ending.FAILED] else 0


def _list_problems(args: argparse.Namespace) -> int:
    """List the files that will not load, each with its folder, and return the exit status."""
    total = 0
    bad = []
    for path, inspection in find_problems(args.paths):
        total += 1
        if inspection is None:
            continue
        bad.append({"path": str(path), **inspection.as_dict()})
        if not args.json:
            print(one_line(f"{path}: {' '.join(inspection.problems)}"), flush=True)
    if args.json:
        print(json.dumps(bad, indent=2))
    else:
        print(f"{len(bad)} of {counted(total, 'file')} will not load.")
    return 1 if bad else 0


def _inspect(args: argparse.Namespace) -> int:
    """Describe each model, and return the exit status. Each one's first problem goes to stderr."""
    inspections = [inspect(path, hash=args.hash) for path in models_among(args.paths)]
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
        with requirements_named():
            args = parse(argv)
            if args.command == "inspect":
                return _list_problems(args) if args.problems else _inspect(args)
            if getattr(args, "each", False):
                return _each(args)
            print(_run_job(args))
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
