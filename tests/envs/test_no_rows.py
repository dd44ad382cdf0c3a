"""An environment that draws its own tasks needs no data."""

import pytest

from rlhf import compare
from rlhf.envs import Feedback
from tests.helpers import tiny

HERE = "tests.envs.test_no_rows"


class Draws:
    def reset(self, row, seed):
        assert row == {}
        return " ".join(tiny.WORDS[int(digit)] for digit in str(seed))

    def step(self, reply):
        return Feedback(reward=len(reply), done=True)


class Keeps(Draws):
    def reset(self, row, seed):
        return None


@pytest.fixture
def runs(runs):
    model = runs.toy[0].removeprefix("+recipe=").replace("toy.yaml", "model")
    runs.toy = [f"model.name={model}", "hardware=cpu", "wandb.mode=disabled"]
    runs.toy += ["rollout.prompts=4", "rollout.samples=2", "rollout.max_new_tokens=3"]
    return runs


@pytest.mark.slow
def test_each_group_has_a_new_task_and_evaluation_keeps_its_own(runs, capsys):
    runs.train(f"env.name={HERE}:Draws", "run.steps=1", name="run")
    run = runs.train(f"env.name={HERE}:Draws", "run.steps=2", name="run")

    def prompts(split, *steps):
        return {
            row["prompt"] for row in run.samples if row["split"] == split and row["step"] in steps
        }

    assert len(prompts("train", 1, 2)) == 8
    assert len(prompts("eval", 0)) == 100
    assert prompts("eval", 0) == prompts("eval", 2)
    assert not prompts("eval", 0) & prompts("train", 1, 2)
    assert compare.main([str(run.path), "--json"]) == 0
    assert '"prompts": 100' in capsys.readouterr().out


@pytest.mark.slow
def test_a_dry_run_shows_the_environments_prompt(runs):
    output = runs.train(f"env.name={HERE}:Draws", "run.dry=true").output
    assert f"as the model sees it:\n\n<bos> {tiny.WORDS[0]}\n" in output


def test_what_needs_data_is_refused(runs):
    assert "return the prompt" in runs.refusal(f"env.name={HERE}:Keeps")
    assert "has no epochs" in runs.refusal(f"env.name={HERE}:Draws", "run.epochs=1")
    assert "No data" in runs.refusal("env.tools=[builtin:calculator]")
