"""Every LyCORIS type and scaling option, against the layer's own forward pass. Its merge scales some types twice."""

import json

import pytest
import torch
from lycoris.modules.boft import ButterflyOFTModule
from lycoris.modules.diag_oft import DiagOFTModule
from lycoris.modules.glora import GLoRAModule
from lycoris.modules.locon import LoConModule
from lycoris.modules.loha import LohaModule
from lycoris.modules.lokr import LokrModule
from support.merging import merged
from support.random_models import write

from weightloom import Lora

TYPES = {"lora": LoConModule, "loha": LohaModule, "lokr": LokrModule, "glora": GLoRAModule}
ROTATIONS = {"oft": DiagOFTModule, "boft": ButterflyOFTModule}
SCALING = [{}, {"rs_lora": True}, {"use_scalar": True}, {"use_tucker": True}, {"alpha": 0}]
DORA = [{"weight_decompose": True}, {"weight_decompose": True, "wd_on_out": False, "rs_lora": True}]
FULL = [{"full_matrix": True}, {"full_matrix": True, "rs_lora": True}, {"lora_dim": 100_000}, {"decompose_both": True}]
CASES = [
    *((algo, options) for algo in TYPES for options in SCALING),
    *((algo, options) for algo in ("lora", "loha", "lokr") for options in DORA),
    *(("lokr", options) for options in FULL),
    *((algo, options) for algo in ROTATIONS for options in ({}, {"constraint": 0.002}, {"rescaled": True})),
    *((algo, {"multiplier": 0.5}) for algo in (*TYPES, *ROTATIONS)),
]


@pytest.mark.parametrize("is_convolution", [False, True], ids=["linear", "convolution"])
@pytest.mark.parametrize(("algo", "options"), CASES, ids=str)
def test_it_lands_as_it_ran_in_training(algo, options, is_convolution, tmp_path, monkeypatch):
    monkeypatch.setattr("weightloom.loaders.core.weights.CHUNK_ELEMENTS", 1000)
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(96, 64, 3, bias=False) if is_convolution else torch.nn.Linear(96, 64, bias=False)
    weight, settings = layer.weight.detach().clone(), {"lora_dim": 3, "alpha": 2} | options
    adapter = (TYPES | ROTATIONS)[algo]("adapter", layer, **settings).eval()
    adapter.apply_to()
    with torch.no_grad():
        for parameter in adapter.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
        units = torch.eye(weight[0].numel()).view(-1, *weight.shape[1:])
        trained = layer(units).reshape(len(units), -1).T.reshape(weight.shape)
    header = {
        "ss_network_dim": str(settings["lora_dim"]),
        "ss_network_alpha": str(settings["alpha"]),
        "ss_network_args": json.dumps({"algo": algo} | {key: str(value) for key, value in options.items()}),
    }
    tensors = {name: tensor.detach() for name, tensor in adapter.state_dict().items()}
    path = write(tmp_path / "lycoris.safetensors", tensors, "lora_unet_stack_0_layer.", header)
    ours, _ = merged(tmp_path, {"stack.0.layer.weight": weight}, Lora(path, settings.get("multiplier", 1)))
    change = (trained - weight).norm()
    assert (ours["stack.0.layer.weight"] - trained).norm() < 1e-3 * change and change > 1e-3
