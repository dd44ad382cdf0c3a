"""Load the callbacks that `run.callbacks` names, and give each the form that the loop calls."""

import inspect
from types import SimpleNamespace
from typing import Any

from transformers import TrainerCallback

from rlhf.config.schema import Config
from rlhf.errors import UserError
from rlhf.training.callbacks import Callback, FunctionCallback
from rlhf.training.trainer_callback import TrainerCallbackAdapter
from rlhf.usercode.failures import call_inline, describe_failure
from rlhf.utils.plugins import load_object


def build_callbacks(config: Config, is_main: bool) -> list[Callback]:
    """Return the run's callbacks. A class stands for an instance that is made without arguments."""
    callbacks: list[Callback] = []
    for reference in config.run.callbacks:
        name = f"The callback {reference}"
        callback = load_object(reference, "run.callbacks")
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
