"""Training from Python, as in a notebook. Importing it imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf import cli
from rlhf.config.keys import flatten
from rlhf.config.loader import compose_config
from rlhf.config.schema import Config
from rlhf.utils.plugins import provided
from rlhf.utils.process_state import preserved_generators

if TYPE_CHECKING:
    from rlhf.classic.networks import ChoicePolicy


@dataclass
class Result:
    path: Path  # the run folder
    metrics: list[dict[str, Any]]  # the lines of its metrics.jsonl
    _config: Config

    @cached_property
    def model(self) -> Any:
        """The run's `final/`, loaded on the CPU: a transformers model, or a choice policy."""
        from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

        from rlhf.models.loading import Pretrained

        folder, trusts = self.path / "final", self._config.model.trust_remote_code
        if self._config.model.kind == "choice":
            return load_choice_policy(folder, trusts)
        kind = (
            AutoModelForSequenceClassification
            if self._config.stage == "reward_model"
            else AutoModelForCausalLM
        )
        return Pretrained(str(folder), "final", trusts).load(kind, "model")

    @cached_property
    def tokenizer(self) -> Any:
        from rlhf.models.loading import Pretrained

        return Pretrained(
            str(self.path / "final"), "final", self._config.model.trust_remote_code
        ).tokenizer()


def fit(
    recipe: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    reward: Callable[..., Any] | None = None,
    dataset: Any = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
) -> Result:
    """Train as `python -m rlhf.train +recipe=...` does. A mistake raises `rlhf.UserError`.

    `overrides` are dotted or nested keys. `reward` is a function in any supported form. `dataset` is a list of rows, a
    `datasets.Dataset`, or a mapping from split names to either. `on_step` is given each line of the metrics.
    """
    given = {"reward.function": ("reward", reward), "data.path": ("dataset", dataset)}
    objects = {name: value for name, value in given.values() if value is not None}
    keys = {key: f"python:{name}" for key, (name, _) in given.items() if name in objects}
    own = {
        key: str(value) if isinstance(value, Path) else value
        for key, value in flatten(overrides or {}).items()
    }
    config = compose_config({"recipe": str(recipe), **keys, **own})
    with provided(objects), preserved_generators():
        config = cli.run(lambda config, world: cli.train(config, world, on_step), config)
    from rlhf.checkpoint.run_folder import read_log

    path = Path(config.run.dir or "")
    return Result(path, [] if config.run.dry else list(read_log(path / "metrics.jsonl")), config)


def load_choice_policy(folder: str | Path, trust_remote_code: bool = False) -> "ChoicePolicy":
    """From a run's `final/`. Its `probabilities(state, choices)` gives one for each choice."""
    from rlhf.classic.storage import load_policy

    return load_policy(folder, trust_remote_code)
