"""--each and inspect --problems, on a library as people keep one."""

import json
import shutil

import pytest
from PIL import Image
from support import miniature
from support.files import read, write_shards
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom.loaders.cli import run


@pytest.fixture
def library(tmp_path):
    folder = tmp_path / "my loras"
    for seed, name in enumerate(("ink", "ink.v2", "styles é/paper")):
        write(folder / f"{name}.safetensors", random_lora(main_layers("anima"), seed=seed))
    for name in ("ink.preview.png", "ink.civitai.info", "ink.v2.txt", "ink.sha256", "styles é/paper.json", "todo.txt"):
        (folder / name).write_text("{}")
    shutil.copytree(miniature.WEIGHTS / "outline_lora", folder / "peft/outline")
    (folder / "styles é/cut.safetensors").write_bytes((folder / "ink.safetensors").read_bytes()[:-1])
    return folder


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()
    }


def test_each_mirrors_a_library_goes_past_a_bad_file_and_skips_what_is_done(library, tmp_path, capsys):
    out = library / "small"
    command = ["lora", str(library), "--each", "-o", str(out), "--rank", "2"]
    assert run(command) == 1
    said = capsys.readouterr()
    (failure,) = said.err.splitlines()
    assert failure.replace("\\", "/").startswith("styles é/cut.safetensors: ")
    assert said.out.splitlines()[-1] == "5 files: 4 saved, 0 already done, 1 failed."
    assert "ink.sha256 was not copied" in said.out
    models = [f"{name}.safetensors" for name in ("ink", "ink.v2", "styles é/paper", "peft/outline")]
    first = files_in(out)
    assert set(first) == {*models, "ink.preview.png", "ink.civitai.info", "ink.v2.txt", "styles é/paper.json"}
    weightloom.save_lora([library / "ink.v2.safetensors"], tmp_path / "alone.safetensors", rank=2)
    assert (out / "ink.v2.safetensors").read_bytes() == (tmp_path / "alone.safetensors").read_bytes()

    write(library / "styles é/cut.safetensors", random_lora(main_layers("anima")))
    assert run(command) == 0
    assert capsys.readouterr().out.splitlines()[-1] == "5 files: 1 saved, 4 already done, 0 failed."
    assert first.items() <= files_in(out).items()

    one = ["lora", str(library / "ink.safetensors"), "--each", "-o", str(out), "--rank", "1"]
    assert run(one) == 1  # at another rank it is not done, and is not replaced unasked
    assert "already exists" in capsys.readouterr().err and first.items() <= files_in(out).items()
    assert run([*one, "--force"]) == 0
    assert weightloom.inspect(out / "ink.safetensors").lora["rank"] == "1"


def test_each_never_replaces_an_input_or_one_result_with_another(library, tmp_path, capsys):
    before = files_in(library)
    assert run(["lora", *map(str, library.glob("*.safetensors")), "--each", "-o", str(library), "--force"]) == 1
    assert capsys.readouterr().err.count("is one of the inputs") == 2
    assert files_in(library) == before

    twin = write(tmp_path / "other/ink.safetensors", random_lora(main_layers("anima"), seed=7))
    sources = [str(library / "ink.safetensors"), str(twin), "missing"]
    assert run(["lora", *sources, "--each", "-o", str(tmp_path / "out"), "--force"]) == 1
    said = capsys.readouterr()
    assert "Rename one of the two" in said.err and "missing does not exist" in said.err
    assert said.out.endswith("3 files: 1 saved, 0 already done, 2 failed.\n")


def test_convert_each_names_its_results_by_their_format(tmp_path, capsys):
    model = random_model("anima", vocabulary=16)
    write(tmp_path / "in/a.safetensors", model)
    write_shards(tmp_path / "in", model, stem="parts")
    for precision, suffix in (("fp32", "safetensors"), ("q8_0", "gguf")):
        out = tmp_path / precision
        assert run(["convert", str(tmp_path / "in"), "--each", "-o", str(out), "--precision", precision]) == 0
        assert set(files_in(out)) == {f"a.{suffix}", f"parts.{suffix}"}
    assert all(
        tensor.equal(model[name].float()) for name, tensor in read(tmp_path / "fp32/parts.safetensors", "net.").items()
    )
    with pytest.raises(SystemExit, match="2"):
        run(["convert", "a", "b", "-o", "c.safetensors"])
    assert "for several, add --each" in capsys.readouterr().err


