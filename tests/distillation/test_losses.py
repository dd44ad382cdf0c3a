"""Both forms of distillation against float64, alone and beside everything that they can meet."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlhf.algorithms.distillation import generalized_jsd
from rlhf.config.loader import load_config
from rlhf.models.head import TeacherTargets, chunked_divergence
from tests.distillation import slow_distillation as slow
from tests.helpers import tiny
from tests.helpers.adapters import save_stock_adapter

FORMS = ["teacher.form=sampled", "teacher.form=full"]
WITH_REWARD = "algorithm=grpo reward.function=tests.helpers.tiny:varied kl.coef=0 teacher.coef=0.3"
CONVERSATION = "env.name=tests.helpers.rank_worker:Opening env.max_turn_tokens=2"


def check(runs, options, teacher):
    arguments, _ = runs.arguments(*options)
    with runs.trainer(*options) as trainer:
        return slow.assert_step_matches(trainer, load_config(arguments), teacher)


@pytest.mark.parametrize("beta", [0, 0.1, 0.5, 0.9, 1])
def test_the_divergence_and_its_gradient_match_the_definition(beta):
    generator = torch.Generator().manual_seed(0)
    logits, teacher = 4 * torch.randn(2, 3, 7, generator=generator, dtype=torch.float64)
    logits.requires_grad_()
    actual = generalized_jsd(logits.log_softmax(1), teacher.log_softmax(1), beta)
    pairs = zip(logits.softmax(1), teacher.softmax(1), strict=True)
    expected = torch.stack([slow.divergence(*pair, beta) for pair in pairs])
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)
    gradients = [torch.autograd.grad(values.sum(), logits)[0] for values in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        "teacher.form=sampled rollout.temperature=0.7",
        "teacher.form=full rollout.temperature=0.7 teacher.beta=0.3",
    ],
)
def test_a_step_matches_float64(runs, distill, teacher, options):
    check(runs, [*distill, *options.split()], slow.load(teacher))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options", [WITH_REWARD, "rollout.top_p=0.6", f"{CONVERSATION} rollout.max_new_tokens=16"]
)
def test_a_step_matches_float64_with_a_reward_top_p_or_turns(runs, distill, teacher, form, options):
    episodes = check(runs, [*distill, form, *options.split()], slow.load(teacher))
    if "env.name" in options:
        assert any(episode.length < episode.response_width for episode in episodes)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("padded", ["model", "teacher"])
def test_heads_may_be_padded_differently(runs, distill, teacher, tmp_path, form, padded):
    wide = tiny.save_model(tmp_path / "wide", vocab_size=tiny.VOCABULARY + 8, seed=5)
    stock = slow.load(wide if padded == "teacher" else teacher)
    episodes = check(runs, [*distill, form, f"{padded}.name={wide}"], stock)
    highest_id = max(max(episode.tokens[:-1]) for episode in episodes)
    assert (highest_id >= tiny.VOCABULARY) == (padded == "model")


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["gemma2", "bloom"])
def test_a_teacher_may_cap_its_logits_or_take_the_plain_path(runs, distill, tmp_path, form, family):
    folder = tiny.save_model(tmp_path / family, family)
    check(runs, [*distill, form, f"teacher.name={folder}"], slow.load(folder))


@pytest.mark.slow
def test_a_teacher_may_be_an_adapter(runs, distill, teacher, tmp_path):
    adapted = save_stock_adapter(slow.load(teacher), tmp_path / "lora", target_modules=["v_proj"])
    check(runs, [*distill, f"teacher.name={tmp_path / 'lora'}"], adapted)


@pytest.mark.slow
def test_a_teacher_may_be_a_checkpoint(runs, distill):
    run = runs.train("optim.lr=1e-2", "eval.every=0")
    options = [*distill, "teacher.form=full", f"teacher.name={run.checkpoints[-1]}"]
    check(runs, options, slow.load(run.path / "final"))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.size = max([self.size, *sizes])
        return result


def test_only_a_chunk_has_logits_and_none_are_kept_for_the_backward_pass():
    tokens, vocabulary, chunk = 64, 500, 8
    heads = [torch.nn.Linear(4, vocabulary), torch.nn.Linear(4, vocabulary).requires_grad_(False)]
    hidden = torch.randn(tokens, 4, requires_grad=True)
    teacher = TeacherTargets(torch.randn(tokens, 4), heads[1], beta=0.5)
    saved = []

    def save(tensor):
        saved.append(tensor.numel())
        return tensor

    with LargestTensor() as largest, torch.autograd.graph.saved_tensors_hooks(save, lambda t: t):
        chunked_divergence(heads[0], hidden, teacher, 1.0, chunk).sum().backward()
    assert largest.size == chunk * vocabulary
    assert sum(saved) < chunk * vocabulary
