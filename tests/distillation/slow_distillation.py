"""Distillation in float64, one token at a time, over stock transformers."""

from statistics import mean, stdev

import torch
from transformers import AutoModelForCausalLM

from tests.helpers.running import record_gradients, relative_error


def load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager"
    )


def divergence(policy, teacher, beta):
    """Both are probabilities."""

    def kl(first, second):
        return sum(p * torch.log(p / q) for p, q in zip(first, second, strict=True))

    if beta == 0:
        return kl(teacher, policy)
    if beta == 1:
        return kl(policy, teacher)
    mixture = beta * teacher + (1 - beta) * policy
    return beta * kl(teacher, mixture) + (1 - beta) * kl(policy, mixture)


def actions_of(episode, policy, teacher):
    """Yield each sampled token with both models' logits, and the ids that it was sampled among."""
    last_id = teacher.config.vocab_size - 1
    kept_sets = iter(episode.kept_sets)
    for position, token in enumerate(episode.tokens):
        if not episode.actions[position]:
            continue
        context = torch.tensor([episode.tokens[:position]])
        logits = policy(context).logits[0, -1]
        teacher_logits = teacher(context.clamp(max=last_id)).logits[0, -1].detach()
        kept = next(kept_sets, None)
        yield token, logits, teacher_logits, kept and memoryview(kept).cast("i").tolist()


def logprob(logits, token, kept):
    return logits[token] - logits[kept or slice(None)].logsumexp(0)


def expected_step(episodes, policy, teacher, config):
    """Return the loss of a first update, and the mean divergence. GRPO is the one other method."""
    settings = config.teacher
    temperature = config.rollout.temperature
    losses = []
    divergences = []
    for episode in episodes:
        advantage = 0.0
        if config.algorithm.name == "grpo":
            peers = [other.reward for other in episodes if other.group == episode.group]
            advantage = (episode.reward - mean(peers)) / (stdev(peers) + 1e-6)
        token_losses = []
        for token, logits, teacher_logits, kept in actions_of(episode, policy, teacher):
            ours = logprob(logits / temperature, token, kept)
            if settings.form == "full":
                size = min(len(logits), len(teacher_logits))
                both = [(row[:size] / temperature).softmax(0) for row in (logits, teacher_logits)]
                distance = divergence(*both, settings.beta)
                token_losses.append(settings.coef * distance - advantage * ours)
            else:
                distance = torch.tensor(20.0)  # for a token that the teacher lacks
                if token < len(teacher_logits):
                    distance = ours.detach() - logprob(teacher_logits / temperature, token, kept)
                token_losses.append((settings.coef * distance - advantage) * ours)
            divergences.append(distance.item())
        losses.append(token_losses)
    if config.algorithm.name == "grpo":
        return sum(sum(row) / len(row) for row in losses) / len(losses), mean(divergences)
    return sum(map(sum, losses)) / len(divergences), mean(divergences)


def first_step(trainer):
    """Take a step, and return its episodes, gradient and metrics."""
    source = trainer.source
    collect = source.collect
    rollouts = []
    source.collect = lambda position: rollouts.append(collect(position)) or rollouts[-1]
    recorded = record_gradients(trainer)
    trainer.step()
    return rollouts[0].samples, recorded[0], trainer.state.unreported["metrics"]


def assert_step_matches(trainer, config, teacher):
    """Check a trainer's first step against a stock teacher in float64, and return its episodes."""
    episodes, gradient, metrics = first_step(trainer)
    policy = load(config.model.name)
    loss, distance = expected_step(episodes, policy, teacher, config)
    loss.backward()
    expected = {f"policy.{name}": weight.grad for name, weight in policy.named_parameters()}
    assert relative_error(gradient, expected) < 1e-5
    assert abs(metrics["teacher/kl"] - distance) < 1e-5
    return episodes
