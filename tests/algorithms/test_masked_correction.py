"""Masked importance sampling, against its formula and in whole runs."""

import pytest
import torch

from rlhf.algorithms.correction import masked_importance_weights
from rlhf.config.loader import load_config
from rlhf.core.objective import LossWeights
from rlhf.distributed.sharing import MetricAccumulator
from rlhf.distributed.world import World
from rlhf.models.layouts.microbatch import ModelOutputs
from tests.algorithms.test_properties import Case
from tests.core.test_algorithm_runs import LEARN, assert_learns
from tests.helpers import slow_math
from tests.helpers.rank_worker import roughen_sampler
from tests.helpers.running import Run, objective_of

LEVELS = ["token", "product", "geometric"]
BOUNDS = ["algorithm.correction_floor=0.8", "algorithm.correction_cap=2.0"]


@pytest.mark.parametrize("level", LEVELS)
def test_the_masked_loss_and_its_gradient_match_the_definition(toy, level):
    config = load_config([*toy, f"algorithm.correction=mask_{level}", *BOUNDS])
    objective = objective_of(config)
    for seed in range(4):
        case = Case(seed)
        count = sum(case.lengths)
        row_weights = LossWeights(torch.full((12,), 1 / count, dtype=torch.float64), count)
        outputs = ModelOutputs(case.logprobs, entropy=torch.zeros(case.mask.shape))
        metrics = MetricAccumulator()
        actual = objective(outputs, case.batch, row_weights, metrics)

        expected = 0
        dropped = 0
        for row in case.tokens():
            weights = slow_math.masked_weights(row, level, floor=0.8, cap=2.0)
            dropped += weights.count(0)
            for t, weight in zip(row, weights, strict=True):
                loss = slow_math.clipped((t.lp - t.old).exp(), t.advantage, 0.2, 0.2, 3.0)
                expected += weight * loss / count
        case.assert_loss(actual, expected)
        assert 0 < dropped < count
        logged = metrics.means(World("cpu"))["policy/masked_fraction"]
        assert logged == pytest.approx(dropped / count)


def test_a_product_that_overflows_is_dropped():
    ones = torch.ones(1, 500)
    weights = masked_importance_weights(-ones, -3 * ones, ones, "product", 0.0, 2.0)
    assert weights.tolist() == [[0] * 500]


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_stale_samples_are_dropped_and_the_rest_teach_the_task(runs, level):
    options = ["algorithm=grpo", "rollout.prompts=8", "rollout.samples=4", *LEARN, "run.steps=18"]
    masking = [f"algorithm.correction=mask_{level}", "algorithm.correction_cap=1.3"]
    run = runs.train(*options, *masking, "rollout.max_staleness=1")
    assert_learns(run)
    assert max(run.column("policy/masked_fraction")) > 0


@pytest.mark.slow
def test_a_resume_is_bit_identical_where_timing_decides_nothing(runs):
    def train(name, steps):
        options = ["algorithm.correction=mask_token", *BOUNDS, f"run.steps={steps}", "eval.every=0"]
        with runs.trainer(*options, name=name) as trainer:
            roughen_sampler(trainer)
            trainer.run()
        return Run(runs.folder / name)

    train("resumed", steps=1)
    resumed = train("resumed", steps=2)
    resumed.assert_identical(train("whole", steps=2))
    assert min(resumed.column("policy/masked_fraction")) > 0


def test_a_loss_that_corrects_itself_refuses_a_mask(runs):
    output = runs.refusal("algorithm=m2po", "algorithm.correction=mask_token")
    assert "allows for stale samples itself" in output
