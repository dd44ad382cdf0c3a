"""The algorithms in whole runs, and parts that users bring."""

import json
import math
import re
from statistics import fmean

import pytest

from rlhf.config.recipes import algorithm_files
from rlhf.core.optimal_values import VStarEstimator
from rlhf.core.rollout import collect
from tests.helpers import tiny
from tests.helpers.running import ROOT, critic_of, policy_of, reference_of

LEARN = [
    "reward.function=tests.helpers.tiny:share_of_a",
    "run.steps=14",
    "optim.lr=5e-3",
    "update.minibatches=2",
]
LEARN += ["rollout.max_new_tokens=4", "eval.every=0", "checkpoint.every=0"]
# The tests of distillation have a teacher for it.
FROM_REWARDS = [name for name in algorithm_files() if name != "distill"]
APO = ["algorithm=apo", "eval.every=0"]


def assert_learns(run):
    rewards = run.column("reward/mean")
    assert rewards[0] < 0.2
    assert fmean(rewards[-2:]) > 0.6, rewards


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FROM_REWARDS, "reinforce_pp with the group baseline"])
def test_every_algorithm_learns_to_say_a(runs, name):
    baseline = (
        ["algorithm.advantage.name=whitened_group", "rollout.samples=4"] if " " in name else []
    )
    alone = name in ("ppo", "reinforce_pp", "remax", "apo")
    sizes = ["rollout.prompts=32"] if alone else ["rollout.prompts=8", "rollout.samples=4"]
    # Once nearly every answer is right, DAPO finds no more groups whose scores differ.
    stop = ["run.steps=8"] if name == "dapo" else []
    assert_learns(runs.train(f"algorithm={name.split()[0]}", *LEARN, *sizes, *baseline, *stop))


@pytest.mark.slow
def test_the_manuals_new_loss_is_short_and_learns(runs, tmp_path, monkeypatch):
    section = (ROOT / "docs/algorithms.md").read_text().partition("## Your own")[2]
    code, algorithm = re.findall(r"```(?:python|yaml)\n(.*?)```", section, re.DOTALL)
    assert (code + algorithm).count("\n") < 30
    (tmp_path / "soft_clip.py").write_text(code)
    (tmp_path / "soft_clip.yaml").write_text(algorithm)
    monkeypatch.chdir(tmp_path)
    run = runs.train("algorithm=soft_clip.yaml", "rollout.prompts=4", *LEARN)
    assert_learns(run)
    assert "policy/gate" in run.metrics[-1]


@pytest.mark.slow
def test_a_users_advantage_is_used_with_its_options(runs, tmp_path):
    (tmp_path / "mine.py").write_text("""
from dataclasses import dataclass
from rlhf.algorithms import Advantage

@dataclass
class Constant(Advantage):
    value: float
    def __call__(self, batch):
        return self.value * batch.mask
""")
    run = runs.train(
        f"algorithm.advantage.name={tmp_path}/mine.py:Constant", "algorithm.advantage.value=0.25"
    )
    assert run.column("policy/loss") == pytest.approx([-0.25, -0.25])
    (tmp_path / "flat.py").write_text(
        (tmp_path / "mine.py").read_text().replace("batch.mask", "batch.scored")
    )
    assert "add [:, None]" in runs.refusal(
        f"algorithm.advantage.name={tmp_path}/flat.py:Constant", "algorithm.advantage.value=1"
    )


@pytest.mark.parametrize(
    ("options", "critic", "reference"),
    [
        ("algorithm=ppo critic.kind=separate", True, True),
        ("algorithm=ppo critic.kind=separate kl.coef=0", True, False),
        (
            "algorithm=grpo critic.kind=separate critic.name=./nowhere critic.warmup_steps=9",
            False,
            True,
        ),
        ("algorithm=dapo", False, False),
        ("algorithm=dapo kl.measure=true", False, True),
        ("algorithm=apo", False, True),
    ],
)
def test_only_the_models_that_are_needed_are_loaded(runs, options, critic, reference):
    with runs.trainer(*options.split()) as trainer:
        assert (critic_of(trainer) is not None) == critic
        assert (reference_of(trainer) is not None) == reference
        assert policy_of(trainer).value_head is None


