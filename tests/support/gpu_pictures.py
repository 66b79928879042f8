"""Draw each stage of the main job with the miniature, in this process's ComfyUI, and judge the pictures."""

from support.miniature import LORA, MODELS, Painter, install
from support.pictures import Seen, look_at
from support.shapes import Subject

FEW = [Subject("red", "circle", "white"), Subject("yellow", "triangle", "black"), Subject("blue", "square", "white")]


def _stages(host):
    """Yields each stage's label, its model, and whether it should draw outlines and stripes."""
    base, stack = host.model(MODELS["base"]), host.stack(LORA)
    yield "The model", base, (False, False)
    applied = host.ours("ApplyLoras", model=base, lora_stack=stack)[0]
    yield "With the LoRA", applied, (True, False)
    int8 = host.model(MODELS["base"], "int8_convrot")
    yield "int8_convrot,\nwith the LoRA", host.ours("ApplyLoras", model=int8, lora_stack=stack)[0], (True, False)
    models = {"model_a": applied, "model_b": host.model(MODELS["striped"]), "model_c": base}
    merged = host.ours("Merge", method="add_difference", ratio=1.0, **models)
    yield "Merged with\nthe fine-tune", merged, (True, True)
    _, name = host.save(model=merged, precision="fp8_scaled")
    yield "Saved as FP8,\nand loaded again", host.model(name), (True, True)


def draw_stages(host):
    """Each stage's pictures by its label, and a line for each picture that does not show what it should."""
    install(host.base / "models")
    painter, columns, problems = Painter(host), {}, []
    for label, model, style in _stages(host):
        columns[label] = painter.draw(model, FEW)
        for subject, picture in zip(FEW, columns[label], strict=True):
            seen = look_at(picture)
            if seen != Seen(subject, *style):
                problems.append(f"{' '.join(label.split())}, {subject.prompt}: the picture shows {seen or 'no shape'}")
    return columns, problems
