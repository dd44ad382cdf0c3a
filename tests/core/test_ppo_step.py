"""Whole PPO steps against an obvious float64 loop over stock transformers, a token at a time."""

import copy
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

from rlhf.config.loader import load_config
from tests.helpers import slow_math, tiny
from tests.helpers.running import record_gradients, relative_error

TEMPERATURE, GAMMA, LAM, ENTROPY, VALUE_COEF, VALUE_CLIP, EPOCHS, NORM = (
    0.7,
    0.97,
    0.9,
    0.02,
    0.5,
    0.02,
    3,
    0.3,
)
RATES = {"policy": 4e-3, "critic": 1e-2}
OPTIONS = [
    f"rollout.temperature={TEMPERATURE}",
    f"algorithm.advantage.gamma={GAMMA}",
    f"algorithm.advantage.lam={LAM}",
    f"algorithm.entropy_coef={ENTROPY}",
    f"critic.coef={VALUE_COEF}",
    f"critic.clip={VALUE_CLIP}",
    f"critic.lr={RATES['critic']}",
    f"update.epochs={EPOCHS}",
    f"optim.lr={RATES['policy']}",
    f"optim.max_grad_norm={NORM}",
    "optim.eps=1e-3",  # or Adam would turn a gradient that is only rounding into a full step
    "optim.weight_decay=0.1",
    "algorithm.loss.clip_low=0.1",
    "algorithm.loss.clip_high=0.15",
    "algorithm.loss.dual_clip=1.2",
    "reward.unfinished_score=-1",
    "kl.coef=0.2",
    "kl.target=0.5",
    "kl.horizon=20",
    "rollout.samples=2",
    "update.microbatch_tokens=40",
]


