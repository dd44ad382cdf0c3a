"""Read a run's metrics as they come, and say what is going wrong and which key to change.

Each check takes the history and the settings, and returns a message if it finds its fault.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean, variance
from typing import Any, NamedTuple

from rlhf.checkpoint.logs import last_step, read_log

Row = Mapping[str, Any]

WINDOW = 5  # steps

_CRITIC_PATIENCE = 30  # steps
_POLICY_PATIENCE = 20


class Change(NamedTuple):
    """A metric's mean over the first steps of a run, and over the latest ones."""

    before: float
    after: float


class MetricHistory:
    """Keeps the first and the latest few steps of RL, so its size does not grow with the run."""

    def __init__(self) -> None:
        self.first_steps: list[Row] = []
        self.recent_steps: deque[Row] = deque(maxlen=WINDOW)
        self.first_evaluation: Row | None = None
        self.best_explained_variance = -1.0

    def add(self, row: Row) -> None:
        """Take the next row of metrics.jsonl."""
        if self.first_evaluation is None and row.get("eval/reward") is not None:
            self.first_evaluation = row
        if not is_rl_step(row):
            return
        if len(self.first_steps) < WINDOW:
            self.first_steps.append(row)
        if self.recent_steps and row["step"] != self.latest["step"] + 1:
            self.recent_steps.clear()
        self.recent_steps.append(row)
        if explained := self.last("critic/explained_variance"):
            self.best_explained_variance = max(self.best_explained_variance, fmean(explained))

    @property
    def latest(self) -> Row:
        """The metrics of the latest step."""
        return self.recent_steps[-1]

    def first(self, name: str) -> list[float]:
        """Return a metric's values in those of the first steps that have it."""
        return [row[name] for row in self.first_steps if row.get(name) is not None]

    def last(self, name: str, steps: int = WINDOW) -> list[float]:
        """Return a metric's values in the latest steps, or nothing unless each of them has it."""
        rows = list(self.recent_steps)[-steps:]
        values = [row[name] for row in rows if row.get(name) is not None]
        return values if len(values) == steps else []

    def change(self, name: str) -> Change | None:
        """Return how a metric has changed, once the first and latest steps no longer overlap."""
        before = self.first(name)
        after = self.last(name)
        overlaps = self.recent_steps[0]["step"] <= self.first_steps[-1]["step"]
        if overlaps or not before or not after:
            return None
        return Change(fmean(before), fmean(after))


def is_rl_step(row: Row) -> bool:
    """Return whether a row is from a step of RL, not a supervised step or a lone evaluation."""
    return "kl/coef" in row


@dataclass(frozen=True)
class DiagnosisSettings:
    """What the checks need to know about a run, to tell a fault from its design."""

    is_choice_policy: bool
    uses_16_bits: bool
    uses_vllm: bool
    uses_gspo: bool
    kl_target: float | None
    max_new_tokens: int
    # This is false for plain continuations, which run to the length limit by design.
    expects_an_end: bool
    steps: int = _POLICY_PATIENCE
    # The first steps, in which a warm-up holds the policy back.
    idle_steps: int = 0
    has_auto_rate: bool = False
    has_kl_horizon: bool = False
    resets_reference: bool = False


class Diagnostician:
    """Runs every check after each step, and reports each fault once in a run."""

    def __init__(self, settings: DiagnosisSettings) -> None:
        self._settings = settings
        self._history = MetricHistory()
        self._reported: set[str] = set()

    def resume(self, folder: Path) -> None:
        """Recall a run's earlier steps and findings. Only the ends of its metrics are read."""
        self._reported = {row["name"] for row in read_log(folder / "diagnoses.jsonl")}
        metrics = folder / "metrics.jsonl"
        next_step = 0
        # By the end of these steps, a critic has either proved useful or been reported.
        for row in islice(read_log(metrics), _CRITIC_PATIENCE + 1):
            self._history.add(row)
            next_step = row["step"] + 1
        first_recent_step = last_step(metrics) - WINDOW + 1
        for row in read_log(metrics, from_step=max(next_step, first_recent_step)):
            self._history.add(row)

    def diagnose(self, row: Row) -> list[dict[str, Any]]:
        """Take a step's metrics, and return the new findings as rows of diagnoses.jsonl."""
        self._history.add(row)
        if not is_rl_step(row):
            return []
        findings = []
        for name, check in CHECKS.items():
            if name in self._reported:
                continue
            if message := check(self._history, self._settings):
                findings.append({"step": row["step"], "name": name, "message": message})
                self._reported.add(name)
        return findings


