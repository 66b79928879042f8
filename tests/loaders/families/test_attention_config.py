"""comfy_attention.config, with which newer hosts choose an attention kernel, is carried or named as left out."""

import pytest
import torch
from support.files import marker, read
from support.random_models import main_layers, random_lora, random_model, write

import weightloom

NAME = "layers.0.attention.comfy_attention.config"
INT8, SPARSE = marker(attention="comfy_kitchen_int8"), marker(attention="comfy_kitchen_sol", tau=0.5)
PLAIN = random_model("z_image", mlp_width=256)
MODEL = PLAIN | {NAME: INT8}
LORA = random_lora(main_layers("z_image", mlp_width=256)) | {f"diffusion_model.{NAME}": SPARSE}
UNKNOWN = {f"blocks.{n}.attn.to_q.weight": torch.ones(64, 64) for n in range(2)}


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model.safetensors", MODEL)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.mark.parametrize("precision", ["keep", "fp16", "int8_convrot"])
def test_a_conversion_keeps_it(precision, model, out):
    weightloom.convert(model, out, precision=precision)
    assert torch.equal(read(out)[NAME], INT8)


def test_a_merge_has_the_first_models(model, tmp_path, out):
    other = write(tmp_path / "other.safetensors", random_model("z_image", seed=1, mlp_width=256) | {NAME: SPARSE})
    weightloom.merge(model, other, out=out)
    assert torch.equal(read(out)[NAME], INT8)


@pytest.mark.parametrize("tensors", [PLAIN, MODEL], ids=["with none", "with its own"])
def test_a_baked_loras_goes_into_the_model(tensors, tmp_path, out):
    lora = write(tmp_path / "lora.safetensors", LORA)
    weightloom.convert(write(tmp_path / "model.safetensors", tensors), out, loras=[lora])
    assert torch.equal(read(out)[NAME], SPARSE)
    assert weightloom.inspect(lora).problems == []


def test_one_with_no_place_in_the_model_is_named(model, tmp_path, out):
    lora = write(tmp_path / "lora.safetensors", LORA | {"diffusion_model." + NAME.replace("0", "7"): INT8})
    assert "Left out 1 attention setting of lora.safetensors" in str(weightloom.convert(model, out, loras=[lora]))


@pytest.mark.parametrize("job", ["GGUF", "GGUF of an unknown model", "diffusers", "lora", "extract"])
def test_a_file_with_no_place_for_it_says_so(job, model, tmp_path, out):
    other = tmp_path / "other.safetensors"
    if job == "GGUF":
        report = weightloom.convert(model, out := tmp_path / "out.gguf", precision="q8_0")
    elif job == "GGUF of an unknown model":
        write(other, UNKNOWN | {"blocks.0.attn.comfy_attention.config": INT8})
        report = weightloom.convert(other, out := tmp_path / "out.gguf", precision="q8_0")
    elif job == "diffusers":
        report = weightloom.convert(model, out := tmp_path / "folder", layout="diffusers")
    elif job == "lora":
        report = weightloom.save_lora([write(other, LORA)], out)
    else:
        report = weightloom.extract_lora(model, write(other, random_model("z_image", seed=1, mlp_width=256)), out)
    assert "Left out 1 attention setting" in str(report)
    assert not any("comfy_attention" in name for name in weightloom.open_checkpoint(out))


class Configurable(torch.nn.Module):
    """What a newer host's attention has as its comfy_attention."""

    config = None

    def _load_from_state_dict(self, state_dict, prefix, *others):
        self.config = state_dict.pop(prefix + "config", None)


def test_a_loader_hands_it_to_the_host(host, monkeypatch):
    from comfy.ldm.lumina.model import JointAttention

    def with_the_setting(attention, *arguments, build=JointAttention.__init__, **options):
        build(attention, *arguments, **options)
        attention.comfy_attention = Configurable()

    monkeypatch.setattr(JointAttention, "__init__", with_the_setting)
    loaded = host.model(host.put("diffusion_models", "z_image", MODEL), "int8")
    assert torch.equal(loaded.model.diffusion_model.layers[0].attention.comfy_attention.config, INT8)


def test_the_nodes_sample_with_it_and_save_it(host):
    loaded = host.model(host.put("diffusion_models", "z_image", MODEL))
    assert torch.equal(read(host.save(model=loaded)[0])[NAME], INT8)
    applied = host.ours("ApplyLoras", model=loaded, lora_stack=host.stack(host.put("loras", "sparse", LORA)))[0]
    is_honoured = hasattr(loaded.model.diffusion_model.layers[0].attention, "comfy_attention")
    assert ("attention settings that this ComfyUI cannot use" in host.report["text"]) != is_honoured
    merged = host.ours("Merge", model_a=applied, model_b=loaded, method="blend", ratio=0.5)
    for model in (applied, merged):
        assert host.sample(model).isfinite().all()
        assert torch.equal(read(host.save(model=model)[0])[NAME], SPARSE)
        assert "not weights" not in host.report["text"]
