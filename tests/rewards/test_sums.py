"""Weighted sums of rewards, and what is done to the sum before training."""

from statistics import fmean, stdev
from unittest.mock import Mock

import pytest

from tests.helpers import tiny


@pytest.mark.slow
def test_terms_are_weighted_and_each_is_logged(runs, tmp_path, function):
    sometimes = function(
        "def score(completions):\n    return [2 if 'a' in text else None for text in completions]"
    )
    terms = {
        "short": ["function=builtin:length", "kwargs.target=3", "weight=0.1"],
        "form": ["function=builtin:regex", "kwargs.pattern=b"],
        "mine": [sometimes.removeprefix("reward."), "weight=-1"],
        "watched": [f"model={tiny.save_classifier(tmp_path / 'rm')}", "weight=0"],
    }
    run = runs.train(
        *(
            f"reward.terms.{name}.{setting}"
            for name, settings in terms.items()
            for setting in settings
        )
    )
    for sample in run.samples:
        text = sample["response"]
        assert sample["reward"] == pytest.approx(
            -0.1 * abs(sample["length"] - 3) + ("b" in text) - 2 * ("a" in text)
        )
    assert {
        f"{part}/{name}" for part in ("reward", "eval") for name in ("short", "form", "watched")
    } < set(run.metrics[-1])
    assert set(run.column("reward/mine") + run.column("eval/mine")) == {2}


@pytest.mark.slow
def test_running_normalisation_and_clipping_change_what_is_trained_on_and_survive_a_resume(runs):
    options = ["reward.normalize=true", "reward.clip=0.8", "kl.coef=0", "eval.every=0"]
    seen = [sample["reward"] for sample in runs.train(*options, "run.steps=1", name="run").samples]
    with runs.trainer(*options, name="run") as trainer:
        updater = trainer.updater
        updater.update = Mock(wraps=updater.update)
        trainer.step()
    scores = [
        sample["reward"]
        for sample in trainer.state.unreported["samples"]
        if sample["split"] == "train"
    ]
    expected = [
        min(max((score - fmean(seen + scores)) / stdev(seen + scores), -0.8), 0.8)
        for score in scores
    ]
    batch = updater.update.call_args.args[0].batch.gather_padded()
    assert batch.rewards.sum(-1).tolist() == pytest.approx(expected, abs=1e-4)
    assert trainer.state.unreported["metrics"]["reward/mean"] == fmean(scores)
