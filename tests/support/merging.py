import weightloom
from support.files import read
from support.random_models import write

OLD_IN_40 = [block for block in range(40) if block not in (2, 5, 8, 11, 14, 17, 21, 24, 27, 30, 33, 36)]
"""Where each block of the 28-block Anima lies in the 40-block one."""


def merged(folder, model, *loras):
    """The model with these LoRAs in float32, by way of a saved file, and the report."""
    source, out = write(folder / "base/base.safetensors", model), folder / "base/merged.safetensors"
    report = weightloom.convert(source, out, loras=loras, precision="fp32", prefix="", force=True)
    return read(out), report
