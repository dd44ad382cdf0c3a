"""What researchers change: the batch's fields, stateful parts, token rewards, heads, references."""

from dataclasses import dataclass

import pytest
import torch

import rlhf
from rlhf.algorithms import Advantage, Clip, GroupRelative, TokenLoss
from tests.helpers.running import experience_of, record_gradients, relative_error

HERE = __name__
SEEN = []


@dataclass
class WithEntropy(Clip):
    needs_entropy = True

    def __call__(self, logprobs, batch):
        return TokenLoss(super().__call__(logprobs, batch).values - 0.3 * batch.entropy)


@dataclass
class UsesEntropyUnasked(Clip):
    form: int = 0

    def __call__(self, logprobs, batch):
        entropy = batch.entropy
        forms = [lambda: 0.3 * entropy, lambda: logprobs - entropy, lambda: entropy.mean()]
        return TokenLoss(forms[self.form]())


@dataclass
class Preparing(Clip):
    def prepare(self, logprobs, batch):
        return torch.full_like(logprobs, 7.0)

    def __call__(self, logprobs, batch):
        return TokenLoss(super().__call__(logprobs, batch).values, {"prepared": batch.prepared})


@dataclass
class Watching(Clip):
    def __call__(self, logprobs, batch):
        SEEN.append(batch)
        return super().__call__(logprobs, batch)


@dataclass
class Counting(Clip):
    def __post_init__(self):
        self.tokens = torch.zeros(())

    def __call__(self, logprobs, batch):
        self.tokens = self.tokens + batch.mask.sum()
        return TokenLoss(super().__call__(logprobs, batch).values * self.tokens.log())

    def state_dict(self):
        return {"tokens": self.tokens}

    def load_state_dict(self, state):
        self.tokens = state["tokens"]


class RunningBaseline(Advantage):
    reads = "totals"

    def __init__(self):
        self.mean = 0.0

    def __call__(self, batch):
        advantages = batch.rewards - self.mean
        self.mean += 0.5 * advantages.mean().item()
        return advantages

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class Forgetful(Advantage):
    def __call__(self, batch):
        return batch.rewards

    def state_dict(self):
        return {}


class Integrating(rlhf.KL):
    total = 0.0

    def adapt(self, experience):
        self.total += experience.metrics["kl/ref"] + 1
        self.coef = 0.01 * self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class TwoLayers(torch.nn.Sequential):
    def __init__(self, size):
        super().__init__(torch.nn.Linear(size, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))


def for_each_token(completion_ids):
    return [[token / 10 for token in ids] for ids in completion_ids]


def one_too_many(completion_ids):
    return [[0.0, *ids] for ids in completion_ids]


def test_a_loss_that_reads_the_entropy_has_the_gradient_of_the_entropy_bonus(runs):
    gradients = []
    for option in (f"algorithm.loss.name={HERE}:WithEntropy", "algorithm.entropy_coef=0.3", ""):
        with runs.trainer(*filter(None, [option]), "eval.every=0") as trainer:
            recorded = record_gradients(trainer)
            trainer.step()
        gradients.append(recorded[0])
    assert relative_error(gradients[0], gradients[1]) < 1e-6
    assert relative_error(gradients[0], gradients[2]) > 1e-2


@pytest.mark.parametrize("form", range(3))
def test_a_loss_that_reads_the_entropy_without_asking_is_refused(runs, form):
    options = [f"algorithm.loss.name={HERE}:UsesEntropyUnasked", f"algorithm.loss.form={form}"]
    assert "needs_entropy = True" in runs.refusal(*options, "eval.every=0")


def test_a_subclass_of_clip_has_its_own_prepare_called(runs):
    run = runs.train(f"algorithm.loss.name={HERE}:Preparing", "eval.every=0", "run.steps=1")
    assert run.column("policy/prepared") == [7]


def test_a_loss_sees_the_tokens_the_columns_and_the_step(runs):
    SEEN.clear()
    options = [f"algorithm.loss.name={HERE}:Watching", "update.minibatches=2", "eval.every=0"]
    with runs.trainer(*options) as trainer:
        trainer.run()
        decode = trainer.policy.tokenizer.decode
    seen = {
        (batch.step, prompt, decode(tokens[mask], skip_special_tokens=True))
        for batch in SEEN
        for prompt, tokens, mask in zip(
            batch.columns["prompt"], batch.tokens, batch.mask, strict=True
        )
    }
    logged = runs.train(*options).samples
    assert seen == {(row["step"], row["prompt"], row["response"]) for row in logged}


def test_a_subclass_does_not_inherit_what_its_parent_may_leave_unread():
    class Mine(GroupRelative):
        pass

    assert (GroupRelative.reads, Mine.reads) == ("totals", "everything")
    assert (Clip.is_proportional, Watching.is_proportional) == (True, False)


@pytest.mark.parametrize(
    "options",
    [
        [
            f"algorithm.loss.name={HERE}:Counting",
            f"algorithm.advantage.name={HERE}:RunningBaseline",
            f"kl.controller={HERE}:Integrating",
        ],
        [f"critic.head={HERE}:TwoLayers", "kl.reset_every=2", "kl.coef=0.5"],
        ["model.lora.rank=2", "kl.reset_every=2", "kl.coef=0.5", "optim.lr=0.03"],
    ],
    ids=["states", "head and reference", "adapter's reference"],
)
def test_a_resume_changes_nothing(runs, options):
    options = [*options, "eval.every=0"]
    whole = runs.train(*options, "run.steps=5")
    runs.train(*options, "run.steps=3", name="parts")
    runs.train(*options, "run.steps=5", name="parts").assert_identical(whole)
    if "kl.reset_every=2" in options:
        is_zero = [abs(kl) < 1e-5 for kl in whole.column("kl/ref")]
        assert is_zero == [True, False, True, False, True]
    else:
        assert whole.column("kl/coef")[1] == pytest.approx(0.01, abs=1e-6)


def test_an_own_head_is_trained(runs):
    with runs.trainer(f"critic.head={HERE}:TwoLayers", "eval.every=0") as trainer:
        recorded = record_gradients(trainer)
        trainer.step()
    assert recorded[0]["critic.head.0.weight"].abs().sum() > 0


def test_a_reward_for_each_token_stays_on_its_token(runs):
    options = ["reward.function=null", f"reward.terms.a.function={HERE}:for_each_token"]
    with runs.trainer(*options, "reward.terms.a.weight=2") as trainer:
        episodes, batch = experience_of(trainer)
    torch.testing.assert_close(batch.rewards, batch.tokens / 5, rtol=0, atol=1e-5)
    assert [each.reward for each in episodes] == pytest.approx(batch.rewards.sum(-1).tolist())


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (f"reward.function={HERE}:one_too_many", "one for each of its completion_ids"),
        (f"algorithm.advantage.name={HERE}:Forgetful", "both state_dict and load_state_dict"),
        (f"kl.controller={HERE}:TwoLayers", "subclass of rlhf.KL"),
        (f"critic.head={HERE}:Integrating", "subclass of torch.nn.Module"),
    ],
)
def test_a_mistake_is_named(runs, option, words):
    assert words in runs.refusal(option)
