"""Tags as people write them. The expected readings are those of A1111's and prompt-control's own documents."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from weightloom.loaders.families.blocks import parse_weights
from weightloom.loaders.lora.library import Library, NoMatchError
from weightloom.loaders.lora.tag_context import without_tags
from weightloom.loaders.lora.tags import Tag, as_text, read_tags
from weightloom.loaders.recipe.metadata import join_phrases
from weightloom.loaders.recipe.steps import StepRange


def library(names):
    return Library(names, lambda name: None, "the folder", "Add it.")


def tags_in(text):
    tagged = read_tags(text)
    assert tagged.problems == []
    return tagged.tags


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a fox, <lora:a:1>, in snow", "a fox, in snow"),
        ("<lora:a> <LORA:b:1>, a fox <lora:c:1:0> asleep, <lyco:d:1>", "a fox asleep"),
        ("a fox,\n<lora:a:1>, (red <lora:b:1>)", "a fox,\n(red)"),
        ("a<lora:a:1>fox", "a fox"),
        (" no tags ,, <b> 1<2, ", " no tags ,, <b> 1<2, "),
        ("a fox, (<lora:a:1>:1.2), ((<lora:b>, <lora:c>)), [<lora:d>], snow", "a fox, snow"),
        ("(red, <lora:a:1>:1.2), (<lora:b>, blue)", "(red:1.2), (blue)"),
        ("a fox, [<lora:a:1>:<lora:b:1>:0.5], [cat <lora:c>:dog:0.2,0.4]", "a fox, [cat:dog:0.2,0.4]"),
        ("a fox,\r\n<lora:a>,\r\n# <lora:b>\r\nsnow", "a fox,\r\nsnow"),
    ],
)
def test_a_prompt_loses_its_tags_and_nothing_else(text, expected):
    assert without_tags(text) == expected


@pytest.mark.parametrize(
    ("inside", "model", "clip"),
    [
        ("ink:te=1:unet=0.5", 0.5, 1),
        ("ink:te=0.3", 0.3, 0.3),
        ("ink:unet=0.3", 0.3, 1),
        ("ink:0.8:0.5", 0.8, 0.5),
        ("ink:0.8:0.5:lbw=1,1", 0.5, 0.8),
        (" ink : 0,8 ", 0.8, 0.8),
        ("ink\uff1a0.8", 0.8, 0.8),
    ],
)
def test_strengths(inside, model, clip):
    (tag,) = tags_in(f"<lora:{inside}>")
    assert (tag.name, tag.strength, tag.strength_clip) == ("ink", model, clip)
    assert tag.may_be_swapped == (inside == "ink:0.8:0.5")


@pytest.mark.parametrize(
    ("text", "ranges"),
    [
        ("[<lora:a:1>:<lora:b:1>:0.5]", [(0, 0.5), (0.5, 1)]),
        ("[<lora:a>::.3] [<lora:b>:0.3] [<lora:c>] (<lora:d>:0.5)", [(0, 0.3), (0.3, 1), (0, 1), (0, 1)]),
        ("[<lora:a>:<lora:b>:<lora:c>:0.3,0.7]", [(0, 0.3), (0.3, 0.7), (0.7, 1)]),
        ("[<lora:a>:0.1,0.4] [<lora:b>:<lora:c>:0.1,0.4]", [(0.1, 0.4), (0.1, 0.4), (0.4, 1)]),
        ("[(red:1.2):[<lora:a>::0.7]:0.5]", [(0.5, 0.7)]),
        ("<lora:a:1:start=0.2:stop=0.6> [cat:dog:10] :) <lora:b[1|2]#>", [(0.2, 0.6), (0, 1)]),
        ("#ff0000 hair, https://a.org <lora:a>", [(0, 1)]),
    ],
)
def test_schedules(text, ranges):
    tagged = read_tags(text)
    assert ([tag.steps for tag in tags_in(text)], tagged.warnings) == ([(*one, 0, 10_000) for one in ranges], [])


@pytest.mark.parametrize(
    ("text", "ranges"),
    [
        ("[<lora:a:1>::2] [<lora:b>:1] [<lora:c>:<lora:d>: 10 ]", [(0, 2), (1, 10_000), (0, 10), (10, 10_000)]),
        ("[<lora:a>:<lora:b>:<lora:c>:3,7] [<lora:d>:0, 5]", [(0, 3), (3, 7), (7, 10_000), (0, 5)]),
        ("<lora:a:1:start=5> <lora:b:1:stop=1> <lora:c:1:start=0:end=4>", [(5, 10_000), (0, 1), (0, 4)]),
        ("<lora:a:1:step=5-10> <lora:b:1:step=\uff15\u201310> [<lora:c:1:start=1>::3]", [(5, 10), (5, 10), (1, 3)]),
        ("<lora:a:1:end=1> <lora:b:1:stop=1.0> [<lora:c>::1.0]", [(0, 10_000)] * 3),
    ],
)
def test_schedules_that_count_steps(text, ranges):
    assert [tag.steps for tag in tags_in(text)] == [(0, 1, *one) for one in ranges]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<lora:a:1:dyn=8>", "Save LoRA"),
        ("<lora:a:1:1:8>", "Save LoRA"),
        ("<lora:a:1:lbw=MIDD>", "preset 'MIDD'"),
        ("<lora:a:1:INALL>", "preset 'INALL'"),
        ("<lora:a:1:start=0.2:stop=10>", "one kind of range"),
        ("[<lora:a:1:stop=10>:0.5]", "one kind of range"),
        ("<lora:a:1:step=5>", "range that cannot be read"),
        ("<lora:a:1:stop=2.5>", "range that cannot be read"),
        ("<lora:a:1:step=7-3>", "no step"),
        ("<lora:a:0@0,1@0.5>", "as the steps go by"),
        ("<lora:a:1:hr=0.5>", "hr="),
        ("[<lora:a>::1.5]", "does not know"),
        ("[<lora:a>::0,5]", "one number or two"),
        ("[<lora:a>|cat]", "several choices"),
        ("{<lora:a>|cat}", "several choices"),
        ("[cat:<lora:a>:SECOND_PASS]", "does not know"),
        ("[<lora:a>::0.0]", "no step"),
    ],
)
def test_what_cannot_be_followed_is_refused_and_spoils_no_other_tag(text, cause):
    tagged = read_tags(f"<lora:good> {text}")
    (problem,) = tagged.problems
    assert cause in problem and [tag.name for tag in tagged.tags] == ["good"]


@pytest.mark.parametrize(
    "text",
    [
        *("# <lora:a>", "a fox // <lora:a>", "/* a\n<lora:a> */ fox", "fox, #<lora:a>"),
        *("<lora:a:0.8, fox", "lora:a:0.8> fox", "<lora a:1>", "(lora:a:1)", "<lroa:a:0.8>", "fox, lora:a:0.8"),
    ],
)
def test_a_comment_or_a_slip_loads_nothing_and_is_warned_of(text):
    tagged = read_tags(text)
    assert (tagged.tags, len(tagged.warnings)) == ([], 1)


def test_phrases_keep_their_weights():
    assert join_phrases(["(red, big:1.2), 1,000 stars", r"(red, small:0.8), a \(b, 1,000 stars"]) == (
        r"(red, big:1.2), 1,000 stars, (red, small:0.8), a \(b"
    )


def test_another_machines_folders_choose_only_where_they_tell():
    known = library(["ink.pt", "styles/ink.safetensors", "old/ink.safetensors", "fox/adapter_model.safetensors"])
    assert known.find("E:\\ai\\loras\\Styles\\ink").name == "styles/ink.safetensors"
    for name, count in (("theirs/ink", 3), ("cat/adapter_model.safetensors", 1)):
        with pytest.raises(NoMatchError) as caught:
            known.find(name)
        assert len(caught.value.candidates) == count


_WORDS = st.sampled_from(["ink", "Ink", "a b", " a", "v1.5", "x.pt", "é", "猫", "[1]", "#2", "a,b", "{c}", "te=1", "'"])
_FILES = st.builds(
    lambda parts, suffix: "\\".join(parts) + suffix,
    st.lists(_WORDS, min_size=1, max_size=3),
    st.sampled_from([".safetensors", ".pt"]),
)
_STRENGTHS = st.floats(-100, 100)


@settings(max_examples=300)
@given(st.lists(st.tuples(_FILES, _STRENGTHS, _STRENGTHS), max_size=12))
def test_any_files_and_strengths_read_back_from_their_tags(entries):
    known = library(list(dict.fromkeys(name for name, _, _ in entries)))
    text = " ".join(as_text(Tag(known.name_for_tag(name), *strengths)) for name, *strengths in entries)
    tags = tags_in(text)
    assert [(known.find(tag.name).name, tag.strength, tag.strength_clip) for tag in tags] == entries
    assert without_tags(text) == ""


_RANGES = st.sampled_from([(), (0.2,), (0, 1e-7), (0.25, 0.5), (0, 1, 1), (0, 1, 0, 1), (0, 1, 5, 10)])
_BLOCKS = st.sampled_from(["", "0-9: 0.5; llm_adapter=0 # <why>", "1, 0.5\n0", "lbw=0.5,1,0", "*.q_proj.*=-1"])


@given(_STRENGTHS, _STRENGTHS, _BLOCKS, _RANGES, st.sampled_from([None, 40]))
def test_ranges_and_block_weights_read_back_and_image_savers_get_the_models_strength(model, clip, blocks, edges, depth):
    text = as_text(Tag("ink", model, clip, blocks, StepRange(*edges), depth))
    (tag,) = tags_in(text)
    assert (tag.strength, tag.strength_clip, tag.steps, tag.depth) == (model, clip, StepRange(*edges), depth)
    assert [part[1:] for part in parse_weights(tag.block_weights, "")] == [
        part[1:] for part in parse_weights(blocks, "")
    ]
    assert tag.block_weights.startswith("lbw=") == blocks.startswith("lbw=")
    assert float(text[1:-1].split(":")[2]) == model
