"""LoRAs in a region. The judges are the stock hooks, and one model for each region blended by hand at each step."""

import pytest
import torch
from support.files import dequantised, read, relative_error
from support.foreign_models import FOREIGN, block_weights, foreign_tensors
from support.gguf_pack import as_gguf
from support.gpu_graphs import every_adapter
from support.gpu_states import second_device
from support.loras import apply, everywhere
from support.other_packs import cropped_as_a_detailer_does
from support.random_models import main_layers, random_lora, random_model
from support.regions import Graph, Part, Scene

from weightloom import WeightloomError
from weightloom.loaders.host.lora.region_masks import PLACES
from weightloom.loaders.host.lora.region_prompts import prepare_regions, regions_in

LAYERS = main_layers("z_image")
A = {"name": "z_image.safetensors"}


@pytest.fixture
def scene(host):
    return Scene(host, host.model("z_image.safetensors", "fp32"))


@pytest.fixture
def b(host):
    return {"name": host.put("loras", "b", random_lora(LAYERS, seed=9))}


def baked(host, *rows, file="z_image.safetensors"):
    stack = None
    for row in rows:
        stack = host.stack(
            row["name"], row.get("strength", 1.0), block_weights=row.get("block_weights", ""), lora_stack=stack
        )
    return host.model(file, "fp32", lora_stack=stack)


def assert_draws(scene, graph, expected, tolerance=1e-5):
    assert relative_error(scene.sample(scene.plain), expected) > 100 * tolerance
    assert relative_error(scene.sample(graph), expected) < tolerance


def passes_of(scene, graph):
    """How many prompts the model is run on in one step."""
    batches = []
    hook = graph.model.model.diffusion_model.register_forward_hook(lambda _, x, out: batches.append(len(x[0])))
    scene.sample(graph, steps=1)
    hook.remove()
    return sum(batches) // len(scene.noise)


@pytest.mark.parametrize("feather", [0.0, 0.3])
@pytest.mark.parametrize("places", [("left half", "right half"), ("left half", "middle third")])
def test_two_regions_equal_the_stock_hooks(places, feather, scene, b):
    graph, rows_by_mask, prompts = scene.plain, {}, [scene.prompt(5), scene.prompt(6)]
    for place, row, prompt in zip(places, (A, b), prompts, strict=True):
        graph = scene.region(graph, place, row, feather=feather, region_positive=prompt)
        rows_by_mask[scene.used_mask] = [row]
    assert_draws(scene, graph, scene.sample(scene.with_hooks(rows_by_mask, prompts)))


@pytest.mark.parametrize("family", ["anima", "z_image"])
def test_norms_biases_and_animas_adapter_keep_to_their_region_on_one_device_or_two(family, host, caplog):
    file, row = f"{family}.safetensors", {"name": everywhere(host, family), "block_weights": "0=0.5"}
    scene, other = Scene(host, host.model(file, "fp32")), row | {"strength": -1}
    graph = scene.region(
        scene.region(scene.plain, "left third", row, region_positive=scene.prompt(5)), "right half", other
    )
    left = Part(baked(host, row, file=file), scene.mask("left third"), scene.prompt(5))
    expected = scene.by_hand([left, Part(baked(host, other, file=file), scene.mask("right half"))])
    assert_draws(scene, graph, expected, 1e-4)
    with second_device() as split:
        assert_draws(scene, graph._replace(model=split(graph.model)), expected, 1e-4)
    assert "did nothing" not in caplog.text


def test_a_range_in_a_region_keeps_to_both(host):
    file, row = "anima.safetensors", {"name": everywhere(host, "anima")}
    scene = Scene(host, host.model(file, "fp32"))
    graph = scene.region(
        scene.region(scene.plain, "left half", row | {"end_at_step": 1}), "right half", row | {"start": 0.5}
    )
    model = baked(host, row, file=file)
    assert_draws(
        scene, graph, scene.by_hand(*([Part(model, scene.mask(f"{side} half"))] for side in ("left", "right"))), 1e-4
    )


