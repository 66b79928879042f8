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
_PROVEN_IN_VERSION_2 = ("_quantization_metadata", "config", "lora_adapter_metadata", "weightloom.settings")
# The fields that change what a file means, to us or to another program. Titles and the like may be edited.
_PROVEN = (
    *_PROVEN_IN_VERSION_2,
    *("ss_num_blocks", "ss_network_dim", "ss_network_alpha", "ss_network_args", "lycoris_config"),
    *("modelspec.prediction_type", "tae_latent_channels", "general.architecture"),
)
_PROVEN_PREFIXES = ("tokenizer.", "lllite.")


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


def proof_of(tensors: Mapping[str, Stored], digests: Mapping[str, str], fields: Mapping[str, object]) -> str:
    """Return one hash of every tensor's name, type, shape and digest, and of the fields that give them meaning.

    It does not depend on the order of the tensors in the file.
    """
    descriptions = {}
    for name, tensor in tensors.items():
        shape = tensor.values_shape if tensor.block_type else tensor.shape
        descriptions[name] = [tensor.block_type or tensor.dtype, shape, digests[name]]
    proven = {key: _as_read_back(fields[key]) for key in proven_keys(fields)}
    return _sha256_of_json({"format_version": 3, "tensors": descriptions, "metadata": proven})


def proven_keys(fields: Mapping[str, object]) -> list[str]:
    """Return the names of the fields that the proof covers. A GGUF file's settings start with its architecture."""
    prefixes = list(_PROVEN_PREFIXES)
    if "general.architecture" in fields:
        prefixes.append(f"{fields['general.architecture']}.")
    return [key for key in fields if key in _PROVEN or key.startswith(tuple(prefixes))]


def _as_read_back(value: object) -> object:
    """Return a field as our readers give it: a list as a list, and anything else as text."""
    if isinstance(value, bytes | list):
        return list(value)
    return value if isinstance(value, str) else json.dumps(value)


def version_2_proof_of(tensors: Mapping[str, Stored], digests: Mapping[str, str], metadata: Mapping[str, str]) -> str:
    """Return the proof as format version 2 had it: with fewer fields, and with the shape of a GGUF tensor's bytes."""
    descriptions = {}
    for name, tensor in tensors.items():
        descriptions[name] = [tensor.block_type or tensor.dtype, tensor.shape, digests[name]]
    proven = {key: metadata[key] for key in _PROVEN_IN_VERSION_2 if key in metadata}
    return _sha256_of_json({"tensors": descriptions, "metadata": proven})


def unproven_in_version_2(fields: Mapping[str, object]) -> list[str]:
    return [key for key in proven_keys(fields) if key not in _PROVEN_IN_VERSION_2]


def config_proof(config: Mapping[str, Any]) -> str:
    """Return a hash of a config's values, not its text, since git and editors change line endings and spaces."""
    return _sha256_of_json(config)
