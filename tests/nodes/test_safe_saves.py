"""With no setting changed, a saved file is private, can be found, and is called verified only if it is."""

import base64
import hashlib
import io
import json

import gguf
import numpy
import pytest
import torch
from PIL import Image
from support import miniature
from support.files import metadata_of, read
from support.other_models import know_small_models, load_checkpoint, published
from support.random_models import BY_NAME, STOCK_ANIMA, main_layers, random_lora, random_model, write

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.cli import run

LORA = random_lora(main_layers("anima"))


def verdict(host):
    return host.report["summary"].rpartition(" · ")[2]


def test_verified_means_that_the_stock_loader_loads_every_tensor(with_miniature, host):
    _, name = host.save(model=host.model("anima_stock.safetensors", "int8"))
    assert (verdict(host), host.report["warnings"]) == ("verified", [])
    host.stock_model(name)

    _, name = host.save(model=host.model(miniature.MODELS["base"]))
    assert (verdict(host), host.report["warnings"]) == ("read back; its size needs Weightloom's loader", [])
    assert "a size that the stock Load Diffusion Model cannot build. Load Anima reads it." in host.report["text"]
    host.model(name)
    with pytest.raises(RuntimeError, match="size mismatch"):
        host.stock_model(name)


@pytest.mark.parametrize(("depth", "fault"), [(9, "that it does not have"), (11, "will leave out")])
def test_a_depth_that_the_stock_loader_does_not_see_is_not_verified(depth, fault, host):
    import comfy.model_detection

    tensors = random_model("anima", **STOCK_ANIMA | {"depth": depth})
    built = comfy.model_detection.detect_unet_config(tensors, "").get("num_blocks", STOCK_ANIMA["depth"])
    host.save("Convert", file_name="diffusion_models/" + host.put("diffusion_models", "deep", tensors))
    assert any(fault in warning for warning in host.report["warnings"]) == (built != depth)


def test_an_encoder_and_a_vae_are_put_to_the_host_too(host):
    host.save("Convert", file_name="text_encoders/qwen3_small.safetensors")
    assert "the stock Load CLIP cannot build. Load Qwen3 reads it." in host.report["text"]
    host.save("Convert", file_name="text_encoders/qwen3_small.safetensors", precision="q8_0")
    assert verdict(host) == "read back"
    host.save("Convert", file_name="vae/wan.safetensors")
    assert verdict(host) == "verified"


@pytest.mark.parametrize(("family", "size"), [("qwen3", 0), ("qwen3", 1), ("t5", 0), ("umt5", 0)])
def test_every_published_encoder_fits_the_host(family, size, host):
    from support.shared_models import as_tensor, spiece_model

    from weightloom.loaders.host.stock_models import fit_of_encoder

    shapes = BY_NAME[family].shapes(BY_NAME[family].published[size])
    tensors = {
        BY_NAME[family].naming.prefix + name: torch.empty(shape, device="meta") for name, shape in shapes.items()
    }
    if family == "umt5":
        tensors["spiece_model"] = as_tensor(spiece_model())
    assert fit_of_encoder(tensors).problem() == ""


@pytest.mark.parametrize("family", ["anima", "z_image", "wan2.1_vae", "wan2.2_vae", "flux_vae"])
def test_every_published_model_fits_the_host(family, host):
    from weightloom.loaders.host.detection import detect
    from weightloom.loaders.host.stock_models import fit_of_model, fit_of_vae

    shapes = BY_NAME[family].shapes(BY_NAME[family].published[0])
    tensors = {name: torch.ones(shape, device="meta" if len(shape) > 1 else "cpu") for name, shape in shapes.items()}
    fit = fit_of_vae(tensors, {}) if "vae" in family else fit_of_model(detect(tensors, {}, as_checkpoint=False))
    assert fit.problem() == ""


def test_the_command_line_asks_no_host_and_says_read_back(base, tmp_path):
    source = base / "models/diffusion_models/anima_b.safetensors"
    reports = [
        weightloom.convert(source, tmp_path / "a.safetensors"),
        weightloom.convert(source, tmp_path / "folder", layout="diffusers"),
        weightloom.repack([source], tmp_path / "b.safetensors"),
        weightloom.save_lora([base / "models/loras/anima_small.safetensors"], tmp_path / "c.safetensors"),
    ]
    assert all(report.summary.endswith(" · read back") for report in reports)


def test_stock_applies_a_change_to_the_norms_of_a_flux_with_its_published_names(host, tmp_path):
    norm = "double_blocks.0.img_attn.norm.key_norm"
    name = host.put("diffusion_models", "flux", published("flux"))
    change = torch.ones_like(published("flux")[f"{norm}.scale"])
    source = write(tmp_path / "norm.safetensors", {f"diffusion_model.{norm}.diff": change})
    out = host.base / "models/loras/scratch/norm.safetensors"
    weightloom.save_lora([source], out, model=host.base / "models/diffusion_models" / name)
    inputs = {"model": host.stock_model(name), "lora_name": "scratch/norm.safetensors", "strength_model": 1.0}
    patched = host.weights(host.stock("LoraLoaderModelOnly", **inputs))
    assert torch.allclose(patched[f"{norm}.weight"], published("flux")[f"{norm}.scale"] + 1)


