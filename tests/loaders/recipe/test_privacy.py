"""What reaches a new file's header. Each field of each trainer has a marker, and the new files' bytes are searched."""

import base64
import io
import json
import re
import shutil

import pytest
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from support import miniature
from support.files import DATA, metadata_of, read
from support.other_models import published
from support.random_models import main_layers, random_lora, random_model, write
from workflows import node

import weightloom
from weightloom.loaders.cli import run
from weightloom.loaders.recipe.paths import has_path

LORA = random_lora(main_layers("anima"))
CARD = "modelspec.title modelspec.author modelspec.description modelspec.license modelspec.architecture"
ALLOWED = f"{CARD} modelspec.trigger_phrase ss_output_name ss_base_model_version ss_network_module ss_v2".split()
TRAINERS = {
    "kohya": "ss_session_id ss_training_started_at ss_training_comment ss_dataset_dirs ss_reg_dataset_dirs ss_datasets "
    "ss_tag_frequency ss_bucket_info ss_sd_model_name ss_sd_model_hash ss_new_sd_model_hash ss_vae_name ss_optimizer "
    "ss_learning_rate ss_seed ss_steps ss_sd_scripts_commit_hash ss_output_name ss_base_model_version ss_v2 "
    f"ss_network_module modelspec.implementation_version modelspec.trigger_phrase {CARD}",
    "musubi-tuner": "ss_datasets ss_training_comment ss_sd_model_name ss_vae_name ss_timestep_sampling ss_epoch "
    f"ss_discrete_flow_shift ss_output_name ss_network_module ss_base_model_version {CARD}",
    "OneTrainer": f"ot_branch ot_revision ot_config ss_base_model_version ss_v2 {CARD}",
    "ai-toolkit": "name version software training_info ss_tag_frequency ss_output_name ss_base_model_version",
    "unknown": "run_by wandb_url concepts sample_prompts modelspec.machine training_data dataset_name captions",
}
# A model with no loader here keeps the fields that no trainer is known for.
OF_NO_KNOWN_TRAINER = ["name", "version", "run_by", "wandb_url", "concepts", "sample_prompts"]
PATHS = [
    *("~/name", "//nas/name", "./sets/me", "../me", "%USERPROFILE%\\Pictures", "$HOME/sets", "file:///C:/me"),
    *("D:\\me", "d:/me", "\\\\nas\\me", "/home/me", "/mnt/мои фото/кот", "/workspace", "数据\\我的猫", "sets/me/cats"),
    *(
        "loras/me.safetensors",
        '{"dir":"C:\\\\me"}',
        "trained on(/home/me/x)",
        "模型在D:\\我",
        "a, /data/me",
        "dir=/data/me",
    ),
]
NO_PATHS = [
    *("https://huggingface.co/me/ink/blob/main/ink.safetensors", "Z-Image/lora", "and/or", "1024x1024", "CC BY 4.0"),
    *("Use at 0.6 / 0.8, w/ euler", "<p>Ink</p><p>wash</p>", "miku \\(vocaloid\\)", "Made on 31/12/2026.", "Note: a/b"),
]


def marked(keys):
    return {key: f"<<{key}>>" for key in keys}


def markers_in(path):
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    return {found.decode() for file in files for found in re.findall(rb"<<([a-z0-9_.]{4,})>>", file.read_bytes())}


def png_with_a_workflow():
    text, data = PngInfo(), io.BytesIO()
    text.add_text("prompt", "my secret", zip=True)
    Image.linear_gradient("L").save(data, "PNG", pnginfo=text)
    return data.getvalue()


