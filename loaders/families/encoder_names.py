"""What LoRAs call the text encoders of a model of no known family.

ComfyUI holds them under keys such as clip_g.transformer.text_model..., and trainers number them: te1, te2 and te3.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

INNER = ".transformer."
"""What stands between an encoder's name and its own names for its weights."""
ENCODERS_IN_DIFFUSERS = {"te1": "text_encoder", "te2": "text_encoder_2", "te3": "text_encoder_3"}
_NUMBERED_FIRST = ("clip_l", "clip_g", "clip_h", "t5xxl")


class EncoderKey(NamedTuple):
    """One of ComfyUI's keys, cut up."""

    encoder: str
    layer: str
    """Empty for a tensor outside the encoder itself, such as its tokenizer."""


def cut_key(key: str) -> EncoderKey:
    encoder, _, layer = key.partition(INNER)
    return EncoderKey(encoder, layer)


def encoders_of(keys: Iterable[str]) -> list[str]:
    """Return the encoders that these keys are in, in the order that trainers number them."""
    encoders = {cut_key(key).encoder for key in keys if INNER in key}
    usual = [encoder for encoder in _NUMBERED_FIRST if encoder in encoders]
    return usual + sorted(encoders.difference(usual))


def trainers_numbers(keys: Iterable[str]) -> dict[str, list[str]]:
    """Return each encoder's numbers. The first is the one to write."""
    encoders = encoders_of(keys)
    numbers = {encoder: [f"te{position}"] for position, encoder in enumerate(encoders, 1)}
    if encoders == ["clip_l", "t5xxl"]:  # sd-scripts numbers Flux's as it does SD3's
        numbers["t5xxl"].insert(0, "te3")
    return numbers


def trainers_spellings(key: str, numbers: dict[str, list[str]]) -> list[str]:
    """Return the names that trainers give one of ComfyUI's keys, less the `lora_` that kohya puts first."""
    encoder, layer = cut_key(key)
    if not layer:
        return []
    wrappers = []
    for number in numbers[encoder]:
        wrappers += [number, ENCODERS_IN_DIFFUSERS.get(number, number)]
    if "te1" in wrappers:
        wrappers.append("te")
    layers = dict.fromkeys([layer, layer.removeprefix("model.")])
    return [f"{wrapper}.{name}" for wrapper in wrappers for name in layers]
