"""Graphs for the server's API, and the widget values that make the examples small."""

from workflows import lora_rows, node

from support.files import read

SMALL = {"width": 64, "height": 64, "steps": 2, "image": "picture.png", "patch_name": "control.safetensors"}
ANIMA = SMALL | {"model_name": "anima.safetensors", "encoder_name": "qwen3.safetensors", "vae_name": "wan.safetensors"}
Z_IMAGE = SMALL | {"model_name": "z_image.safetensors", "encoder_name": "qwen3_4b.safetensors"}
Z_IMAGE |= {"vae_name": "flux.safetensors"}
TWO_LORAS = {"loras": lora_rows("anima.safetensors", "anima_small.safetensors")}
CHANGES = {
    "Anima with LoRAs": ANIMA | TWO_LORAS,
    "Two characters": ANIMA | TWO_LORAS,
    "Z-Image with LoRAs": Z_IMAGE | {"loras": lora_rows("z_image.safetensors")},
    "Z-Image with ControlNet": Z_IMAGE,
    "Merge and save": ANIMA | {"Model B.model_name": "anima_tuned.safetensors"},
    "Make a LoRA": {"model_name": "anima.safetensors", "Fine-tune.model_name": "anima_tuned.safetensors"} | TWO_LORAS,
    "Convert to FP8": {"file_name": "diffusion_models/anima.safetensors", "loras": lora_rows("anima.safetensors")},
}
EVERY_RUN = {"save_when": "every run"}
SAVE = {"filename_prefix": "served/model", "precision": "keep", "layout": "native"}
QWEN3 = node("WeightloomQwen3Loader", encoder_name="qwen3.safetensors", precision="keep")


def sampling(family, clip=None):
    """Samples whatever node "model" gives. The prompt is encoded by `clip`, or else is fixed."""
    prompt = {"text": node("FixedPrompt", family=family)}
    if clip:
        prompt = {"clip": clip, "text": node("CLIPTextEncode", clip=["clip", 0], text="a (red:1.2) fox")}
    settings = {"seed": 1, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return {
        **prompt,
        "latent": node("EmptySD3LatentImage", width=64, height=64, batch_size=1),
        "sampler": node(
            "KSampler",
            model=["model", 0],
            positive=["text", 0],
            negative=["text", 0],
            latent_image=["latent", 0],
            **settings,
        ),
        "samples": node("SaveLatent", samples=["sampler", 0], filename_prefix="served/latent"),
    }


def samples(server, outputs):
    (entry,) = outputs["samples"]["latents"]
    return read(server.base / "output" / entry["subfolder"] / entry["filename"])["latent_tensor"]


def saved_name(outputs):
    return outputs["save"]["weightloom"][0]["notes"][0].split("diffusion_models/")[1]


def loader(family, name=None, precision="keep", **inputs):
    kind = "WeightloomZImageLoader" if family == "z_image" else "WeightloomAnimaLoader"
    return node(kind, model_name=name or f"{family}.safetensors", precision=precision, **inputs)


def stack(name, **inputs):
    return node("WeightloomLoraStack", lora_name=f"{name}.safetensors", strength_model=0.8, strength_clip=0.5, **inputs)
