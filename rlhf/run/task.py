"""What every stage of a language model begins with: the policy's files, and the rows."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Generic, NamedTuple

from rlhf.checkpoint.changes import changes_since
from rlhf.checkpoint.selection import resumed_config, trained_config
from rlhf.config.keys import Tag, has_tag
from rlhf.config.schema import Config, DataConfig
from rlhf.data.schemas import Fields
from rlhf.data.sets import EncodedSet, T
from rlhf.data.splits import EvalSources, Source, load_sources, without_trained_prompts
from rlhf.data.tables import check_available
from rlhf.errors import UserError, refuse_first
from rlhf.models.loading.policy_files import PolicyFiles
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.trained import named_checkpoint, open_policy
from rlhf.run.environments import EpisodeCode
from rlhf.utils.plugins import Objects

logger = logging.getLogger(__name__)


class EncodedSplits(NamedTuple, Generic[T]):
    """The training set, unless the command only evaluates, and the evaluation sets by name."""

    train: EncodedSet[T] | None
    eval: dict[str, EncodedSet[T]]

    def all(self) -> list[EncodedSet[T]]:
        """Return every set, the training set first."""
        training_sets = [] if self.train is None else [self.train]
        return training_sets + list(self.eval.values())


class Task:
    """The policy's files, the user's environment, and the rows. Making one loads no weights."""

    def __init__(self, config: Config, objects: Objects, for_training: bool) -> None:
        if config.data.path:
            check_available(config.data.path, "data.path")
        # Training loads a checkpoint later, with its optimiser, and keeps the base as reference.
        checkpoint = None if for_training else named_checkpoint(config.run.resume)
        source = objects.get("model.name") or open_policy(config.model, checkpoint)
        self.code = EpisodeCode(config, objects)
        data = self.code.with_tools(config.data)
        self.files = PolicyFiles(source, data, writes=config.stage != "reward_model")
        self._train_sources, self._eval_sources = read_sources(config, data, objects, for_training)
        self._limit_key, limit = "supervised.max_tokens", config.supervised.max_tokens
        if config.stage == "rl":
            self._limit_key, limit = "data.max_prompt_tokens", config.data.max_prompt_tokens
        # A limit of the user's own asks for rows to be dropped. A stored run keeps those it had.
        self._may_drop = limit is not None or bool(resumed_config(config))
        # Rows are held out by their place, so in data that has changed they are other rows.
        self._expected_fingerprint = None
        holds_out = any(source.included for source in self._eval_sources.get("", ()))
        if checkpoint is not None and holds_out and self._train_sources:
            changes = changes_since(checkpoint, config).keys() - {"data.hold_out", "data.strict"}
            if not any(has_tag(key, Tag.ENCODING) for key in changes):
                self._expected_fingerprint = checkpoint.fingerprints.get("data.path")

    def first_rows(self, count: int) -> list[Fields]:
        """Return the first rows of each training source, or without one of each evaluation set."""
        sources = self._train_sources or list(itertools.chain(*self._eval_sources.values()))
        return [
            Fields(row, source.data)
            for source in sources
            for _, row in itertools.islice(source.rows(), count)
        ]

    def encode(
        self, encode: Callable[[list[Source], str], EncodedSet[T]], noun: str, for_training: bool
    ) -> EncodedSplits[T]:
        """Check and encode every set. `noun` is what messages call the rows."""
        eval_sets = {
            name: encode(sources, f"{name or 'evaluation'} {noun}")
            for name, sources in self._eval_sources.items()
        }
        if for_training:
            train = encode(self._train_sources, f"training {noun}")
            if not self._may_drop:
                train.refuse_overlong(self._limit_key)
            return EncodedSplits(train, eval_sets)
        # A supervised stage encodes its examples first, and then any prompts to sample from.
        expected, self._expected_fingerprint = self._expected_fingerprint, None
        if expected and encode(self._train_sources, f"training {noun}").fingerprint != expected:
            raise UserError(
                "The training data has changed since the run, so the rows that it held out "
                "cannot be found again. Restore it, or name other rows in data.eval_path."
            )
        return EncodedSplits(None, eval_sets)


def read_sources(
    config: Config, data: DataConfig, objects: Objects, for_training: bool
) -> tuple[list[Source], EvalSources]:
    """Return the sources that the model is or was trained on, and those of each evaluation set."""
    run = None if for_training else trained_config(config)
    asked = data
    if run is not None and data.hold_out == "auto":
        data = replace(data, hold_out=run.data.hold_out)
    if run is not None and not run.data.strict:
        data = replace(data, strict=False)
    needs_eval = config.eval.every > 0 or not for_training
    training, evaluation = load_sources(
        data, needs_eval, for_training, config.is_interactive, objects
    )
    if run is not None:
        training = _trained_sources(run, data, evaluation)
    for name, sources in evaluation.items():
        labels = "; ".join(source.label for source in sources)
        logger.info("Evaluating%s on %s.", f" {name}" if name else "", labels)

    # An environment or an agent hides the task behind the prompt, so equal prompts are no leak.
    can_leak = (run or config).run.steps > 0 and not config.is_interactive
    return training, without_trained_prompts(evaluation, training if can_leak else [], asked)


def is_same_data(path: str, earlier_path: str) -> bool:
    """Whether `path` names what a run was trained on, which may have been moved since."""
    now, earlier = Path(path).expanduser(), Path(earlier_path)
    has_moved = now.name == earlier.name and now.exists() and not earlier.exists()
    return has_moved or now.resolve() == earlier.resolve()


def _trained_sources(run: Config, data: DataConfig, evaluation: EvalSources) -> list[Source]:
    """Return the rows that a stored run was trained on, if they can still be read."""
    trained = run.data
    if is_same_data(data.path, trained.path):
        trained = replace(trained, path=data.path)
    # Only the training data's own splits decide which of its rows were held out.
    needs_eval = run.eval.every > 0 and trained.eval_path is None
    try:
        sources, _ = load_sources(trained, needs_eval, True, run.is_interactive)
    except UserError as error:
        logger.warning(
            "The run's training data is not at hand, so these prompts are not known to be held "
            "out. (%s)",
            error,
        )
        return []
    whole = {source.data.path for source in sources if not source.excluded}
    for source in evaluation.get("", ()):
        if source.included is not None and source.data.path in whole:
            raise UserError(
                f"The run was trained on all the rows of {source.data.path}, and held none out. "
                "Name other rows in data.eval_path."
            )
    return sources


def check_context(
    context: int, num_ranks: int, files: PolicyFiles, *others: Pretrained | None
) -> None:
    """Refuse a `parallel.context` that does not divide the ranks and each model's heads."""
    if context == 1:
        return
    faults = [
        (
            num_ranks % context != 0,
            f"parallel.context={context} ranks are to share each pack, but the run has "
            f"{num_ranks}. Launch a multiple of {context}, or lower parallel.context.",
        ),
        (
            files.images is not None,
            "parallel.context would cut images apart, and the data has some. Set it to 1.",
        ),
    ]
    for model in filter(None, (files.source, *others)):
        heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)
        divisors = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        faults.append(
            (
                heads % context != 0,
                f"parallel.context={context} must divide the {heads} attention heads of "
                f"{model.name}. Set it to one of: {divisors}.",
            )
        )
    refuse_first(faults)
