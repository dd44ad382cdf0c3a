"""Read what every stage of a language model begins with: the checkpoint's config and the rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple

from transformers import PreTrainedTokenizerBase

from rlhf.builders.environments import load_factories, load_tools
from rlhf.builders.images import build_image_store
from rlhf.builders.splits import read_sources
from rlhf.checkpoint.changes import changes_since
from rlhf.config.schema import Config, DataConfig
from rlhf.data.audit import checked
from rlhf.data.image_store import ImageStore
from rlhf.data.schemas import Fields
from rlhf.data.sets import EncodedSet, T
from rlhf.data.tables import check_available
from rlhf.data.template import set_chat_template
from rlhf.data.token_cache import TokenCache
from rlhf.envs.tools import describe_tools
from rlhf.errors import UserError
from rlhf.models.trained import named_checkpoint, open_policy

# These decide how a row is encoded, and whether it fits.
_ENCODING_KEYS = (
    "stage",
    "data.",
    "model.",
    "env.",
    "teacher.",
    "supervised.max_tokens",
    "rollout.max_new_tokens",
    "eval.max_new_tokens",
)


class EncodedSplits(NamedTuple, Generic[T]):
    """The training set, unless the command only evaluates, and the evaluation sets by name."""

    train: EncodedSet[T] | None
    eval: dict[str, EncodedSet[T]]

    def all(self) -> list[EncodedSet[T]]:
        """Return every set, the training set first."""
        training_sets = [] if self.train is None else [self.train]
        return training_sets + list(self.eval.values())


class TaskData:
    """The policy's checkpoint and tokenizer, and the rows. Making one loads no weights.

    Attributes:
        policy: The checkpoint that `model.name` names.
        data: The config's `data` section, with the run's tools among the template's arguments.
        image_store: Takes the rows' images as they are encoded, unless the policy reads only text.
        factories: Those of `env.factory`, if it is set.
    """

    def __init__(self, config: Config, for_training: bool) -> None:
        if config.data.path:
            check_available(config.data.path, "data.path")
        # Training loads a checkpoint later, with its optimiser, and keeps the base as reference.
        checkpoint = None if for_training else named_checkpoint(config.run.resume)
        self.policy = open_policy(config.model, checkpoint)
        self.tokenizer: PreTrainedTokenizerBase = self.policy.tokenizer()
        set_chat_template(self.tokenizer, config.data)
        self.eos_ids = self.policy.eos_ids(self.tokenizer)
        self.image_store = build_image_store(self.policy, self.tokenizer)
        self.data = config.data
        self.factories = load_factories(config.env, config.sandbox)
        if config.env.has_tools:
            template_kwargs = config.data.chat_template_kwargs | {"tools": self._tools(config)}
            self.data = replace(config.data, chat_template_kwargs=template_kwargs)
        self._train_sources, self._eval_sources = read_sources(config, self.data, for_training)
        self._stage = config.stage
        # Rows are held out by their place, so in data that has changed they are other rows.
        self._expected_fingerprint = None
        holds_out = any(source.included for source in self._eval_sources.get("", ()))
        if checkpoint is not None and holds_out and self._train_sources:
            changes = changes_since(checkpoint, config).keys() - {"data.hold_out", "data.strict"}
            if not any(key.startswith(_ENCODING_KEYS) for key in changes):
                self._expected_fingerprint = checkpoint.fingerprints.get("data.path")

    @property
    def images(self) -> ImageStore | None:
        """The images of the rows that have been encoded, or None if there are none."""
        if self.image_store is None or self.image_store.is_empty:
            return None
        return self.image_store

    def _tools(self, config: Config) -> list[dict[str, Any]]:
        if self.factories is not None:
            return self.factories.all_schemas
        return describe_tools(load_tools(config.env, config.sandbox))

    def encode(
        self,
        encode_rows: Callable[[list[Fields], DataConfig], list[T]],
        noun: str,
        max_tokens: int | None,
        advice: str,
        for_training: bool,
    ) -> EncodedSplits[T]:
        """Check every row, and drop those over `max_tokens`. `noun` and `advice` go in messages."""
        # The stage and the noun, which is in each set's name, tell which function encodes.
        settings = [self._stage, sorted(self.eos_ids), self.image_store is None]
        cache = TokenCache(self.tokenizer, settings, has_images=lambda: self.images is not None)
        encode_rows = checked(encode_rows, max_tokens)
        make_set = partial(
            EncodedSet, encode=encode_rows, max_tokens=max_tokens, advice=advice, cache=cache
        )
        eval_sets = {
            name: make_set(sources, name=f"{name or 'evaluation'} {noun}")
            for name, sources in self._eval_sources.items()
        }
        if for_training:
            return EncodedSplits(make_set(self._train_sources, name=f"training {noun}"), eval_sets)
        # A supervised stage encodes its examples first, and then any prompts to sample from.
        expected, self._expected_fingerprint = self._expected_fingerprint, None
        if expected:
            train = make_set(self._train_sources, name=f"training {noun}")
            if train.fingerprint != expected:
                raise UserError(
                    "The training data has changed since the run, so the rows that it held out "
                    "cannot be found again. Restore it, or name other rows in data.eval_path."
                )
        return EncodedSplits(None, eval_sets)
