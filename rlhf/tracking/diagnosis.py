"""Read a run's metrics as they come, and say what is going wrong and which key to change."""

from collections import deque
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

from rlhf.config.schema import Config

Row = Mapping[str, Any]
_WINDOW = 5
_CRITIC_PATIENCE = 30  # steps


class Diagnostician:
    """Each finding is made once. It holds only the run's first and latest steps."""

    def __init__(self, config: Config, expects_an_end: bool) -> None:
        """Unless `expects_an_end`, responses are continuations, which run to the limit by design."""
        self._config, self._expects_an_end = config, expects_an_end
        self._first: list[Row] = []
        self._recent: deque[Row] = deque(maxlen=_WINDOW)
        self._evaluations: list[Row] = []  # the first and the latest
        self._best_explained = -1.0
        self._checks: dict[str, Callable[[], str | None]] = {
            "sampler_mismatch": self._sampler_mismatch,
            "kl_runaway": self._kl_runaway,
            "kl_negative": self._kl_negative,
            "entropy_collapse": self._entropy_collapse,
            "cut_off": self._cut_off,
            "equal_rewards": self._equal_rewards,
            "useless_critic": self._useless_critic,
            "heavy_clipping": self._heavy_clipping,
            "reward_hacking": self._reward_hacking,
        }

    def see(self, row: Row) -> list[dict[str, Any]]:
        """The findings that this step adds, as lines of diagnoses.jsonl."""
        if row.get("eval/reward") is not None:
            self._evaluations = [*self._evaluations[:1], row]
        if "kl/coef" not in row:  # an evaluation alone, or a supervised step
            return []
        self._first += [row] * (len(self._first) < _WINDOW)
        self._recent.append(row)
        found = {name: message for name, check in self._checks.items() if (message := check())}
        self._checks = {name: check for name, check in self._checks.items() if name not in found}
        return [
            {"step": row["step"], "name": name, "message": message}
            for name, message in found.items()
        ]

    def _last(self, name: str, steps: int = _WINDOW) -> list[float]:
        """Empty unless each of the last `steps` has it."""
        values = [row[name] for row in list(self._recent)[-steps:] if row.get(name) is not None]
        return values if len(values) == steps else []

    def _change(self, name: str) -> tuple[float, float] | None:
        """The means of the first and the last steps, once those are different steps."""
        before, after = (
            [row[name] for row in self._first if row.get(name) is not None],
            self._last(name),
        )
        is_apart = self._recent[0]["step"] > self._first[-1]["step"]
        return (fmean(before), fmean(after)) if before and after and is_apart else None

    def _tokens(self) -> float:
        """What `kl/ref` is summed over."""
        return (
            1.0
            if self._config.model.kind == "choice"
            else fmean(self._last("response/length", 1) or [1.0])
        )

    def _sampler_mismatch(self) -> str | None:
        row, config = self._recent[-1], self._config
        limit = 3.0 if config.model.precision == "bf16" or config.vllm.urls else 0.01
        if row.get("rollout/staleness") or (row.get("policy/logprob_gap") or 0) <= limit:
            return None
        fix = "Start the servers unquantised, in the trainer's precision (vllm.urls)."
        if not config.vllm.urls:
            fix = "Set model.precision=fp32, rollout.compile=false and model.attention=sdpa to find the cause."
        return (
            f"The sampler and the trainer disagree by up to {row['policy/logprob_gap']:.2g} nats on a token, where "
            f"rounding explains {limit:g}. The gradient is then that of another policy. {fix}"
        )

    def _kl_runaway(self) -> str | None:
        kl, target = self._last("kl/ref", 3), self._config.kl.target
        if not kl or kl[-1] <= kl[0] or min(kl) <= (5 * target if target else 1.5 * self._tokens()):
            return None
        fix = (
            "Lower kl.horizon so that it reacts sooner"
            if target
            else "Raise kl.coef, set kl.target"
        )
        return (
            f"KL to the reference is running away: it is {kl[-1]:.1f} nats, or {kl[-1] / self._tokens():.1f} a token, "
            f"and still rising. {fix}, or lower optim.lr."
        )

    def _kl_negative(self) -> str | None:
        kl = self._last("kl/ref")
        if not kl or max(kl) >= -0.02 * self._tokens():
            return None
        return (
            f"KL has been negative for {_WINDOW} steps ({fmean(kl):.2f} nats), so the samples are not the policy's, "
            "and the penalty has become a bonus. Lower rollout.max_staleness or optim.lr, or set kl.estimator=k3."
        )

    def _entropy_collapse(self) -> str | None:
        entropy = self._last("policy/entropy", 3)
        start = next(
            (row["policy/entropy"] for row in self._first if row.get("policy/entropy")), 0.0
        )
        if not entropy or max(entropy) >= 0.1 * start:
            return None
        return (
            f"Entropy has collapsed from {start:.2f} to {entropy[-1]:.3f} nats a token, so little is being explored. "
            "Unless the task is solved, raise algorithm.entropy_coef or kl.coef, or lower optim.lr."
        )

    def _cut_off(self) -> str | None:
        finished = self._last("response/finished")
        if (
            not (self._expects_an_end and finished)
            or max(finished) >= 0.5
            or finished[-1] > finished[0] + 0.2
        ):
            return None
        return (
            f"{1 - fmean(finished):.0%} of the responses in the last {_WINDOW} steps were cut off. Raise "
            f"rollout.max_new_tokens (now {self._config.rollout.max_new_tokens}), or set reward.overlong_buffer."
        )

    def _equal_rewards(self) -> str | None:
        flat, change = self._last("reward/equal_fraction"), self._change("reward/mean")
        more = (
            "algorithm.entropy_coef" if self._config.model.kind == "choice" else "rollout.samples"
        )
        has_learnt = change is not None and change[1] > change[0]
        if not flat or min(flat) < 0.95 or has_learnt:
            return None
        return (
            f"For {_WINDOW} steps, {fmean(flat):.0%} of the rewards equalled all that they are compared with, so there "
            f"is no signal. Check the reward against samples.jsonl, give partial credit, or raise {more}."
        )

    def _useless_critic(self) -> str | None:
        explained, spread = self._last("critic/explained_variance"), self._last("reward/std")
        self._best_explained = max(self._best_explained, fmean(explained or [-1.0]))
        if (
            not (explained and any(spread))
            or self._recent[-1]["step"] < _CRITIC_PATIENCE
            or self._best_explained > 0.05
        ):
            return None
        return (
            f"The critic explains nothing: {fmean(explained):.2f} of the returns' variance, and never above 0.05. "
            "Change critic.lr (lower it if that is far below 0), or set critic.train_trunk=true."
        )

    def _heavy_clipping(self) -> str | None:
        clipped = self._last("policy/clip_fraction", 3)
        # GSPO's range is so narrow that it clips whole responses by design.
        if not clipped or fmean(clipped) <= (
            0.8 if self._config.algorithm.loss.get("name") == "gspo" else 0.3
        ):
            return None
        return (
            f"{fmean(clipped):.0%} of the tokens are clipped, so the policy moves too far within a step. "
            "Lower optim.lr or update.epochs, or set update.target_kl."
        )

    def _reward_hacking(self) -> str | None:
        reward, spread = self._change("reward/mean"), self._change("reward/std")
        if (
            not (reward and spread)
            or reward[1] <= reward[0] + spread[0] / 2
            or self._evaluations[1:] != [self._recent[-1]]
        ):
            return None
        first, last = self._evaluations
        measure = next(
            name
            for name in ("eval/accuracy", "eval/reward")
            if None not in (first.get(name), last.get(name))
        )
        length, repetition = self._change("response/length"), self._change("response/repetition")
        if last[measure] > first[measure] + (last.get(f"{measure}_stderr") or 0):
            # The reward that is being gamed is no witness for itself.
            if measure == "eval/reward" and repetition and repetition[1] > repetition[0] + 0.4:
                return (
                    f"The reward has risen ({reward[0]:.2f} to {reward[1]:.2f}) with repetition ({repetition[0]:.0%} "
                    f"to {repetition[1]:.0%}), and no eval/accuracy vouches for it. Raise kl.coef, or mend the reward."
                )
            return None
        if repetition and repetition[1] > repetition[0] + 0.2:
            evidence, fix = (
                f"repetition ({repetition[0]:.0%} to {repetition[1]:.0%})",
                "Raise kl.coef",
            )
        elif length and length[1] > 1.5 * length[0]:
            evidence, fix = (
                f"length ({length[0]:.0f} to {length[1]:.0f})",
                "Set reward.overlong_buffer, raise kl.coef",
            )
        else:
            return None
        return (
            f"The reward has risen ({reward[0]:.2f} to {reward[1]:.2f}) with {evidence}, while {measure} has not "
            f"({first[measure]:.2f} to {last[measure]:.2f}). It is probably being gamed. {fix}, or mend the reward."
        )
