"""Callbacks and parts of an algorithm can neither end a run in silence nor reconfigure it."""

import os
import random
import sys

import numpy as np
import pytest
import torch

import rlhf
from tests.helpers.running import Run

PARTS = """
import sys
from rlhf.algorithms import Advantage, Loss

class ExitingAdvantage(Advantage):
    def __call__(self, *args, **kwargs):
        sys.exit(0)

class ExitingLoss(Loss):
    def __call__(self, *args, **kwargs):
        sys.exit(0)
"""


@pytest.fixture
def fit(toy, tmp_path):
    def train(name, **arguments):
        overrides = {"run.dir": tmp_path / name, "eval.every": 0}
        rlhf.fit(toy[0].removeprefix("+recipe="), overrides, **arguments)
        return Run(tmp_path / name)

    return train


@pytest.mark.parametrize("leave", [lambda: sys.exit(0), lambda: os._exit(0)], ids=["sys", "os"])
def test_a_callback_that_exits_is_an_error_and_its_step_is_saved(fit, tmp_path, leave):
    with pytest.raises(rlhf.UserError, match="on_step tried to exit with 0"):
        fit("run", on_step=lambda metrics: leave())
    assert [path.name for path in Run(tmp_path / "run").checkpoints] == ["step-000001"]


@pytest.mark.slow
def test_a_callback_that_changes_the_process_has_no_effect_on_the_run(fit, tmp_path):
    def meddle(metrics):
        metrics.clear()
        os.chdir(tmp_path)
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)

    before = os.getcwd()
    fit("meddled", on_step=meddle).assert_identical(fit("plain"))
    assert os.getcwd() == before


@pytest.mark.parametrize(
    ("key", "name"), [("advantage", "ExitingAdvantage"), ("loss", "ExitingLoss")]
)
def test_a_part_of_the_algorithm_that_exits_is_an_error(runs, tmp_path, key, name):
    (tmp_path / "parts.py").write_text(PARTS)
    output = runs.refusal("algorithm=rloo", f"algorithm.{key}.name={tmp_path}/parts.py:{name}")
    assert "tried to exit with 0" in output
    assert "parts.py, line" in output


def test_fit_leaves_the_callers_generators_as_they_were(fit):
    def draws_after(work):
        random.seed(1)
        np.random.seed(2)
        torch.manual_seed(3)
        work()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws_after(lambda: fit("run")) == draws_after(lambda: None)
