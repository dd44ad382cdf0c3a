"""Ask a teacher what it thinks of the tokens that the policy has sampled.

In shapes, N counts the positions of this rank's responses, which are laid end to end.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlhf.algorithms import kl_estimate
from rlhf.algorithms.kl import log_ratio
from rlhf.config.schema import TeacherConfig
from rlhf.core.microbatches import MicrobatchRunner
from rlhf.core.ragged import RaggedBatch, end_to_end
from rlhf.data.episode import Episode
from rlhf.inference.vllm.teacher import ServedTeacher
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.masks import widened_mask
from rlhf.models.teacher import LocalTeacher
from rlhf.utils.devices import memory_advice

Teacher = LocalTeacher | ServedTeacher

# A policy can sample an id that is only padding, or that its teacher lacks.
_UNKNOWN_LOGPROB = -1e4


@dataclass(frozen=True)
class TeacherScorer:
    """Compares the policy with a teacher on sampled tokens. Every rank must call each method."""

    teacher: Teacher
    options: TeacherConfig
    policy: PolicyNetwork
    runner: MicrobatchRunner[Episode]

    @property
    def is_sampled(self) -> bool:
        """Whether it teaches through the advantages of sampled tokens, and not in the loss."""
        return self.options.form == "sampled"

    def add_to_advantages(
        self, episodes: list[Episode], batch: RaggedBatch
    ) -> tuple[RaggedBatch, float]:
        """Charge each token log(policy / teacher), and return the batch with the mean of that.

        The expected gradient is then that of KL(policy || teacher) at each state.
        """
        with self.runner.world.phase("teacher"):
            teacher_logprobs = self._teacher_logprobs(episodes)
        kl = log_ratio(batch["old_logprobs"], teacher_logprobs, batch["mask"])
        batch = batch.with_tokens(advantages=batch["advantages"] - self.options.coef * kl)
        return batch, batch.mean(kl).item()

    def measure(self, episodes: list[Episode]) -> None:
        """Note in each episode's extras how far the policy is from the teacher, in nats a token."""
        logprobs = self._ask_policy(episodes)
        # Both are 0 where there is no action. Unlike k1, k3 is never negative and is 0 only where
        # the two agree, so it ranks policies by greedy responses too.
        kl = kl_estimate(logprobs, self._teacher_logprobs(episodes), torch.tensor(True), "k3")
        rows = kl.split([episode.response_width for episode in episodes])
        for episode, row in zip(episodes, rows, strict=True):
            episode.score.extras["teacher_kl"] = row.sum().item() / episode.length

    def _teacher_logprobs(self, episodes: list[Episode]) -> Tensor:
        """Return the teacher's log-probabilities (N,), with 0 where there is no action."""
        ends = self.teacher.ends
        chosen = [
            token if is_action else -1
            for episode in episodes
            for token, is_action in zip(
                episode.tokens[episode.start :], episode.actions[episode.start :], strict=True
            )
        ]
        tokens = torch.tensor(chosen, dtype=torch.long)
        is_unknown = tokens >= self.teacher.num_ids
        if ends is None:
            return self._ask_teacher(episodes).masked_fill(is_unknown, _UNKNOWN_LOGPROB)

        # The teacher's chance of any end is shared among the policy's stops as the policy shares
        # its own. The log-ratio at a stop is then that of stopping at all.
        widened = [_keeping_every_end(episode, ends.stops, ends.either) for episode in episodes]
        logprobs = self._ask_teacher(widened)
        is_unknown |= torch.isin(tokens, torch.tensor(ends.either))  # an end that would not stop
        logprobs = logprobs.masked_fill(is_unknown, _UNKNOWN_LOGPROB)
        stops = torch.tensor(ends.stops)
        is_stop = torch.isin(tokens, stops)
        at_stops = _score_ends(self._ask_teacher, widened, ends.stops, ends.either).logsumexp(1)
        if len(stops) > 1:
            shares = _score_ends(self._ask_policy, episodes, ends.stops, ends.stops).log_softmax(1)
            at_stops += shares[tokens[is_stop, None] == stops]
        return logprobs.masked_scatter(is_stop, at_stops)

    def _ask_teacher(self, episodes: list[Episode]) -> Tensor:
        teacher = self.teacher
        if isinstance(teacher, ServedTeacher):
            return end_to_end(teacher.logprobs(episodes), torch.float32)
        with memory_advice("Lower update.microbatch_tokens."), teacher.on_device():
            return self.runner.score(teacher.score, episodes).logprobs

    def _ask_policy(self, episodes: list[Episode]) -> Tensor:
        with memory_advice("Lower update.microbatch_tokens."):
            return self.runner.score(self.policy, episodes).logprobs


def _score_ends(
    score: Callable[[list[Episode]], Tensor],
    episodes: list[Episode],
    stops: Sequence[int],
    candidates: Sequence[int],
) -> Tensor:
    """Return the log-probabilities (stops, candidates) of ending wherever the policy has stopped.

    The questions about one place differ only in their last token, so a pack computes them once.
    """
    questions = []
    is_kept = []
    for episode in episodes:
        positions = [t for t, is_action in enumerate(episode.actions) if is_action]
        for number, position in enumerate(positions):
            if episode.tokens[position] not in stops:
                continue
            context = episode.tokens[:position]
            if episode.sequence_positions:
                path = next(each for each in episode.sequence_positions[::-1] if position in each)
                context = [episode.tokens[t] for t in path[: path.index(position)]]
            actions = [False] * len(context) + [True]
            kept_sets = episode.kept_sets[number : number + 1]
            masks = {0: episode.masks[number]} if number in episode.masks else {}
            for token in candidates:
                question = Episode([*context, token], actions, [0.0], kept_sets=kept_sets)
                questions.append(replace(question, masks=masks))
                is_kept.append(not kept_sets or token in array("i", kept_sets[0]))
    logprobs = score(questions).masked_fill(~torch.tensor(is_kept, dtype=torch.bool), -torch.inf)
    return logprobs.view(-1, len(candidates))


def _keeping_every_end(episode: Episode, stops: tuple[int, ...], ends: tuple[int, ...]) -> Episode:
    """Wherever a kept set or a mask lets the policy stop, let the teacher stop in its own way."""
    kept_sets = []
    for kept_set in episode.kept_sets:
        kept = array("i", kept_set)
        if any(stop in kept for stop in stops):
            kept.extend([end for end in ends if end not in kept])
        kept_sets.append(kept.tobytes())
    masks = {key: widened_mask(mask, stops, ends) for key, mask in episode.masks.items()}
    return replace(episode, kept_sets=kept_sets, masks=masks)
