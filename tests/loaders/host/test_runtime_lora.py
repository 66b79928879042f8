"""LoRAs that are kept beside quantised layers, and what the host's other nodes make of them."""

import gc
from types import MethodType

import pytest
import torch
from support.files import dequantised, read, relative_error, with_kohya_lora
from support.foreign_models import FOREIGN, block_weights, foreign_tensors
from support.prompts import loader, node, samples, sampling, stack
from support.random_models import main_layers, random_lora, random_model

LAYERS = main_layers("z_image")
QKV = "layers.0.attention.qkv.weight"


def apply(host, model, name="z_image.safetensors", strength=1.0):
    return host.ours("ApplyLoras", model=model, lora_stack=host.stack(name, strength))[0]


def other_adapters(host):
    torch.manual_seed(0)
    tensors = random_lora({"layers.0.attention.to_v": (256, 256)}, size=0.5)
    tensors["lora_unet_layers_0_attention_to_v.dora_scale"] = torch.full((256, 1), 1.2)
    tensors |= {
        "layers.1.attention.out.lokr_w1": torch.randn(4, 4),
        "layers.1.attention.out.lokr_w2": torch.eye(64) / 4,
    }
    return host.put("loras", "others", tensors)


@pytest.mark.parametrize("kind", ["fused", "split", "others"])
def test_it_samples_as_the_dequantised_model_with_the_lora_merged(kind, host):
    split = {f"layers.0.attention.to_{part}": (256, 256) for part in "qv"}
    name = {
        "fused": "z_image.safetensors",
        "split": host.put("loras", "split", random_lora(split, size=0.5)),
        "others": other_adapters(host),
    }[kind]
    path, fp8 = host.save(model=host.model("z_image.safetensors", "fp8_scaled"))
    wide = host.put("diffusion_models", "z_image_wide", {n: t.float() for n, t in dequantised(read(path)).items()})
    stack_of_two = host.stack(name, -0.3, lora_stack=host.stack(name, 0.9))
    expected = host.sample(host.model(wide, lora_stack=stack_of_two))
    base = host.ours("ZImageLoader", model_name=fp8, precision="keep")
    applied = apply(host, apply(host, base, name, 0.9), name, -0.3)
    assert relative_error(host.sample(applied), expected) < 1e-5
    assert relative_error(host.sample(applied.clone(force_deepcopy=True)), expected) < 1e-5
    assert relative_error(host.sample(base), expected) > 0.01


def test_int8_layers_keep_their_kernel_and_factors_are_joined_once_a_run(host):
    def calls(model, steps):
        with torch.profiler.profile() as profile:
            host.sample(model, steps=steps)
        events = [event.name for event in profile.events()]
        return sum("int8_linear" in name for name in events), events.count("aten::cat")

    base = host.model("z_image.safetensors", "int8")
    applied = apply(host, base)
    (kernels, joins), (more_kernels, more_joins) = calls(applied, 1), calls(applied, 2)
    assert more_kernels - kernels == kernels == calls(base, 1)[0] >= len(LAYERS)
    assert more_joins - joins == calls(base, 2)[1] - calls(base, 1)[1]


@pytest.mark.parametrize("kind", ["plain", "others"])
def test_a_new_strength_does_not_compile_again(kind, host):
    from comfy.ldm.modules.attention import attention_pytorch
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    def as_on_a_gpu(default, *arguments, **options):
        """The CPU's default attention reads the free RAM, and compiles again when that changes."""
        return attention_pytorch(*arguments, **options)

    small = random_model("z_image", depth=2, refiners=1)
    name = host.put("loras", "one", random_lora({QKV: LAYERS[QKV]})) if kind == "plain" else other_adapters(host)
    base, graphs, counts = host.model(host.put("diffusion_models", "z_image", small), "fp8_scaled"), [], []
    base.model_options["transformer_options"]["optimized_attention_override"] = as_on_a_gpu
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for strength in (0.5, 0.8, 1.1):
        model = apply(host, base, name, strength)
        expected = host.sample(model, steps=1)
        layers = ["diffusion_model.layers.0.attention", "diffusion_model.layers.1.attention"]
        set_torch_compile_wrapper(model, backend, keys=layers)
        assert relative_error(host.sample(model, steps=1), expected) < 1e-5
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


W2 = "layers.0.feed_forward.w2.weight"


def through_a_fused_kernel(mlp, x):
    """As the host's MiniMax and LTX do it, from code that the layer's parent only calls."""
    import comfy.ops

    return comfy.ops.linear_input_act(mlp.w2, torch.cat([mlp.w1(x), mlp.w3(x)], dim=-1), "swiglu")


