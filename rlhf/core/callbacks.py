"""Users' callbacks, which see each step before it is logged, and can add metrics or stop."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import nn
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)

from rlhf.config.schema import Config
from rlhf.errors import StopTraining, UserError
from rlhf.models.layouts.attention import IMPLEMENTATION
from rlhf.models.precision import Precision
from rlhf.models.structure import set_text_attention
from rlhf.tracking.rows import unreserved_name
from rlhf.usercode.failures import call_inline, describe_failure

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

_ARGUMENTS = ("step", "metrics", "samples", "model", "tokenizer", "log")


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


@dataclass
class StepEvent:
    """What the callbacks are shown of one step.

    Attributes:
        metrics: The step's line of metrics.jsonl, which has not been written yet.
        samples: Its rows of samples.jsonl. Only rank 0 has them.
        logged: What the callbacks have added to the metrics.
    """

    step: int
    metrics: dict[str, Any]
    samples: list[dict[str, Any]]
    model: nn.Module
    tokenizer: PreTrainedTokenizerBase | None
    logged: dict[str, float] = field(default_factory=dict)

    def log(self, name: str, value: Any) -> None:
        """Add a number to the step's metrics, under a name that no built-in metric has."""
        try:
            self.logged[unreserved_name(str(name), self.metrics)] = float(value)
        except (TypeError, ValueError):
            raise UserError(
                f"A callback logged a {type(value).__name__} as {name}. Log a single number."
            ) from None


class Callback(Protocol):
    """Users' code in any of the forms that a callback may have."""

    def on_begin(self, event: StepEvent) -> None:
        """Training starts or resumes. The event has no metrics."""

    def on_step(self, event: StepEvent) -> None:
        """A step has ended, and has been evaluated if that was due."""

    def on_end(self, event: StepEvent) -> None:
        """The run has finished and is exported. The event has no metrics."""


class FunctionCallback:
    """A function that is called after each step, by keyword, with the arguments that it names.

    A function of one argument with any other name is given the metrics.
    """

    def __init__(self, function: Callable[..., object], name: str) -> None:
        self._function = function
        self._name = name
        parameters = inspect.signature(function).parameters.values()
        self._keywords = [p.name for p in parameters if p.name in _ARGUMENTS]
        if any(p.kind == p.VAR_KEYWORD for p in parameters):
            self._keywords = list(_ARGUMENTS)
        unknown = [
            p.name
            for p in parameters
            if p.name not in _ARGUMENTS and p.default is p.empty and p.kind != p.VAR_KEYWORD
        ]
        self._takes_metrics_alone = len(unknown) == 1 and not self._keywords
        if unknown and not self._takes_metrics_alone:
            raise UserError(
                f"{name} needs the argument {unknown[0]}. A callback can be given: "
                f"{', '.join(_ARGUMENTS)}."
            )

    def on_begin(self, event: StepEvent) -> None:
        pass

    def on_step(self, event: StepEvent) -> None:
        if self._takes_metrics_alone:
            call_inline(self._name, self._function, dict(event.metrics))
            return
        arguments = {name: getattr(event, name) for name in self._keywords}
        for name in arguments.keys() & {"metrics", "samples"}:
            arguments[name] = deepcopy(arguments[name])  # They have yet to be logged.
        call_inline(self._name, lambda: self._function(**arguments))

    def on_end(self, event: StepEvent) -> None:
        pass


def as_callbacks(named: Mapping[str, Any], config: Config, is_main: bool) -> list[Callback]:
    """Give each the form that the loop calls. A class is made an instance, without arguments."""
    callbacks: list[Callback] = []
    for reference, callback in named.items():
        name = f"The callback {reference}"
        if inspect.isclass(callback):
            callback = _instance_of(callback, name)
        if isinstance(callback, TrainerCallback):
            callbacks.append(TrainerCallbackAdapter(callback, _training_arguments(config), is_main))
        elif callable(callback) and not inspect.iscoroutinefunction(callback):
            callbacks.append(FunctionCallback(callback, name))
        else:
            raise UserError(
                f"{name} must be a function that is not async, or a transformers.TrainerCallback."
            )
    return callbacks


def _instance_of(callback_class: type, name: str) -> Any:
    try:
        return call_inline(name, callback_class)
    except Exception as error:
        raise UserError(f"{name}, made without arguments, {describe_failure(error)}.") from error


def _training_arguments(config: Config) -> SimpleNamespace:
    """Return the fields of `TrainingArguments` that have a meaning here."""
    return SimpleNamespace(
        output_dir=config.run.dir,
        max_steps=config.run.steps,
        learning_rate=None if config.optim.lr == "auto" else config.optim.lr,
        seed=config.run.seed,
        logging_steps=1,
        eval_steps=config.eval.every,
        save_steps=config.checkpoint.every,
    )


@dataclass
class CallbackRunner:
    """Shows the model in training to the callbacks, on this rank.

    Attributes:
        model: The model itself, and no copy. Under FSDP2 its weights are this rank's shards.
    """

    model: nn.Module
    tokenizer: PreTrainedTokenizerBase | None
    precision: Precision
    callbacks: list[Callback] = field(default_factory=list)

    def event(self, step: int, metrics: dict[str, Any], rows: list[dict[str, Any]]) -> StepEvent:
        """Return the event of a step. `rows` may hold traces beside its samples."""
        samples = [row for row in rows if row["split"] != "trace"]
        return StepEvent(step, metrics, samples, self.model, self.tokenizer)

    def call(self, method: str, event: StepEvent) -> None:
        """Call one of the methods of `Callback` on each callback, until one raises."""
        if not self.callbacks:
            return
        try:
            with torch.no_grad(), self.precision.autocast(), _stock_attention(self.model):
                for callback in self.callbacks:
                    getattr(callback, method)(event)
        finally:
            self.model.eval()  # A callback that ends in `model.train()` would turn dropout on.


@contextmanager
def _stock_attention(model: nn.Module) -> Iterator[None]:
    """Let the model be called as any other, since our attention needs a layout as an argument."""
    config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
    if config is None or config._attn_implementation != IMPLEMENTATION:
        yield
        return
    has_soft_cap = bool(getattr(config, "attn_logit_softcapping", None))
    set_text_attention(model, "sdpa" if model._supports_sdpa and not has_soft_cap else "eager")
    try:
        yield
    finally:
        set_text_attention(model, IMPLEMENTATION)