@pytest.mark.parametrize("precision", ["fp8_scaled", "gguf"])
def test_every_adapter_acts_in_its_region_on_quantised_layers(precision, host):
    if precision == "gguf":
        packable = [name for name in LAYERS if LAYERS[name][1] % 32 == 0]
        model, values = as_gguf(host.model("z_image.safetensors", "fp32"), packable)
    else:
        path, name = host.save(model=host.model("z_image.safetensors", precision))
        model, values = host.ours("ZImageLoader", model_name=name, precision="keep"), dequantised(read(path))
    wide = host.put(
        "diffusion_models", "z_image_wide", {n: t.float() for n, t in (random_model("z_image") | values).items()}
    )
    mixed = {"name": host.put("loras", "mixed", every_adapter({n: s for n, s in LAYERS.items() if s[0] % 8 == 0}))}
    scene = Scene(host, model)
    graph = scene.region(scene.region(scene.plain, "left half", mixed), "right half", A)
    parts = [
        Part(baked(host, row, file=wide), scene.mask(f"{side} half")) for side, row in (("left", mixed), ("right", A))
    ]
    assert_draws(scene, graph, scene.by_hand(parts), 1e-4)


def test_a_model_of_no_known_family_has_regions_too(host):
    tensors = foreign_tensors("flux")
    row = {"name": host.put("loras", "flux", random_lora(block_weights(tensors), size=0.3))}
    scene = Scene(host, host.stock_model(host.put("diffusion_models", "flux", tensors)), foreign=FOREIGN["flux"])
    expected = scene.sample(scene.with_hooks({"left half": [row]}))
    assert_draws(scene, scene.region(scene.plain, "left half", row), expected)


@pytest.mark.parametrize("is_region_first", [True, False])
def test_it_works_with_apply_loras_in_either_order(is_region_first, host, scene):
    tensors = random_lora({"layers.0.attention.out": (256, 256)}, size=0.5)
    dora = {
        "name": host.put("loras", "dora", tensors | {"lora_unet_layers_0_attention_out.dora_scale": torch.ones(256, 1)})
    }
    if is_region_first:
        graph = scene.region(scene.plain, "left half", A)
        graph, inside = graph._replace(model=apply(host, graph.model, dora)), baked(host, A, dora)
    else:
        graph = scene.region(scene.plain._replace(model=apply(host, scene.plain.model, dora)), "left half", A)
        inside = baked(host, dora, A)
    expected = scene.by_hand([Part(inside, scene.mask("left half")), Part(baked(host, dora), scene.mask("right half"))])
    assert_draws(scene, graph, expected)


def test_a_region_with_no_lora_has_only_its_prompt_and_needs_no_model(scene):
    graph = scene.region(scene.plain, "left half", region_positive=scene.prompt(5))
    expected = scene.by_hand([Part(scene.plain.model, scene.mask("left half"), scene.prompt(5))])
    assert_draws(scene, graph._replace(model=scene.plain.model), expected)


def test_a_lora_that_is_off_in_every_block_leaves_a_plain_region(scene):
    graph = scene.region(scene.plain, "left half", A | {"block_weights": "all=0"})
    assert relative_error(scene.sample(graph), scene.sample(scene.plain)) < 1e-5


def test_a_prompts_strength_does_not_let_the_rest_into_its_region(host, scene):
    weak = [[states, extra | {"strength": 0.5}] for states, extra in scene.prompt(5)]
    expected = scene.by_hand([Part(baked(host, A), scene.mask("left half"), scene.prompt(5))])
    assert_draws(scene, scene.region(scene.plain, "left half", A, region_positive=weak), expected)


def test_everywhere_is_apply_loras_with_the_regions_prompt(host, scene):
    graph = scene.region(scene.plain, "everywhere", A, feather=0.2, region_positive=scene.prompt(5))
    assert_draws(scene, graph, scene.sample(Graph(baked(host, A), scene.prompt(5), scene.plain.negative)))
    assert scene.used_mask.min() == 1 and "mask" not in graph.positive[-1][1]


@pytest.mark.parametrize("place", PLACES)
def test_a_place_is_where_it_says(place, scene):
    scene.region(scene.plain, place)
    sixths = scene.used_mask[0, 64::128, 64::128]
    side, _, share = place.partition(" ")
    count = {"half": 3, "third": 2, "": 6}[share]
    first = {"middle": 2, "right": 6 - count, "bottom": 6 - count}.get(side, 0)
    expected = torch.zeros(6, 6)
    expected[:, first : first + count] = 1
    assert torch.equal(sixths, expected.T if side in ("top", "bottom") else expected)


def test_feather_is_a_ramp_of_that_share_of_the_width_in_both_directions(scene):
    mask = torch.zeros(50, 200)
    mask[25:, :100] = 7
    mask[0, 199] = float("nan")
    scene.region(scene.plain, mask, feather=0.05)
    ramp = torch.arange(1, 11) / 11
    assert torch.allclose(scene.used_mask[0, 40, 94:106], torch.cat([torch.ones(1), ramp.flip(0), torch.zeros(1)]))
    assert torch.allclose(scene.used_mask[0, 20:30, 0], ramp)
    assert scene.used_mask.isfinite().all()