def from_the_bare_weight(mlp, x):
    return (torch.nn.functional.silu(mlp.w1(x)) * mlp.w3(x)) @ mlp.w2.weight.dequantize().T


def int8_model(host, mlp_forward=None):
    model = host.model("z_image.safetensors", "int8")
    if mlp_forward:
        mlp = model.model.diffusion_model.layers[0].feed_forward
        mlp.forward = MethodType(mlp_forward, mlp)
    return model


def test_a_layer_whose_forward_is_bypassed_gets_its_lora_and_only_while_it_is_applied(host, caplog):
    lora = host.put("loras", "w2", random_lora({W2: LAYERS[W2]}, size=1))
    base = int8_model(host, through_a_fused_kernel)
    without = host.sample(base)  # so that the LoRA comes after a run
    for strength in (1.0, -1.0):
        expected = host.sample(apply(host, int8_model(host), lora, strength))
        applied = apply(host, base, lora, strength)
        assert relative_error(host.sample(applied), expected) < relative_error(without, expected) / 4
    found = host.sample(applied)
    apply(host, applied)  # a clone that is never loaded, and is collected while its original is sampled
    assert torch.equal(host.sample(applied, on_step=lambda *step: gc.collect()), found)
    assert torch.equal(host.sample(base), without)
    assert "did nothing" not in caplog.text


def test_a_lora_that_the_host_never_runs_is_reported(host, caplog):
    lora = host.put("loras", "w2", random_lora({W2: LAYERS[W2], QKV: LAYERS[QKV]}))
    host.sample(apply(host, int8_model(host, from_the_bare_weight), lora))
    assert "w2.safetensors did nothing in 1 layer" in caplog.text
    assert "layers.0.feed_forward.w2. If this workflow uses those layers, set on_quantised to merge" in caplog.text


def test_a_ranged_lora_that_the_host_never_runs_gets_a_remedy_that_fits(host, caplog):
    lora = host.put("loras", "w2", random_lora({W2: LAYERS[W2]}))
    base = host.model("z_image.safetensors")
    mlp = base.model.diffusion_model.layers[0].feed_forward
    mlp.forward = MethodType(from_the_bare_weight, mlp)
    host.sample(host.ours("ApplyLoras", model=base, lora_stack=host.stack(lora, start_at_step=5))[0])
    assert "did not run in the usual way" not in caplog.text  # it had no step to act in
    host.sample(host.ours("ApplyLoras", model=base, lora_stack=host.stack(lora, end=0.5))[0])
    assert "If this workflow uses those layers, take the LoRA's range off." in caplog.text


@pytest.mark.parametrize(("family", "layer"), [("ltxv", "ff.net.2.weight"), ("wan", "ffn.2.weight")])
def test_the_int8_layers_that_newer_hosts_fuse_get_their_lora(family, layer, host):
    tensors = foreign_tensors(family)
    file = "diffusion_models/" + host.put("diffusion_models", family, tensors, "", FOREIGN[family].metadata or None)
    layers = {name: shape for name, shape in block_weights(tensors).items() if name.endswith(layer)}
    stack = host.stack(host.put("loras", "mlp", random_lora(layers, size=1)))
    base = host.stock_model(host.save("Convert", file_name=file, precision="int8")[1])
    baked = host.stock_model(host.save("Convert", file_name=file, lora_stack=stack)[1])
    applied = host.ours("ApplyLoras", model=base, lora_stack=stack)[0]
    without, expected, found = (host.sample(model, foreign=FOREIGN[family]) for model in (base, baked, applied))
    assert relative_error(found, expected) < relative_error(without, expected) / 4


def sampled_id(host, model):
    seen = []
    host.sample(model, steps=1, on_step=lambda *step: seen.append(model.model.current_patcher.patches_uuid))
    return seen[0]


def test_the_host_is_told_of_new_layers_and_not_of_a_new_strength(host):
    """Newer hosts choose the layers to fuse, and all send the weights again, when patches_uuid changes."""
    base = int8_model(host)
    weak = sampled_id(host, apply(host, base, strength=0.5))
    assert sampled_id(host, base) != sampled_id(host, apply(host, base)) == weak
    assert weak != sampled_id(host, apply(host, stock_lora(host, base), strength=0.5))


def stock_lora(host, model):
    return host.stock("LoraLoaderModelOnly", model=model, lora_name="z_image.safetensors", strength_model=0.3)


def test_a_stock_lora_after_ours_leaves_ours_beside_the_weights(host):
    base = host.model("z_image.safetensors", "fp8_scaled")
    expected = host.sample(apply(host, stock_lora(host, base)))
    assert torch.equal(host.sample(stock_lora(host, apply(host, base))), expected)


