"""Whole runs with a local teacher: learning, evaluation, resuming and refusals."""

import json
import math
from pathlib import Path
from statistics import fmean

import pytest
import torch

from rlhf import evaluate
from rlhf.models.adapters.quantization import packed_layers
from tests.distillation import slow_distillation as slow
from tests.helpers import tiny
from tests.helpers.running import teacher_of

FORMS = ["teacher.form=sampled", "teacher.form=full"]
SHARE_OF_A = "reward.function=tests.helpers.tiny:share_of_a"


@pytest.fixture(scope="module")
def says_a(tmp_path_factory):
    """A teacher that has solved the toy task."""
    folder = tmp_path_factory.mktemp("says_a")
    model = tiny.make_model("gpt2", tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.fill_(1 / 32)
        model.lm_head.weight[tiny.make_tokenizer().convert_tokens_to_ids("a")] = 6.0
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return f"teacher.name={folder}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", [*FORMS, "teacher.form=full teacher.beta=0", "teacher.form=full teacher.beta=0.5"]
)
def test_each_form_learns_the_toy_task_without_a_reward(runs, distill, says_a, form):
    options = ["run.steps=10", "optim.lr=1e-2", "rollout.prompts=8", "rollout.max_new_tokens=3"]
    run = runs.train(
        *distill, says_a, *form.split(), *options, "eval.every=0", "checkpoint.every=0"
    )

    def share_of_a(step):
        return fmean(
            tiny.share_of_a([row["response"] for row in run.samples if row["step"] == step])
        )

    assert share_of_a(1) < 0.2
    assert share_of_a(10) > 0.7
    assert run.column("teacher/kl")[-1] < run.column("teacher/kl")[0] / 4
    assert not run.column("reward/mean")
    assert "no reward" not in run.output


@pytest.mark.slow
def test_a_reward_beside_distill_is_only_logged(runs, distill):
    without = runs.train(*distill)
    logged = runs.train(*distill, SHARE_OF_A)
    torch.testing.assert_close(logged.tensors(), without.tensors(), rtol=0, atol=0)
    assert len(logged.column("reward/mean")) == len(logged.column("eval/reward")) == 2
    assert "the reward is only logged" in logged.output
    assert "Warning" not in without.output


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_teacher_of_weight_zero_leaves_ppo_as_it_is(runs, teacher, form):
    guided = runs.train("eval.every=0", f"teacher.name={teacher}", form, "teacher.coef=0")
    torch.testing.assert_close(guided.tensors(), runs.train("eval.every=0").tensors())


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["rebel", "apo"])
def test_a_loss_over_whole_responses_follows_the_teacher_too(runs, says_a, algorithm):
    options = ["run.steps=8", "optim.lr=1e-2", "rollout.samples=4", "rollout.max_new_tokens=2"]
    run = runs.train(f"algorithm={algorithm}", says_a, *options, "eval.every=0", "kl.coef=0")
    assert run.column("teacher/kl")[-1] < 0.7 * run.column("teacher/kl")[0]


@pytest.mark.slow
def test_stale_samples_are_compared_by_the_policys_own_logprobs(runs, toy, distill):
    config = json.loads(Path(toy[0].partition("=")[2]).read_text())
    itself = f"teacher.name={config['model']['name']}"
    options = [*distill, itself, "rollout.max_staleness=1", "optim.weight_decay=50", "eval.every=0"]
    first, second = runs.train(*options).results
    # The second step's samples are the teacher's own, and weight decay has moved the policy since.
    assert second["rollout/staleness"] == 1
    assert first["teacher/kl"] == pytest.approx(0, abs=1e-6)
    assert abs(second["teacher/kl"]) > 1e-3


