"""Training from Python, as in a notebook. Importing it imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf import cli
from rlhf.config.keys import flatten
from rlhf.config.loader import compose_config
from rlhf.config.schema import Config
from rlhf.config.secrets import redact
from rlhf.errors import RunError
from rlhf.utils.plugins import provided
from rlhf.utils.process_state import preserved_generators

if TYPE_CHECKING:
    from rlhf.classic.networks import ChoicePolicy
    from rlhf.models.loading import Pretrained


@dataclass
class Result:
    """What `rlhf.fit` returns: the run's folder and metrics, and its model on request.

    Args:
        path: The run folder.
        metrics: The lines of the folder's metrics.jsonl, one dict for each logged step.

    Example:
        result = rlhf.fit("quickstart")
        print(result.metrics[-1]["eval/reward"])
        inputs = result.tokenizer("What is 2 + 3?", return_tensors="pt")
        output = result.model.generate(**inputs, max_new_tokens=8)
    """

    path: Path
    metrics: list[dict[str, Any]]
    _config: Config = field(repr=False)  # A notebook prints the result, and this may hold secrets.

    @cached_property
    def model(self) -> Any:
        """The model in the run's `final/`, on the CPU: a transformers model or a choice policy."""
        from transformers import AutoModelForSequenceClassification

        if self._config.model.kind == "choice":
            return load_choice_policy(self.path / "final", self._config.model.trust_remote_code)
        if self._config.stage == "reward_model":
            return self._final().load(AutoModelForSequenceClassification, "model").model
        final = self._final()
        return final.load(final.policy_class, "model").model

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer in the run's `final/`."""
        return self._final().tokenizer()

    def _final(self) -> "Pretrained":
        from rlhf.models.loading import Pretrained

        return Pretrained(str(self.path / "final"), "final", self._config.model.trust_remote_code)


def fit(
    recipe: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    reward: Callable[..., Any] | None = None,
    dataset: Any = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
) -> Result:
    """Train in this process, as `python -m rlhf.train +recipe=...` does.

    Args:
        recipe: A recipe's name, or the path of its YAML file.
        overrides: Options to change, as dotted keys such as `"optim.lr"` or as nested dicts.
        reward: A reward function in any supported form. It replaces the recipe's reward.
        dataset: A list of rows, a `datasets.Dataset`, or a mapping from split names to either. It
            replaces the recipe's data.
        on_step: A function that is called with each line of the metrics. What it returns is
            ignored.

    Returns:
        The run's folder and metrics, with the trained model and its tokenizer on request.

    Raises:
        UserError: The config, data, model or reward is at fault.
        RunError: The run could not go on for another reason.

    Example:
        def brevity(completions):
            return [-len(text) / 100 for text in completions]

        result = rlhf.fit("sentiment_ppo", {"run.steps": 2}, reward=brevity)
        print(result.path, result.metrics[-1]["eval/reward"])
    """
    values: dict[str, Any] = {"recipe": str(recipe)}
    objects = {}
    if reward is not None:
        objects["reward"] = reward
        values["reward.function"] = "python:reward"
    if dataset is not None:
        objects["dataset"] = dataset
        values["data.path"] = "python:dataset"
    for key, value in flatten(overrides or {}, keep_empty=True).items():
        values[key] = str(value) if isinstance(value, Path) else value

    try:
        config = compose_config(values)
        with provided(objects), preserved_generators():
            config = cli.run(partial(cli.train, on_step=on_step), config)
    except RunError as error:
        message = redact(str(error))
        if message == str(error):
            raise
        error.args = (message,)
        raise error from None  # Its cause would show the secret too.

    from rlhf.checkpoint.logs import read_log

    path = Path(config.run.dir or "")
    if config.run.dry:
        return Result(path, [], config)
    return Result(path, list(read_log(path / "metrics.jsonl")), config)


def load_choice_policy(folder: str | Path, trust_remote_code: bool = False) -> "ChoicePolicy":
    """Load the policy that a run with `model.kind=choice` trained.

    Args:
        folder: The run's `final/` folder.
        trust_remote_code: Whether the policy's encoder may run the Python code that it ships with.

    Returns:
        The policy, on the CPU. Its `probabilities(state, choices)` gives one for each choice.

    Example:
        policy = rlhf.load_choice_policy("runs/shopping/final")
        policy.probabilities("I need a red shirt.", ["buy the red shirt", "buy the blue hat"])
    """
    from rlhf.classic.storage import load_policy

    return load_policy(folder, trust_remote_code)
