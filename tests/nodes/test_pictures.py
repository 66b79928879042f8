"""Draw with the trained miniature in a real ComfyUI, plain and under dynamic VRAM, and look at what comes out."""

import pytest
import torch
from support.miniature import ENCODER, LORA, MODELS, SAMPLER, VAE
from support.pictures import Seen, look_at, psnr, read_picture
from support.prompts import SAVE, loader, node, saved_name
from support.shapes import SIDE, STYLES, SUBJECTS, Subject, draw
from workflows import lora_rows

# Between them, every colour, shape and ground.
FEW = [
    Subject("red", "circle", "white"),
    Subject("green", "square", "black"),
    Subject("blue", "triangle", "white"),
    Subject("yellow", "circle", "black"),
]
BASE = {"base": loader("anima", MODELS["base"])}
WITH_LORA = BASE | {
    "loras": node("WeightloomLoras", loras=lora_rows(LORA)),
    "applied": node("WeightloomApplyLoras", model=["base", 0], lora_stack=["loras", 0]),
}
MERGED = WITH_LORA | {
    "striped": loader("anima", MODELS["striped"]),
    "merged": node(
        "WeightloomMerge",
        model_a=["applied", 0],
        model_b=["striped", 0],
        model_c=["base", 0],
        method="add_difference",
        ratio=1.0,
    ),
}


@pytest.fixture(scope="module", params=["server", "dynamic_server"])
def comfyui(request, with_miniature):
    return request.getfixturevalue(request.param)


def pictures(comfyui, graph, subjects=FEW):
    """What the last node of the graph draws."""
    model = [list(graph)[-1], 0]
    graph = graph | {
        "clip": node("WeightloomQwen3Loader", encoder_name=ENCODER, precision="keep"),
        "vae": node("WeightloomVAELoader", vae_name=VAE),
        "latent": node("EmptyLatentImage", width=SIDE, height=SIDE, batch_size=1),
    }
    for subject in subjects:
        text, sampler, decode = (f"{part} {subject.prompt}" for part in ("text", "sampler", "decode"))
        links = {"model": model, "positive": [text, 0], "negative": [text, 0], "latent_image": ["latent", 0]}
        graph[text] = node("CLIPTextEncode", clip=["clip", 0], text=subject.prompt)
        graph[sampler] = node("KSampler", denoise=1.0, **links, **SAMPLER)
        graph[decode] = node("VAEDecode", samples=[sampler, 0], vae=["vae", 0])
        graph[subject.prompt] = node("SaveImage", images=[decode, 0], filename_prefix="drawn")
    outputs = comfyui.run(graph)
    names = [outputs[subject.prompt]["images"][0]["filename"] for subject in subjects]
    return torch.stack([read_picture(comfyui.base / "output" / name) for name in names])


def seen(comfyui, graph):
    return [look_at(picture) for picture in pictures(comfyui, graph)]


def in_style(**style):
    return [Seen(subject, **style) for subject in FEW]


def test_the_judge_names_every_training_picture_and_not_noise():
    generator = torch.Generator().manual_seed(0)
    for subject, style in zip(SUBJECTS * 2, STYLES * 16, strict=True):
        assert look_at(draw(subject, style, generator)) == Seen(subject, style == "outline", style == "striped")
    assert look_at(torch.rand(3, SIDE, SIDE, generator=generator)) is None
    assert look_at(torch.zeros(3, SIDE, SIDE)) is None


def test_the_prompts_colour_and_shape_appear(comfyui):
    assert seen(comfyui, BASE) == in_style()


@pytest.mark.parametrize("precision", ["keep", "fp8_scaled", "int8_convrot"])
def test_a_peft_lora_draws_what_it_was_trained_on(precision, comfyui):
    graph = WITH_LORA | {"base": loader("anima", MODELS["base"], precision)}
    assert seen(comfyui, graph) == in_style(is_outline=True)


def test_a_blend_moves_towards_the_fine_tune_as_its_ratio_grows(comfyui):
    fine_tune = {"outline": loader("anima", MODELS["outline"])}

    def blend(ratio):
        merge = node("WeightloomMerge", model_a=["base", 0], model_b=["outline", 0], method="blend", ratio=ratio)
        return pictures(comfyui, BASE | fine_tune | {"merged": merge})

    little, most, wanted = blend(0.15), blend(0.9), pictures(comfyui, fine_tune)
    assert [look_at(picture) for picture in little] == in_style()
    assert [look_at(picture) for picture in most] == in_style(is_outline=True)
    assert psnr(most, wanted) > psnr(little, wanted) + 6


def test_a_merge_has_both_styles(comfyui):
    assert seen(comfyui, MERGED) == in_style(is_outline=True, is_striped=True)


@pytest.mark.parametrize("style", ["outline", "striped"])
def test_an_extracted_lora_draws_its_fine_tunes_style(style, comfyui):
    extract = node("WeightloomExtractLora", model=["tuned", 0], base_model=["base", 0], rank=32, filename_prefix=style)
    comfyui.run(BASE | {"tuned": loader("anima", MODELS[style]), "save": extract})
    extracted = max((comfyui.base / "output/loras").glob(f"{style}_*.safetensors"))
    graph = WITH_LORA | {"loras": node("WeightloomLoras", loras=lora_rows(extracted.name))}
    assert seen(comfyui, graph) == in_style(**{f"is_{style}": True})


@pytest.mark.parametrize(("precision", "least_psnr"), [("keep", 45), ("fp8_scaled", 28)])
def test_a_saved_file_draws_what_the_graph_drew(precision, least_psnr, comfyui):
    save = node("WeightloomSaveModel", model=["merged", 0], **SAVE | {"precision": precision})
    name = saved_name(comfyui.run(MERGED | {"save": save}))
    reloaded = pictures(comfyui, {"saved": loader("anima", name)})
    assert psnr(reloaded, pictures(comfyui, MERGED)) > least_psnr
    assert [look_at(picture) for picture in reloaded] == in_style(is_outline=True, is_striped=True)