def test_dapo_trains_on_full_groups_that_differ_and_reports_on_all(runs):
    options = [
        "algorithm=dapo",
        "reward.function=tests.helpers.tiny:share_of_a",
        "rollout.samples=2",
    ]
    with runs.trainer(*options) as trainer:
        rollout = trainer.source.collect(0)
        trainer.step()
    assert len(rollout.samples) == 10 < len(rollout.episodes)
    pairs = zip(rollout.samples[::2], rollout.samples[1::2], strict=True)
    assert all(a.group == b.group and a.reward != b.reward for a, b in pairs)
    assert trainer.state.unreported["metrics"]["reward/mean"] == fmean(
        episode.reward for episode in rollout.episodes
    )


def test_remaxs_baseline_is_the_greedy_score(runs):
    with runs.trainer("algorithm=remax") as trainer:
        rollout = trainer.source.collect(0)
        greedy = collect(
            trainer.generator, trainer.reward, rollout.groups, temperature=0.0
        ).episodes
    assert [episode.score.baseline for episode in rollout.samples] == [
        episode.reward for episode in greedy
    ]


@pytest.fixture
def estimated(monkeypatch):
    """The prompts that stage 1 samples."""
    sample, indices = VStarEstimator._sample, []
    monkeypatch.setattr(
        VStarEstimator, "_sample", lambda self, part: indices.extend(part) or sample(self, part)
    )
    return indices


@pytest.mark.slow
def test_stage_one_estimates_only_the_runs_prompts_and_is_cached_by_what_it_depends_on(
    runs, tmp_path, estimated
):
    first = runs.train(*APO)
    assert len(estimated) == 10
    runs.train(*APO).assert_identical(first)
    runs.train(*APO, "optim.lr=0.1", "algorithm.advantage.beta=2")
    assert len(estimated) == 10
    changes = [
        f"model.name={tiny.save_model(tmp_path / 'other', seed=1)}",
        "reward.function=tests.helpers.tiny:share_of_a",
    ]
    for change in (
        *changes,
        "data.template={prompt} a",
        "rollout.temperature=0.5",
        "reward.unfinished_score=0",
    ):
        estimated.clear()
        runs.train(*APO, change)
        assert len(estimated) == 10


@pytest.mark.slow
def test_stage_one_is_timed_once(runs):
    run = runs.train(*APO, "eval.every=1")
    assert [row["step"] for row in run.metrics if "perf/vstar_seconds" in row] == [1]


@pytest.mark.slow
def test_stage_one_resumes_from_a_cache_that_was_cut_off(runs, tmp_path, estimated):
    first = runs.train(*APO)
    cache = next(tmp_path.glob("cache/vstar/*"))
    cache.write_bytes(b"\n".join(cache.read_bytes().split(b"\n")[:8])[:-5])
    runs.train(*APO).assert_identical(first)
    assert len(estimated) == 10 + 4


def test_vstar_is_the_soft_maximum_and_unsolved_prompts_can_be_left_out(runs):
    with runs.trainer(*APO, "algorithm.advantage.filter_unsolved=true") as trainer:
        rollout = trainer.source.collect(0)
    (cache,) = runs.folder.glob("cache/vstar/*")
    entries = map(json.loads, cache.read_text().strip().splitlines())
    scores = {entry["index"]: entry["scores"] for entry in entries}
    assert rollout.position > len(rollout.groups) == 5
    for draw, episode in zip(rollout.groups, rollout.samples, strict=True):
        own = scores[draw.index]
        assert max(own) == 1
        assert episode.score.baseline == pytest.approx(
            0.5 * math.log(fmean(math.exp(score / 0.5) for score in own))
        )


def test_a_vstar_column_skips_stage_one(runs, tmp_path, estimated):
    rows = [row | {"vstar": 0.25} for row in tiny.toy_rows()]
    with runs.trainer(*APO, f"data.path={tiny.write_rows(tmp_path / 'v.jsonl', rows)}") as trainer:
        assert {episode.score.baseline for episode in trainer.source.collect(0).episodes} == {0.25}
    assert not estimated
    tiny.write_rows(tmp_path / "v.jsonl", [*rows, {"prompt": "a"}])
    assert "must be a number" in runs.refusal(*APO, f"data.path={tmp_path}/v.jsonl")
