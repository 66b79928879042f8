"""Stop a job at each of its file operations in turn, and check what is left. Run as a program, since it forks, with
tests/ and scripts/ on PYTHONPATH.

Arguments: the job, how it is stopped (kill or interrupt), and an empty folder.
"""

import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import torch
from environment import import_pack

from support.files import assert_same, read, write_shards
from support.random_models import random_model, write

weightloom = import_pack()

JOB, HOW, ROOT = sys.argv[1], sys.argv[2], Path(sys.argv[3])
WORK = ROOT / "work"
_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.truncate"}
_left = None


def _count_down(event, arguments):
    global _left
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if _left is not None and (event in _CHANGES or writes):
        _left -= 1
        if _left < 0:
            _left = None
            if HOW == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyboardInterrupt


def stopped(job, operations):
    """Whether the job had more file operations than this."""
    global _left
    if HOW == "kill" and (child := os.fork()):
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    _left, status = operations, 1
    try:
        job()
        status = 0
    except KeyboardInterrupt:
        return True
    finally:
        was_stopped, _left = _left is None, None
        if HOW == "kill":
            os._exit(status)
    return was_stopped


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def folder_save():
    small = {"vocabulary": 4, "depth": 1, "adapter_depth": 1}
    old, new = random_model("anima", seed=1, **small), random_model("anima", seed=2, **small)
    weightloom.convert(write(ROOT / "old.safetensors", old), WORK / "out", layout="diffusers")
    for name in ("out/notes.txt", "out/transformer/README.md", "out/vae/config.json", "mine.txt"):
        (WORK / name).parent.mkdir(exist_ok=True)
        (WORK / name).write_text(name)
    source = write(WORK / "new.safetensors", new)
    theirs = {path: data for path, data in contents(WORK).items() if not path.match("out/t*/*.[js]*")}

    def check():
        assert contents(WORK).items() >= theirs.items()
        try:
            found = dict(weightloom.open_checkpoint(WORK / "out"))
        except weightloom.WeightloomError as error:
            assert "unfinished" in str(error), error
            return "unfinished"
        is_new = torch.equal(found["t_embedding_norm.weight"], new["t_embedding_norm.weight"])
        assert_same(found, new if is_new else old)
        weightloom.verify(WORK / "out")
        return "new" if is_new else "old"

    return lambda: weightloom.convert(source, WORK / "out", layout="diffusers", force=True), check, "new"


def repack():
    tensors = {f"t{index}": torch.randn(5, generator=torch.Generator().manual_seed(index)) for index in range(6)}
    write_shards(WORK / "set", tensors)
    (WORK / "set/config.json").write_text("{}")
    sources, out = contents(WORK / "set"), WORK / "out.safetensors"

    def check():
        left = contents(WORK / "set")
        assert Path("config.json") in left and left.items() <= sources.items()
        if out.exists():
            assert_same(read(out), tensors)
            return "all removed" if len(left) == 1 else "both" if left == sources else "partly removed"
        assert left == sources
        return "not begun"

    return lambda: weightloom.repack([WORK / "set"], out, remove_sources=True), check, "all removed"


def main():
    os.environ["WEIGHTLOOM_CACHE"] = str(ROOT / "cache")
    job, check, finished = {"folder": folder_save, "repack": repack}[JOB]()
    shutil.copytree(WORK, ROOT / "start")
    os.fsync = lambda descriptor: None  # the system outlives the job, so flushing changes only the time taken
    sys.addaudithook(_count_down)
    seen = set()
    for operations in count():
        for folder in (WORK, ROOT / "cache"):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(ROOT / "start", WORK)
        if not stopped(job, operations):
            break
        seen.add(check())
        job()
        assert check() == finished, operations
    print(operations, *sorted(seen), sep=",")


if __name__ == "__main__":
    main()
