"""Training from Python, as in a notebook. Importing it imports no torch."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from rlhf import cli
from rlhf.config.keys import flatten
from rlhf.config.loader import compose_config
from rlhf.config.schema import Config
from rlhf.config.secrets import redact
from rlhf.errors import RunError, UserError
from rlhf.run.given import Given
from rlhf.utils.process_state import preserved_generators

if TYPE_CHECKING:
    from rlhf.classic.networks import ChoicePolicy
    from rlhf.distributed.world import World
    from rlhf.models.loading.pretrained import Pretrained


@dataclass
class Result:
    """What `rlhf.fit` returns: the run's folder and metrics, and its model on request.

    Args:
        path: The run folder.
        metrics: The lines of the folder's metrics.jsonl, one dict for each logged step.

    Example:
        ```python
        result = rlhf.fit("quickstart")
        print(result.metrics[-1]["eval/reward"])
        inputs = result.tokenizer("What is 2 + 3?", return_tensors="pt")
        output = result.model.generate(**inputs, max_new_tokens=8)
        ```
    """

    path: Path
    metrics: list[dict[str, Any]]
    _config: Config = field(repr=False)  # A notebook prints the result, and this may hold secrets.

    @cached_property
    def model(self) -> Any:
        """The model in the run's `final/`, on the CPU: a transformers model or a choice policy."""
        if self._config.model.kind == "choice":
            return load_choice_policy(self.path / "final", self._config.model.trust_remote_code)
        final = self._final()
        if self._config.stage == "reward_model":
            return final.load(final.classifier_class, "model").model
        return final.load(final.policy_class, "model").model

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer in the run's `final/`."""
        return self._final().tokenizer()

    def _final(self) -> "Pretrained":
        from rlhf.models.loading.pretrained import Pretrained

        return Pretrained(str(self.path / "final"), "final", self._config.model.trust_remote_code)


def fit(
    recipe: str | Path | Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    peft_config: Any = None,
    reward: Any = None,
    dataset: Any = None,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    env: type | str | None = None,
    environment_factory: Any = None,
    agent: Callable[..., Any] | str | None = None,
    callbacks: Sequence[Any] | None = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
) -> Result:
    """Train in this process, as `rlhf train +recipe=...` does.

    Each keyword argument but the last two replaces that part of the recipe. Training works on a
    copy of the model, so the objects that you pass stay as they are.

    Args:
        recipe: A recipe's name, the path of its YAML file, or its content as a mapping. With
            None, every option starts from its default.
        overrides: Options to change, as dotted keys such as `"optim.lr"` or as nested dicts.
        model: A hub id, a folder, a checkpoint, or a loaded model of transformers or peft. A
            loaded model that differs from its files is saved as `base/` in the run folder.
        tokenizer: A loaded tokenizer, or the name of one. None means the model's own.
        peft_config: A `peft.LoraConfig`, to train an adapter in place of the model's weights.
        reward: A reward function in any supported form, or the name of a function, a reward
            model or a server. A list of them, or a mapping from names to them, is summed. Write
            a term as `(reward, weight)` to give it a weight other than 1.
        dataset: A list of rows, a `datasets.Dataset`, a DataFrame, a stream of rows, a mapping
            from split names to any of these, or a name as in `data.path`.
        tools: Functions that the policy may call.
        env: The class of an environment that the policy talks to.
        environment_factory: A class whose methods are tools, or a mapping of them, as in TRL.
        agent: A function that plays an episode by calling the policy at `base_url` with
            `api_key`, as in `agent.function`.
        callbacks: Functions that are called after each step with those of `step`, `metrics`,
            `samples`, `model`, `tokenizer` and `log` that they name. One may raise
            `rlhf.StopTraining`. A `transformers.TrainerCallback` works too.
        on_step: A function that is called with each line of the metrics, once it is written.
            What it returns is ignored.

    Returns:
        The run's folder and metrics, with the trained model and its tokenizer on request.

    Raises:
        UserError: The config, data, model or reward is at fault.
        RunError: The run could not go on for another reason.

    Example:
        ```python
        def brevity(completions):
            return [-len(text) / 100 for text in completions]

        result = rlhf.fit("sentiment_ppo", {"run.steps": 2}, reward=brevity)
        print(result.path, result.metrics[-1]["eval/reward"])
        ```
    """
    try:
        given = Given(
            model,
            tokenizer,
            peft_config,
            reward,
            dataset,
            tools,
            env,
            environment_factory,
            agent,
            callbacks,
        )
        config = _compose(recipe, given.values, overrides or {})
        with preserved_generators():
            config = cli.run(partial(_train, given=given, on_step=on_step), config)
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


def _compose(
    recipe: str | Path | Mapping[str, Any] | None,
    values: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> Config:
    values = dict(values) | _plain(flatten(overrides, keep_empty=True))
    if not isinstance(recipe, Mapping):
        return compose_config({"recipe": recipe and str(recipe)} | values)
    # As a file, the mapping can inherit and have presets just as any recipe does.
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "mapping.yaml")
        try:
            file.write_text(yaml.safe_dump(_plain(recipe), sort_keys=False), "utf-8")
        except yaml.YAMLError:
            raise UserError(
                "A recipe holds only numbers, text, lists and mappings. Pass a model, a reward or "
                "data as an argument of rlhf.fit."
            ) from None
        return compose_config({"recipe": str(file)} | values)


def _plain(value: Any) -> Any:
    """Return nested values as dicts and lists, with text in place of each path."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _train(
    config: Config,
    world: "World",
    given: Given,
    on_step: Callable[[dict[str, Any]], object] | None,
) -> Config:
    from rlhf.run.given_model import settled

    with settled(given, config, world) as (config, objects):
        return cli.train(config, world, on_step, objects)


def load_choice_policy(folder: str | Path, trust_remote_code: bool = False) -> "ChoicePolicy":
    """Load the policy that a run with `model.kind=choice` trained.

    Args:
        folder: The run's `final/` folder.
        trust_remote_code: Whether the policy's encoder may run the Python code that it ships with.

    Returns:
        The policy, on the CPU. Its `probabilities(state, choices)` gives one for each choice.

    Example:
        ```python
        policy = rlhf.load_choice_policy("runs/shopping/final")
        policy.probabilities("I need a red shirt.", ["buy the red shirt", "buy the blue hat"])
        ```
    """
    from rlhf.classic.storage import load_policy

    return load_policy(folder, trust_remote_code)