@pytest.mark.parametrize("with_stock_lora", [False, True])
def test_a_model_that_is_partly_unloaded_between_runs_has_its_lora_once(with_stock_lora, host, monkeypatch):
    def sampled_after_an_unload(model):
        host.sample(model)
        model.partially_unload(model.offload_device, model.model_size())
        with monkeypatch.context() as full_gpu:  # on a CPU the host would load all of it again
            load = type(model).partially_load
            full_gpu.setattr(type(model), "partially_load", lambda self, device, *_, **__: load(self, device, 1))
            return host.sample(model)

    path, fp8 = host.save(model=host.model("z_image.safetensors", "fp8_scaled"))
    wide = host.put("diffusion_models", "z_image_wide", {n: t.float() for n, t in dequantised(read(path)).items()})
    found, expected = (
        sampled_after_an_unload(apply(host, stock_lora(host, base) if with_stock_lora else base))
        for base in (host.ours("ZImageLoader", model_name=fp8, precision="keep"), host.model(wide))
    )
    assert relative_error(found, expected) < 1e-5


def test_a_sampler_that_goes_around_the_guider_gets_the_lora_as_a_patch(host):
    base = host.model("z_image.safetensors", "fp8_scaled")
    merged = host.ours("ApplyLoras", model=base, lora_stack=host.stack("z_image.safetensors"), on_quantised="merge")[0]
    applied = apply(host, base)
    assert "a sampler with code of its own, merges them in" in host.report["text"]
    host.sample(applied)
    assert torch.equal(host.denoise(applied), host.denoise(merged))


def test_both_models_of_a_guider_have_their_loras_beside_the_weights(host):
    import comfy.sample
    import comfy.samplers
    from comfy_extras.nodes_custom_sampler import Guider_DualModel

    def run(first, second, cfg):
        prompt = [[torch.ones(1, 6, 2560), {}]]
        guider = Guider_DualModel(first, second)
        guider.set_conds(prompt, prompt)
        guider.set_cfg(cfg)
        noise = torch.randn(1, 16, 8, 8, generator=torch.Generator().manual_seed(0))
        sampler = comfy.samplers.sampler_object("euler")
        return guider.sample(noise, torch.zeros_like(noise), sampler, torch.tensor([1.0, 0.0]), disable_pbar=True)

    a, b = (apply(host, host.model(f"{name}.safetensors", "fp8_scaled")) for name in ("z_image", "z_image_b"))
    assert relative_error(run(a, b, cfg=0.0), run(b, a, cfg=1.0)) < 1e-5


def test_stock_savers_get_the_lora_after_sampling_too(server):
    graph = sampling("anima", node("WeightloomQwen3Loader", encoder_name="qwen3.safetensors", precision="int8")) | {
        "base": loader("anima", precision="int8"),
        "stack": stack("anima"),
        "applied": node("WeightloomApplyLoras", model=["base", 0], clip=["clip", 0], lora_stack=["stack", 0]),
        "model": node("ModelSamplingAuraFlow", model=["applied", 0], shift=3.0),
    }
    (warning,) = server.run(graph)["applied"]["weightloom"][0]["warnings"]
    assert "a second time. They are the text encoder's" in warning
    graph["save"] = node("ModelSave", model=["model", 0], filename_prefix="wired/model")
    graph["save clip"] = node("CLIPSave", clip=["applied", 1], filename_prefix="wired/clip")
    server.run(graph)
    lora = read(server.base / "models/loras/anima.safetensors")
    for saved, family, strength, wrapper, name in (
        ("model", "anima", 0.8, "lora_unet", "blocks.0.mlp.layer1.weight"),
        ("clip", "qwen3", 0.5, "lora_te", "layers.0.mlp.up_proj.weight"),
    ):
        (path,) = server.base.glob(f"output/wired/{saved}*")
        found = next(t for key, t in dequantised(read(path)).items() if key.endswith(name) and "adapter" not in key)
        assert relative_error(found, with_kohya_lora(random_model(family), lora, strength, wrapper)[name]) < 0.02


def test_a_stock_merge_scales_the_lora_as_it_does_a_stock_one(server):
    def merged(lora_node):
        graph = sampling("anima") | {
            "base": loader("anima", precision="int8"),
            "other": loader("anima", "anima_b.safetensors"),
            "stack": stack("anima"),
            "lora": lora_node,
            "model": node("ModelMergeSimple", model1=["lora", 0], model2=["other", 0], ratio=0.3),
        }
        return samples(server, server.run(graph))

    ours = merged(node("WeightloomApplyLoras", model=["base", 0], lora_stack=["stack", 0]))
    stock = merged(node("LoraLoaderModelOnly", model=["base", 0], lora_name="anima.safetensors", strength_model=0.8))
    assert relative_error(ours, stock) < 1e-3
