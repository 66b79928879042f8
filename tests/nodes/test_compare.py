"""Compare, through a real server. The judge of a cell is the same workflow, set to its values and run on its own."""

import copy
import time

import pytest
import torch
from comfy_server import PromptError
from support.pictures import read_picture
from support.prompts import loader, node, sampling
from workflows import axis, lora_rows


def drawing():
    graph = sampling("anima") | {
        "a": loader("anima"),
        "b": loader("anima", "anima_b.safetensors"),
        "merge": node("WeightloomMerge", model_a=["a", 0], model_b=["b", 0], method="blend", ratio=0.4),
        "loras": node("WeightloomLoras", loras=lora_rows("anima.safetensors")),
        "model": node("WeightloomApplyLoras", model=["merge", 0], lora_stack=["loras", 0]),
        "vae": node("WeightloomVAELoader", vae_name="wan.safetensors"),
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["vae", 0]),
    }
    del graph["samples"]
    return graph


def comparing(graph, x, y="", image="decode"):
    return graph | {
        "compare": node("WeightloomCompare", image=[image, 0], x=x, y=y),
        "grid": node("PreviewImage", images=["compare", 0]),
        "cells": node("PreviewImage", images=["compare", 1]),
    }


def pictures(server, output):
    return [read_picture(server.base / "temp" / file["subfolder"] / file["filename"]) for file in output["images"]]


def alone(server, graph):
    return pictures(server, server.run(graph | {"look": node("PreviewImage", images=["decode", 0])})["look"])[0]


def colours(**inputs):
    return {"decode": node("EmptyImage", **{"width": 16, "height": 16, "batch_size": 1, "color": 0} | inputs)}


@pytest.mark.parametrize("which", ["server", "dynamic_server"])
def test_each_cell_is_exactly_what_its_values_draw(which, request):
    server = request.getfixturevalue(which)
    ratios, strengths = [0.1, 0.9], [0, 1.5]
    x, y = axis("merge", "ratio", ratios), axis("loras", "loras", strengths, row=0, field="strength")
    outputs = server.run(comparing(drawing(), x, y))
    cells = pictures(server, outputs["cells"])
    shown = outputs["compare"]["weightloom"][0]
    assert shown["summary"] == "4 cells · ratio of Merge Models · strength of anima"

    for index, (strength, ratio) in enumerate((strength, ratio) for strength in strengths for ratio in ratios):
        graph = drawing()
        graph["merge"]["inputs"]["ratio"] = ratio
        graph["loras"]["inputs"]["loras"] = lora_rows("anima.safetensors", strength=strength)
        assert torch.equal(cells[index], alone(server, graph))
        cell = shown["comparison"]["cells"][index]
        assert cell["labels"] == [f"ratio: {ratio}", f"strength: {strength}"]
        assert cell["seconds"] > 0
        assert cell["distance"] == pytest.approx(float((cells[index] - cells[0]).square().mean().sqrt()), abs=2e-3)
        assert (cell["distance"] > 0) == (index > 0)
    assert torch.equal(*pictures(server, outputs["grid"]), *pictures(server, outputs["compare"]))

    # The history is in the order of running: each merge once, and the strengths back and forth inside it.
    ran = [key.split(".", 1)[1] for key in outputs if key.endswith((".merge", ".model"))]
    assert ran == ["x0.merge", "x0y0.model", "x0y1.model", "x1.merge", "x1y1.model", "x1y0.model"]
    assert "merge" not in outputs  # 0.4 is no cell's ratio


def test_each_cell_and_each_new_ratio_holds_one_merge_under_dynamic_vram(dynamic_server):
    def held(outputs):
        return [output["held"][0] for output in outputs.values() if "held" in output]

    graph = drawing() | {"count": node("CountHeldMerges", image=["decode", 0])}
    x, y = axis("sampler", "seed", [1, 2]), axis("merge", "ratio", [0.15, 0.25, 0.35])
    assert held(dynamic_server.run(comparing(graph, x, y, image="count"))) == [1] * 6
    for ratio in (0.45, 0.55):
        graph["merge"]["inputs"]["ratio"] = ratio
        assert held(dynamic_server.run(graph | {"look": node("PreviewImage", images=["count", 0])})) == [1]


def test_nothing_is_saved_on_the_way_and_a_cells_warning_is_shown(server):
    graph = drawing() | {"keep": node("SaveImage", images=["decode", 0], filename_prefix="on_the_way/picture")}
    files = ["anima_b.safetensors", "anima_tuned.safetensors"]
    outputs = server.run(comparing(graph, axis("b", "model_name", files), image="keep"))
    assert len(list(server.base.glob("output/on_the_way/*"))) == 1  # the workflow's own
    (warning,) = [text for text in outputs["compare"]["weightloom"][0]["warnings"] if "little in common" in text]
    assert warning.endswith("(With anima_b.)")


