"""The whole text of a picture, as people copy it from Forge and Civitai, and the LoRAs that it means."""

import hashlib
import json
import os
import shutil

import pytest
from support.picture_texts import CIVITAI, FORGE, SETTINGS, data_hash
from support.random_models import main_layers, random_lora, random_model, write
from workflows import lora_rows

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.cli import run
from weightloom.loaders.lora import index
from weightloom.loaders.lora.library import NoMatchError, library_in
from weightloom.loaders.lora.named_loras import find_named

LAYER = dict([*main_layers("anima").items()][:1])


def lora(path, seed, **metadata):
    return write(path.with_name(f"{path.name}.safetensors"), random_lora(LAYER, seed=seed), "", metadata or None)


@pytest.fixture
def folder(host):
    return host.base / "models/loras/scratch"


def stack_for(host, text):
    stack, _, prompt, *_ = host.ours("Loras", loras="[]", text=text)
    return [(os.path.basename(name).removesuffix(".safetensors"), *strengths) for name, *strengths in stack], prompt


@pytest.mark.parametrize("newline", ["\n", "\r\n", " "])
def test_forges_text_gives_the_first_prompts_lora_once_by_its_hash(newline, host, folder):
    wash, _ = lora(folder / "wash", 1), lora(folder / "grain", 2)
    text = FORGE.format(hash=data_hash(wash)).replace("\n", newline)
    assert stack_for(host, text) == ([("wash", 0.7, 0.7)], "a heron in reeds")
    assert host.report["warnings"] == ["Left out, since only the negative prompt or a later pass has it: grain."]


@pytest.mark.parametrize(
    ("ending", "notes"),
    [
        (".civitai.info", {"id": 7002, "modelId": 7001}),
        (".metadata.json", {"civitai": {"id": 7002}}),
        (".cm-info.json", {"VersionId": 7002}),
    ],
)
@pytest.mark.parametrize(
    "resource", ['"type":"lora","modelVersionId":7002', '"air":"urn:air:anima:lora:civitai:7001@7002"']
)
def test_civitais_text_finds_a_lora_by_its_sidecars_id_or_gives_its_page(resource, ending, notes, host, folder):
    text, wash = CIVITAI.replace("RESOURCE", resource), lora(folder / "wash", 1)
    page = r"models/7001\?modelVersionId=7002" if "air" in resource else "model-versions/7002"
    with pytest.raises(WeightloomError, match=f"Look for it at https://civitai.com/{page}$"):
        stack_for(host, text)
    wash.with_suffix(ending).write_text(json.dumps(notes))
    assert stack_for(host, text) == ([("wash", 0.7, 0.7)], "a heron in reeds")
    for tag in ("<lora:wash:0.7>", "<lora:their name:0.7>"):  # as image savers write both
        assert stack_for(host, f"{tag} {text}")[0] == [("wash", 0.7, 0.7)]


def test_a_pictures_two_numbers_are_in_the_order_of_the_program_that_wrote_it(host, folder):
    lora(folder / "wash", 1)
    assert stack_for(host, f"<lora:wash:0.2:0.9> <lora:Wash:0.5>\n{SETTINGS}")[0] == [("wash", 0.9, 0.2)]
    assert host.report["warnings"] == []
    assert stack_for(host, f"<lora:wash:0.2:0.9>\n{SETTINGS}, Version: ComfyUI")[0] == [("wash", 0.2, 0.9)]
    assert stack_for(host, "Steps: 3, of a staircase")[1] == "Steps: 3, of a staircase"


@pytest.mark.parametrize("stated_in", ["sshs_model_hash", "modelspec.hash_sha256", "AutoV3", "sha256"])
def test_a_stated_hash_is_used_before_any_file_is_read_whole(stated_in, tmp_path, monkeypatch):
    lora(tmp_path / "a", 1)
    digits = "ab12" * 16
    header = {stated_in: "0x" * ("modelspec" in stated_in) + digits} if "_" in stated_in else {}
    wash = lora(tmp_path / "wash", 2, **header)
    if stated_in == "AutoV3":
        wash.with_suffix(".civitai.info").write_text(
            json.dumps({"files": [{"hashes": {"AutoV3": digits[:12].upper()}}]})
        )
    if stated_in == "sha256":
        wash.with_suffix(".metadata.json").write_text(json.dumps({"sha256": digits}))
    monkeypatch.setattr(index, "sha256_of", None)
    assert library_in([tmp_path]).find("Brush", digits[:12]).name == str(wash)