def assert_is_the_picture_alone(data):
    picture = Image.open(io.BytesIO(data))
    assert picture.tobytes() == Image.linear_gradient("L").tobytes() and picture.text == {}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_every_job_passes_on_only_what_is_allowed_and_names_the_rest(trainer, host, tmp_path):
    fields = marked(TRAINERS[trainer].split())
    lora, other = (write(tmp_path / f"{name}.safetensors", LORA, metadata=fields) for name in ("lora", "other"))
    a, b = (write(tmp_path / f"m{n}.safetensors", random_model("anima", seed=n, depth=1), "", fields) for n in (0, 1))
    bare = write(tmp_path / "bare.safetensors", random_model("anima"))
    flux = write(tmp_path / "flux.safetensors", published("flux"), metadata=fields)
    jobs = {
        "shrunk": lambda out: weightloom.save_lora([lora], out, rank=2),
        "combined": lambda out: weightloom.save_lora([lora, other], out),
        "extracted": lambda out: weightloom.extract_lora(a, b, out, rank=1),
        "baked": lambda out: weightloom.convert(bare, out, loras=[lora]),
        "converted": lambda out: weightloom.convert(a, out),
        "converted.gguf": lambda out: weightloom.convert(a, out, precision="q8_0"),
        "folder": lambda out: weightloom.convert(a, out, layout="diffusers"),
        "merged": lambda out: weightloom.merge(a, b, out=out),
        "averaged": lambda out: weightloom.merge_many([a, b], out),
        "repacked lora": lambda out: weightloom.repack([lora], out),
        "edited": lambda out: weightloom.edit(lora, out, remove="training"),
        "rebuilt": lambda out: weightloom.rebuild(tmp_path / "out/shrunk.safetensors", out, search=tmp_path),
        "flux converted": lambda out: weightloom.convert(flux, out),
        "flux merged": lambda out: weightloom.merge(flux, flux, out=out),
        "flux repacked": lambda out: weightloom.repack([flux], out),
        "flux edited": lambda out: weightloom.edit(flux, out, remove="training"),
    }
    for name, job in jobs.items():
        out = tmp_path / "out" / (name if name in ("folder", "converted.gguf") else f"{name}.safetensors")
        said, found = str(job(out)), markers_in(out)
        allowed = fields.keys() & {*ALLOWED, *(OF_NO_KNOWN_TRAINER if "flux" in name else ())}
        assert found <= allowed, name
        if name in ("shrunk", "repacked lora", "edited", "rebuilt", "flux converted", "flux repacked", "flux edited"):
            assert found == allowed, name
        for key in fields.keys() - found:
            is_named = key in said or re.split("(?<=[._])", key)[0] + "*" in said or " more" in said
            assert is_named or name == "rebuilt", (name, key)


def test_keep_training_brings_it_back_and_a_rebuild_does_the_same(tmp_path):
    fields = marked(TRAINERS["kohya"].split()) | {"ss_sd_model_name": "D:\\me\\anima.safetensors"}
    sources = {"lora": LORA, "convert": random_model("anima"), "repack": LORA}
    for command, tensors in sources.items():
        source, out = write(tmp_path / f"{command}.safetensors", tensors, "", fields), tmp_path / "out.safetensors"
        assert run([command, str(source), "-o", str(out), "--force", "--keep-training"]) == 0
        assert fields.items() <= metadata_of(out).items()
        if command != "repack":
            (tmp_path / "recipe.json").write_text(metadata_of(out)["weightloom.recipe"])
            weightloom.rebuild(tmp_path / "recipe.json", tmp_path / "again.safetensors", force=True)
            assert (tmp_path / "again.safetensors").read_bytes() == out.read_bytes()


@pytest.mark.parametrize("writer", ["SaveLora", "Convert"])
def test_the_nodes_keep_training_only_when_asked(writer, host):
    if writer == "SaveLora":
        inputs = {"lora_stack": host.stack(host.put("loras", "mine", LORA, "", marked(["ss_datasets"]))), "rank": 0}
    else:
        name = host.put("diffusion_models", "mine", random_model("anima"), "", marked(["ss_datasets"]))
        inputs = {"file_name": f"diffusion_models/{name}", "precision": "keep", "layout": "native"}
    for keep_training, expected in ((False, set()), (True, {"ss_datasets"})):
        host.ours(writer, filename_prefix=f"scratch/{writer}", keep_training=keep_training, **inputs)
        assert markers_in(next(host.base.glob(f"output/*/scratch/{host.report['written'][0]}"))) == expected


def test_a_rebuild_of_an_older_file_leaves_its_training_behind(tmp_path):
    source, saved = write(tmp_path / "a.safetensors", LORA), tmp_path / "saved.safetensors"
    weightloom.save_lora([source], saved)
    write(saved, read(saved), metadata=metadata_of(saved) | marked(["ss_tag_frequency", "my_note"]))
    weightloom.rebuild(saved, tmp_path / "again.safetensors")
    assert markers_in(tmp_path / "again.safetensors") == {"my_note"}


def test_a_repack_removes_no_source_whose_training_it_left_out(tmp_path):
    source = write(tmp_path / "a.safetensors", LORA, metadata=marked(["ss_datasets"]))
    report = weightloom.repack([source], tmp_path / "b.safetensors", remove_sources=True)
    assert source.exists() and "--keep-training" in report.warnings[-1]
    weightloom.repack([source], tmp_path / "c.safetensors", remove_sources=True, keep_training=True)
    assert not source.exists()


def test_paths_are_told_from_other_text():
    assert [text for text in PATHS if not has_path(text)] == []
    assert [text for text in NO_PATHS if has_path(text)] == []


