"""Top-p and top-k: what is sampled is what is trained, and evaluation has limits of its own."""

import json
import sys

import numpy
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlhf import evaluate
from rlhf.inference.sampling import MAX_REPLAYED_TOKENS, Truncation
from tests.helpers import launching, tiny
from tests.helpers.fake_engine import fake_package
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.running import Run, experience_of, record_gradients, relative_error


def stock_truncation(logits, top_p, top_k=None):
    """Return the logits (N, vocabulary) with -inf where transformers would not sample."""
    if top_k is not None:
        logits = TopKLogitsWarper(top_k)(None, logits)
    return TopPLogitsWarper(top_p)(None, logits)


@pytest.mark.parametrize(("top_p", "top_k"), [(0.9, None), (1.0, 3), (0.7, 5), (1e-6, None)])
def test_tokens_are_drawn_from_the_distribution_that_transformers_keeps(top_p, top_k):
    logits = 2 * torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    expected = stock_truncation(logits, top_p, top_k).softmax(-1)[0]
    uniforms = torch.linspace(0, 1 - 2**-24, 5000)
    logprobs = logits.log_softmax(-1).expand(len(uniforms), -1)
    tokens, chosen_logprobs, kept = Truncation(top_p, top_k).choose(logprobs, uniforms)
    assert set(kept[0].tolist()) - {-1} == set(expected.nonzero()[:, 0].tolist())
    torch.testing.assert_close(chosen_logprobs, expected.log()[tokens])
    shares = tokens.bincount(minlength=40) / len(uniforms)
    torch.testing.assert_close(shares, expected, atol=1e-3, rtol=0)


def test_only_a_replayed_set_is_bounded():
    flat = torch.zeros(1, 2001).log_softmax(-1)
    sizes = [
        int((Truncation(0.9, None, is_replayed).choose(flat, torch.zeros(1))[2] >= 0).sum())
        for is_replayed in (True, False)
    ]
    assert sizes == [MAX_REPLAYED_TOKENS, 1801]


def float64_scores(model, episode, temperature, kept=None):
    """Return each action's log-probability and entropy under top-p 0.9, and which were kept."""
    logits = model(torch.tensor([episode.tokens[:-1]])).logits[0, episode.start - 1 :] / temperature
    if kept is None:
        kept = stock_truncation(logits.detach(), 0.9).isfinite()
    logprobs = logits.masked_fill(~kept, -torch.inf).log_softmax(-1)
    actions = torch.tensor(episode.tokens[episode.start :])
    entropy = -(logprobs.exp() * logprobs.masked_fill(~kept, 0)).sum(-1)
    return logprobs.gather(-1, actions[:, None])[:, 0], entropy, kept


@pytest.mark.slow
def test_the_gradient_is_that_of_the_truncated_distribution_in_float64(runs):
    options = ["algorithm=grpo", "rollout.samples=3", "rollout.top_p=0.9", "eval.every=0"]
    options += ["rollout.temperature=0.7", "algorithm.entropy_coef=0.3", "optim.lr=0.01"]
    options += ["kl.coef=0.5", "kl.estimator=k2", "update.microbatch_tokens=40"]
    with runs.trainer(*options) as trainer:
        trainer.step()  # The policy then differs from the reference.
        policy = tiny.make_model().double()
        weights = dict(trainer.optimizer.tensors())
        policy.load_state_dict({k: weights[f"weight/policy.{k}"] for k in policy.state_dict()})
        trainer.begin("train")
        episodes = trainer.source.collect(trainer.state.position).samples
        episodes, batch = experience_of(trainer, episodes)
        gradients = record_gradients(trainer)
        trainer.step()
        metrics = trainer.state.unreported["metrics"]

    reference = tiny.make_model().double().requires_grad_(False)
    loss = 0
    kl = 0
    for episode, advantages in zip(episodes, batch.advantages, strict=True):
        logprobs, entropy, kept = float64_scores(policy, episode, 0.7)
        recorded = [set(numpy.frombuffer(ids, numpy.int32).tolist()) for ids in episode.kept_sets]
        assert recorded == [set(row.nonzero()[:, 0].tolist()) for row in kept]
        assert not kept.all()
        log_ratio = logprobs - float64_scores(reference, episode, 0.7, kept)[0]
        token_losses = -advantages[0] * logprobs - 0.3 * entropy + 0.5 * log_ratio**2 / 2
        loss += token_losses.mean() / len(episodes)
        kl += log_ratio.sum().item() / len(episodes)
    loss.backward()

    expected = {f"policy.{name}": weight.grad for name, weight in policy.named_parameters()}
    error = relative_error(gradients[0], expected)
    print(f"gradient error {error:.1e}, gap {metrics['policy/logprob_gap']:.1e}")
    assert error < 1e-4
    assert metrics["policy/logprob_gap"] < 1e-3
    assert metrics["kl/ref"] == pytest.approx(kl, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["family=lfm2"],
        ["family=mamba"],
        ["family=gemma2", "model.lora.rank=2", "rollout.top_k=4"],
        ["family=llama", "env.name=tests.rollout.test_multi_turn:Echo", "env.max_turn_tokens=3"],
    ],
    ids=" ".join,
)
def test_every_sampler_agrees_with_the_trainer(runs, options):
    model = tiny.save_model(runs.folder / "model", options[0].removeprefix("family="))
    settings = [f"model.name={model}", "rollout.max_new_tokens=24", "eval.every=0", *options[1:]]
    run = runs.train(*settings, "rollout.top_p=0.9")
    assert max(run.column("policy/logprob_gap")) < 1e-3
    assert abs(run.column("kl/ref")[0]) < 1e-4
    untruncated = runs.train(*settings, "~rollout.top_k", "run.steps=1")
    assert run.column("policy/entropy")[0] < untruncated.column("policy/entropy")[0] - 0.05


