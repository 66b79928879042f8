"""A model as a diffusers or transformers folder: for each component a config, shards and an index."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.report import Report
from ..core.weights import Stored
from ..families.base import Family, Folder
from ..files.output import CONFIG, SUFFIX, Component, Output
from ..files.proof import FOLDER_KEY, config_proof
from ..files.staging import TEMPORARY_SUFFIX, write_new
from ..files.stored import small_bytes
from ..files.writer import Written

WriteFile = Callable[[Path, str, Mapping[str, Stored]], Written]
"""Writes one shard, given its temporary path, its name within the folder, and its tensors."""
_TOKENIZER_FOLDER = "tokenizer"


@dataclass(frozen=True)
class _WrittenShards:
    """What the indexes have to say about one component's shards."""

    total_size: int
    weight_map: dict[str, str]
    """The file that each tensor is in."""
    proofs: dict[str, str]
    """The proof of each file."""


class FolderPlan:
    """Shares out a model's tensors among the subfolders, and writes them."""

    def __init__(self, family: Family, folders: Sequence[Folder], names: Iterable[str]) -> None:
        """A tensor goes to the first of `folders` whose prefix it has."""
        self._folders = folders
        self._tokenizer_tensors: list[str] = []
        unplaced = []
        for name in names:
            if name in family.naming.extras:
                self._tokenizer_tensors.append(name)
            else:
                unplaced.append(name)

        stem = "model" if family.kind == "text_encoder" else "diffusion_pytorch_model"
        self.components: list[Component] = []
        for folder in folders:
            inside = [name.removeprefix(folder.prefix) for name in unplaced if name.startswith(folder.prefix)]
            unplaced = [name for name in unplaced if not name.startswith(folder.prefix)]
            self.components.append(Component(folder.name, stem, inside))

    def leave_tokenizers(self, output: Output, tensors: Mapping[str, Stored], report: Report) -> None:
        """Drop each tokenizer file of which the output has another: a pipeline's own is not the model's to replace."""
        for name in list(self._tokenizer_tensors):
            relative_path = f"{_TOKENIZER_FOLDER}/{_file_name(name)}"
            if output.has_another(relative_path, small_bytes(tensors[name])):
                report.warn(
                    f"{output.path.name} has another {relative_path} than this model's, which was left as it is."
                )
                self._tokenizer_tensors.remove(name)

    def write(self, root: Path, tensors: Mapping[str, Stored], write_file: WriteFile, shard_bytes: int) -> None:
        """Write every file under `root`. The indexes come last, since each lists the proofs of all the other files."""
        proofs: dict[str, dict[str, str]] = {}
        if self._tokenizer_tensors:
            proofs[_TOKENIZER_FOLDER] = self._write_tokenizer(root, tensors)

        all_shards = []
        for folder, component in zip(self._folders, self.components, strict=True):
            own_tensors = {name: tensors[folder.prefix + name] for name in component.tensor_names}
            write_new(root / folder.name / CONFIG, _json_bytes(folder.config))
            proofs[folder.name] = {CONFIG: config_proof(folder.config)}
            shards = _write_shards(root, component, own_tensors, write_file, shard_bytes)
            proofs[folder.name] |= shards.proofs
            all_shards.append(shards)

        for component, shards in zip(self.components, all_shards, strict=True):
            metadata = {"total_size": shards.total_size, FOLDER_KEY: {"component": component.name, "files": proofs}}
            index = {"metadata": metadata, "weight_map": shards.weight_map}
            write_new(root / component.name / component.index_name, _json_bytes(index))

    def _write_tokenizer(self, root: Path, tensors: Mapping[str, Stored]) -> dict[str, str]:
        """Write each tokenizer tensor as a file, and return each file's SHA-256."""
        hashes = {}
        for name in self._tokenizer_tensors:
            data = small_bytes(tensors[name])
            file_name = _file_name(name)
            write_new(root / _TOKENIZER_FOLDER / file_name, data)
            hashes[file_name] = hashlib.sha256(data).hexdigest()
        return hashes


def _write_shards(
    root: Path, component: Component, tensors: Mapping[str, Stored], write_file: WriteFile, shard_bytes: int
) -> _WrittenShards:
    shards = _split_into_shards(tensors, shard_bytes)
    weight_map: dict[str, str] = {}
    proofs = {}
    for number, names in enumerate(shards, 1):
        path = root / component.name / f"{component.stem}-{number:05}-of-{len(shards):05}{SUFFIX}"
        shard = {name: tensors[name] for name in names}
        # Model lists look inside hidden folders too, so each shard has a temporary name of its own.
        written = write_file(path.with_suffix(TEMPORARY_SUFFIX), f"{component.name}/{path.name}", shard)
        proofs[path.name] = written.proof
        weight_map |= dict.fromkeys(names, path.name)
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    return _WrittenShards(total_size, weight_map, proofs)


def _file_name(tensor_name: str) -> str:
    """The file that a tokenizer tensor stands for: spiece_model is spiece.model."""
    return tensor_name.replace("_", ".")


def _split_into_shards(tensors: Mapping[str, Stored], limit: int) -> list[list[str]]:
    """The names in each shard, as Hugging Face's libraries would split them."""
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        dict(tensors), get_storage_size=lambda tensor: tensor.nbytes, filename_pattern="{suffix}", max_shard_size=limit
    )
    return list(split.filename_to_tensors.values())


def _json_bytes(value: Mapping[str, Any]) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
