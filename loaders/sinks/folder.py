"""A model as a diffusers or transformers folder: for each component a config, shards and an index."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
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
_TOKENIZER_FOLDER = "tokenizer"


class FolderPlan:
    def __init__(self, family: Family, folders: Sequence[Folder], names: Iterable[str]) -> None:
        stem = "model" if family.kind == "text_encoder" else "diffusion_pytorch_model"
        left = list(names)
        self._extras = [name for name in left if name in family.naming.extras]
        self._folders, self.components = folders, list[Component]()
        for folder in folders:
            inside = dict.fromkeys(name for name in left if name.startswith(folder.prefix) and name not in self._extras)
            left = [name for name in left if name not in inside]
            self.components.append(Component(folder.name, stem, [name.removeprefix(folder.prefix) for name in inside]))

    def leave_tokenizers(self, output: Output, tensors: Mapping[str, Stored], report: Report) -> None:
        """A pipeline's own tokenizer is not the model's to replace."""
        for name in list(self._extras):
            if output.has_another(inside := f"{_TOKENIZER_FOLDER}/{_file_name(name)}", small_bytes(tensors[name])):
                report.warn(f"{output.path.name} has another {inside} than this model's, which was left as it is.")
                self._extras.remove(name)

    def write(self, root: Path, tensors: Mapping[str, Stored], write_file: WriteFile, shard_bytes: int) -> None:
        proofs: dict[str, dict[str, str]] = {}
        for name in self._extras:
            data, file_name = small_bytes(tensors[name]), _file_name(name)
            write_new(root / _TOKENIZER_FOLDER / file_name, data)
            proofs.setdefault(_TOKENIZER_FOLDER, {})[file_name] = hashlib.sha256(data).hexdigest()
        indexes = []
        for folder, component in zip(self._folders, self.components, strict=True):
            own = {name: tensors[folder.prefix + name] for name in component.tensor_names}
            write_new(root / folder.name / CONFIG, _json(folder.config))
            proofs[folder.name] = {CONFIG: config_proof(folder.config)}
            shards, weight_map = _shards(own, shard_bytes), dict[str, str]()
            for number, names in enumerate(shards, 1):
                path = root / folder.name / f"{component.stem}-{number:05}-of-{len(shards):05}{SUFFIX}"
                # Model lists look inside hidden folders too, so each shard has a temporary name of its own.
                shard = {name: own[name] for name in names}
                written = write_file(path.with_suffix(TEMPORARY_SUFFIX), f"{folder.name}/{path.name}", shard)
                proofs[folder.name][path.name] = written.proof
                weight_map |= dict.fromkeys(names, path.name)
            indexes.append((component, sum(tensor.nbytes for tensor in own.values()), weight_map))
        for component, size, weight_map in indexes:
            metadata = {"total_size": size, FOLDER_KEY: {"component": component.name, "files": proofs}}
            write_new(
                root / component.name / component.index_name, _json({"metadata": metadata, "weight_map": weight_map})
            )


def _file_name(tensor_name: str) -> str:
    return tensor_name.replace("_", ".")


def _shards(tensors: Mapping[str, Stored], limit: int) -> list[list[str]]:
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        dict(tensors), get_storage_size=lambda tensor: tensor.nbytes, filename_pattern="{suffix}", max_shard_size=limit
    )
    return list(split.filename_to_tensors.values())


def _json(value: Mapping[str, Any]) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
