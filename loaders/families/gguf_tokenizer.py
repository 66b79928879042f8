"""A sentencepiece model, to and from the fields that GGUF keeps it in."""

from __future__ import annotations

from typing import Any

from ..core.errors import WeightloomError
from ..files.container import Container

_FIELD = "tokenizer.ggml."
# GGUF's name for each field, and sentencepiece's.
_IDS = {"eos_token_id": "eos_id", "padding_token_id": "pad_id"}
_SWITCHES = {"add_space_prefix": "add_dummy_prefix", "remove_extra_whitespaces": "remove_extra_whitespaces"}
# Types of piece.
_UNKNOWN = 2
_BYTE = 6


def _empty_model() -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto()


def tokenizer_in(container: Container) -> bytes | None:
    """Return the sentencepiece model in a GGUF file's fields, serialised, or None if it has none."""
    names = [_FIELD + name for name in ("tokens", "scores", "token_type")]
    if not all(name in container.arrays for name in names):
        return None
    model = _empty_model()
    metadata = container.metadata
    try:
        texts, scores, kinds = (container.arrays[name]() for name in names)
        for text, score, kind in zip(texts, scores, kinds, strict=True):
            model.pieces.add(piece=text, score=score, type=kind)
        piece_types = [piece.type for piece in model.pieces]
        model.trainer_spec.unk_id = piece_types.index(_UNKNOWN)
        model.trainer_spec.byte_fallback = _BYTE in piece_types
        for field, name in _IDS.items():
            setattr(model.trainer_spec, name, int(metadata.get(_FIELD + field, -1)))
        for field, name in _SWITCHES.items():
            setattr(model.normalizer_spec, name, metadata.get(_FIELD + field) != "false")
        read_charsmap = container.arrays.get(_FIELD + "precompiled_charsmap")
        model.normalizer_spec.precompiled_charsmap = bytes(read_charsmap()) if read_charsmap else b""
    except (ValueError, TypeError):
        raise WeightloomError(
            f"{container.file.name} has a tokenizer that Weightloom cannot read. Use the .safetensors version."
        ) from None
    return bytes(model.SerializeToString())


def tokenizer_fields(source: str, data: bytes) -> dict[str, Any]:
    """Return the GGUF fields that hold a serialised sentencepiece model."""
    from google.protobuf.message import DecodeError

    model = _empty_model()
    try:
        model.ParseFromString(data)
    except DecodeError:
        raise WeightloomError(f"The tokenizer of {source} is no sentencepiece model. Use another copy.") from None
    fields = {
        "model": "t5",
        "tokens": [piece.piece for piece in model.pieces],
        "scores": [piece.score for piece in model.pieces],
        "token_type": [piece.type for piece in model.pieces],
    }
    for field, name in _IDS.items():
        token_id = getattr(model.trainer_spec, name)
        if token_id >= 0:
            fields[field] = token_id
    for field, name in _SWITCHES.items():
        fields[field] = getattr(model.normalizer_spec, name)
    if model.normalizer_spec.precompiled_charsmap:
        fields["precompiled_charsmap"] = model.normalizer_spec.precompiled_charsmap
    return {_FIELD + field: value for field, value in fields.items()}
