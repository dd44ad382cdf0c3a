"""Plans from a model's config alone."""

import re
import shlex

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from rlhf import train
from rlhf.config.loader import load_config
from rlhf.distributed.launch import apply_launcher
from rlhf.kernels.cpu.linear import is_supported
from rlhf.kernels.cuda.attention import HAS_PAGED_FLASH
from rlhf.models.layouts.attention import AttentionSpec
from rlhf.models.layouts.long_attention import mask_is_too_large
from rlhf.planning import ledger
from rlhf.planning.fake_device import fake_device
from rlhf.planning.planner import plan_for_hardware
from rlhf.utils.devices import PLANNED_GPU
from scripts.check_planner import planned_and_real_bytes
from scripts.write_memory_table import plan_recipe
from tests.helpers import launching, tiny

pytestmark = pytest.mark.slow

SHAPE = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 4096}
SHAPE |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
with torch.device("meta"):
    PARAMETERS = LlamaForCausalLM(LlamaConfig(**SHAPE)).num_parameters()


@pytest.fixture
def arguments(tmp_path):
    """A GRPO run whose model is only a config, and whose data and reward do not exist."""
    LlamaConfig(**SHAPE).save_pretrained(tmp_path / "model")
    return [
        f"model.name={tmp_path / 'model'}",
        "algorithm=grpo",
        "data.path=nowhere.jsonl",
        "reward.function=nowhere.py:score",
        "data.max_prompt_tokens=64",
        "rollout.max_new_tokens=192",
        "update.microbatch_tokens=512",
        "run.dry=true",
        "plan.memory_gb=80",
    ]


def footprint_of(arguments, *overrides):
    return plan_for_hardware(apply_launcher(load_config([*arguments, *overrides]))).footprint


@pytest.mark.parametrize(("mode", "shards"), [("ddp", 1), ("fsdp2", 4)])
def test_the_parts_are_those_that_can_be_counted_by_hand(arguments, mode, shards):
    footprint = footprint_of(arguments, "plan.ranks=4", f"parallel.mode={mode}")
    update = footprint.phases["update"]
    share = PARAMETERS / shards
    assert update[ledger.TRAINED] == pytest.approx(4 * share, rel=0.01)
    assert update[ledger.OPTIMIZER] == pytest.approx(8 * share, rel=0.01)
    assert update[ledger.GRADIENTS] == pytest.approx(4 * share, rel=0.01)
    assert footprint.checkpoint == pytest.approx(12 * PARAMETERS, rel=0.01)
    # Each of 64 rows has a page of 256 tokens, with keys and values of 256 numbers in two layers.
    # Without a kernel for pages, a step also gathers a copy of one layer's.
    cache = 64 * 256 * 2 * 256 * 2 * (2 if HAS_PAGED_FLASH else 3)
    assert footprint.phases["sample"][ledger.CACHE] == pytest.approx(cache, rel=0.05)
    if mode == "ddp":  # one all-reduce of the gradient
        assert footprint.exchanged["update"] == pytest.approx(2 * 4 * PARAMETERS * 3 / 4, rel=0.01)
    else:  # 32 microbatches, each of which gathers the weights twice and scatters the gradient
        assert 8 <= footprint.exchanged["update"] / (32 * PARAMETERS * 3 / 4) <= 12