@pytest.mark.slow
def test_evaluation_measures_the_distance_and_the_nearest_checkpoint_is_best(
    runs, distill, teacher, capsys
):
    options = [*distill, "teacher.form=full", "eval.every=1", "run.steps=3"]
    with runs.trainer(*options, name="run") as trainer:
        trainer.run()
        metrics, episodes = trainer.evaluator.evaluate()
    models = slow.load(runs.folder / "run/final"), slow.load(teacher)
    distances = []
    for episode in episodes:
        gaps = [
            (slow.logprob(ours, token, None) - slow.logprob(theirs, token, None)).item()
            for token, ours, theirs, _ in slow.actions_of(episode, *models)
        ]
        distances.append(fmean(math.exp(-gap) - 1 + gap for gap in gaps))
    assert metrics["eval/teacher_kl"] == pytest.approx(fmean(distances), rel=1e-4)

    run = runs.train(*options, name="run")
    nearest = min(run.results[1:], key=lambda row: row["eval/teacher_kl"])
    assert trainer.state.best_step == nearest["step"]
    assert f"eval/teacher_kl {nearest['eval/teacher_kl']:.4g}" in run.output
    assert evaluate.main([f"run.dir={run.path}"]) == 0
    scored = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert scored["eval/teacher_kl"] == pytest.approx(fmean(distances), rel=1e-4)


@pytest.mark.slow
def test_the_whole_vocabulary_form_resumes_bit_identically(runs, distill):
    options = [*distill, "teacher.form=full", "teacher.beta=0.5", "update.minibatches=2"]
    runs.train(*options, "eval.every=1", "run.steps=1", name="run")
    resumed = runs.train(*options, "eval.every=1", name="run")
    resumed.assert_identical(runs.train(*options, "eval.every=1"))


@pytest.mark.slow
def test_a_resume_takes_a_moved_teacher_but_no_other_and_not_none(runs, teacher, says_a, tmp_path):
    runs.train(f"teacher.name={teacher}", "run.steps=1", "eval.every=0", name="run")
    for change in (says_a, "teacher.name=null"):
        assert "what teacher.name gives is not" in runs.refusal(change, name="run")
    (tmp_path / "moved").symlink_to(teacher)
    assert "Resuming" in runs.train(f"teacher.name={tmp_path / 'moved'}", name="run").output


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_quantised_teacher_is_held_in_4_bits_and_stays_near_the_whole_one(
    runs, distill, tmp_path, form
):
    pytest.importorskip("bitsandbytes")
    shape = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}
    folder = tiny.save_model(tmp_path / "wide", initializer_range=0.1, **shape)
    distances = []
    for quantization in ("null", "nf4"):
        options = [f"teacher.name={folder}", f"teacher.quantization={quantization}", form]
        with runs.trainer(*distill, *options) as trainer:
            distances.append(slow.first_step(trainer)[2]["teacher/kl"])
            assert bool(packed_layers(teacher_of(trainer).model)) == (quantization == "nf4")
    assert 0 < abs(distances[1] / distances[0] - 1) < 0.2


def test_another_vocabulary_is_refused_before_any_weights_load(runs, distill, tmp_path):
    swapped = tiny.make_tokenizer(list("bacdefghij"))
    folder = tiny.save_model(tmp_path / "other", tokenizer=swapped)
    (tmp_path / "other/model.safetensors").unlink()
    message = runs.refusal(*distill, f"teacher.name={folder}", name="run")
    assert "id 6 is 'b' to it, and 'a' to the policy" in message
    assert not (runs.folder / "run").exists()


def test_prompts_must_fit_the_teachers_context(runs, distill, tmp_path):
    folder = tiny.save_model(tmp_path / "short", max_position_embeddings=5)
    assert f"5-token context of {folder}" in runs.refusal(*distill, f"teacher.name={folder}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("teacher.name=null", "Set teacher.name"),
        ("algorithm=grpo", "No reward"),
        ("teacher.coef=0", "must be above 0"),
        ("teacher.beta=2", "at most 1"),
        ("kl.coef=0.1 kl.placement=reward", "would ignore a KL penalty"),
        ("teacher.quantization=nf4 parallel.mode=fsdp2", "cannot be sharded"),
        ("teacher.url=http://127.0.0.1:1 teacher.form=full", "which a server does not send"),
        ("teacher.url=http://127.0.0.1:1 rollout.temperature=0.7", "rollout.temperature=1"),
        ("teacher.url=http://127.0.0.1:1 rollout.top_p=0.9", "leave out rollout.top_p"),
    ],
)
def test_what_cannot_work_is_refused(runs, distill, options, message):
    assert message in runs.refusal(*distill, *options.split())
