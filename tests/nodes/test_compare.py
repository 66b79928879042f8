"""Compare, through a real server. The judge of a cell is the same workflow, set to its values and run on its own."""

import copy
import itertools
import random
import time

import pytest
import torch
from comfy_server import PromptError
from PIL import Image
from support.pictures import read_picture
from support.prompts import QWEN3, loader, node, sampling
from workflows import axis, lora_rows


def drawing():
    graph = sampling("anima", QWEN3) | {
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
    ('{"node": "merge"', "", "Across cannot be read"),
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
    ("", axis("a", "model_name", ["gone.safetensors"]), "Down has 'gone.safetensors'.*is not in models"),
    (axis("loras", "loras", [1], row=1, field="strength"), "", "row 2 of LoRAs, which has 1 row"),
    (axis("loras", "loras", [1], row=0, field="power"), "", "'power', which means nothing"),
    (axis("merge", "ratio", [1], row=0, field="strength"), "", "has no rows"),
    (axis("merge", "ratio", [0]), axis("merge", "ratio", [1]), "vary the same thing"),
    (axis("text", "text", ["cat"], find="Fox"), "", "'Fox', which is not in the text"),
    (axis("text", "text", ["cat"], find="fox"), axis("text", "text", ["a"]), "vary the same thing"),
    (axis("merge", "ratio", [1], find="0"), "", "no text that is typed"),
    (axis("merge", "ratio", [1], field="strength"), "", "has no row 'ratio'"),
    ('{"problem": "Type numbers."}', "", "Across cannot be drawn. Type numbers"),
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


def report_of(outputs):
    return outputs["compare"]["weightloom"][0]


def random_graph(chance):
    """A chain of nodes that ends in "decode", and the settings to vary: (node, input, more of the axis, values)."""
    rows = {f"lora_{n}": {"on": True, "lora": "anima.safetensors", "strength": n} for n in (1, 2)}
    graph = {"words": node("DrawText", text="a red fox, a fox"), "rows": node("RowLoader", **rows)}
    settings = [
        ("words", "text", {"find": "fox"}, ["fox", "red cat", ""]),
        ("words", "text", {"find": "red"}, ["fox", "blue"]),
        ("rows", "lora_2", {"field": "strength"}, [0.5, 2]),
        ("rows", "lora_2", {"field": "on"}, [False, True]),
        ("rows", "lora_1", {"field": "lora"}, ["anima_small.safetensors", "anima.safetensors"]),
    ]
    graph["0"] = node("ImageBlend", image1=["words", 0], image2=["rows", 0], blend_factor=0.5, blend_mode="normal")
    for number in range(1, chance.randint(3, 6)):
        name, last, other = str(number), [str(number - 1), 0], [str(chance.randrange(number)), 0]
        kind = chance.choice(["blend", "noise", "switch", "list", "loop", "PreviewAndInvert", "PreviewImage"])
        if kind == "blend":
            graph[name] = node("ImageBlend", image1=last, image2=other, blend_factor=0.3, blend_mode="screen")
            settings.append((name, "blend_factor", {}, [0, 0.625, 1]))
        elif kind == "noise":
            graph[name] = node("ImageAddNoise", image=last, seed=1, strength=0.1)
            settings.append((name, "seed", {}, [2**63 + 1, 2**63 + 2]))
        elif kind == "switch":
            graph[name] = node("ComfySwitchNode", switch=chance.random() < 0.7, on_true=last, on_false=other)
            settings.append((name, "switch", {}, [False, True]))
        elif kind == "list":
            graph[f"list{name}"] = node("FloatList", numbers="0.01")
            graph[name] = node("AddToImage", image=last, value=[f"list{name}", 0])
            settings.append((f"list{name}", "numbers", {}, ["0.02", "-0.1"]))
        elif kind == "loop":
            graph[f"start{name}"] = node("LoopStart", value=0.0)
            graph[f"add{name}"] = node("AddToImage", image=last, value=[f"start{name}", 0])
            graph[name] = node("LoopEnd", result=[f"add{name}", 0], turns=2, step=0.02)
            settings.append((name, "turns", {}, [1, 3]))
        else:
            graph[name] = node(kind, **{"images" if kind == "PreviewImage" else "image": last})
    graph["decode"] = node("ImageInvert", image=[name, 0])
    return graph, settings


def set_by_hand(graph, chosen):
    graph, words = copy.deepcopy(graph), {"fox": "fox", "red": "red"}
    for (node_id, name, more, _), value in chosen:
        if "find" in more:
            words[more["find"]] = value
            graph[node_id]["inputs"][name] = "a {red} {fox}, a {fox}".format(**words)
        elif "field" in more:
            graph[node_id]["inputs"][name][more["field"]] = value
        else:
            graph[node_id]["inputs"][name] = value
    return graph


@pytest.mark.parametrize("seed", range(16))
def test_in_a_random_graph_each_cell_equals_a_plain_run_with_its_values(seed, server):
    chance = random.Random(seed)
    graph, settings = random_graph(chance)
    chosen = chance.sample(settings, chance.randint(1, 2))
    outputs = server.run(comparing(graph, *(axis(one[0], one[1], one[3], **one[2]) for one in chosen)))
    cells = report_of(outputs)["comparison"]["cells"]
    assert {tuple(cell["values"]) for cell in cells} == set(itertools.product(*(one[3] for one in chosen)))
    for cell, picture in zip(cells, pictures(server, outputs["cells"]), strict=True):
        assert torch.equal(picture, alone(server, set_by_hand(graph, zip(chosen, cell["values"], strict=True))))


def test_a_replaced_file_is_drawn_again_and_makes_the_report_out_of_date(server):
    def put(name, red):
        Image.new("RGB", (8, 8), (red, 0, 0)).save(server.base / "input" / name)

    def reds(outputs):
        return [round(float(cell[0].mean()) * 255) for cell in pictures(server, outputs["cells"])]

    put("one.png", 10), put("two.png", 20)
    graph = comparing({"decode": node("LoadImage", image="one.png")}, axis("decode", "image", ["one.png", "two.png"]))
    first = server.run(graph)
    changed = f"/weightloom/changed?token={report_of(first)['watch']}"
    assert (reds(first), server.request(changed)) == ([10, 20], [])
    put("two.png", 30)
    assert (reds(server.run(graph)), server.request(changed)) == ([10, 30], ["two.png"])
    assert server.request("/weightloom/changed?token=from_before_a_restart") is None


def test_only_a_node_that_cannot_change_the_picture_is_left_out(server):
    graph = colours() | {"keep": node("SaveImage", images=["decode", 0], filename_prefix="kept/picture")}
    graph["dim"] = node("PreviewAndDim", image=["keep", 0])
    outputs = server.run(comparing(graph, axis("decode", "color", [0xFFFFFF, 0xFF]), image="dim"))
    assert [float(cell.mean()) for cell in pictures(server, outputs["cells"])] == pytest.approx([0.5, 1 / 3], abs=0.01)
    assert len(list(server.base.glob("output/kept/*"))) == 1
    (warning,) = report_of(outputs)["warnings"]
    assert warning.startswith("PreviewAndDim runs for every cell")


def test_identical_cells_are_named_with_the_likely_cause(server):
    outputs = server.run(comparing(drawing(), axis("b", "precision", ["fp8_scaled", "int8"])))
    assert "Every value of Across gives the same picture. A merge reads" in report_of(outputs)["warnings"][0]

    graph = colours() | {"off": colours()["decode"]}
    graph["switch"] = node("ComfySwitchNode", switch=False, on_true=["off", 0], on_false=["decode", 0])
    x, y = axis("decode", "color", [1, 2, "2"]), axis("off", "color", [1, 2])
    across, down = report_of(server.run(comparing(graph, x, y, image="switch")))["warnings"]
    assert across.startswith("These give the same picture: color: 2, color: 2.")
    assert down.startswith("Every value of Down") and "a switch" in down


def test_labels_keep_every_digit_and_show_what_differs(server):
    def labels(graph, x):
        return [cell["labels"][0] for cell in report_of(server.run(comparing(graph, x)))["comparison"]["cells"]]

    words, start = {"decode": node("DrawText", text="")}, "masterpiece, best quality, a painting of a "
    prompts = [f"{start}{animal}, in the snow" for animal in ("fox", "tabby cat")]
    assert labels(words, axis("decode", "text", prompts)) == ["text: ... fox, ...", "text: ... tabby cat, ..."]
    prompts = [f"{start}{order} dog" for order in ("red big", "big red")]
    assert labels(words, axis("decode", "text", prompts)) == ["text: ...red big...", "text: ...big red..."]
    noisy = {"flat": colours()["decode"], "decode": node("ImageAddNoise", image=["flat", 0], seed=0, strength=0.5)}
    assert labels(noisy, axis("decode", "seed", [str(2**63 + 1)])) == [f"seed: {2**63 + 1}"]
    assert labels(noisy, axis("decode", "strength", [0.123456789012, 1])) == ["strength: 0.123456789012", "strength: 1"]


def test_a_loop_of_the_hosts_own_is_refused_when_queueing(server):
    graph = colours() | {"end": node("HostLoopEnd", result=["decode", 0], turns=1, step=0.0)}
    with pytest.raises(PromptError, match="lets no node repeat one of its loops"):
        server.queue(comparing(graph, axis("decode", "color", [1, 2]), image="end"))


def test_the_cells_output_is_made_once_it_is_connected_and_a_job_can_be_queued_again_from_the_history(server):
    graph = comparing(colours(), axis("decode", "color", [3, 4]))
    job = server.queue({name: one for name, one in graph.items() if name != "cells"})
    assert len(report_of(server.wait(job))["comparison"]["cells"]) == 2
    again = server.request(f"/history/{job}")[job]["prompt"][2]
    again = {name: node(one["class_type"], **one["inputs"]) for name, one in again.items()}
    assert len(server.run(again | {"cells": graph["cells"]})["cells"]["images"]) == 2


def test_two_ends_in_one_step_get_their_true_cause(server):
    outputs = server.run(comparing(drawing(), axis("loras", "loras", [0.2, 0.3], row=0, field="end")))
    assert "The LoRA acts in the same steps with each of them" in report_of(outputs)["warnings"][-1]
