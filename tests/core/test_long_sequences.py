"""What `parallel.context` refuses, and where offloaded activations wait.

The runs that use both are in tests/distributed/test_ranks.py and tests/simulated_cuda.
"""

import weakref
from types import SimpleNamespace

import pytest
import torch

from rlhf.errors import UserError
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.structure import checkpoint_activations, transformer_layers
from rlhf.run.task import check_context
from tests.helpers import choosing, launching, tiny
from tests.simulated_cuda import guard


@pytest.mark.parametrize("stage", ["toy", "sft"])
def test_a_context_that_does_not_divide_the_ranks_is_refused(runs, stage):
    recipe = tiny.stage_of(runs.toy, stage)
    assert "Launch a multiple of 2" in runs.refusal(recipe, "parallel.context=2")


def test_a_context_that_does_not_divide_a_models_heads_is_refused(tmp_path):
    policy = Pretrained(tiny.save_model(tmp_path / "policy"), "model.name")
    folder = tiny.save_model(tmp_path / "critic", num_attention_heads=2)
    task = SimpleNamespace(source=policy, images=None)
    check_context(4, 8, task)
    with pytest.raises(UserError, match=r"4 attention heads .* one of: 1, 2, 4\."):
        check_context(3, 6, task)
    with pytest.raises(UserError, match=r"2 attention heads of .*critic"):
        check_context(4, 4, task, Pretrained(folder, "critic.name"))


@pytest.mark.parametrize("option", ["parallel.context=2", "parallel.offload_activations=true"])
def test_a_choice_policy_refuses_both(runs, option):
    assert "does not apply to model.kind=choice" in runs.refusal(*choosing.CARTPOLE, option)


@pytest.mark.slow
def test_a_model_that_cannot_be_packed_is_refused_on_every_rank(runs, tmp_path):
    model = tiny.save_model(tmp_path / "bloom", "bloom")
    arguments, _ = runs.arguments(f"model.name={model}", "parallel.context=2")
    for output in launching.run_ranks(2, [*launching.TRAIN, *arguments], status=2):
        assert "parallel.context needs" in output


def inputs_on_device_and_gradient(offload):
    """Return how many layers' inputs outlive a forward pass, and the embedding's gradient."""
    model = tiny.make_model().to("cuda")
    checkpoint_activations(model, "policy", offload)
    inputs = []
    for layer in transformer_layers(model):
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
    loss = model(torch.tensor([[1, 6, 7, 8]], device="cuda"), use_cache=False).logits.square().sum()
    num_alive = sum(reference() is not None for reference in inputs)
    loss.backward()
    return num_alive, model.get_input_embeddings().weight.grad.cpu()


@pytest.mark.slow
@pytest.mark.skipif(guard.obstacle() is not None, reason=str(guard.obstacle()))
def test_offloading_takes_the_layers_inputs_off_the_device_and_keeps_the_gradient():
    guard.build()
    (output,) = launching.run_ranks(1, ["-m", "tests.simulated_cuda", __name__])
    assert "inputs kept: 2 without, 0 with" in output


if __name__ == "__main__":
    kept_without, expected = inputs_on_device_and_gradient(offload=False)
    kept_with, found = inputs_on_device_and_gradient(offload=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    print(f"inputs kept: {kept_without} without, {kept_with} with")