@pytest.mark.parametrize("family", ["anima", "z_image"])
def test_a_mask_of_any_size_serves_and_each_picture_of_a_batch_gets_its_own(family, host):
    scene, row = Scene(host, host.model(f"{family}.safetensors", "fp32")), {"name": f"{family}.safetensors"}
    expected = [
        scene.sample(scene.region(scene.plain, place, row)) for place in ("left half", "right half", "left half")
    ]
    masks = torch.zeros(2, 100, 360)
    masks[0, :, :180] = masks[1, :, 180:] = 1
    scene.noise = torch.cat([scene.noise] * 3)
    assert_draws(scene, scene.region(scene.plain, masks, row), torch.cat(expected))


@pytest.mark.parametrize("feather", [0.0, 0.07, 0.3])
def test_regions_that_cover_the_picture_cost_a_pass_each_and_an_empty_one_none(feather, host, b, caplog):
    scene = Scene(host, host.model("z_image.safetensors"), 112, cfg=1.0)
    left = scene.region(scene.plain, "left half", A, feather=feather)
    halves = scene.region(left, "right half", b, feather=feather)
    assert host.report["warnings"] == []
    empty = scene.region(halves, torch.zeros(1, 64, 64), A | {"start_at_step": 5})
    assert "The mask is empty" in str(host.report["warnings"])
    assert [passes_of(scene, graph) for graph in (left, halves, empty)] == [2, 2, 2]
    assert "did nothing" not in caplog.text


def test_a_new_mask_prompt_or_strength_patches_nothing_and_copies_no_weight(scene, monkeypatch):
    scene.sample(scene.region(scene.plain, "left half", A))
    monkeypatch.setattr("comfy.model_patcher.ModelPatcher.patch_weight_to_device", None)
    graph = scene.region(scene.plain, "top half", A | {"strength": 0.3}, region_positive=scene.prompt(5))
    scene.sample(graph)
    assert graph.model.backup == graph.model.hook_backup == {}


def test_the_prompt_and_the_model_must_come_from_the_same_regions(host, scene, b):
    first = scene.region(scene.plain, "left half", A)
    both = scene.region(first, "right half", b)
    for graph, lacking in (
        (both._replace(model=scene.plain.model), "whose LoRAs the model lacks"),
        (both._replace(model=first.model), r"number 2 \(right half\), whose LoRAs the model lacks"),
        (scene.plain._replace(model=both.model), "that the prompt lacks"),
        (first._replace(model=both.model), r"number 2 \(right half\), that the prompt lacks"),
        (both._replace(positive=scene.plain.positive), "that the prompt lacks"),
    ):
        with pytest.raises(WeightloomError, match=f"{lacking}. Connect the model, the positive and the negative"):
            scene.sample(graph)
    for negative in (scene.plain.negative, first.negative):
        assert_draws(scene, both._replace(negative=negative), scene.sample(both))


def test_a_guiders_second_model_with_no_regions_takes_a_plain_negative(host, scene):
    import comfy.samplers
    from comfy_extras.nodes_custom_sampler import Guider_DualModel

    def negative_alone(first, positive):
        guider = Guider_DualModel(first, second)
        guider.set_conds(positive, scene.plain.negative)
        guider.set_cfg(0.0)
        return guider.sample(
            scene.noise, 0 * scene.noise, comfy.samplers.sampler_object("euler"), torch.tensor([1.0, 0.0])
        )

    second, graph = host.model("z_image_b.safetensors"), scene.region(scene.plain, "left half", A)
    assert torch.equal(negative_alone(*graph[:2]), negative_alone(*scene.plain[:2]))


@pytest.mark.parametrize("name", ["positive", "negative", "region_positive"])
@pytest.mark.parametrize("extra", [{"mask": torch.ones(1, 4, 4)}, {"area": (2, 2, 0, 0)}, {"strength": 0.5}])
def test_a_prompt_that_has_a_place_of_its_own_is_refused(name, extra, scene):
    prompt = scene.prompt(5) + [[states, own | extra] for states, own in scene.prompt(6)]
    inputs = {name: prompt} if name == "region_positive" else {}
    with pytest.raises(WeightloomError, match=f"The {name} prompt has a mask, an area or parts"):
        scene.region(scene.plain if inputs else scene.plain._replace(**{name: prompt}), "left half", A, **inputs)


