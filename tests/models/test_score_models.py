"""Reward models in the layouts that other trainers write."""

import pytest
import torch
from safetensors.torch import load_file

from rlhf.distributed.tensors import full_tensor
from rlhf.models.loading.pretrained import Pretrained
from tests.helpers import tiny
from tests.helpers.adapters import edit_config, edit_tensors, load_declared
from tests.helpers.running import critic_of

TOKENS = torch.tensor([[1, 7, 8, 9]])


@torch.no_grad()
def score(folder):
    source = Pretrained(str(folder), "reward.model")
    assert source.is_classifier
    return source.load(source.classifier_class, "classifier").model(TOKENS).logits.item()


@pytest.fixture
def plain(tmp_path):
    """The stock score of the classifier in `tmp_path`."""
    return load_declared(tiny.save_classifier(tmp_path))(TOKENS).logits.item()


def in_openrlhf_layout(folder, prefix):
    head = load_file(folder / "model.safetensors")["score.weight"].clone()
    edit_tensors(folder, {"score.weight": None} | {f"{prefix}.weight": head})
    edit_config(
        folder,
        architectures=["RewardModel"],
        value_head_prefix=prefix,
        id2label=None,
        label2id=None,
    )


def test_the_bias_of_a_score_head_counts(tmp_path, plain, caplog):
    edit_tensors(tmp_path, {"score.bias": torch.tensor([5.0])})
    assert score(tmp_path) == pytest.approx(plain + 5, abs=1e-5)
    assert "does not use" not in caplog.text


def test_a_bias_is_found_among_shards(tmp_path):
    model = load_declared(tiny.save_classifier(tmp_path / "whole"))
    model.score.bias = torch.nn.Parameter(torch.tensor([5.0]))
    model.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert score(tmp_path / "shards") == pytest.approx(model(TOKENS).logits.item(), abs=1e-5)


@pytest.mark.parametrize("prefix", ["score", "value_head"])
def test_a_reward_model_in_openrlhfs_layout_gives_its_score(tmp_path, plain, prefix):
    in_openrlhf_layout(tmp_path, prefix)
    assert score(tmp_path) == pytest.approx(plain, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ddp", "fsdp2"])
def test_such_a_head_rewards_a_run_and_starts_its_critic(runs, tmp_path, mode, process_group):
    folder = tmp_path / "scorer"
    options = [f"reward.model={tiny.save_classifier(folder)}", "run.steps=1"]
    expected = runs.train(*options).column("reward/mean")[0] + 5
    in_openrlhf_layout(folder, "value_head")
    edit_tensors(folder, {"value_head.bias": torch.tensor([5.0])})
    options += ["critic.kind=separate", f"critic.name={folder}", f"parallel.mode={mode}"]
    with runs.trainer(*options) as trainer:
        assert full_tensor(critic_of(trainer).value_head.bias).item() == 5
        trainer.step()
    assert trainer.state.unreported["metrics"]["reward/mean"] == pytest.approx(expected, abs=1e-4)
