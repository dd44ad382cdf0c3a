"""A model that is written a few layers at a time is what transformers would have written."""

import json

import pytest
import torch
from safetensors.torch import load_file

from rlhf.distributed.world import World
from rlhf.models.export import model_files
from rlhf.models.export.model_files import ModelFiles
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.weights import ModelWeights
from tests.helpers import families


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "deepseek_v3", "gemma3"])
def test_the_files_hold_what_save_pretrained_writes(tmp_path, monkeypatch, family):
    monkeypatch.setattr(model_files, "_FILE_BYTES", 40_000)
    source = Pretrained(families.save_family(family, tmp_path / "source"), "model.name")
    model = source.load(source.policy_class, "model").model
    ours = tmp_path / "ours"
    ours.mkdir()
    ModelFiles(ModelWeights(model), torch.float32).write(ours, World("cpu"), is_shared=True)
    stock = tmp_path / "stock"
    model.save_pretrained(stock)

    torch.testing.assert_close(tensors_in(ours), tensors_in(stock), rtol=0, atol=0)
    assert (ours / "config.json").read_text() == (stock / "config.json").read_text()
    index = json.loads((ours / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    again = source.policy_class.from_pretrained(ours)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