@pytest.mark.parametrize("job", ["edit", "repack"])
def test_settings_lose_their_paths_and_keep_what_scales_the_lora(job, tmp_path):
    fields = {
        "ss_network_args": json.dumps({"algo": "lora", "rs_lora": True, "preset": "C:\\someone\\preset.toml"}),
        "lora_adapter_metadata": json.dumps({"transformer.r": 4, "transformer.base_model_name_or_path": "someone/x"}),
        "modelspec.merged_from": "//nas/someone/first.safetensors",
        "modelspec.title": "~/someone/ink",
        "modelspec.license": "C:/someone/LICENSE",
    }
    source, out = write(tmp_path / "a.safetensors", LORA, metadata=fields), tmp_path / "out.safetensors"
    report = weightloom.edit(source, out, remove="training") if job == "edit" else weightloom.repack([source], out)
    header = metadata_of(out)
    assert json.loads(header["ss_network_args"]) == {"algo": "lora", "rs_lora": True}
    assert json.loads(header["lora_adapter_metadata"]) == {"transformer.r": 4}
    assert b"someone" not in out.read_bytes() and "ss_network_args" in str(report)


def test_another_models_config_stays_less_its_paths(tmp_path):
    config = {"transformer": {"layers": 2, "_name_or_path": "/home/someone/flux", "kinds": ["a/b"]}}
    source = write(tmp_path / "a.safetensors", published("flux"), metadata={"config": json.dumps(config)})
    report = weightloom.convert(source, out := tmp_path / "out.safetensors")
    assert json.loads(metadata_of(out)["config"]) == {"transformer": {"layers": 2, "kinds": ["a/b"]}}
    assert "Left out of its header: _name_or_path in config." in report.notes


def test_pefts_config_goes_into_a_header_with_only_its_settings(tmp_path):
    folder = shutil.copytree(miniature.WEIGHTS / "outline_lora", tmp_path / "peft")
    config = json.loads((folder / "adapter_config.json").read_text()) | marked(["revision", "auto_mapping", "newer"])
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weightloom.edit(folder, tmp_path / "edited.safetensors", metadata={"title": "Mine"})
    weightloom.repack([folder], tmp_path / "repacked.safetensors")
    for name in ("edited", "repacked"):
        kept = json.loads(metadata_of(tmp_path / f"{name}.safetensors")["lora_adapter_metadata"])
        assert markers_in(tmp_path / f"{name}.safetensors") == set()
        assert all(kept[key] == config[key] for key in ("r", "lora_alpha", "target_modules", "use_rslora"))


def test_ai_toolkits_trigger_word_stays_and_captions_do_not_become_one(tmp_path):
    for tags, words in (({"1_inky": {"inky": 1}}, "inky"), ({"10_family": {"our kitchen": 3}}, None)):
        source = write(tmp_path / "a.safetensors", LORA, metadata={"ss_tag_frequency": json.dumps(tags)})
        weightloom.save_lora([source], tmp_path / "saved.safetensors", force=True)
        weightloom.edit(source, tmp_path / "edited.safetensors", remove="training", force=True)
        for name in ("saved", "edited"):
            assert metadata_of(tmp_path / f"{name}.safetensors").get("modelspec.trigger_phrase") == words


def test_removing_fields_changes_no_value_that_happens_to_be_equal(tmp_path):
    prompt = {"1": node("WeightloomModelCard", title="Me", author="Me"), "2": node("Other", text="Me", card=["1", 0])}
    drawn = {
        "nodes": [{"type": "WeightloomModelCard", "widgets_values": ["Me", "Me"]}, {"widgets_values": ["1", "Me"]}]
    }
    fields = {"ss_gradient_accumulation_steps": "1", "modelspec.author": "Me"}
    source = write(
        tmp_path / "a.safetensors", LORA, "", fields | {"prompt": json.dumps(prompt), "workflow": json.dumps(drawn)}
    )
    weightloom.edit(source, out := tmp_path / "out.safetensors", remove=["training", "author"])
    prompt["1"]["inputs"]["author"] = drawn["nodes"][0]["widgets_values"][1] = ""
    assert {key: json.loads(text) for key, text in metadata_of(out).items()} == {"prompt": prompt, "workflow": drawn}


def test_a_thumbnail_and_a_preview_lose_the_workflow_inside_them(tmp_path):
    url = "data:image/png;base64," + base64.b64encode(png_with_a_workflow()).decode()
    source = write(tmp_path / "in/a.safetensors", LORA, metadata={"modelspec.thumbnail": url})
    source.with_suffix(".png").write_bytes(png_with_a_workflow())
    source.with_suffix(".mp4").write_bytes(b'ftyp {"1": {"class_type": "KSampler"}}')
    weightloom.edit(source, tmp_path / "removed.safetensors", remove="workflow")
    weightloom.edit(source, tmp_path / "titled.safetensors", metadata={"title": "Ink"})
    assert run(["lora", str(source), "--each", "-o", str(tmp_path / "each")]) == 0
    for out in (tmp_path / f"{name}.safetensors" for name in ("removed", "titled", "each/a")):
        assert_is_the_picture_alone(base64.b64decode(metadata_of(out)["modelspec.thumbnail"].partition(",")[2]))
        assert_is_the_picture_alone(out.with_suffix(".png").read_bytes())
    assert not (tmp_path / "each/a.mp4").exists()


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_a_previews_exif_is_left_behind(kind, tmp_path):
    source, exif = write(tmp_path / "a.safetensors", LORA), Image.Exif()
    exif[0x010E], exif[0x0112] = "my secret", 6  # its description, and a quarter turn
    Image.new("RGB", (8, 4)).save(source.with_suffix(f".{kind}"), exif=exif)
    weightloom.edit(source, tmp_path / "out.safetensors", metadata={"title": "Ink"})
    copy = tmp_path / f"out.{kind}"
    assert b"secret" not in copy.read_bytes() and Image.open(copy).size == (4, 8)