def _tokens_per_response(history: MetricHistory, settings: DiagnosisSettings) -> float:
    """Return the number of tokens that `kl/ref` is summed over."""
    if settings.is_choice_policy:
        return 1.0
    return history.latest.get("response/length") or 1.0


def _not_moving(history: MetricHistory, settings: DiagnosisSettings) -> str | None:
    step = history.latest["step"]
    # `auto` spreads its moves over the run, so a long one is judged later.
    patience = max(_POLICY_PATIENCE, settings.steps // 4 if settings.has_auto_rate else 0)
    if step != min(settings.idle_steps + patience, settings.steps) or settings.is_choice_policy:
        return None
    equal = history.last("reward/equal_fraction")
    has_signal = "teacher/kl" in history.latest or min(equal, default=1) < 0.95
    if not has_signal or step < settings.idle_steps + WINDOW or _reward_shift(history) > 3:
        return None

    kl = [] if settings.resets_reference else history.last("kl/ref")
    # A run without a reference measures some moves. They are scaled back to before any decay.
    peak = max(history.first("policy/lr") + history.last("policy/lr"), default=0.0)
    moves = [
        row["policy/move"] * max(peak / row["policy/lr"] if row["policy/lr"] else 1, 1) ** 2
        for row in history.recent_steps
        if "policy/move" in row
    ]
    if kl and max(map(abs, kl)) < min(0.05, (settings.kl_target or 1) / 4):
        evidence = f"it is {abs(fmean(kl)):.1g} nats a response from the reference"
    elif not kl and moves and max(moves) < 1e-4:
        evidence = f"an update moves it by {max(moves):.1g} nats a response"
    else:
        return None
    loosen = "Raise kl.target" if settings.kl_target else "Lower kl.coef"
    fix = loosen if settings.has_auto_rate else "Set optim.lr=auto"
    return (
        f"The policy has hardly moved in {step} steps, though it has a signal: {evidence}. {fix}, "
        f"or set optim.lr well above {peak:.1g}."
    )


def _got_worse(history: MetricHistory, settings: DiagnosisSettings) -> str | None:
    first, last = history.first_evaluation, history.latest
    reward = history.change("reward/mean")
    evidence = None
    if first is not None and last.get("eval/reward") is not None:
        noise = math.hypot(*(row.get("eval/reward_stderr") or math.inf for row in (first, last)))
        if last["eval/reward"] < first["eval/reward"] - 3 * noise:
            evidence = f"eval/reward from {first['eval/reward']:.3g} to {last['eval/reward']:.3g}"
    if evidence is None and reward is not None and _reward_shift(history) < -4:
        evidence = f"reward/mean from {reward.before:.3g} to {reward.after:.3g}"
    if evidence is None:
        return None
    if "teacher/kl" in last:
        fix = "The teacher may do worse on this reward: check teacher.name, or lower teacher.coef."
    elif settings.has_auto_rate:
        fix = (
            f"Set optim.lr below the {last['policy/lr']:.1g} that auto has chosen, or raise "
            "rollout.prompts or kl.coef."
        )
    else:
        fix = "Lower optim.lr, or set it to auto."
    return f"The policy has got worse than it began: {evidence}, which is beyond noise. {fix}"


def _reward_shift(history: MetricHistory) -> float:
    """Return the reward's change since the first steps, in standard errors."""
    reward = history.change("reward/mean")
    if reward is None:
        return 0.0
    # Steps differ by their prompts as well as by their samples, and their scatter shows both.
    # Five steps may agree by chance, so the samples' own spread bounds it from below.
    windows = (history.first("reward/mean"), history.last("reward/mean"))
    scatter = sum(variance(window) for window in windows if len(window) > 1)
    per_step = history.latest.get("rollout/responses", 0) / history.latest["step"]
    spread = history.change("reward/std") or (0.0, 0.0)
    least = sum(deviation**2 for deviation in spread) / max(per_step, 1)
    return (reward.after - reward.before) / math.sqrt(max(scatter, least, 1e-24) / WINDOW)


def _sampler_mismatch(history: MetricHistory, settings: DiagnosisSettings) -> str | None:
    gap = history.latest.get("policy/logprob_gap") or 0.0
    limit = 3.0 if settings.uses_16_bits or settings.uses_vllm else 0.01
    # With carry-over, the gap leaves out the tokens of older weights.
    is_of_fresh_tokens = "rollout/stale_fraction" in history.latest
    if (history.latest.get("rollout/staleness") and not is_of_fresh_tokens) or gap <= limit:
        return None
    if settings.uses_vllm:
        fix = "Start the servers unquantised, in the trainer's precision (vllm.urls)."
    else:
        fix = "To find the cause, set model.precision=fp32, and then RLHF_PLAIN_CUDA=1."
    return (
        f"The sampler and the trainer disagree by up to {gap:.2g} nats on a token, where rounding "
        f"explains {limit:g}. The gradient is then that of another policy. {fix}"
    )


def _kl_runaway(history: MetricHistory, settings: DiagnosisSettings) -> str | None:
    kl = history.last("kl/ref", 3)
    tokens = _tokens_per_response(history, settings)
    accuracy = history.first("reward/accuracy") and history.last("reward/accuracy", 3)
    if settings.kl_target:
        limit = 5 * settings.kl_target
        fix = "Leave kl.horizon at null" if settings.has_kl_horizon else "Raise rollout.prompts"
    elif accuracy and accuracy[-1] > 0.1 + history.first("reward/accuracy")[0]:
        return None  # Right answers may lie far from the reference.
    else:
        limit = 1.5 * tokens
        fix = "Raise kl.coef, set kl.target"
    if not kl or kl[-1] <= kl[0] or min(kl) <= limit:
        return None
    return (
        f"KL to the reference is running away: it is {kl[-1]:.1f} nats, or {kl[-1] / tokens:.1f} "
        f"a token, and still rising. {fix}, or lower optim.lr."
    )


def _kl_negative(history: MetricHistory, settings: DiagnosisSettings) -> str | None:
    kl = history.last("kl/ref")
    if not kl or max(kl) >= -0.02 * _tokens_per_response(history, settings):
        return None
    return (
        f"KL has been negative for {WINDOW} steps ({fmean(kl):.2f} nats), so the samples are not "
        "the policy's, and the penalty has become a bonus. Lower rollout.max_staleness or "
        "optim.lr, or set kl.estimator=k3."
    )


def _entropy_collapse(history: MetricHistory, settings: DiagnosisSettings) -> str | None:
    if "policy/std" in history.latest:  # a Gaussian's entropy has no zero to collapse to
        return None
    entropy = history.last("policy/entropy", 3)
    start = next((value for value in history.first("policy/entropy") if value), 0.0)
    if not entropy or max(entropy) >= 0.1 * start:
        return None
    return (
        f"Entropy has collapsed from {start:.2f} to {entropy[-1]:.3f} nats a token, so little is "
        "being explored. Unless the task is solved, raise algorithm.entropy_coef or kl.coef, or "
        "lower optim.lr."
    )


def _cut_off(history: MetricHistory, settings: DiagnosisSettings) -> str | None:
    finished = history.last("response/finished")
    if not settings.expects_an_end or not finished:
        return None
    is_improving = finished[-1] > finished[0] + 0.2
    if is_improving or max(finished) >= 0.5:
        return None
    return (
        f"{1 - fmean(finished):.0%} of the responses in the last {WINDOW} steps were cut off. "
        f"Raise rollout.max_new_tokens (now {settings.max_new_tokens}), or set "
        "reward.overlong_buffer."
    )


def _equal_rewards(history: MetricHistory, settings: DiagnosisSettings) -> str | None:
    equal = history.last("reward/equal_fraction")
    reward = history.change("reward/mean")
    has_learnt = reward is not None and reward.after > reward.before
    has_teacher = "teacher/kl" in history.latest
    if not equal or min(equal) < 0.95 or has_learnt or has_teacher:
        return None
    key = "algorithm.entropy_coef" if settings.is_choice_policy else "rollout.samples"
    return (
        f"For {WINDOW} steps, {fmean(equal):.0%} of the rewards equalled all that they are "
        "compared with, so there is no signal. Check the reward against samples.jsonl, give "
        f"partial credit, or raise {key}."
    )


def _useless_critic(history: MetricHistory, settings: DiagnosisSettings) -> str | None:
    explained = history.last("critic/explained_variance")
    rewards_vary = any(history.last("reward/std"))
    if not explained or not rewards_vary:
        return None
    if history.latest["step"] < _CRITIC_PATIENCE or history.best_explained_variance > 0.05:
        return None
    advice = "The mean stands in for it. critic.kind=separate or algorithm=rloo may do better."
    if history.last("critic/lr", 1):
        advice = "Change critic.lr (lower it if that is far below 0), or use critic.fit=ridge."
    return (
        f"The critic explains nothing: {fmean(explained):.2f} of the returns' variance, and never "
        f"above 0.05. {advice}"
    )


def _heavy_clipping(history: MetricHistory, settings: DiagnosisSettings) -> str | None:
    clipped = history.last("policy/clip_fraction", 3)
    # GSPO's range is so narrow that it clips whole responses by design.
    limit = 0.8 if settings.uses_gspo else 0.3
    if not clipped or fmean(clipped) <= limit:
        return None
    return (
        f"{fmean(clipped):.0%} of the tokens are clipped, so the policy moves too far within a "
        "step. Lower optim.lr or update.epochs, or set update.target_kl."
    )


def _reward_hacking(history: MetricHistory, settings: DiagnosisSettings) -> str | None:
    reward = history.change("reward/mean")
    spread = history.change("reward/std")
    if not reward or not spread or reward.after <= reward.before + spread.before / 2:
        return None
    first = history.first_evaluation
    last = history.latest
    if first is None or first is last or last.get("eval/reward") is None:
        return None

    has_accuracy = None not in (first.get("eval/accuracy"), last.get("eval/accuracy"))
    measure = "eval/accuracy" if has_accuracy else "eval/reward"
    has_improved = last[measure] > first[measure] + (last.get(f"{measure}_stderr") or 0)
    length = history.change("response/length")
    repetition = history.change("response/repetition")
    rise = f"The reward has risen ({reward.before:.2f} to {reward.after:.2f})"

    if has_improved:
        # The reward that is being gamed cannot vouch for itself, so only accuracy clears it.
        if has_accuracy or not repetition or repetition.after <= repetition.before + 0.4:
            return None
        return (
            f"{rise} with repetition ({repetition.before:.0%} to {repetition.after:.0%}), and no "
            "eval/accuracy vouches for it. Raise kl.coef, or mend the reward."
        )
    if repetition and repetition.after > repetition.before + 0.2:
        evidence = f"repetition ({repetition.before:.0%} to {repetition.after:.0%})"
        fix = "Raise kl.coef"
    elif length and length.after > 1.5 * length.before:
        evidence = f"length ({length.before:.0f} to {length.after:.0f})"
        fix = "Set reward.overlong_buffer, raise kl.coef"
    else:
        return None
    return (
        f"{rise} with {evidence}, while {measure} has not ({first[measure]:.2f} to "
        f"{last[measure]:.2f}). It is probably being gamed. {fix}, or mend the reward."
    )


CHECKS: dict[str, Callable[[MetricHistory, DiagnosisSettings], str | None]] = {
    "not_moving": _not_moving,
    "got_worse": _got_worse,
    "sampler_mismatch": _sampler_mismatch,
    "kl_runaway": _kl_runaway,
    "kl_negative": _kl_negative,
    "entropy_collapse": _entropy_collapse,
    "cut_off": _cut_off,
    "equal_rewards": _equal_rewards,
    "useless_critic": _useless_critic,
    "heavy_clipping": _heavy_clipping,
    "reward_hacking": _reward_hacking,
}
