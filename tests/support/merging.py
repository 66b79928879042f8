from random_models import write

import weightloom
from support.files import read


def merged(folder, model, *loras):
    """The model with these LoRAs in float32, by way of a saved file, and the report."""
    source, out = write(folder / "base/base.safetensors", model), folder / "base/merged.safetensors"
    report = weightloom.convert(source, out, loras=loras, precision="fp32", prefix="", force=True)
    return read(out), report
