"""A sentencepiece model, to and from the fields that GGUF keeps it in."""

from __future__ import annotations

from typing import Any

from ..core.errors import WeightloomError
from ..files.container import Container

_FIELD = "tokenizer.ggml."
_IDS = {"eos_token_id": "eos_id", "padding_token_id": "pad_id"}
_SWITCHES = {"add_space_prefix": "add_dummy_prefix", "remove_extra_whitespaces": "remove_extra_whitespaces"}
_UNKNOWN, _BYTE = 2, 6  # types of piece


def _empty_model() -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto()


def tokenizer_in(container: Container) -> bytes | None:
    names = [_FIELD + name for name in ("tokens", "scores", "token_type")]
    if not all(name in container.arrays for name in names):
        return None
    model, metadata = _empty_model(), container.metadata
    try:
        for text, score, kind in zip(*(container.arrays[name]() for name in names), strict=True):
            model.pieces.add(piece=text, score=score, type=kind)
        kinds = [piece.type for piece in model.pieces]
        model.trainer_spec.unk_id, model.trainer_spec.byte_fallback = kinds.index(_UNKNOWN), _BYTE in kinds
        for field, name in _IDS.items():
            setattr(model.trainer_spec, name, int(metadata.get(_FIELD + field, -1)))
        for field, name in _SWITCHES.items():
            setattr(model.normalizer_spec, name, metadata.get(_FIELD + field) != "false")
        model.normalizer_spec.precompiled_charsmap = bytes(
            container.arrays.get(_FIELD + "precompiled_charsmap", list)()
        )
    except (ValueError, TypeError):
        raise WeightloomError(
            f"{container.file.name} has a tokenizer that Weightloom cannot read. Use the .safetensors version."
        ) from None
    return bytes(model.SerializeToString())


def tokenizer_fields(source: str, data: bytes) -> dict[str, Any]:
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
        **{field: number for field, name in _IDS.items() if (number := getattr(model.trainer_spec, name)) >= 0},
        **{field: getattr(model.normalizer_spec, name) for field, name in _SWITCHES.items()},
    }
    if model.normalizer_spec.precompiled_charsmap:
        fields["precompiled_charsmap"] = model.normalizer_spec.precompiled_charsmap
    return {_FIELD + field: value for field, value in fields.items()}