def test_whatever_would_bake_a_region_in_is_refused(host, scene, tmp_path):
    import comfy.sd

    base, graph = scene.plain.model, scene.region(scene.plain, "left half", A)
    for job in (
        lambda: host.save(model=graph.model),
        lambda: host.save("ExtractLora", model=graph.model, base_model=base, rank=2),
        lambda: host.ours("Merge", model_a=graph.model, model_b=base, method="blend", ratio=0.5),
        lambda: comfy.sd.save_checkpoint(str(tmp_path / "stock.safetensors"), graph.model),
        lambda: scene.sample(
            graph._replace(model=host.stock("ModelMergeSimple", model1=graph.model, model2=base, ratio=0.5))
        ),
    ):
        with pytest.raises(WeightloomError, match=r"acts only in region number 1 \(left half\).*LoRAs in a Region"):
            job()


def test_text_encoder_layers_are_left_out_with_the_way_to_use_them(host, scene):
    layer = "layers.0.mlp.up_proj"
    tensors = random_lora({layer: main_layers("qwen3")[f"{layer}.weight"]}, "lora_te") | random_lora(LAYERS)
    scene.region(scene.plain, "left half", {"name": host.put("loras", "both", tensors)})
    assert "1 text-encoder layer, not applied here" in host.report["text"]
    assert "encode region_positive with its CLIP" in host.report["text"]


def control_net():
    """The host's own ControlNet class, around a stand-in for the network. Flux adds its output to the first block's."""
    import comfy.controlnet

    class Constant(comfy.controlnet.ControlBase):
        def copy(self):
            self.copy_to(copied := Constant())
            return copied

        def get_control(self, x, *others):
            earlier = self.previous_controlnet and self.previous_controlnet.get_control(x, *others)
            added = torch.linspace(-3, 3, self.cond_hint_original.numel())[None, None] * self.strength
            return {"input": [added + (earlier["input"][0] if earlier else 0)], "output": []}

    return Constant()


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_controlnet_acts_in_every_region_whether_it_comes_before_or_after(has_its_own, host):
    def controlled(graph, strength=1.0):
        width = graph.model.model.diffusion_model.hidden_size
        inputs = {
            "control_net": control_net(),
            "image": torch.zeros(1, 1, width, 1),
            "start_percent": 0,
            "end_percent": 1,
        }
        pair = {"positive": graph.positive, "negative": graph.negative}
        return Graph(graph.model, *host.stock("ControlNetApplyAdvanced", strength=strength, **pair, **inputs))

    tensors = foreign_tensors("flux")
    row = {"name": host.put("loras", "flux", random_lora(block_weights(tensors), size=0.3))}
    scene = Scene(
        host, host.stock_model(host.put("diffusion_models", "flux", tensors)), foreign=FOREIGN["flux"], steps=1, cfg=1.0
    )
    own = scene.plain._replace(positive=scene.prompt(5))
    own = controlled(own, 0.5) if has_its_own else own
    left, right = (
        Part(apply(host, scene.plain.model, row), scene.mask("left half"), controlled(own).positive),
        controlled(scene.plain),
    )
    expected = scene.by_hand([left, Part(right.model, scene.mask("right half"), right.positive)])
    uncontrolled = scene.region(scene.plain, "left half", row, region_positive=own.positive)
    assert relative_error(scene.sample(uncontrolled), expected) > 0.01
    assert_draws(scene, controlled(uncontrolled), expected)
    assert_draws(scene, scene.region(right, "left half", row, region_positive=own.positive), expected)
    with_the_same = scene.region(right, "left half", row, region_positive=right.positive)
    assert_draws(scene, with_the_same, scene.sample(scene.region(right, "left half", row)))


def test_what_the_whole_prompt_knows_of_the_picture_reaches_a_regions_own(scene):
    inpainting = {"concat_latent_image": torch.ones(1), "concat_mask": torch.ones(1), "attention_mask": torch.ones(1)}
    graph = scene.plain._replace(positive=[[scene.prompt(0)[0][0], inpainting]])
    _, own = scene.region(graph, "left half", region_positive=scene.prompt(5)).positive[-1]
    assert own.keys() & inpainting.keys() == {"concat_latent_image", "concat_mask"}