class SlowPPO:
    def __init__(self, folder, kind, placement):
        self.policy = AutoModelForCausalLM.from_pretrained(folder).double()
        self.reference, self.trunk = copy.deepcopy(self.policy), copy.deepcopy(self.policy.model)
        self.head = torch.nn.Linear(32, 1).double()
        torch.nn.init.zeros_(self.head.weight), torch.nn.init.zeros_(self.head.bias)
        self.kind, self.placement, self.kl_coef = kind, placement, 0.2
        critic = (
            self.head
            if kind == "shared"
            else torch.nn.ModuleDict({"model": self.trunk, "value_head": self.head})
        )
        self.parts = {"policy": self.policy, "critic": critic}
        groups = [
            {"params": part.parameters(), "lr": RATES[role]} for role, part in self.parts.items()
        ]
        self.adam = torch.optim.AdamW(groups, eps=1e-3, weight_decay=0.1)

    def weights(self):
        return {
            f"{role}.{name}": w
            for role, part in self.parts.items()
            for name, w in part.named_parameters()
        }

    def score(self, model, episode):
        """Return each token's log-probability, the entropy there, and the value before it."""
        tokens = torch.tensor([episode.tokens])
        output = model(tokens, output_hidden_states=True)
        hidden = (
            output.hidden_states[-1].detach()
            if self.kind == "shared"
            else self.trunk(tokens).last_hidden_state
        )
        scores = []
        for t in range(episode.start, len(episode.tokens)):
            p = (output.logits[0, t - 1] / TEMPERATURE).softmax(0)
            scores.append(
                (p[episode.tokens[t]].log(), -(p * p.log()).sum(), self.head(hidden[0, t - 1])[0])
            )
        return scores

    def step(self, episodes):
        old = [
            [[x.item() for x in token] for token in self.score(self.policy, e)] for e in episodes
        ]
        ref = [[token[0].item() for token in self.score(self.reference, e)] for e in episodes]
        raw, kls = [], []
        for episode, olds, refs in zip(episodes, old, ref, strict=True):
            gaps = [o[0] - r for o, r in zip(olds, refs, strict=True)]
            rewards = [-self.kl_coef * gap * (self.placement == "reward") for gap in gaps]
            rewards[-1] += (
                tiny.varied([episode.tokens[episode.start :]])[0]
                if episode.tokens[-1] == tiny.EOS
                else -1
            )
            raw.append(slow_math.gae(rewards, [o[2] for o in olds], GAMMA, LAM))
            kls.append(sum(gaps))
        advantages, count = slow_math.whiten(raw), sum(map(len, raw))

        gradients, epochs = [], []
        for _ in range(EPOCHS):
            total, seen = 0, []
            for i, episode in enumerate(episodes):
                for t, (logprob, entropy, value) in enumerate(self.score(self.policy, episode)):
                    ratio, advantage, old_value = (
                        (logprob - old[i][t][0]).exp(),
                        advantages[i][t],
                        old[i][t][2],
                    )
                    policy = slow_math.clipped(ratio, advantage, 0.1, 0.15, 1.2)
                    critic = slow_math.value_loss(
                        value, old_value, raw[i][t] + old_value, VALUE_CLIP
                    )
                    kl = (
                        self.kl_coef
                        * slow_math.kl("k3", logprob - ref[i][t])
                        * (self.placement == "loss")
                    )
                    total += (policy + VALUE_COEF * critic - ENTROPY * entropy + kl) / count
                    unclipped = (value - raw[i][t] - old_value) ** 2 / 2
                    seen.append({
                        "policy/loss": policy,
                        "policy/entropy": entropy,
                        "policy/approx_kl": ratio - 1 - ratio.log(),
                        "policy/clip_fraction": ratio > 1.15 if advantage > 0 else ratio < 0.9,
                        "policy/dual_clip_fraction": (ratio > 1.2) & (advantage < 0),
                        "critic/loss": critic,
                        "critic/clip_fraction": critic > unclipped + 1e-12,
                    })  # fmt: skip
            self.adam.zero_grad()
            total.backward()
            gradients.append({name: weight.grad.clone() for name, weight in self.weights().items()})
            norms = {
                role: torch.nn.utils.clip_grad_norm_(part.parameters(), NORM)
                for role, part in self.parts.items()
            }
            self.adam.step()
            means = {name: fmean(token[name].item() for token in seen) for name in seen[0]}
            epochs.append(
                means | {f"{role}/grad_norm": norm.item() for role, norm in norms.items()}
            )

        metrics = {name: fmean(epoch[name] for epoch in epochs) for name in epochs[0]}
        metrics |= {"kl/ref": fmean(kls), "kl/coef": self.kl_coef}
        self.kl_coef *= 1 + min(max(fmean(kls) / 0.5 - 1, -0.2), 0.2) * len(episodes) / 20
        return gradients, metrics


@pytest.mark.parametrize(
    ("kind", "placement"), [("shared", "reward"), ("separate", "reward"), ("shared", "loss")]
)
def test_two_steps_give_the_gradients_weights_and_metrics_of_the_slow_loop(runs, kind, placement):
    model_folder = load_config(runs.toy).model.name
    estimator = "k1" if placement == "reward" else "k3"
    with runs.trainer(
        *OPTIONS, f"critic.kind={kind}", f"kl.placement={placement}", f"kl.estimator={estimator}"
    ) as ours:
        slow, recorded = SlowPPO(model_folder, kind, placement), record_gradients(ours)
        for _ in range(
            2
        ):  # in the second, the policy has left the reference and the values are not 0
            episodes = ours.source.collect(ours.state.position).episodes
            assert {episode.ending for episode in episodes} == {"eos", "length"}
            ours.step()
            gradients, metrics = slow.step(episodes)
            for found, expected in zip(recorded[-EPOCHS:], gradients, strict=True):
                assert relative_error(found, expected) < 1e-4
            found = ours.state.unreported["metrics"]
            assert {name: found[name] for name in metrics} == pytest.approx(
                metrics, rel=1e-4, abs=1e-5
            )
            assert all(metrics[name] > 0 for name in metrics if name.endswith("fraction"))
        weights = {
            k.removeprefix("weight/"): w
            for k, w in ours.optimizer.tensors()
            if k.startswith("weight/")
        }
        assert relative_error(weights, slow.weights()) < 1e-6
