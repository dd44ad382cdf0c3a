"""A model that is loaded in shards is the model that is loaded whole. See also test_shards.py."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlhf.config.loader import load_config
from rlhf.distributed.tensors import full_tensor
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.loading.loader import ModelLoader
from rlhf.models.loading.pretrained import Pretrained
from tests.helpers import families, tiny
from tests.helpers.running import record_gradients, relative_error

# Their checkpoints are renamed or stacked on loading, or have buffers, or take the plain path.
FAMILIES = [
    "gpt2",
    "gpt_neox",
    "mixtral",
    "qwen3_moe",
    "deepseek_v3",
    "gpt_oss",
    "gemma2",
    "gemma3",
    "gemma4_shared_kv",
    "qwen3_next",
    "mamba2",
    "bloom",
    "opt",
]


def load(toy, folder, mode, *overrides):
    config = load_config([*toy, f"parallel.mode={mode}", *overrides])
    source = Pretrained(str(folder), "model.name")
    return ModelLoader.of(config, World("cpu")).load_policy(source, 1.0)


def assert_same_model(toy, folder, *overrides):
    sharded = load(toy, folder, "fsdp2", *overrides)
    whole = load(toy, folder, "ddp", *overrides)
    assert sharded.fingerprint == whole.fingerprint
    assert sharded.module.capabilities == whole.module.capabilities
    torch.testing.assert_close(tensors_of(sharded), tensors_of(whole), rtol=0, atol=0)
    assert trained_names(sharded) == trained_names(whole)


def tensors_of(loaded):
    named = [*loaded.module.named_parameters(), *loaded.module.named_buffers()]
    return {name: full_tensor(tensor) for name, tensor in named}


def trained_names(loaded):
    return [name for name, weight in loaded.module.named_parameters() if weight.requires_grad]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_weights_fingerprint_and_fast_paths_are_those_of_a_whole_load(toy, tmp_path, family):
    assert_same_model(toy, families.save_family(family, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["rslora=true", "modules_to_save=[lm_head]", "dora=true"])
def test_adapters_start_alike_on_a_bf16_checkpoint_in_several_files(toy, tmp_path, lora):
    model = tiny.make_model(tie_word_embeddings=True).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    options = ["model.lora.rank=2", f"model.lora.{lora}", "model.precision=bf16"]
    assert_same_model(toy, tmp_path, *options)


def test_more_than_ten_experts_are_stacked_in_order(toy, tmp_path):
    assert_same_model(toy, tiny.save_model(tmp_path, "mixtral", num_local_experts=12))


@pytest.mark.parametrize("stored", ["equal", "different", "head_only", "no_prefix"])
def test_a_tied_head_may_be_stored_in_any_way(toy, tmp_path, stored):
    file = Path(tiny.save_model(tmp_path, tie_word_embeddings=True), "model.safetensors")
    tensors = load_file(file)
    if stored == "no_prefix":
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    else:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if stored == "different":
        tensors["lm_head.weight"] += 1
    if stored == "head_only":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "changed")
    (tmp_path / "changed").replace(file)
    assert_same_model(toy, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"num_hidden_layers": 3}, "has no weights for"), ({"intermediate_size": 40}, "config.json")],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(toy, tmp_path, change, message):
    file = Path(tiny.save_model(tmp_path), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=message):
        load(toy, tmp_path, "fsdp2")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "lfm2"])
def test_bf16_gives_the_same_gradients_with_and_without_sharding(runs, tmp_path, family):
    options = [f"model.name={tiny.save_model(tmp_path / 'model', family)}", "model.precision=bf16"]
    options += ["run.steps=1", "eval.every=0", "model.activation_checkpointing=true"]
    gradients = {}
    for mode in ("ddp", "fsdp2"):
        with runs.trainer(*options, f"parallel.mode={mode}") as trainer:
            recorded = record_gradients(trainer)
            trainer.run()
            assert {tensor.dtype for _, tensor in trainer.optimizer.tensors()} == {torch.float32}
        gradients[mode] = recorded[0]
    # Autocast does not round the weights of experts, and sharding does.
    tolerance = 2e-2 if family == "mixtral" else 1e-6
    assert relative_error(gradients["fsdp2"], gradients["ddp"]) < tolerance
