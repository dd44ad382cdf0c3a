"""Run a `transformers.TrainerCallback`, as TRL's trainers take them, without a change to it."""

import logging
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from rlhf.errors import StopTraining
from rlhf.usercode.failures import call_inline

if TYPE_CHECKING:
    from rlhf.core.callbacks import StepEvent

logger = logging.getLogger(__name__)

_EVENTS = ("on_train_begin", "on_step_end", "on_log", "on_evaluate", "on_train_end")
# The logs also hold each of these metrics under the name that TRL gives it.
_TRL_NAMES = {
    "reward/mean": "reward",
    "reward/std": "reward_std",
    "reward/equal_fraction": "frac_reward_zero_std",
    "response/length": "completions/mean_length",
    "policy/entropy": "entropy",
    "policy/loss": "loss",
    "policy/grad_norm": "grad_norm",
    "policy/lr": "learning_rate",
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/lr": "learning_rate",
}


class TrainerCallbackAdapter:
    """Turns the loop's events into those of `transformers.Trainer`.

    Args:
        callback: The user's callback.
        args: What it is given in place of `TrainingArguments`.
        is_main: Whether this is rank 0.
    """

    def __init__(self, callback: TrainerCallback, args: SimpleNamespace, is_main: bool) -> None:
        self._callback = callback
        self._name = f"The callback {type(callback).__name__}"
        self._args = args
        self._control = TrainerControl()
        self._state = TrainerState(
            max_steps=args.max_steps, is_world_process_zero=is_main, is_local_process_zero=is_main
        )
        unused = [
            event
            for event, default in vars(TrainerCallback).items()
            if event.startswith("on_") and event not in _EVENTS
            if getattr(type(callback), event) is not default
        ]
        if unused:
            logger.warning(
                "%s defines %s, which is never called here. Only these are: %s.",
                self._name,
                " and ".join(unused),
                ", ".join(_EVENTS),
            )

    def on_begin(self, event: "StepEvent") -> None:
        self._fire("on_train_begin", event)

    def on_step(self, event: "StepEvent") -> None:
        metrics = {name: value for name, value in event.metrics.items() if value is not None}
        evaluation = {
            name.replace("/", "_"): value
            for name, value in metrics.items()
            if name.startswith("eval/")
        }
        if event.step > 0:  # Step 0 is only an evaluation.
            self._fire("on_step_end", event)
            aliases = {trl: metrics[ours] for ours, trl in _TRL_NAMES.items() if ours in metrics}
            logs = metrics | aliases | evaluation
            known_names = set(logs)
            self._state.log_history.append(dict(logs))
            self._fire("on_log", event, logs=logs)
            for name in sorted(logs.keys() - known_names):
                event.log(name, logs[name])
        if evaluation:
            self._fire("on_evaluate", event, metrics=evaluation)

        if self._control.should_save or self._control.should_evaluate:
            logger.warning(
                "%s asked to save or evaluate. Only checkpoint.every and eval.every decide that.",
                self._name,
            )
            self._control.should_save = False
            self._control.should_evaluate = False
        if self._control.should_training_stop:
            raise StopTraining(f"{self._name} asked for it.")

    def on_end(self, event: "StepEvent") -> None:
        self._fire("on_train_end", event)

    def _fire(self, name: str, event: "StepEvent", **extra: Any) -> None:
        self._state.global_step = event.step
        method = partial(getattr(self._callback, name), self._args, self._state, self._control)
        returned = call_inline(
            self._name, method, model=event.model, processing_class=event.tokenizer, **extra
        )
        self._control = returned or self._control