@pytest.mark.slow
def test_kept_sets_travel_between_ranks_that_share_a_pack(runs):
    options = ["rollout.top_p=0.9", "eval.every=0", "run.steps=1", "update.microbatch_tokens=24"]
    arguments, path = runs.arguments(*options, "parallel.context=2")
    launching.run_ranks(2, [*launching.TRAIN, *arguments])
    assert Run(path).results == [pytest.approx(runs.train(*options).results[0], abs=1e-4)]


def responses_of(samples):
    return [row | {"step": None, "scored_by": None} for row in samples]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "lfm2", "mamba"])
def test_evaluation_has_a_length_and_a_truncation_of_its_own(runs, family):
    model = tiny.save_model(runs.folder / "model", family)
    options = [f"model.name={model}", "run.steps=1", "eval.temperature=1"]
    run = runs.train(*options, "rollout.max_new_tokens=3", "eval.max_new_tokens=9", "eval.top_k=1")
    greedy = runs.train(*options, "run.steps=0", "rollout.max_new_tokens=9", "eval.temperature=0")
    assert responses_of(run.samples[:5]) == responses_of(greedy.samples)
    assert max(row["length"] for row in greedy.samples) == 9
    assert max(row["length"] for row in run.samples if row["split"] == "train") == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["rollout.top_p=90"], "at most 1"),
        (["rollout.top_p=0.9", "vllm.urls=http://127.0.0.1:1"], "not read from vLLM"),
        (["eval.max_new_tokens=128"], "Lower eval.max_new_tokens"),
    ],
)
def test_what_cannot_be_sampled_is_refused(runs, options, words):
    assert words in runs.refusal(*options)


def test_samples_carry_their_rows_columns_within_a_bound(runs):
    rows = [row | {"id": i, "notes": "x" * 5000} for i, row in enumerate(tiny.toy_rows())]
    run = runs.train(f"data.path={tiny.write_rows(runs.folder / 'rows.jsonl', rows)}")
    samples = [sample for sample in run.samples if sample["split"] == "train"]
    assert len(samples) == 10
    for sample in samples:
        assert rows[sample["columns"].pop("id")]["prompt"] == sample["prompt"]
        assert sample["columns"] == {"notes": "x" * 1000 + "…"}


@pytest.mark.slow
def test_evaluate_finds_its_model_on_a_server_and_saves_the_responses(runs, capsys):
    run = runs.train("optim.lr=0.03", "model.lora.rank=2")
    server = FakeVllm(tiny.save_model(runs.folder / "base"))
    output = runs.folder / "new/responses.jsonl"
    arguments = [f"run.dir={run.path}", f"vllm.urls={server.url}", "--output", str(output)]
    try:
        assert evaluate.main(arguments) == 2
        assert "does not serve the model" in capsys.readouterr().err
        server.answer("/v1/load_lora_adapter", {"lora_name": "it", "lora_path": run.path / "final"})
        assert evaluate.main([*arguments, "eval.top_p=0.8"]) == 0
    finally:
        server.stop()
    assert {(body["model"], body["top_p"]) for body in server.sampling_requests()} == {("it", 0.8)}
    assert not any("load" in route or "rpc" in route for route, _ in server.requests)
    saved = [json.loads(line) for line in output.read_text().splitlines()]
    assert responses_of(saved) == responses_of(run.samples[-5:])
    assert evaluate.main(arguments) == 2  # The file is never overwritten.


@pytest.mark.slow
def test_evaluate_samples_on_a_colocated_engine(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", fake_package())
    run = runs.train("optim.lr=0.03", "eval.max_new_tokens=4")
    output = runs.folder / "responses.jsonl"
    assert evaluate.main([f"run.dir={run.path}", "vllm.colocate=true", f"--output={output}"]) == 0
    saved = [json.loads(line) for line in output.read_text().splitlines()]
    assert saved == [row | {"step": 0} for row in run.samples[-5:]]
    assert sys.modules["vllm"].engines[0].sampled_tokens > 0
