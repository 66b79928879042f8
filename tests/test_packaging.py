"""What gets installed. scripts/release_check.py tries the slow routes."""

import subprocess
import sys
import zipfile

from environment import ROOT, copy_pack
from packaging.requirements import Requirement

from weightloom.loaders.files.hashes import cache_folder

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def test_requirements_are_floors_the_same_in_both_places_and_never_torch():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    assert declared == (ROOT / "requirements.txt").read_text("utf-8").split()
    for requirement in map(Requirement, declared):
        assert not requirement.name.startswith("torch")
        assert {specifier.operator for specifier in requirement.specifier} == {">="}


def test_the_wheel_holds_every_source_file(tmp_path):
    copy_pack(source := tmp_path / "source")
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name.removeprefix("weightloom/") for name in wheel.namelist() if name.startswith("weightloom/")}
    assert packed == files - {"pyproject.toml", "requirements.txt", "README.md", "LICENSE"}


def test_the_cache_folder_can_be_chosen(monkeypatch, tmp_path):
    monkeypatch.setenv("WEIGHTLOOM_CACHE", str(tmp_path / "my $HOME %é%"))
    assert cache_folder() == tmp_path / "my $HOME %é%"
    monkeypatch.delenv("WEIGHTLOOM_CACHE")
    assert (cache_folder().name, cache_folder().is_absolute()) == ("weightloom", True)
