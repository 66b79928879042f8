"""The rows of the GPU table: small graphs that between them use every node. A new node gets a row here."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from workflows import lora_rows

from support.foreign_models import FOREIGN, block_weights, foreign_tensors
from support.gpu_states import second_device
from support.random_models import main_layers, random_lora, random_model, write
from support.regions import Part, Scene
from support.shared_models import as_tensor, spiece_model

CAST = "cast to FP8"
"""As by the stock loader's weight_dtype, or by --fp8_e4m3fn-unet."""
PRECISIONS = ("keep", "fp8_scaled", "int8", CAST)
# Anima has layers of under 16 KB too, which dynamic VRAM treats differently and rounds again.
SIZES = {
    "anima": {"width": 128, "mlp_width": 512, "depth": 1, "adapter_depth": 1},
    "z_image": {"depth": 1, "refiners": 1, "mlp_width": 128, "encoder_width": 128},
    "qwen3": {"vocabulary": 64, "depth": 1},
    "umt5": {"width": 160, "mlp_width": 160, "head": 80},
}
_PICTURE_SIDE = 32


@dataclass
class Row:
    name: str
    run: Callable[[], torch.Tensor]
    control: str | None = None
    """The stock row that shows how far the host's own results move between states."""
    base: str | None = None
    """The row that this one must differ from."""
    save: Callable[[], object] | None = None
    tolerance: float = 0.0
    """Added to what the compute type and the control allow."""
    equals: str | None = None
    """A row that gets the same result in an independent way."""


