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
"""In the metadata of each component's index."""
# The metadata that changes what the tensors mean. Titles and the like may be edited.
_MEANING = ("_quantization_metadata", "config", "lora_adapter_metadata", "weightloom.settings")


class Digest(Protocol):
    def update(self, data: Any, /) -> object: ...

    def hexdigest(self) -> str: ...


def tensor_digest() -> Digest:
    """BLAKE3, which is several times as fast as SHA-256."""
    from blake3 import blake3

    return blake3()


def _sha256_of_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def proof_of(tensors: Mapping[str, Stored], digests: Mapping[str, str], metadata: Mapping[str, str]) -> str:
    """It does not depend on the order of the tensors in the file."""
    described = {
        name: [tensor.block_type or tensor.dtype, tensor.shape, digests[name]] for name, tensor in tensors.items()
    }
    return _sha256_of_json({"tensors": described, "metadata": {k: metadata[k] for k in _MEANING if k in metadata}})


def config_proof(config: Mapping[str, Any]) -> str:
    """Of its values, since git and editors change line endings and spaces."""
    return _sha256_of_json(config)