def test_without_its_recipe_a_file_names_no_source_and_keeps_licences_and_credits(host, tmp_path):
    theirs = {"modelspec.title": "Ink", "modelspec.author": "Ann", "modelspec.license": "CC BY"}
    first = write(tmp_path / "private name.safetensors", LORA, metadata=theirs)
    weightloom.save_lora([first, write(tmp_path / "b.safetensors", LORA)], tmp_path / "between.safetensors")
    (host.base / "models/loras/scratch").mkdir(exist_ok=True)
    report = weightloom.save_lora(
        [tmp_path / "between.safetensors"], host.base / "models/loras/scratch/mix.safetensors"
    )
    (line,) = (note for note in report.notes if note.startswith("Its recipe tells"))
    assert "names, hashes and credits of 3 sources: between.safetensors, private name.safetensors, b." in line

    host.ours("EditFile", file_name="loras/scratch/mix.safetensors", filename_prefix="scratch/bare", remove_recipe=True)
    out = next(host.base.glob("output/loras/scratch/bare*"))
    assert b"private name" not in out.read_bytes() and "It names no source file now" in host.report["text"]
    assert (metadata_of(out)["credits"], metadata_of(out)["modelspec.license"]) == ("Ink by Ann", "CC BY")
    weightloom.save_lora([out, tmp_path / "b.safetensors"], tmp_path / "next.safetensors")
    assert metadata_of(tmp_path / "next.safetensors")["credits"] == "Ink by Ann"


@pytest.mark.parametrize("name", sorted(path.name for path in DATA.glob("format_*")))
def test_a_file_of_every_version_is_intact_without_its_recipe(name, tmp_path):
    assert run(["edit", str(DATA / name), "-o", str(tmp_path / name), "--remove", "recipe"]) == 0
    assert "intact" in weightloom.verify(tmp_path / name).summary
    assert weightloom.inspect(tmp_path / name).recipe is None


@pytest.mark.parametrize("given_by", ["row", "sidecar"])
def test_corrected_trigger_words_stay_in_no_recipe(given_by, tmp_path):
    source = write(tmp_path / "source.safetensors", LORA)
    if given_by == "sidecar":
        source.with_suffix(".json").write_text('{"activation text": "wrnog"}')
    saved, edited, rebuilt, again = (tmp_path / f"{name}.safetensors" for name in "abcd")
    weightloom.save_lora([weightloom.Lora(source, trigger_words="wrnog" if given_by == "row" else None)], saved)
    weightloom.edit(saved, edited, metadata={"trigger_phrase": "right"})
    (tmp_path / "recipe.json").write_text(metadata_of(edited)["weightloom.recipe"])
    weightloom.rebuild(tmp_path / "recipe.json", rebuilt)
    weightloom.save_lora([weightloom.Lora(saved, trigger_words="right")], again)
    for path in (edited, rebuilt, again):
        assert metadata_of(path)["modelspec.trigger_phrase"] == "right" and b"wrnog" not in path.read_bytes()


def test_a_rebuild_from_a_shared_recipe_says_whether_it_is_the_same(tmp_path):
    source, saved = write(tmp_path / "source.safetensors", LORA), tmp_path / "saved.safetensors"
    weightloom.save_lora([(source, 0.5)], saved)

    def rebuilt(recipe):
        (tmp_path / "recipe.json").write_text(json.dumps(recipe))
        return weightloom.rebuild(tmp_path / "recipe.json", tmp_path / "out.safetensors", force=True)

    recipe = weightloom.inspect(saved).recipe
    assert "Its tensors are exactly those of the file that the recipe came from." in rebuilt(recipe).notes
    assert (tmp_path / "out.safetensors").read_bytes() == saved.read_bytes()
    recipe["stack"][0]["strength"] = 0.6
    assert "not exactly those" in rebuilt(recipe).warnings[-1]
    assert not all(map(torch.equal, read(saved).values(), read(tmp_path / "out.safetensors").values()))
    assert "could not be compared" in rebuilt(json.loads(metadata_of(saved)["weightloom.recipe"])).warnings[-1]
