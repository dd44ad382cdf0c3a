"""Users' callbacks, which see each step before it is logged, and can add metrics or stop."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback

from rlhf.config.schema import Config
from rlhf.core.trainer_callback import TrainerCallbackAdapter
from rlhf.errors import UserError
from rlhf.models.attention import IMPLEMENTATION
from rlhf.models.multimodal import set_text_attention
from rlhf.models.precision import Precision
from rlhf.tracking.rows import unreserved_name
from rlhf.usercode.failures import call_inline, describe_failure

_ARGUMENTS = ("step", "metrics", "samples", "model", "tokenizer", "log")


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
        learning_rate=config.optim.lr,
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