def test_nan_in_what_is_not_applied_refuses_nothing(host, tmp_path, monkeypatch):
    know_small_models(monkeypatch)
    checkpoint = host.base / "models/checkpoints" / host.put("checkpoints", "sdxl", published("sdxl"))
    layer = "diffusion_model.input_blocks.1.1.transformer_blocks.0.attn1.to_q"
    tensors = {f"{layer}.lora_up.weight": torch.ones(64, 2), f"{layer}.lora_down.weight": torch.ones(2, 64)}
    for role, shape in (("up", (32, 2)), ("down", (2, 32))):
        tensors[f"text_encoders.clip_l.transformer.text_projection.lora_{role}.weight"] = torch.full(shape, torch.nan)
    name = host.put("loras", "extracted", tensors)
    model, clip, _ = load_checkpoint(checkpoint)
    host.ours("ApplyLoras", model=model, clip=clip, lora_stack=host.stack(name))
    assert "since the model never uses it" in host.report["text"]
    weightloom.save_lora([host.base / "models/loras" / name], tmp_path / "plain.safetensors")
    assert all(tensor.isfinite().all() for tensor in read(tmp_path / "plain.safetensors").values())

    nowhere = {key: tensor * torch.nan for key, tensor in random_lora({"blocks.0.nowhere": (8, 8)}).items()}
    lora = weightloom.Lora(write(tmp_path / "odd.safetensors", LORA | nowhere), allow_unmatched=True)
    weightloom.save_lora(
        [lora], tmp_path / "b.safetensors", model=host.base / "models/diffusion_models/anima.safetensors"
    )


def test_a_gemma_gguf_is_refused_as_what_it_is(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "gemma.gguf", "gemma3")
    writer.add_tensor("token_embd.weight", numpy.zeros((8, 8), numpy.float32))
    for block in range(2):
        for layer in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            writer.add_tensor(f"blk.{block}.{layer}.weight", numpy.zeros((8, 8), numpy.float32))
        for norm in ("attn", "attn_q", "attn_k", "ffn", "post_attention", "post_ffw"):
            writer.add_tensor(f"blk.{block}.{norm}_norm.weight", numpy.zeros(8, numpy.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    with pytest.raises(WeightloomError, match=r"gemma.gguf is a Gemma text encoder.*ComfyUI-GGUF"):
        weightloom.convert(tmp_path / "gemma.gguf", tmp_path / "out.safetensors", component="text_encoder")


def test_a_lora_with_a_size_limit_and_a_thumbnail_is_rebuilt_with_its_ranks(tmp_path):
    source = write(tmp_path / "source.safetensors", random_lora(main_layers("anima"), rank=16))
    card = {"thumbnail": Image.effect_noise((128, 128), 60)}
    weightloom.save_lora([source], tmp_path / "small.safetensors", max_size="60kB", metadata=card)
    (tmp_path / "recipe.json").write_text(metadata_of(tmp_path / "small.safetensors")["weightloom.recipe"])
    weightloom.rebuild(tmp_path / "recipe.json", tmp_path / "again.safetensors")
    first, again = (read(tmp_path / f"{name}.safetensors") for name in ("small", "again"))
    assert first.keys() == again.keys() and all(torch.equal(first[name], again[name]) for name in first)


@pytest.mark.parametrize("add_number", ["always", "if taken"])
@pytest.mark.parametrize("folder", ["diffusion_models", "loras"])
def test_a_name_is_taken_if_any_folder_of_the_list_has_it(folder, add_number, host):
    names = []
    for strength in (0.5, 0.6, 0.7):
        inputs = {"lora_stack": host.stack("anima_small.safetensors", strength), "add_number": add_number}
        if folder == "loras":
            path, name = host.save("SaveLora", rank=0, **inputs)
        else:
            path, name = host.save("Convert", file_name="diffusion_models/anima.safetensors", **inputs)
        (host.base / "models" / folder / "scratch").mkdir(exist_ok=True)
        path.rename(host.base / "models" / folder / name)
        names.append(name)
    assert len(set(names)) == 3


def test_no_folder_of_the_users_and_no_pictures_comment_goes_into_a_new_file(tmp_path):
    fields = {"ss_sd_model_name": "C:\\Users\\me\\anima.safetensors", "modelspec.implementation": "https://a.org/b/c"}
    fields["ss_datasets"] = json.dumps([{"image_dir": "/home/me/family photos"}])
    source = write(tmp_path / "source.safetensors", LORA, metadata=fields)
    Image.new("RGB", (8, 8)).save(tmp_path / "sample.jpg", comment="my secret prompt")
    report = weightloom.save_lora(
        [source], tmp_path / "out.safetensors", metadata={"thumbnail": tmp_path / "sample.jpg"}
    )
    header = metadata_of(tmp_path / "out.safetensors")
    assert header.keys() & fields.keys() == {"modelspec.implementation"}
    assert "ss_sd_model_name" in str(report) and tmp_path.name not in str(header)
    picture = base64.b64decode(header["modelspec.thumbnail"].partition(",")[2])
    assert b"secret" not in picture and Image.open(io.BytesIO(picture)).size == (8, 8)


def test_edit_file_writes_no_copy_when_there_is_nothing_to_take_out(host):
    host.ours("EditFile", file_name="loras/anima.safetensors", filename_prefix="scratch/clean", remove_training=True)
    assert (host.report["summary"], host.report["written"]) == ("Not saved", [])
    assert "has no training to take out" in host.report["warnings"][0]


def test_civitais_hash_is_given_for_a_release_and_on_request(host, capsys):
    inputs = {"file_name": "diffusion_models/anima.safetensors"}
    host.save("Convert", **inputs)
    assert "AutoV2" not in host.report["text"]
    for release in ({"add_number": "if taken"}, {"card": host.ours("ModelCard", title="Mine")}):
        path, _ = host.save("Convert", **inputs, **release)
        expected = f"as {hashlib.sha256(path.read_bytes()).hexdigest()[:10].upper()} (AutoV2)"
        assert expected in host.report["text"]
    assert run(["inspect", str(path), "--hash"]) == 0 and expected in capsys.readouterr().out