def adapters_for(rows, columns, generator):
    """Random tensors of every adapter type for one layer, by type and then by role."""

    def noise(*shape):
        return torch.randn(shape, generator=generator) / 8

    pair = {"lora_up.weight": noise(rows, 4), "lora_down.weight": noise(4, columns)}
    loha_shapes = {"w1_a": (rows, 2), "w1_b": (2, columns), "w2_a": (rows, 2), "w2_b": (2, columns)}
    glora_shapes = {"a1": (columns, 2), "a2": (2, columns), "b1": (rows, 2), "b2": (2, columns)}
    return {
        "DoRA by rows": pair | {"dora_scale": 1 + noise(rows, 1)},
        "LoKr": {"lokr_w1": noise(2, 2), "lokr_w2": noise(rows // 2, columns // 2)},
        "LoHa": {f"hada_{factor}": 2 * noise(*shape) for factor, shape in loha_shapes.items()},
        "diff": {"diff": noise(rows, columns) / 8},
        "DoRA by columns": pair | {"dora_scale": (1 + noise(1, columns)) * (rows / columns) ** 0.5},
        "OFT": {"oft_blocks": noise(rows // 4, 4, 4), "rescale": 1 + noise(rows, 1)},
        "BOFT": {"oft_blocks": noise(2, rows // 4, 4, 4)},
        "GLoRA": {f"{factor}.weight": noise(*shape) for factor, shape in glora_shapes.items()},
        "set_weight": {"set_weight": noise(rows, columns) / 2},
        "LoRA": pair,
    }


ADAPTERS = list(adapters_for(8, 8, torch.Generator()))


def every_adapter(layers):
    """A LoRA file whose layers take turns at every type."""
    generator, tensors = torch.Generator().manual_seed(7), {}
    for (name, shape), adapter in zip(layers.items(), itertools.cycle(ADAPTERS)):
        for role, tensor in adapters_for(*shape, generator)[adapter].items():
            tensors[name.removesuffix("weight") + role] = tensor
    return tensors


def write_models(models):
    for family in ("anima", "z_image"):
        layers = main_layers(family, **SIZES[family])
        for seed, name in enumerate((family, f"{family}_b")):
            write(models / f"diffusion_models/{name}.safetensors", random_model(family, seed=seed, **SIZES[family]))
            write(models / f"loras/{name}.safetensors", random_lora(layers, size=0.3, seed=seed))
        write(models / f"loras/{family}_faint.safetensors", random_lora(layers, size=0.005))
        write(models / f"loras/{family}_mixed.safetensors", every_adapter(layers))
    write(
        models / "model_patches/control.safetensors",
        random_model("z_image_control", **SIZES["z_image"] | {"refiners": 2}),
    )
    write(models / "text_encoders/qwen3.safetensors", random_model("qwen3", **SIZES["qwen3"]), "model.")
    write(
        models / "text_encoders/umt5.safetensors",
        random_model("umt5", **SIZES["umt5"]) | {"spiece_model": as_tensor(spiece_model())},
    )
    for family, wrapper in (("qwen3", "qwen3_06b.transformer.model"), ("umt5", "umt5xxl.transformer")):
        lora = random_lora(main_layers("anima", **SIZES["anima"]))
        for seed, (name, shape) in enumerate(main_layers(family, **SIZES[family]).items()):
            module = f"text_encoders.{wrapper}.{name.removesuffix('.weight')}"  # a spelling that stock knows
            for key, tensor in random_lora({"": shape}, size=0.3, seed=seed).items():
                lora[f"{module}.{key.partition('.')[2]}"] = tensor
        write(models / f"loras/{family}.safetensors", lora)
    for seed, name in enumerate(("flux", "flux_b")):
        write(models / f"diffusion_models/{name}.safetensors", flux := foreign_tensors("flux", seed))
    write(models / "loras/flux.safetensors", random_lora(block_weights(flux), size=0.3))
    write(models / "vae/wan.safetensors", random_model("wan2.1_vae"))
    write(models / "vae/flux.safetensors", random_model("flux_vae", width=32, encoder=128))


def _save(host, *node, **inputs):
    path = host.save(*node, **inputs)[0]
    assert "in place" not in host.report["text"], "the host's own handling of the weights was taken for an edit"
    return path


def _apply(host, model, *names, clip=None, **options):
    stack, *_ = host.ours("Loras", loras=lora_rows(*(f"{name}.safetensors" for name in names), strength=0.8))
    return host.ours("ApplyLoras", model=model, clip=clip, lora_stack=stack, **options)[clip is not None]


def model_rows(host, family, precision):
    def load(name, **inputs):
        return host.model(f"{name}.safetensors", "keep" if precision == CAST else precision, **inputs)

    def stock_lora(model):
        return host.stock("LoraLoaderModelOnly", model=model, lora_name=f"{family}.safetensors", strength_model=0.8)

    def merge(a, b):
        return host.ours("Merge", model_a=a, model_b=b, method="blend", ratio=0.4)

    def row(name, model, control="loader", base="loader", *, saved=False):
        save = partial(_save, host, model=model) if saved else None
        return Row(name, partial(sample, model), control, base, save)

    sample = partial(host.sample, size=_PICTURE_SIDE)
    apply, a, b = partial(_apply, host), load(family), load(f"{family}_b")
    applied, merged = apply(a, family, f"{family}_b"), merge(a, b)
    # On quantised layers Apply LoRAs must be as steady as the bare model. On others it is a patch like the stock one.
    steady = "stock LoRA" if precision == "keep" else "loader"
    has_small_quantised_layers = precision == CAST or (family == "anima" and precision != "keep")
    yield row("loader", a, None if has_small_quantised_layers else "", None)
    yield row("stock LoRA", stock_lora(a), None)
    yield row("loader with LoRAs", load(family, lora_stack=host.stack(f"{family}.safetensors")))
    yield row("Apply LoRAs", applied, steady, saved=True)
    yield row("Apply, every adapter", apply(a, f"{family}_mixed"), steady)
    if precision != "keep" and a.model.get_dtype_inference() == torch.float32:  # 16 bits would drown it
        faint = apply(a, f"{family}_faint")
        yield Row("effect of a faint LoRA", lambda: sample(faint) - sample(a), "loader", tolerance=0.1)
    yield row("Apply with merge", apply(a, family, on_quantised="merge"), "stock LoRA")
    yield row("Apply, stock LoRA, Apply", apply(stock_lora(applied), f"{family}_mixed"), "stock LoRA", "Apply LoRAs")
    # int8 rounds the second step's inputs, which turns the first step's last bits into its own noise.
    yield from _ranged_rows(host, a, family, steady, tolerance=0.01 if precision == "int8" else 0.0)
    yield from _region_rows(host, a, family, steady)
    yield row("Merge", merged, saved=True)
    yield row("Merge, Apply", apply(merged, f"{family}_mixed", family), steady, "Merge")
    yield row("Apply, Merge, Merge", merge(merge(applied, b), a), saved=True)
    if precision == "keep":
        many = host.ours("MergeMany", models={"model0": applied, "model1": b}, base_model=a, method="ties", weights="")
        card = host.ours("ModelCard", title="Merged")
        yield Row("Merge Many", partial(sample, many), "loader", "loader", partial(_save, host, model=many, card=card))
        stack = host.stack(f"{family}_mixed.safetensors")
        extract = partial(_save, host, "ExtractLora", model=applied, base_model=a, rank=8)
        combine = partial(_save, host, "SaveLora", lora_stack=stack, base_model=merged, rank=8)
        for name, save in (("Extract LoRA", extract), ("Save LoRA", combine)):
            made = host.stack(f"scratch/{save().name}")
            model = host.ours("ApplyLoras", model=a, lora_stack=made)[0]
            yield Row(f"{name}, Apply", partial(sample, model), steady, "loader", save)
    if precision != CAST:  # the stock merges fail on that under dynamic VRAM, and on a second model with scales
        unquantised = host.model(f"{family}_b.safetensors")
        stock_merge = host.stock("ModelMergeSimple", model1=a, model2=unquantised, ratio=0.3)
        yield row("stock merge", stock_merge, None)
        yield row("Apply after a stock merge", apply(stock_merge, f"{family}_mixed"), "stock merge", "stock merge")
    if family == "z_image":
        inputs = {
            "model_patch": host.ours("ZImageControlLoader", patch_name="control.safetensors"),
            "vae": host.ours("VAELoader", vae_name="flux.safetensors"),
            "image": torch.linspace(0, 1, 3 * _PICTURE_SIDE**2).reshape(1, _PICTURE_SIDE, _PICTURE_SIDE, 3),
        }
        controlled = host.stock("ZImageFunControlnet", model=applied, strength=1.0, **inputs)
        yield row("Apply, ControlNet", controlled, "stock LoRA", "Apply LoRAs")


def _ranged_rows(host, model, family, control, tolerance=0.0):
    """Every adapter in the first of two steps and a plain LoRA in the second, against a sampler for each step."""
    names = (f"{family}_mixed", family)
    rows = [{"name": f"{names[0]}.safetensors", "end": 0.5}, {"name": f"{names[1]}.safetensors", "start": 0.5}]
    stack = host.ours("Loras", loras=json.dumps([row | {"strength": 0.8} for row in rows]))[0]
    ranged = host.ours("ApplyLoras", model=model, lora_stack=stack)[0]
    early, late = (_apply(host, model, name) for name in names)
    in_turn = partial(host.sample_in_turn, [early, late], _PICTURE_SIDE)
    yield Row("two samplers", in_turn, control, "loader", tolerance=tolerance)
    run = partial(host.sample_in_turn, [ranged], _PICTURE_SIDE)
    yield Row("Apply with ranges", run, control, "loader", tolerance=tolerance, equals="two samplers")


def _region_rows(host, model, family, control):
    """Every adapter on the left and a plain LoRA on the right, against a model for each half. It is one step."""
    scene = Scene(host, model, _PICTURE_SIDE, steps=1, cfg=1.0)
    names = {"left half": f"{family}_mixed", "right half": family}
    regions = scene.plain
    for place, name in names.items():
        regions = scene.region(regions, place, {"name": f"{name}.safetensors", "strength": 0.8})
    halves = [Part(_apply(host, model, name), scene.mask(place)) for place, name in names.items()]

    def on_two_devices():
        with second_device() as split:
            return scene.sample(regions._replace(model=split(regions.model)))

    yield Row("one step", partial(scene.sample, scene.plain), "loader")
    yield Row("a model for each half", partial(scene.by_hand, halves), control, "one step")
    yield Row("Regions", partial(scene.sample, regions), control, "one step", equals="a model for each half")
    if model.load_device.type == "cpu" and not torch.cuda.is_available():  # a stand-in, with the CPU as both
        yield Row("Regions, two devices", on_two_devices, control, "one step", equals="a model for each half")


def low_bit_rows(host, family, precision):
    """Dynamic VRAM rounds the smallest of these layers again, so the loader is the control."""
    model = host.model(f"{family}.safetensors", precision)
    applied = _apply(host, model, family, f"{family}_mixed")
    sample = partial(host.sample, size=_PICTURE_SIDE)
    yield Row("loader", partial(sample, model))
    yield Row("Apply LoRAs", partial(sample, applied), "loader", "loader", partial(_save, host, model=applied))
    yield from _ranged_rows(host, model, family, "loader")


def foreign_rows(host, family, precision):
    """A model of no family that we know, which only the stock loader loads."""

    def load(name):
        file = f"diffusion_models/{name}.safetensors"
        return host.stock_model(host.save("Convert", file_name=file, precision=precision)[1])

    def row(name, model, control, base="stock loader", *, saved=False):
        save = partial(_save, host, model=model) if saved else None
        return Row(name, partial(host.sample, model, foreign=FOREIGN[family]), control, base, save)

    a, b = load(family), load(f"{family}_b")
    applied = _apply(host, a, family)
    stock = host.stock("LoraLoaderModelOnly", model=a, lora_name=f"{family}.safetensors", strength_model=0.8)
    yield row("stock loader", a, None, None)
    yield row("stock LoRA", stock, None)
    yield row("Apply LoRAs", applied, "stock LoRA" if precision == "keep" else "stock loader", saved=True)
    merged = host.ours("Merge", model_a=applied, model_b=b, method="blend", ratio=0.4)
    yield row("Apply, Merge", merged, "stock loader", saved=True)


def encoder_rows(host, family, precision):
    def row(name, clip, control="", base="loader", *, saved=False):
        def encode():
            tokens = {key: [[(3 + index, 1.0) for index in range(8)]] for key in clip.tokenize("")}
            return [clip.encode_from_tokens(tokens) for _ in range(2)][-1].float().cpu()

        return Row(name, encode, control, base, partial(_save, host, "SaveTextEncoder", clip=clip) if saved else None)

    node, options = ("Qwen3Loader", {}) if family == "qwen3" else ("T5Loader", {"type": "wan"})
    clip = host.ours(node, encoder_name=f"{family}.safetensors", precision=precision, **options)
    strengths = {"strength_model": 0, "strength_clip": 0.8}
    stock = host.stock("LoraLoader", model=None, clip=clip, lora_name=f"{family}.safetensors", **strengths)[1]
    applied = _apply(host, host.model("anima.safetensors"), family, clip=clip)
    yield row("loader", clip, base=None)
    yield row("stock LoRA", stock, None)
    yield row("Apply LoRAs", applied, "stock LoRA", saved=True)
    if family == "qwen3" and precision == "keep":
        others = {"model": host.model("anima.safetensors"), "vae": host.ours("VAELoader", vae_name="wan.safetensors")}
        yield replace(
            row("Save Checkpoint", applied, "stock LoRA"),
            save=partial(_save, host, "SaveCheckpoint", clip=applied, **others),
        )


def vae_rows(host, family, precision):
    def decode(vae):
        latent = torch.randn(1, 16, *[1] * (family == "wan"), 4, 4, generator=torch.Generator().manual_seed(3))
        return [vae.decode(latent) for _ in range(2)][-1].float().cpu()

    vae, name = host.ours("VAELoader", vae_name=f"{family}.safetensors"), f"vae/{family}.safetensors"
    yield Row("stock loader", partial(decode, host.stock("VAELoader", vae_name=f"{family}.safetensors")))
    yield Row("loader", partial(decode, vae), "stock loader", save=partial(_save, host, "SaveVAE", vae=vae))
    host.ours("Inspect", file_name=name)
    host.ours("EditFile", file_name=name, filename_prefix="scratch/edited", card={"modelspec.title": "Mine"})
    converted = host.ours("VAELoader", vae_name=host.save("Convert", file_name=name)[1])
    yield Row("Convert, loader", partial(decode, converted), "stock loader")


GROUPS = [
    *((model_rows, family, precision) for family in ("anima", "z_image") for precision in PRECISIONS),
    *((encoder_rows, family, precision) for family in ("qwen3", "umt5") for precision in PRECISIONS[:3]),
    *((foreign_rows, "flux", precision) for precision in PRECISIONS[:2]),
    *((low_bit_rows, "z_image", precision) for precision in ("nvfp4", "mxfp8")),
    (vae_rows, "wan", "keep"),
]
