"""Make the advantage, the loss, the KL penalty and the critic's head that a config names."""

import inspect
import math
import typing
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import wraps
from typing import Any

from torch import nn

from rlhf.algorithms import GAE, Advantage, Loss
from rlhf.algorithms.registry import ADVANTAGES, LOSSES
from rlhf.config.keys import flatten
from rlhf.config.schema import AlgorithmConfig, Config
from rlhf.core.collators import Sample
from rlhf.core.estimation import wants_own_targets
from rlhf.core.experience import check_advantage
from rlhf.core.kl import KL
from rlhf.core.policy import BasePolicy
from rlhf.core.updater import Updater, check_loss
from rlhf.errors import UserError, refuse_first, suggest
from rlhf.models.actor_critic import HeadClass, ValueHead
from rlhf.usercode.failures import call_inline
from rlhf.utils.plugins import load_object

_USERS_METHODS = ("__call__", "returns", "prepare", "adapt")
_CHOICE_LAM = 0.95  # An environment's episodes outlast a rollout, so it must lean on its critic.
_PLAIN = bool | int | float | str | None
_PARTS: dict[str, tuple[dict[str, Any], type]] = {
    "advantage": (ADVANTAGES, Advantage),
    "loss": (LOSSES, Loss),
}


@dataclass(frozen=True)
class Algorithm:
    """An algorithm's parts. `head` is None unless it trains a critic by gradient."""

    advantage: Advantage
    loss: Loss
    kl: KL
    head: HeadClass | None

    @property
    def needs_reference(self) -> bool:
        return self.loss.needs_reference or self.kl.needs_reference

    def updater(self, policy: BasePolicy[Sample], config: Config) -> Updater[Sample]:
        """Return the updater that the config describes."""
        return Updater(
            policy,
            self.loss,
            self.kl,
            epochs=config.update.epochs,
            minibatches=config.update.minibatches,
            target_kl=config.update.target_kl,
            max_skipped=config.update.max_skipped,
            algorithm=config.algorithm,
            critic=config.critic,
            optim=config.optim,
            steps=config.run.steps,
            seed=config.run.seed,
        )


def build_algorithm(config: Config) -> Algorithm:
    """Make the parts that the config names, and check that they fit each other and the run."""
    advantage = _build_part("advantage", config.algorithm.advantage)
    loss = _build_part("loss", config.algorithm.loss)
    kl_class = KL
    if config.kl.controller:
        kl_class = _guarded(_subclass(config.kl.controller, "kl.controller", KL), "kl.controller")
    kl = kl_class(**asdict(config.kl))
    is_ridge = advantage.needs_critic and config.critic.fit == "ridge"
    head: HeadClass | None = ValueHead if advantage.needs_critic and not is_ridge else None
    if head and config.critic.head:
        head = _subclass(config.critic.head, "critic.head", nn.Module)

    check_advantage(advantage, config.rollout.samples, config.reward)
    check_loss(loss, kl, config.algorithm)
    name = f"algorithm={config.algorithm.name}"
    critic = config.critic
    obstacles = _ridge_obstacles(config, advantage)
    refuse_first(
        [
            (
                loss.needs_groups and config.rollout.samples < 2,
                f"{name} compares the responses to one prompt, so it needs rollout.samples of 2 "
                "or more.",
            ),
            (
                loss.needs_groups and config.update.minibatches > config.rollout.prompts,
                f"{name} keeps each group in one minibatch, so update.minibatches must not pass "
                "rollout.prompts.",
            ),
            (
                is_ridge and bool(obstacles),
                f"critic.fit=ridge does not go with {' or '.join(obstacles)}. Set "
                "critic.fit=gradient.",
            ),
            (
                advantage.needs_critic and critic.kind == "shared" and critic.name is not None,
                "critic.name is the start of a separate critic. Set critic.kind=separate too.",
            ),
            (
                config.kl.reset_every is not None
                and not (loss.needs_reference or kl.needs_reference),
                "kl.reset_every replaces the reference, and this run has none. Set kl.coef.",
            ),
        ]
    )
    return Algorithm(advantage, loss, kl, head)


def settle_critic(config: Config, stored: dict[str, Any]) -> Config:
    """Choose `critic.fit` and GAE's lambda, where they are open. A `stored` run keeps its own."""
    settings, critic = config.algorithm.advantage, config.critic
    advantage = _build_part("advantage", settings)
    if isinstance(advantage, GAE) and "lam" not in settings:
        lam = _CHOICE_LAM if config.model.kind == "choice" else advantage.lam
        settings = settings | {"lam": flatten(stored).get("algorithm.advantage.lam", lam)}
    if advantage.needs_critic and critic.fit == "auto":
        critic = replace(critic, fit="gradient" if _ridge_obstacles(config, advantage) else "ridge")
        if (earlier := stored.get("critic")) and earlier.get("fit", "gradient") == "gradient":
            # A run that names no fit is older than the ridge, and its recipe may have had a rate.
            lr = earlier.get("lr") if critic.lr is None else critic.lr
            critic = replace(critic, fit="gradient", lr=lr)
    return replace(config, algorithm=replace(config.algorithm, advantage=settings), critic=critic)