@pytest.mark.parametrize("is_before", [True, False])
def test_lllite_acts_in_every_region(is_before, host):
    def with_lllite(model):
        return host.stock(
            "AnimaLLLiteApply",
            model=model,
            model_patch=patch,
            image=image,
            strength=1.0,
            start_percent=0,
            end_percent=1,
        )

    scene, row = Scene(host, host.model("anima.safetensors", "fp32")), {"name": "anima.safetensors"}
    patch, image = lllite(host), torch.rand(1, 48, 48, 3, generator=torch.Generator().manual_seed(0))
    parts = [Part(with_lllite(baked(host, row, file="anima.safetensors")), scene.mask("left half"), scene.prompt(5))]
    expected = scene.by_hand([*parts, Part(with_lllite(scene.plain.model), scene.mask("right half"))])
    without = scene.region(scene.plain, "left half", row, region_positive=scene.prompt(5))
    assert relative_error(scene.sample(without), expected) > 1e-3
    graph = without._replace(model=with_lllite(without.model))
    if is_before:
        before = scene.plain._replace(model=with_lllite(scene.plain.model))
        graph = scene.region(before, "left half", row, region_positive=scene.prompt(5))
    assert_draws(scene, graph, expected)


def lllite(host):
    """The host's own, with random weights, on the first block's queries."""
    import comfy.model_patcher
    import comfy.ops
    from comfy.ldm.anima.lllite import AnimaLLLite

    shapes = {"conditioning1.conv1": (4, 3), "conditioning1.conv3": (16,), "conditioning1.proj": (8,)}
    shapes |= {"dit_blocks_0_self_attn_q_proj.down": (8, 64), "dit_blocks_0_self_attn_q_proj.cond_to_film": (1, 8)}
    sizes = {f"lllite_{name}.weight": torch.empty(shape) for name, shape in shapes.items()}
    model, generator = AnimaLLLite(sizes, {}, operations=comfy.ops.manual_cast), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.copy_(torch.randn(parameter.shape, generator=generator) / 2)
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def detailed(graph, image_size, box):
    return Graph(graph.model, *(cropped_as_a_detailer_does(one, image_size, box) for one in graph[1:]))


@pytest.mark.parametrize("width", [512, 768])
def test_a_detailer_on_one_face_gets_that_characters_lora_and_prompt_in_one_pass(width, host, scene, b):
    right = torch.zeros(1, 256, width // 2)
    right[..., width // 4 :] = 1
    places = ("left half", "right half") if width == 512 else (1 - right, right)
    graph = scene.region(scene.plain, places[0], A, feather=0.05, region_positive=scene.prompt(5))
    graph = scene.region(graph, places[1], b, feather=0.05, region_positive=scene.prompt(6))
    face = detailed(graph, (512, width), (width - 160, 40, width - 32, 168))
    assert_draws(scene, face, scene.sample(Graph(baked(host, b), scene.prompt(6), scene.plain.negative)))
    assert passes_of(scene, face) == 2  # its positive and its negative


@pytest.mark.parametrize("left", [200, 600])
def test_a_detailer_that_would_crop_the_wrong_part_is_refused(left, scene):
    face = detailed(scene.region(scene.plain, "left half", A), (512, 768), (left, 40, left + 128, 168))
    with pytest.raises(WeightloomError, match="Connect a mask of the picture's width and height"):
        scene.sample(face)


def prepared(graph, shape, negative, **changes):
    """A guider's prompts, made ready for a latent of this shape."""
    positive = [prompt | (changes if "mask" in prompt else {}) for _, prompt in graph.positive]
    conds = {"positive": positive, "negative": negative}
    prepare_regions(conds, [regions_in(graph.positive)], torch.zeros(shape))
    return conds


def test_a_negative_may_be_empty_and_each_copy_of_a_plain_one_is_another_to_a_cache(scene):
    graph = scene.region(scene.plain, "left half", A)
    assert prepared(graph, (1, 16, 6, 6), [])["negative"] == []
    assert len({prompt["uuid"] for prompt in prepared(graph, (1, 16, 6, 6), [{"uuid": 1}])["negative"]}) == 2


def test_a_videos_masks_are_its_frames_and_a_crop_of_nothing_is_refused(scene):
    graph = scene.region(scene.plain, torch.rand(3, 8, 8), A)
    assert prepared(graph, (1, 16, 3, 8, 8), [])["positive"][-1]["mask"].shape == (3, 8, 8)
    with pytest.raises(WeightloomError, match="A detailer has cropped"):
        prepared(graph, (1, 16, 8, 8), [], mask=torch.ones(1, 0, 0))
