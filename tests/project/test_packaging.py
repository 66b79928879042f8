"""What gets installed. scripts/release_check.py tries the slow routes."""

import importlib.metadata
import subprocess
import sys
import zipfile

from environment import ROOT, copy_pack
from packaging.requirements import Requirement
from support.miniature import WEIGHTS

from weightloom.loaders.core.version import VERSION
from weightloom.loaders.files.cache import cache_folder

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


REQUIREMENTS = (ROOT / "requirements.txt").read_text("utf-8").split()


def test_requirements_are_floors_and_pip_also_gets_any_torch():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    assert sorted(declared) == sorted([*REQUIREMENTS, "torch"])
    for requirement in map(Requirement, REQUIREMENTS):
        assert {specifier.operator for specifier in requirement.specifier} == {">="}


def test_nothing_that_the_requirements_bring_in_asks_for_torch():
    """pip replaces a torch that is too old for any package that it installs."""
    waiting, found = list(map(Requirement, REQUIREMENTS)), set()
    while waiting:
        package = waiting.pop()
        if package.name not in found:
            found.add(package.name)
            for needed in map(Requirement, importlib.metadata.requires(package.name) or ()):
                if not needed.marker or any(needed.marker.evaluate({"extra": x}) for x in ("", *package.extras)):
                    waiting.append(needed)
    assert "tokenizers" in found
    assert [name for name in found if name.startswith("torch")] == []


def test_the_wheel_holds_every_source_file(tmp_path):
    copy_pack(source := tmp_path / "source")
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name.removeprefix("weightloom/") for name in wheel.namelist() if name.startswith("weightloom/")}
    assert packed == files - {"pyproject.toml", "README.md", "LICENSE"}


def test_the_miniature_is_small_and_is_not_shipped():
    assert sum(path.stat().st_size for path in WEIGHTS.rglob("*") if path.is_file()) < 30e6
    tracked = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.safetensors"]
    ignored = ["git", "ls-files", "--cached", "--others", "--ignored", "--exclude-from", ".comfyignore"]
    weights, left_out = (subprocess.check_output(one, cwd=ROOT, text=True).splitlines() for one in (tracked, ignored))
    assert "tests/miniature/vae_decoder.safetensors" in weights
    assert set(weights) <= set(left_out)


def test_the_cache_folder_can_be_chosen(monkeypatch, tmp_path):
    monkeypatch.setenv("WEIGHTLOOM_CACHE", str(tmp_path / "my $HOME %é%"))
    assert cache_folder() == tmp_path / "my $HOME %é%"
    monkeypatch.delenv("WEIGHTLOOM_CACHE")
    assert (cache_folder().name, cache_folder().is_absolute()) == ("weightloom", True)


def test_the_version_that_saves_remember_is_the_packages():
    assert f'\nversion = "{VERSION}"\n' in (ROOT / "pyproject.toml").read_text("utf-8")