def test_a_run_that_does_not_fit_is_told_a_change_that_does(
    arguments, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    small = [*arguments, "plan.ranks=8", "plan.memory_gb=0.6"]
    assert train.main(small) == 0
    output = "".join(capsys.readouterr())
    assert "does not fit" in output
    remedy = shlex.split(re.search(r"smallest change .* GB: (.*)", output)[1])
    assert remedy == ["parallel.mode=fsdp2"]
    assert train.main([*small, *remedy]) == 0
    assert "The run fits." in "".join(capsys.readouterr())
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_servers_and_offloading_take_memory_off_the_device(arguments, tmp_path):
    judge = LlamaConfig(**SHAPE, num_labels=1, architectures=["LlamaForSequenceClassification"])
    judge.save_pretrained(tmp_path / "judge")
    options = ["reward.function=null", f"reward.model={tmp_path / 'judge'}"]
    options += ["vllm.urls=[http://127.0.0.1:1]", "parallel.offload=true"]
    footprint = footprint_of(arguments, *options)
    assert "sample" not in footprint.phases
    assert footprint.phases["update"].get(ledger.FROZEN, 0) < PARAMETERS / 100
    assert sum(footprint.phases["reward"].values()) > 13.5 * PARAMETERS
    assert footprint.offloaded > 4 * PARAMETERS


def test_a_named_critic_and_a_held_out_judge_are_planned_from_their_configs(arguments, tmp_path):
    judge = LlamaConfig(**SHAPE, num_labels=1, architectures=["LlamaForSequenceClassification"])
    judge.save_pretrained(folder := tmp_path / "judge")
    options = ["algorithm=ppo", "kl.coef=0", "critic.kind=separate", f"critic.name={folder}"]
    update = footprint_of(arguments, *options, f"eval.rewards.gold.model={folder}").phases["update"]
    trunk = PARAMETERS - 4096 * 1024
    assert update[ledger.TRAINED] == pytest.approx(4 * (PARAMETERS + trunk), rel=0.01)
    assert 2 * trunk < update[ledger.FROZEN] < 2.5 * trunk  # its embeddings stay in float32


def test_a_shared_pack_spreads_a_long_sequences_activations(arguments):
    long = [*arguments, "plan.ranks=2", "rollout.max_new_tokens=1900", "rollout.prompts=2"]
    alone = footprint_of(long).phases["update"][ledger.ACTIVATIONS]
    shared = footprint_of(long, "parallel.context=2").phases["update"][ledger.ACTIVATIONS]
    assert shared < 0.7 * alone


def test_sampling_ahead_holds_its_cache_during_the_update(arguments):
    update = footprint_of(arguments, "rollout.max_staleness=1").phases["update"]
    assert update[ledger.CACHE] > 0
    assert update[ledger.SAMPLER_WEIGHTS] >= 2 * PARAMETERS


def test_auto_follows_the_memory_and_leaves_a_tenth(arguments):
    auto = [*arguments, "update.microbatch_tokens=auto", "rollout.max_rows=4096"]
    small = footprint_of(auto, "plan.memory_gb=1.5")
    large = footprint_of(auto, "plan.memory_gb=2.5")
    assert 0.7 * 1.5e9 < small.peak <= 0.9 * 1.5e9
    assert 0.7 * 2.5e9 < large.peak <= 0.9 * 2.5e9
    assert small.microbatch_tokens < large.microbatch_tokens
    assert small.rows_in_flight < large.rows_in_flight < 4096


def test_auto_leaves_room_for_each_responses_copy_of_a_long_prompts_keys(arguments, tmp_path):
    LlamaConfig(**SHAPE | {"num_key_value_heads": 8}).save_pretrained(tmp_path / "model")
    sizes = ["data.max_prompt_tokens=1024", "rollout.max_new_tokens=8", "rollout.samples=64"]
    sizes += ["rollout.prompts=2", "update.microbatch_tokens=auto", "plan.memory_gb=1.5"]
    assert sum(footprint_of(arguments, *sizes).phases["update"].values()) <= 0.9 * 1.5e9


def test_a_planned_gpu_takes_none_of_the_cpus_branches():
    with fake_device(PLANNED_GPU, books := ledger.Ledger(), 10**9, 1):
        layer = torch.nn.Linear(1024, 1024, device=PLANNED_GPU)
        states = torch.empty(1, 1, 4096, 1024, device=PLANNED_GPU, requires_grad=True)
        assert not is_supported(layer)
        assert not mask_is_too_large(AttentionSpec(0, 1.0, None, None), states, states)
        before = books.allocated
        normed = torch.nn.functional.rms_norm(states, (1024,), layer.bias, 1e-6)
        assert books.allocated - before == normed.nbytes


def test_gsm8k_ppo_with_lora_and_a_shared_critic_sizes_itself_to_8_gb():
    assert plan_recipe("gsm8k_ppo", "model.lora.rank=16 critic.kind=shared", 1, 8).fits


def test_the_plan_is_near_the_live_bytes_of_a_real_run(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.kernels.cpu.linear._MIN_WEIGHTS", 1)  # so that our kernels serve it
    shape = {"hidden_size": 256, "intermediate_size": 1024, "tie_word_embeddings": True}
    model = tiny.save_model(tmp_path / "wide", "llama", **shape)
    planned, real = planned_and_real_bytes([*toy, f"model.name={model}", "critic.kind=separate"])
    assert planned == pytest.approx(real, rel=0.15)


def test_planning_leaves_the_process_as_it_was(runs):
    before = runs.train()
    assert "The run fits." in runs.train("run.dry=true", "plan.ranks=2").output
    runs.train().assert_identical(before)


def test_launched_ranks_plan_for_themselves(runs):
    options, _ = runs.arguments("run.dry=true", "parallel.mode=fsdp2")
    main_output, _ = launching.run_ranks(2, [*launching.TRAIN, *options])
    assert "The plan for 2 rank(s)" in main_output


def test_a_run_with_an_automatic_rate_can_be_planned(runs):
    assert "update" in runs.train("run.dry=true", "optim.lr=auto").output


def test_a_plan_needs_a_dry_run(runs):
    assert "Add run.dry=true" in runs.refusal("plan.ranks=8")
