"""The choices of `optim.name`."""

import pytest
import torch
from torch import nn

from rlhf.config.schema import OptimConfig
from rlhf.core.optimizer import Optimizer, ParameterGroup
from tests.helpers import tiny

SHAPES = {
    "embed.weight": (128, 64),
    "layers.0.weight": (96, 64),
    "layers.0.bias": (96,),
    "layers.0.experts": (2, 48, 64),
}


def stepped(name, steps=3):
    """Return parameters after a few steps on fixed gradients, and their optimiser."""
    torch.manual_seed(0)
    parameters = {key: nn.Parameter(torch.zeros(shape)) for key, shape in SHAPES.items()}
    config = OptimConfig(name=name, max_grad_norm=None)
    optimizer = Optimizer({"policy": ParameterGroup(parameters, 0.01)}, config, steps)
    for step in range(1, steps + 1):
        optimizer.schedule(step)
        for parameter in parameters.values():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return parameters, optimizer


def test_muon_orthogonalises_the_matrices_of_blocks_and_leaves_the_rest_to_adamw():
    muon, _ = stepped("muon", steps=1)
    adamw, _ = stepped("adamw", steps=1)
    for name in SHAPES.keys() - {"layers.0.weight"}:
        assert muon[name].equal(adamw[name])
    singular_values = torch.linalg.svdvals(muon["layers.0.weight"]) / (0.01 * 0.2 * 96**0.5)
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.25


def test_8_bit_adamw_follows_adamw_with_a_byte_for_each_average():
    pytest.importorskip("bitsandbytes")
    small, optimizer = stepped("adamw_8bit")
    adamw, _ = stepped("adamw")
    for name in SHAPES:
        assert (small[name] - adamw[name]).norm() < 0.05 * adamw[name].norm()
    states = dict(optimizer.tensors())
    assert states["state1/policy.layers.0.experts"].dtype == torch.uint8
    assert states["exp_avg/policy.embed.weight"].dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw_8bit", "muon"])
def test_a_resumed_run_is_the_same_run(runs, tmp_path, name):
    if name == "adamw_8bit":
        pytest.importorskip("bitsandbytes")
    # Only matrices of 4,096 numbers or more get 8-bit states.
    model = tiny.save_model(tmp_path / "model", intermediate_size=128)
    settings = [f"model.name={model}", f"optim.name={name}", "eval.every=0"]
    runs.train(*settings, name="parts")
    resumed = runs.train(*settings, "run.steps=4", name="parts")
    resumed.assert_identical(runs.train(*settings, "run.steps=4"))
    refusal = runs.refusal(*settings, "optim.name=adamw", "run.steps=5", name="parts")
    assert f"optim.name was {name}, now adamw" in refusal


def test_8_bit_adamw_is_refused_on_sharded_weights(runs):
    assert "sharded weights" in runs.refusal("optim.name=adamw_8bit", "parallel.mode=fsdp2")