def test_batches_other_sizes_and_no_axis(server):
    x, y = axis("decode", "color", [0, "255", 0xFFFFFF]), axis("decode", "width", [16, 32.0])
    outputs = server.run(comparing(colours(batch_size=2), x, y))
    cells = pictures(server, outputs["cells"])
    assert [cell.shape for cell in cells] == [(3, 16, 32)] * 12
    assert [float(cell.mean()) for cell in cells[::2]] == pytest.approx([0, 1 / 6, 1 / 2, 0, 1 / 3, 1])
    shown = outputs["compare"]["weightloom"][0]
    distances = [cell["distance"] for cell in shown["comparison"]["cells"]]
    assert distances == [0, pytest.approx(3**-0.5), 1, None, None, None]
    assert len(shown["notes"]) == 2
    assert server.run(comparing(colours(batch_size=2), x, y))["compare"] == outputs["compare"]  # from the cache

    (through,) = pictures(server, server.run(comparing(colours(color=255), " "))["grid"])
    assert through.mean(dim=(1, 2)).tolist() == [0, 0, 1]


def test_a_hundred_cells_and_the_ids_of_subgraphs(server):
    graph = {
        "7:1": colours()["decode"],
        "1": colours(color=255)["decode"],
        "7:2": node("ImageBatch", image1=["7:1", 0], image2=["1", 0]),
        "7:3": node("WeightloomCompare", image=["7:2", 0], x=axis(1, "color", list(range(100)))),
        "cells": node("ImageFromBatch", image=["7:3", 1], batch_index=198, length=2),
        "look": node("PreviewImage", images=["cells", 0]),
    }
    assert [round(float(cell[2].mean()) * 255) for cell in pictures(server, server.run(graph)["look"])] == [99, 255]


BAD_AXES = [
    ('{"node": "merge"', "", "x cannot be read"),
    (axis("merge", "ratio", []), "", "has no values"),
    (axis("merge", "ratio", [[1]]), "", "not a list of numbers or texts"),
    (axis("merge", "ratio", list(range(11))), axis("sampler", "seed", list(range(10))), "110 cells, over the limit"),
    (axis("gone", "ratio", [0]), "", "#gone, which does not lead to its image"),
    (axis("grid", "images", [0]), "", "does not lead to its image"),
    (axis("merge", "model_a", [0]), "", "Choose one of method, ratio, block_ratios"),
    (axis("merge", "ratio", [0, "half"]), "", "'half' for ratio. Use a number"),
    (axis("merge", "ratio", [0, 11]), "", "bigger than max"),
    (axis("merge", "block_ratios", ["0=half"]), "", "needs a number after the ="),
    (axis("sampler", "steps", [1.5]), "", "Use a whole number"),
    (axis("a", "convrot", ["false"]), "", "Use true or false"),
    (axis("a", "precision", ["fp9"]), "", "Value not in list"),
    ("", axis("a", "model_name", ["gone.safetensors"]), "y has 'gone.safetensors'.*is not in models"),
    (axis("loras", "loras", [1], row=1, field="strength"), "", "row 2 of LoRAs, which has 1 row"),
    (axis("loras", "loras", [1], row=0, field="power"), "", "'power', which means nothing"),
    (axis("merge", "ratio", [1], row=0, field="strength"), "", "has no rows"),
    (axis("merge", "ratio", [0]), axis("merge", "ratio", [1]), "vary the same thing"),
]


@pytest.mark.parametrize(("x", "y", "cause"), BAD_AXES)
def test_a_bad_axis_is_refused_when_queueing(x, y, cause, server):
    with pytest.raises(PromptError, match=cause):
        server.queue(comparing(drawing(), x, y))


def test_an_axis_through_a_link_is_checked_when_it_is_known(server):
    def graph(values):
        text = node("PrimitiveString", value=axis("decode", "color", values))
        return comparing(colours() | {"text": text}, ["text", 0])

    assert len(server.run(graph([1, 2]))["cells"]["images"]) == 2
    with pytest.raises(PromptError, match="smaller than min"):
        server.run(graph([1, -1]))


def test_cancel_stops_it_and_the_next_run_finishes(server):
    graph = comparing(drawing(), axis("sampler", "steps", [1, 10_000]))
    before = set(server.base.glob("temp/weightloom/*"))
    job = server.queue(copy.deepcopy(graph))
    while set(server.base.glob("temp/weightloom/*")) == before:  # until the first cell is drawn
        assert not server.request(f"/history/{job}")
        time.sleep(0.05)
    server.request("/interrupt", {})
    with pytest.raises(PromptError, match="interrupted"):
        server.wait(job)
    assert len(server.run(comparing(drawing(), axis("sampler", "steps", [1, 2])))["cells"]["images"]) == 2
