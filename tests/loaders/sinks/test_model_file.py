"""What a saved file holds, who reads it, and that no fault loses anything."""

import errno
import hashlib
import json
import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import diffusers
import pytest
import transformers
from environment import ROOT
from support import oracles
from support.files import assert_same, metadata_of, read
from support.random_models import main_layers, random_lora, random_model, write

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.files import hashes, writer
from weightloom.loaders.files.output import Output
from weightloom.loaders.sinks.model_file import save_model
from weightloom.loaders.sinks.options import ModelFormat, SaveOptions
from weightloom.loaders.sinks.save_job import start_save

ANIMA = random_model("anima", vocabulary=16)
FIELDS = {"modelspec.license": "Model licence", "modelspec.title": "Mine", "modelspec.hash_sha256": "0x1", "other": "x"}


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in/source.safetensors", ANIMA, "model.diffusion_model.", FIELDS)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/result.safetensors"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_metadata_and_recipe(source, out, tmp_path):
    fields = {"modelspec.license": "LoRA licence", "modelspec.title": "A LoRA"}
    lora = write(tmp_path / "in/style.safetensors", random_lora(main_layers("anima")), metadata=fields)
    weightloom.convert(source, out, loras=[(lora, 0.5)], precision="fp8_scaled")
    content, metadata = out.read_bytes(), metadata_of(out)
    length = int.from_bytes(content[:8], "little")
    digest = sha256(content[8 + length :])
    recipe = json.loads(metadata.pop("weightloom.recipe"))
    del metadata["weightloom.proof"]
    assert metadata == {
        "format": "pt",
        "modelspec.license": "Model licence; LoRA licence",
        "modelspec.hash_sha256": f"0x{digest}",
        "weightloom.sha256": digest,
    }

    def entry(path, licence):
        files = [{"name": path.name, "sha256": sha256(path.read_bytes()), "bytes": path.stat().st_size}]
        credit = {"title": metadata_of(path)["modelspec.title"]}
        return {"source": path.name, "files": files, "licence": {"modelspec.license": licence}, "credit": credit}

    model = entry(source, "Model licence") | {"loras": [entry(lora, "LoRA licence") | {"strength": 0.5}]}
    assert recipe == {
        "format_version": 3,
        "family": "anima",
        "precision": "fp8_scaled",
        "layout": "native",
        "model": model,
    }
    assert weightloom.inspect(out).recipe == recipe | {"result_sha256": digest}
    assert length % 8 == 0
    header = json.loads(content[8 : 8 + length])
    assert all(header[f"net.{n}"]["data_offsets"][0] % t.element_size() == 0 for n, t in read(out, "net.").items())


def test_the_same_job_gives_the_same_bytes_from_any_folder(source, out, tmp_path):
    weightloom.convert(source, out, precision="int8")
    weightloom.convert(shutil.copy(source, tmp_path), tmp_path / "again.safetensors", precision="int8")
    assert out.read_bytes() == (tmp_path / "again.safetensors").read_bytes()


def test_an_unchanged_source_is_hashed_once(source, out, monkeypatch):
    hashed, real = [], hashes.sha256_of
    monkeypatch.setattr(hashes, "sha256_of", lambda file, **options: hashed.append(file) or real(file, **options))
    for _ in range(2):
        weightloom.convert(source, out, force=True)
    assert len(hashed) == 1
    write(source, random_model("anima", seed=3, vocabulary=16), "model.diffusion_model.", FIELDS)
    weightloom.convert(source, out, force=True)
    assert sha256(source.read_bytes()) in metadata_of(out)["weightloom.recipe"]


@pytest.mark.parametrize(
    ("typed", "prefix"), [(None, "net."), ("none", ""), (" model.diffusion_model", "model.diffusion_model.")]
)
def test_prefix(typed, prefix, source, out):
    weightloom.convert(source, out, prefix=typed)
    assert_same(read(out, prefix), ANIMA)


