"""For a file that our loaders do not take, ask the host whether one of its own does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...core.errors import OtherKindError, WeightloomError
from ...files.container import open_container
from ..detection import detect
from ..stock_models import Fit, encoder_kind, fit_of_encoder, fit_of_lllite, fit_of_model, fit_of_vae, unpacked_tensors

_FOLDERS = {
    "Load Diffusion Model": "diffusion_models",
    "Load Model Patch": "model_patches",
    "Load VAE": "vae",
    "Load CLIP": "text_encoders",
}


@contextmanager
def with_stock_advice(path: Path) -> Iterator[None]:
    """If the block refuses this file as another kind, add what the host makes of it."""
    try:
        yield
    except OtherKindError as error:
        raise WeightloomError(f"{error.cause} {_advice(path, error.remedy)}") from error


def _advice(path: Path, remedy: str) -> str:
    with suppress(WeightloomError):  # a folder, say, which no stock loader opens
        for loader, fit in _fits(path):
            if fit and fit.problem():
                return f"The stock {loader} {fit.problem()}. {remedy}"
            if fit:
                return f"The stock {loader} takes it, from models/{_FOLDERS[loader]}."
    return remedy


def _fits(path: Path) -> Iterator[tuple[str, Fit | None]]:
    """How the file fits each stock loader, where that recognises it."""
    container = open_container(path)
    if container.is_gguf:
        return
    tensors = unpacked_tensors(container)
    detected = detect(tensors, container.metadata, as_checkpoint=False)
    if detected:
        yield "Load Diffusion Model", fit_of_model(detected)
    yield "Load Model Patch", fit_of_lllite(tensors, container.metadata)
    yield "Load VAE", fit_of_vae(tensors, container.metadata)
    if encoder_kind(tensors):
        yield "Load CLIP", fit_of_encoder(tensors)