def _ridge_obstacles(config: Config, advantage: Advantage) -> list[str]:
    obstacles = config.critic.gradient_keys
    if config.model.kind == "choice":
        obstacles.append("model.kind=choice")
    if wants_own_targets(advantage):
        obstacles.append("an advantage that sets the critic's targets")
    return obstacles


def _subclass(reference: str, key: str, base: type) -> Any:
    found = load_object(reference, key)
    if not (isinstance(found, type) and issubclass(found, base)):
        home = "rlhf.KL" if base is KL else "torch.nn.Module"
        raise UserError(f"{key}={reference} must be a subclass of {home}.")
    return found


def _guarded(part_class: Any, key: str) -> Any:
    """Return a user's class whose methods cannot exit or change the process's settings."""

    def guard(method: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(method)(lambda *arguments: call_inline(key, method, *arguments))

    methods = {
        name: getattr(part_class, name) for name in _USERS_METHODS if name in dir(part_class)
    }
    members = {
        name: guard(m) for name, m in methods.items() if not m.__module__.startswith("rlhf.")
    }
    if not members:
        return part_class
    declared = {name: getattr(part_class, name, None) for name in ("reads", "is_proportional")}
    return type(part_class.__name__, (part_class,), members | declared)


def with_default_options(algorithm: AlgorithmConfig) -> AlgorithmConfig:
    """Add the options that the advantage and the loss leave at their defaults.

    The saved config then holds every option, so a resume can tell when one has changed.
    """
    completed: dict[str, Any] = {}
    for kind in _PARTS:
        settings = getattr(algorithm, kind)
        parameters = inspect.signature(_find_class(kind, settings)).parameters
        defaults = {
            name: parameter.default
            for name, parameter in parameters.items()
            if name not in settings and _has_type(parameter.default, _PLAIN)
        }
        completed[kind] = settings | defaults
    return replace(algorithm, **completed)


def _build_part(kind: str, settings: dict[str, Any]) -> Any:
    """Make the advantage or the loss that `settings` names, with its other keys as arguments."""
    part_class = _find_class(kind, settings)
    options = {name: value for name, value in settings.items() if name != "name"}
    _check_options(f"algorithm.{kind}", settings["name"], part_class, options)
    try:
        return _guarded(part_class, f"algorithm.{kind}")(**options)
    except UserError as error:
        raise UserError(f"algorithm.{kind}: {error}") from error


def _find_class(kind: str, settings: dict[str, Any]) -> type:
    built_in, base = _PARTS[kind]
    key = f"algorithm.{kind}.name"
    name = str(settings.get("name"))
    if ":" in name:
        part_class = load_object(name, key)
    elif name in built_in:
        part_class = built_in[name]
    else:
        raise UserError(f"{key}={name} is neither FILE.py:CLASS nor one of: {', '.join(built_in)}.")
    is_subclass = isinstance(part_class, type) and issubclass(part_class, base)
    if not is_subclass or inspect.isabstract(part_class):
        raise UserError(
            f"{key}={name} must be a subclass of rlhf.algorithms.{base.__name__} with a __call__."
        )
    return part_class


def _check_options(key: str, name: str, part_class: type, options: dict[str, Any]) -> None:
    parameters = inspect.signature(part_class, eval_str=True).parameters
    for option, value in options.items():
        if option not in parameters:
            raise UserError(
                f"Unknown key {key}.{option}.{suggest(option, parameters)} "
                f"The options of {name}: {', '.join(parameters) or 'none'}."
            )
        annotation = parameters[option].annotation
        if not _has_type(value, annotation):
            type_name = getattr(annotation, "__name__", annotation)
            raise UserError(f"{key}.{option} must be of type {type_name}, not {value!r}.")
    for option, parameter in parameters.items():
        if parameter.default is parameter.empty and option not in options:
            raise UserError(f"{name} has no default for {option}. Set {key}.{option}.")


def _has_type(value: Any, annotation: Any) -> bool:
    """Check a value against a plain type or a union of them. Any other annotation passes."""
    types = set(typing.get_args(annotation) or [annotation])
    if not types <= set(typing.get_args(_PLAIN)):
        return True
    if isinstance(value, float) and not math.isfinite(value):
        return False
    return type(value) in types or (type(value) is int and float in types)