@pytest.mark.parametrize(
    ("family", "sizes", "folders"),
    [
        (
            "anima",
            {},
            {"transformer": diffusers.CosmosTransformer3DModel, "text_conditioner": diffusers.AnimaTextConditioner},
        ),
        ("z_image", {"time_width": 1024}, {"transformer": diffusers.ZImageTransformer2DModel}),
        ("z_image_control", {}, {"controlnet": diffusers.ZImageControlNetModel}),
        ("wan_animate_2", {}, {"transformer": diffusers.WanAnimate2Transformer3DModel}),
        ("wan2.1_vae", {}, {"vae": diffusers.AutoencoderKLWan}),
        ("wan2.2_vae", {}, {"vae": diffusers.AutoencoderKLWan}),
        ("flux_vae", {}, {"vae": diffusers.AutoencoderKL}),
        ("qwen3", {"vocabulary": 16}, {"text_encoder": transformers.AutoModel}),
        ("t5", {}, {"text_encoder": transformers.T5EncoderModel}),
        ("umt5", {}, {"text_encoder": transformers.UMT5EncoderModel}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_from_pretrained_loads_every_folder(family, sizes, folders, tmp_path):
    native, report = random_model(family, **sizes), weightloom.Report()
    checkpoint = weightloom.open_checkpoint(write(tmp_path / "a.safetensors", native))
    in_shards = ModelFormat(layout="diffusers", shard_bytes=sum(t.nbytes for t in native.values()) // 3)
    folder = tmp_path / "folder"
    with start_save(Output(folder), SaveOptions(), report) as job:
        save_model(job, checkpoint, in_shards)
    assert sorted(path.name for path in folder.iterdir()) == sorted(folders)
    assert len(list(folder.glob("*/*.safetensors"))) > len(folders)
    total = 0
    for name, kind in folders.items():
        module, found = kind.from_pretrained(folder, subfolder=name, output_loading_info=True)
        assert not any(found.values()), found
        total += sum(parameter.double().abs().sum().item() for parameter in module.parameters())
    assert total == pytest.approx(sum(tensor.double().abs().sum().item() for tensor in native.values()))
    assert_same(dict(weightloom.open_checkpoint(folder)), native)
    assert "intact" in weightloom.verify(folder).summary


def test_the_anima_folder_has_the_published_settings(source, tmp_path):
    weightloom.convert(source, tmp_path / "folder", layout="diffusers")
    config = diffusers.CosmosTransformer3DModel.from_pretrained(tmp_path / "folder/transformer").config
    expected = oracles.anima_transformer().config
    assert all(json.dumps(config[key]) == json.dumps(value) for key, value in expected.items() if key[0] != "_")


def test_a_quantised_folder_is_refused(source, out):
    weightloom.convert(source, out, precision="int8")
    for arguments in ({"source": source, "precision": "fp8_scaled"}, {"source": out}):
        with pytest.raises(WeightloomError, match="diffusers folder cannot hold"):
            weightloom.convert(out=out.parent / "folder", layout="diffusers", **arguments)


def test_verify_finds_one_changed_bit(source, out):
    weightloom.convert(source, out)
    content = bytearray(out.read_bytes())
    content[-1000] ^= 1
    out.write_bytes(content)
    with pytest.raises(WeightloomError, match=r"result\.safetensors is damaged"):
        weightloom.verify(out)
    with pytest.raises(WeightloomError, match="no Weightloom hash"):
        weightloom.verify(source)


def test_overwriting_needs_force_and_never_hits_an_input(source, out, tmp_path):
    out.write_bytes(b"earlier")
    with pytest.raises(WeightloomError, match="already exists"):
        weightloom.convert(source, out)
    assert out.read_bytes() == b"earlier"
    weightloom.convert(source, out, force=True)
    assert_same(read(out, "net."), ANIMA)
    os.link(source, tmp_path / "alias.safetensors")
    for target, layout in (
        (source, "native"),
        (tmp_path / "alias.safetensors", "native"),
        (source.parent, "diffusers"),
    ):
        with pytest.raises(WeightloomError, match="one of this job's inputs"):
            weightloom.convert(source, target, layout=layout, force=True)


def test_force_on_a_folder_replaces_only_its_components(source, out):
    (out.parent / "transformer").mkdir()
    (out.parent / "transformer/diffusion_pytorch_model.safetensors").touch()
    (out.parent / "transformer/config.json").touch()
    (out.parent / "notes.txt").write_text("mine")
    weightloom.convert(source, out.parent, layout="diffusers", force=True)
    assert sorted(os.listdir(out.parent)) == ["notes.txt", "text_conditioner", "transformer"]
    assert_same(dict(weightloom.open_checkpoint(out.parent)), ANIMA)


def test_usual_permissions(source, out):
    weightloom.convert(source, out)
    (ordinary := out.with_name("ordinary")).touch()
    assert stat.S_IMODE(out.stat().st_mode) == stat.S_IMODE(ordinary.stat().st_mode)


class Cancelled(BaseException):
    pass


def _cancel(monkeypatch, source):
    def progress(done, total):
        if done > total / 2:
            raise Cancelled

    return progress, Cancelled, None


def _no_room(monkeypatch, source):
    usage = shutil.disk_usage(source)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    return None, WeightloomError, "has 1.0 kB free"


def _disk_fills(monkeypatch, source):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    return None, WeightloomError, "disk is full"


def _source_cut(monkeypatch, source):
    return lambda done, total: os.truncate(source, 1000), WeightloomError, "changed on disk"


def _bad_write(monkeypatch, source):
    real = writer._write_all
    monkeypatch.setattr(
        writer, "_write_all", lambda file, data: real(file, bytes(len(data)) if len(data) == 128 else data)
    )
    return None, WeightloomError, "read back differs"


@pytest.mark.parametrize("layout", ["native", "diffusers"])
@pytest.mark.parametrize("fault", [_cancel, _no_room, _disk_fills, _source_cut, _bad_write])
def test_a_fault_leaves_earlier_files_and_nothing_else(fault, layout, source, out, monkeypatch):
    earlier = out if layout == "native" else out / "transformer/config.json"
    earlier.parent.mkdir(parents=True, exist_ok=True)
    earlier.write_bytes(b"earlier")
    before = sorted(out.parent.rglob("*"))
    progress, kind, message = fault(monkeypatch, source)
    with pytest.raises(kind, match=message):
        weightloom.convert(source, out, layout=layout, force=True, progress=progress)
    assert sorted(out.parent.rglob("*")) == before
    assert earlier.read_bytes() == b"earlier"


_STALLS = """
import sys
from environment import import_pack
def stall(done, total):
    if done > total * 0.9:
        print("writing", flush=True)
        sys.stdin.read()
import_pack().convert(sys.argv[1], sys.argv[2], layout=sys.argv[3], progress=stall)
"""


@pytest.mark.parametrize("layout", ["native", "diffusers"])
def test_a_killed_save_leaves_no_model_and_a_later_one_clears_up(layout, source, out):
    scripts, pipe = ROOT / "scripts", subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", _STALLS, source, out, layout], cwd=scripts, stdin=pipe, stdout=pipe
    ) as child:
        assert child.stdout.readline().strip() == b"writing"
        weightloom.convert(source, out.with_name("meanwhile.safetensors"))
        child.kill()
    assert len(list(out.parent.glob("*.weightloom-part"))) == 1, "a save in progress must be left alone"
    assert [path.name for path in out.parent.rglob("*.safetensors")] == ["meanwhile.safetensors"]
    weightloom.convert(source, out)
    assert sorted(os.listdir(out.parent)) == ["meanwhile.safetensors", out.name]


def test_two_saves_at_once_never_collide(source, out):
    checkpoint, barrier = weightloom.open_checkpoint(source), Barrier(4)

    def one(prefix):
        def progress(done, total):
            if done == total and not waited:
                waited.append(barrier.wait(60))

        waited, output = [], Output(out, another=lambda attempt: out.with_name(f"{attempt}.safetensors"))
        with start_save(output, SaveOptions(progress=progress)) as job:
            save_model(job, checkpoint, ModelFormat(prefix=prefix))
        return job.path

    with ThreadPoolExecutor(4) as pool:
        for prefix, path in zip("abcd", list(pool.map(one, "abcd")), strict=True):
            assert_same(read(path, f"{prefix}."), ANIMA)
    assert len(os.listdir(out.parent)) == 4