def test_a_hash_tells_namesakes_apart_and_another_version_is_warned_of(tmp_path):
    files = [lora(tmp_path / folder / "ink", seed) for seed, folder in enumerate("ab")]
    known = library_in([tmp_path])
    for path in files:
        assert known.find("ink", data_hash(path)).name == known.find("a/ink", data_hash(path)).name == str(path)
        whole = hashlib.sha256(path.read_bytes()).hexdigest()[:10]
        (found,) = find_named(f'<lora:ink:1>\n{SETTINGS}, Hashes: {{"LORA:ink": "{whole}"}}', known).loras
        assert found.listed == str(path)
    assert "another hash" in known.find("a/ink", "0" * 12).warning


def test_a_paste_that_runs_out_of_time_says_so_and_the_next_goes_on(tmp_path):
    files = [lora(tmp_path / name, seed) for seed, name in enumerate("abc")]
    text, known = FORGE.format(hash=data_hash(files[-1])), library_in([tmp_path])

    def paste():
        turns = iter([True, True])
        return find_named(text, known, lambda done, total: next(turns, False))

    first = paste()
    assert first.loras[0].listed == "" and "hashes of 1 LoRA are not known yet" in first.remarks.warnings[-1]
    assert paste().loras[0].listed == str(files[-1])


def test_every_missing_lora_is_named_with_what_is_near(host, folder):
    lora(folder / "Watercolour_Wash_v3_anima_epoch12", 1)
    lora(folder / "model_0042", 2, **{"modelspec.trigger_phrase": "zorbathian, 1girl"})
    with pytest.raises(WeightloomError) as caught:
        stack_for(host, "<lora:watercoluor:1> <lora:zorbathian:1> <lora:qqq:1>")
    mistyped, by_trigger, unlike = str(caught.value).split("choose another. ")
    assert "Watercolour_Wash" in mistyped and "model_0042" in by_trigger and "nearest" not in unlike
    rows = lora_rows("gone.safetensors", "lost.safetensors")
    assert host.nodes["Loras"].validate_inputs(loras=rows).count("is not in models/loras") == 2


def test_linked_folders_are_searched_and_a_file_that_is_listed_twice_is_one(tmp_path):
    ink, model = lora(tmp_path / "elsewhere/ink", 1), write(tmp_path / "loras/model.safetensors", random_model("anima"))
    try:
        for name, target in (("one", ink.parent), ("two", ink.parent), ("up", tmp_path / "loras")):
            (tmp_path / "loras" / name).symlink_to(target, target_is_directory=True)
        (tmp_path / "loras/ink.safetensors").symlink_to(ink)
    except OSError:
        pytest.skip("this account may not make links")
    assert os.path.samefile(library_in([tmp_path / "loras"]).find("theirs/ink").name, ink)
    (tmp_path / "loras/ink.safetensors").unlink()
    out = tmp_path / "out/a.safetensors"
    assert run(["convert", str(model), "-o", str(out), "--lora", "<lora:ink:1>", "--search", str(model.parent)]) == 0
    assert "exactly those" in str(weightloom.rebuild(out, tmp_path / "out/b.safetensors", search=model.parent))


def test_an_edited_or_shrunk_copy_does_not_make_a_trained_name_ambiguous(tmp_path):
    source = lora(tmp_path / "a", 1, ss_output_name="ink_v1")
    weightloom.edit(source, tmp_path / "edited.safetensors", metadata={"title": "Ink"})
    weightloom.save_lora([source], tmp_path / "0 shrunk.safetensors", rank=1)
    assert library_in([tmp_path]).find("ink_v1").name == str(source)
    lora(tmp_path / "another epoch", 2, ss_output_name="ink_v1")
    with pytest.raises(NoMatchError, match="fits several"):
        library_in([tmp_path]).find("ink_v1")


def test_a_chain_passes_on_every_loras_trigger_words_and_knows_a_copy(host, folder):
    names = [
        f"scratch/{lora(folder / word, seed, trigger=word).name}" for seed, word in enumerate(("one", "two", "three"))
    ]
    stack = host.ours("Loras", loras=lora_rows(names[1]), lora_stack=host.stack(names[0]))[0]
    assert host.ours("Loras", loras=lora_rows(names[2]), lora_stack=stack)[1] == "one, two, three"
    assert host.report["warnings"] == []
    shutil.copy(folder / "one.safetensors", folder / "copy.safetensors")
    host.ours("Loras", loras=lora_rows("scratch/copy.safetensors"), lora_stack=stack)
    assert host.report["warnings"][0].startswith("scratch/copy.safetensors has the same weights as scratch/one.")
