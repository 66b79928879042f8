"""What "verified" rests on: a digest of a file's tensors, and a list of a folder's files."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Protocol

from ..core.weights import Stored

PROOF_FIELD = "weightloom.proof"
HASH_FIELD = "weightloom.sha256"
MODELSPEC_HASH_FIELD = "modelspec.hash_sha256"
FOLDER_KEY = "weightloom"
"""The key, in the metadata of each component's index, of the list of a folder's files."""
# The metadata that changes what the tensors mean. Titles and the like may be edited.
_PROVEN_METADATA = ("_quantization_metadata", "config", "lora_adapter_metadata", "weightloom.settings")


class Digest(Protocol):
    """A running hash, as hashlib's are."""

    def update(self, data: Any, /) -> object: ...

    def hexdigest(self) -> str: ...


def tensor_digest() -> Digest:
    """Start a hash of one tensor's bytes. It is BLAKE3, which is several times as fast as SHA-256."""
    from blake3 import blake3

    return blake3()


def _sha256_of_json(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def proof_of(tensors: Mapping[str, Stored], digests: Mapping[str, str], metadata: Mapping[str, str]) -> str:
    """Return one hash of every tensor's name, type, shape and digest, and of the metadata that gives them meaning.

    It does not depend on the order of the tensors in the file.
    """
    descriptions = {}
    for name, tensor in tensors.items():
        descriptions[name] = [tensor.block_type or tensor.dtype, tensor.shape, digests[name]]
    proven_metadata = {key: metadata[key] for key in _PROVEN_METADATA if key in metadata}
    return _sha256_of_json({"tensors": descriptions, "metadata": proven_metadata})


def config_proof(config: Mapping[str, Any]) -> str:
    """Return a hash of a config's values, not its text, since git and editors change line endings and spaces."""
    return _sha256_of_json(config)
