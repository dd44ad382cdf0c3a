"""The Python API, the dry run, and the help."""

import datasets
import hydra
import pytest
import torch

import rlhf
from rlhf.config.loader import load_config
from rlhf.config.recipes import recipe_files
from rlhf.models.loading.pretrained import Pretrained
from tests.helpers import choosing, launching, tiny
from tests.helpers.running import Run


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
@pytest.mark.slow
def test_fit_takes_a_function_rows_and_a_callback_and_equals_the_command(runs, tmp_path, kind):
    seen = []
    result = rlhf.fit(
        runs.toy[0].removeprefix("+recipe="),
        {"run": {"dir": tmp_path / "fit"}, "model.lora.rank": 2},
        reward=lambda completion_ids: tiny.varied(completion_ids),
        dataset=kind(tiny.toy_rows()),
        on_step=seen.append,
    )
    assert seen == result.metrics
    Run(result.path).assert_identical(runs.train("model.lora.rank=2"))
    tokens = torch.tensor([result.tokenizer.encode("a b")])
    assert not result.model(tokens).logits.allclose(tiny.make_model()(tokens).logits)
    assert "passed to rlhf.fit" in runs.refusal(f"+recipe={result.path}/config.yaml")


def test_fit_raises_a_users_mistake_also_inside_a_hydra_application():
    with hydra.initialize(version_base=None), pytest.raises(rlhf.UserError, match=r"optim\.lr"):
        rlhf.fit("quickstart", {"optim.lrr": 1})


@pytest.mark.slow
def test_a_dry_run_loads_no_weights_writes_nothing_and_tries_the_reward(
    runs, monkeypatch, tmp_path
):
    monkeypatch.setattr(Pretrained, "load", None)
    run = runs.train("run.dry=true", "algorithm=grpo", "update.minibatches=2")
    for words in (
        "<bos> b c d b c a a",
        "5 prompts x 8 = 40 responses",
        "2 updates",
        "of 20 responses",
        "GB a rank",
    ):
        assert words in run.output
    assert not run.path.exists()
    (tmp_path / "short.py").write_text("def score(completions):\n    return []")
    assert "0 values for 1" in runs.refusal(
        "run.dry=true", f"reward.function={tmp_path}/short.py:score"
    )
    assert (
        "one update on 5 examples"
        in runs.train(tiny.stage_of(runs.toy, "dpo"), "run.dry=true").output
    )
    assert "5 environments x 12 steps" in runs.train(*choosing.CARTPOLE, "run.dry=true").output


@pytest.mark.slow
def test_the_help_lists_our_recipes_and_the_users_without_importing_torch(tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text("# My own.\ndefaults: [quickstart]\nrun: {steps: 3}\n")
    monkeypatch.setenv("RLHF_RECIPES", str(tmp_path))
    output = launching.run(["-X", "importtime", *launching.TRAIN, "--help"])
    assert all(f"\n  {name} " in output for name in recipe_files())
    assert "My own." in output
    assert " torch\n" not in output
    assert load_config(["+recipe=mine"]).run.steps == 3
