"""Merging files, against plain arithmetic."""

import pytest
from support import oracles
from support.files import assert_same, metadata_of, read
from support.merging import OLD_IN_40
from support.quantised import FP8_SOURCES
from support.random_models import main_layers, random_model, write

import weightloom
from weightloom import WeightloomError

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.fixture
def merge(tmp_path):
    def run(*models, **options):
        paths = [
            write(tmp_path / f"{letter}.safetensors", model, metadata={"license": letter})
            for letter, model in zip("abc", models, strict=False)
        ]
        weightloom.merge(*paths, out=tmp_path / "out.safetensors", prefix="", **{"precision": "fp32"} | options)
        return read(tmp_path / "out.safetensors")

    return run


def anima(seed, depth=2):
    return {name: t.float() for name, t in random_model("anima", seed=seed, depth=depth, vocabulary=8).items()}


def test_blend_of_different_precisions_and_layouts_with_block_ratios(merge, tmp_path):
    quantised, _, a = FP8_SOURCES["markers"](random_model("z_image"), main_layers("z_image"))
    b = random_model("z_image", seed=1)

    def ratio(name):
        embedder = name.startswith(("x_", "t_", "cap_"))
        return 1 if name.startswith("layers.1.") else 0 if "_refiner" in name else -0.5 if embedder else 0.3

    found = merge(quantised, oracles.z_image_in_diffusers(b), ratio=0.3, block_ratios="1=1, refiners=0, embedders=-0.5")
    assert_same(found, {name: a[name] + ratio(name) * (b[name].double() - a[name]) for name in b}, 1e-6)
    assert metadata_of(tmp_path / "out.safetensors")["license"] == "a; b"
    recipe = weightloom.inspect(tmp_path / "out.safetensors").recipe["model"]
    assert (recipe["merge"], recipe["ratio"], recipe["b"]["source"]) == ("blend", 0.3, "b.safetensors")


def test_add_difference(merge):
    a, b, c = anima(0), anima(1), anima(2)
    found = merge(a, b, c, method="add_difference", ratio=0.7, block_ratios="llm_adapter=0")
    assert_same(found, {n: a[n] + 0.7 * ("llm_adapter" not in n) * (b[n] - c[n]) for n in a}, 1e-6)


@pytest.mark.parametrize("deep_first", [True, False])
def test_different_depths_merge_through_the_block_map(deep_first, merge):
    shallow, deep = anima(0, 28), anima(1, 40)
    expected = dict(deep)
    for name, tensor in shallow.items():
        parts = name.split(".")
        place = ".".join(["blocks", str(OLD_IN_40[int(parts[1])]), *parts[2:]]) if parts[0] == "blocks" else name
        expected[place] = deep[place].lerp(tensor, 0.25 if deep_first else 0.75)
    assert_same(merge(*((deep, shallow) if deep_first else (shallow, deep)), ratio=0.25), expected, 1e-6)


@pytest.mark.parametrize(
    ("others", "options", "message"),
    [
        ([random_model("z_image")], {}, "a.safetensors is Anima and b.safetensors is Z-Image"),
        ([anima(1, 3)], {}, "no block map"),
        ([random_model("anima", mlp_width=8, vocabulary=8)], {}, "mlp_width 8 against 256"),
        ([anima(1)], {"method": "add_difference"}, "needs a third model"),
        ([anima(1), anima(2)], {}, "c.safetensors would be ignored"),
        ([anima(1)], {"block_ratios": "refiners=0"}, "'refiners=0', names nothing"),
    ],
)
def test_refusals(others, options, message, merge):
    with pytest.raises(WeightloomError, match=message):
        merge(anima(0), *others, **options)