def test_problems_lists_just_what_inspect_finds_bad(library, capsys):
    """The bad ones have a sound file's table of tensors, which is checked only once."""
    tensors = random_lora(main_layers("anima"))
    write(library / "styles é/config.safetensors", tensors, metadata={"lora_adapter_metadata": "{"})
    write(library / "styles é/part-00001-of-00002.safetensors", tensors)
    (library / "page.safetensors").write_text("<html>Sign in</html>")
    assert run(["inspect", str(library), "--problems"]) == 1
    *lines, count = capsys.readouterr().out.splitlines()
    bad = [path for path in sorted(library.rglob("*.safetensors")) if weightloom.inspect(path).problems]
    assert (len(bad), count) == (4, "4 of 8 files will not load.")
    assert lines == [f"{path}: {weightloom.inspect(path).problems[0]}" for path in bad]

    assert run(["inspect", str(library), "--problems", "--json"]) == 1
    assert [entry["path"] for entry in json.loads(capsys.readouterr().out)] == list(map(str, bad))
    assert run(["inspect", str(library / "peft"), "--problems"]) == 0


@pytest.mark.parametrize("name", ["modelshoot_style", "model", "adapter_model"])
def test_a_file_named_like_a_librarys_hides_no_subfolder(name, tmp_path, capsys):
    write(tmp_path / f"{name}.safetensors", random_lora(main_layers("anima")))
    (tmp_path / "styles").mkdir()
    (tmp_path / "styles/page.safetensors").write_text("<html>Sign in</html>")
    assert run(["inspect", str(tmp_path), "--problems"]) == 1
    assert capsys.readouterr().out.endswith("1 of 2 files will not load.\n")


@pytest.mark.parametrize("is_ours", [False, True])
def test_an_original_in_the_output_folder_is_an_input(is_ours, tmp_path, capsys):
    folder = tmp_path / "loras"
    write(folder / "ink.safetensors", random_lora(main_layers("anima")))
    original = write(folder / "small/ink.safetensors", random_lora(main_layers("anima"), seed=5))
    if is_ours:
        weightloom.save_lora([original.rename(tmp_path / "other.safetensors")], original)
    content = original.read_bytes()
    assert run(["lora", str(folder), "--each", "-o", str(folder / "small"), "--force"]) == 1
    assert "ink.safetensors is one of the inputs" in capsys.readouterr().err
    assert original.read_bytes() == content


@pytest.mark.parametrize("changed", ["ink.json", "thumbnail.png", "peft/adapter_config.json"])
def test_a_job_is_not_done_once_anything_that_it_read_has_changed(changed, tmp_path, capsys):
    folder = tmp_path / "loras"
    write(folder / "ink.safetensors", random_lora(main_layers("anima")))
    shutil.copytree(miniature.WEIGHTS / "outline_lora", folder / "peft")
    Image.new("L", (8, 8)).save(folder / "thumbnail.png")
    command = ["lora", str(folder), "--each", "-o", str(tmp_path / "out"), f"--meta=thumbnail={folder}/thumbnail.png"]
    assert run(command) == run(command) == 0
    with (folder / changed).open("ab") as file:
        file.write(b'{"activation text": "new"}' if changed == "ink.json" else b" ")
    assert run(command) == 1
    done = 0 if changed == "thumbnail.png" else 1
    assert capsys.readouterr().out.endswith(f"0 saved, {done} already done, {2 - done} failed.\n")


def test_a_sidecar_that_describes_the_old_file_is_left_out_and_its_words_are_kept(tmp_path, capsys):
    write(tmp_path / "in/ink.safetensors", random_lora(main_layers("anima")))
    notes = {"file_path": "D:/loras/ink.safetensors", "size": 5, "civitai": {"trainedWords": ["ink wash"]}}
    (tmp_path / "in/ink.metadata.json").write_text(json.dumps(notes))
    assert run(["lora", str(tmp_path / "in"), "--each", "-o", str(tmp_path / "out")]) == 0
    assert "ink.metadata.json was not copied, since it holds the old file's" in capsys.readouterr().out
    assert set(files_in(tmp_path / "out")) == {"ink.safetensors"}
    assert weightloom.inspect(tmp_path / "out/ink.safetensors").lora["trigger_words"] == "ink wash"
