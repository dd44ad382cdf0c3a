"""What the models and the updater do in a run of one process."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf import evaluate, report
from rlhf.checkpoint.logs import read_log
from rlhf.config.schema import OptimConfig
from rlhf.core.optimizer import schedule_factor
from rlhf.inference.sampling import StopRule
from rlhf.models.layouts.microbatch import Microbatch
from rlhf.tracking.console import printable
from tests.helpers import tiny
from tests.helpers.models import CPU, plain_scores
from tests.helpers.running import (
    Run,
    critic_of,
    experience_of,
    policy_of,
    record_gradients,
    reference_of,
    relative_error,
)

METRICS = """step reward/mean reward/std kl/ref kl/coef policy/approx_kl
policy/dual_clip_fraction perf/critic_seconds policy/loss policy/entropy policy/clip_fraction
policy/grad_norm policy/logprob_gap critic/loss response/length critic/explained_variance
response/finished eval/reward perf/step_seconds perf/response_tokens perf/sample_seconds
perf/update_seconds perf/reference_seconds"""


def snapshot(module):
    return {name: weight.detach().clone() for name, weight in module.named_parameters()}


def moved(module, before):
    return {name for name, weight in module.named_parameters() if not weight.equal(before[name])}


def first_gradients(runs, *overrides):
    with runs.trainer(*overrides) as trainer:
        recorded = record_gradients(trainer)
        trainer.step()
    return recorded[0]


@pytest.fixture
def sft_adapter(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base"))
    options = LoraConfig(
        r=2, lora_dropout=0.5, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    get_peft_model(base, options).save_pretrained(tmp_path / "sft")
    return tmp_path / "sft"


def test_a_run_leaves_the_promised_folder_and_shows_its_progress(runs):
    run = runs.train()
    assert {
        "config.yaml",
        "metrics.jsonl",
        "samples.jsonl",
        "checkpoints",
        "final",
        "report.html",
    } < {item.name for item in run.path.iterdir()}
    assert run.column("step") == [0, 1, 2]
    assert "eval/reward" in run.metrics[0]
    assert set(METRICS.split()) <= set(run.metrics[-1])
    assert run.output.startswith("Hardware: cpu")
    assert all(word in run.output for word in ("step 2/2", "left", "before:", "after:"))


@pytest.mark.parametrize(
    ("family", "dropout"),
    [("gpt2", {"resid_pdrop": 0.5, "attn_pdrop": 0.5}), ("llama", {"attention_dropout": 0.5})],
)
def test_nothing_is_off_policy_before_the_first_update(runs, tmp_path, family, dropout):
    model = tiny.save_model(tmp_path / "model", family, **dropout)
    run = runs.train(
        f"model.name={model}", "rollout.temperature=0.5", "update.microbatch_tokens=30"
    )
    assert max(run.column("policy/logprob_gap")) < 1e-5
    assert run.column("policy/clip_fraction") == [0, 0]
    assert abs(run.column("kl/ref")[0]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "aggregation", ["token_mean", "seq_mean_token_mean", "seq_mean_token_sum_norm"]
)
def test_the_microbatch_size_does_not_change_the_gradients(runs, aggregation):
    options = ["critic.kind=separate", "rollout.samples=2", f"algorithm.aggregation={aggregation}"]
    expected = first_gradients(runs, *options)
    for tokens in (1, 30, 60):
        assert (
            relative_error(
                first_gradients(runs, *options, f"update.microbatch_tokens={tokens}"), expected
            )
            < 1e-5
        )


@pytest.mark.slow
def test_activation_checkpointing_keeps_less_for_the_backward_pass_and_changes_nothing(runs):
    def bytes_kept(*overrides):
        sizes = []
        with runs.trainer(*overrides) as trainer:
            batch = Microbatch(trainer.source.collect(0).samples, CPU)
            with torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: sizes.append(tensor.nbytes), lambda _: None
            ):
                policy_of(trainer)(batch)
        return sum(sizes)

    assert bytes_kept("model.activation_checkpointing=true") < bytes_kept() / 4
    runs.train("model.activation_checkpointing=true").assert_identical(runs.train())


def flat(completions):
    return [1.0] * len(completions)


@pytest.mark.slow
def test_kl_in_the_loss_pulls_towards_the_reference(runs):
    options = ["algorithm=grpo", "kl.coef=1", f"reward.function={__name__}:flat", "optim.lr=3e-3"]
    with runs.trainer(*options, "kl.estimator=k2", "run.steps=8", "eval.every=0") as trainer:
        reference = reference_of(trainer).model
        reference.load_state_dict(tiny.make_model(seed=1).state_dict())
        trainer.run()
    kl = Run(trainer.checkpoints.path).column("kl/ref")
    assert kl[-1] < kl[0] / 2


@pytest.mark.parametrize("kind", ["shared", "separate"])
def test_warm_up_moves_the_critic_and_nothing_of_the_policy(runs, kind):
    options = [
        "critic.warmup_steps=1",
        "optim.weight_decay=0.5",
        "algorithm.entropy_coef=1",
        "critic.train_trunk=true",
    ]
    with runs.trainer(f"critic.kind={kind}", *options) as trainer:
        policy = policy_of(trainer)
        critic = critic_of(trainer) or policy.value_head
        policy_before, critic_before = snapshot(policy.model), snapshot(critic)
        trainer.step()
        assert moved(critic, critic_before)
        assert not moved(policy.model, policy_before)
        trainer.step()
        assert moved(policy.model, policy_before)


def test_lora_moves_both_adapters_and_the_value_head_and_no_base_weight(runs):
    with runs.trainer("model.lora.rank=2", "critic.kind=separate", "run.steps=3") as trainer:
        networks = (policy_of(trainer), critic_of(trainer))
        before = [(network, snapshot(network)) for network in networks]
        trainer.run()
    assert reference_of(trainer) is None
    for network, weights in before:
        assert moved(network, weights) == {
            name for name in weights if "lora_" in name or "value_head" in name
        }


def test_a_critic_starts_from_a_reward_model(runs, tmp_path):
    folder = tiny.save_classifier(tmp_path / "rm", "gpt2")
    scorer = AutoModelForSequenceClassification.from_pretrained(folder)
    with runs.trainer("critic.kind=separate", f"critic.name={folder}") as trainer:
        episodes, batch = experience_of(trainer)
    for row, episode in enumerate(episodes):
        expected = scorer(torch.tensor([episode.tokens[: episode.start]])).logits[0, 0]
        torch.testing.assert_close(batch.old_values[row, 0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_the_reference_of_a_run_from_an_sft_adapter_is_that_adapter_also_after_a_resume(
    runs, sft_adapter, rank
):
    options = [
        f"model.name={sft_adapter}",
        f"model.lora.rank={rank}",
        "optim.lr=1e-2",
        "rollout.temperature=0.5",
    ]
    kl = runs.train(*options, name="run").column("kl/ref")
    assert abs(kl[0]) < 1e-5 < 1e-3 < abs(kl[1])
    start = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(sft_adapter.parent / "base"), sft_adapter
    )
    with runs.trainer(*options, name="run") as trainer:
        episodes, batch = experience_of(trainer)
    for row, episode in enumerate(episodes):
        expected = plain_scores(start, episode, 0.5)[0]
        torch.testing.assert_close(
            batch.ref_logprobs[row, : episode.length], expected, rtol=0, atol=3e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("lora", [[], ["model.lora.rank=4", "model.lora.alpha=16"]])
def test_the_export_gives_the_trained_scores_in_stock_transformers_and_peft(
    runs, tmp_path, family, lora
):
    base = tiny.save_model(tmp_path / "model", family)
    with runs.trainer(f"model.name={base}", "optim.lr=1e-2", *lora) as trainer:
        trainer.run()
        episode = trainer.source.collect(0).episodes[0]
        expected = policy_of(trainer)(Microbatch([episode], CPU)).logprobs[0]
    final = trainer.checkpoints.path / "final"
    assert not plain_scores(AutoModelForCausalLM.from_pretrained(base), episode, 1.0)[0].allclose(
        expected, atol=1e-2
    )
    loaded = [AutoModelForCausalLM.from_pretrained(final)]
    loaded += (
        [PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), final)]
        if lora
        else []
    )
    for model in loaded:
        torch.testing.assert_close(
            plain_scores(model, episode, 1.0)[0], expected, rtol=0, atol=3e-5
        )


def test_small_updates_add_up_in_bf16_mode(runs):
    with runs.trainer("model.precision=bf16", "optim.lr=1e-6") as trainer:
        optimizer = trainer.optimizer
        weight = policy_of(trainer).model.model.norm.weight
        optimizer.schedule(1)
        for _ in range(100):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
        assert 1 - weight[0].item() == pytest.approx(1e-4, rel=0.05)
        trainer.step()
    assert trainer.state.unreported["metrics"]["policy/logprob_gap"] < 0.2
    assert trainer.updater.policy.runner.precision.is_bf16


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_an_untouched_model_has_no_kl_however_its_sampler_rounds(runs, algorithm, monkeypatch):
    extend = StopRule.extend
    monkeypatch.setattr(
        StopRule, "extend", lambda *arguments: extend(*arguments[:-1], arguments[-1] - 0.01)
    )
    run = runs.train(f"algorithm={algorithm}", "model.precision=bf16", "run.steps=1")
    assert run.column("policy/logprob_gap")[0] > 0.005
    assert run.column("kl/ref") == [pytest.approx(0, abs=1e-6)]
    assert {row["kl"] for row in read_log(run.path / "traces.jsonl")} == {0}


def test_an_adapter_too_small_for_a_bf16_weight_still_reaches_the_sampler(runs):
    with runs.trainer("model.precision=bf16", "model.lora.rank=2") as trainer:
        policy = policy_of(trainer)
        name = "model.layers.0.mlp.up_proj"
        layer = policy.model.get_submodule(name)
        for change in (1e-5, 2e-5):
            with torch.no_grad():
                layer.weight.fill_(1), layer.lora_A.default.weight.zero_()[:, 0].fill_(1)
                layer.lora_B.default.weight.fill_(change)
            with trainer.generator.sampler.model.loaded() as model:
                found = model.get_submodule(name)(torch.tensor([[1.0, -1] * 16]))
            assert found[0].tolist() == pytest.approx([4 * change] * 48, rel=0.01)


@pytest.mark.slow
def test_the_target_kl_ends_a_steps_updates_early(runs):
    assert runs.train("update.epochs=4", "update.minibatches=2").column("update/steps") == [8, 8]
    assert runs.train("update.epochs=4", "update.target_kl=1e-6").column("update/steps") == [1, 1]


def test_schedules():
    def factors(schedule):
        return [
            schedule_factor(OptimConfig(schedule=schedule, warmup_steps=2), step, 5)
            for step in range(1, 6)
        ]

    assert factors("constant") == [0.5, 1, 1, 1, 1]
    assert factors("linear") == pytest.approx([0.5, 1, 1, 2 / 3, 1 / 3])
    assert factors("cosine") == pytest.approx([0.5, 1, 1, 0.75, 0.25])


@pytest.mark.slow
def test_evaluate_repeats_the_runs_last_evaluation_and_gives_pass_at_k(runs, capsys):
    options = ["eval.temperature=1", "eval.samples=4"]
    run = runs.train("model.lora.rank=2", "optim.lr=1e-2", *options)
    assert evaluate.main([*runs.toy, f"model.name={run.path}/final", *options]) == 0
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert found == {
        name: value for name, value in run.metrics[-1].items() if name.startswith("eval/")
    }
    scores = torch.tensor(
        [s["reward"] for s in run.samples if (s["split"], s["step"]) == ("eval", 2)]
    ).view(5, 4)
    assert found["eval/reward_stderr"] == pytest.approx(scores.mean(1).std().item() / 5**0.5)
    assert found["eval/pass@1"] == pytest.approx((scores >= 1).float().mean().item())
    assert found["eval/pass@4"] == pytest.approx((scores >= 1).any(1).float().mean().item())


@pytest.mark.slow
def test_text_stays_text_in_the_terminal_and_the_report(runs, tmp_path):
    run = runs.train("data.template={prompt} </script><b> \x1b[2J")
    assert "\x1b" not in run.output
    assert printable("\x1b[2J") in run.output
    assert (
        report.main([str(run.path), str(runs.train().path), f"--output={tmp_path}/both.html"]) == 0
    )
    for page in (run.path / "report.html", tmp_path / "both.html"):
        assert "&lt;/script&gt;&lt;b&gt;" in page.read_text()
        assert "</script><b>" not in page.read_text()
