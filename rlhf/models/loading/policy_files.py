"""All of a policy but its weights: its checkpoint, and how text becomes its tokens and back."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from rlhf.config.schema import DataConfig, ModelConfig
from rlhf.data.audit import checked
from rlhf.data.image_store import ImageStore
from rlhf.data.prompts import Prompt, encode_prompts
from rlhf.data.schemas import Fields
from rlhf.data.sets import EncodedSet, T
from rlhf.data.splits import Source
from rlhf.data.template import set_chat_template, stop_ids, uses_template
from rlhf.data.thoughts import ReplyReader
from rlhf.data.token_cache import TokenCache
from rlhf.errors import UserError
from rlhf.models.export.usage import Usage
from rlhf.models.loading.pretrained import LoadOptions, Pretrained
from rlhf.models.loading.trained import open_model


class PolicyFiles:
    """A policy's checkpoint and tokenizer. Making one loads no weights.

    Attributes:
        source: The checkpoint.
        data: The `data` section, whose chat settings it follows.
        eos_ids: The tokens that the checkpoint declares as an end, if it `writes` text.
        image_store: Takes the rows' images as they are encoded, unless the policy reads only text.
        usage: How a run prompts and decodes the policy, for its export.
    """

    def __init__(self, source: Pretrained, data: DataConfig, writes: bool = True) -> None:
        self.source = source
        self.data = data
        self.tokenizer = tokenizer = source.tokenizer()
        set_chat_template(tokenizer, data)
        self.eos_ids = source.eos_ids(tokenizer) if writes else frozenset()
        self.usage: Usage | None = None
        self.image_store = source.image_store(tokenizer)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a response: each EOS, and the chat template's end of turn."""
        return stop_ids(self.tokenizer, self.data, self.eos_ids)

    @cached_property
    def reader(self) -> ReplyReader:
        """Turns a response's tokens into text, and tells its thought from its answer."""
        is_chat = uses_template(self.tokenizer, self.data)
        return ReplyReader(self.tokenizer, self.data.chat_template_kwargs if is_chat else None)

    @property
    def images(self) -> ImageStore | None:
        """The images of the rows that have been encoded, or None if there are none."""
        if self.image_store is None or self.image_store.is_empty:
            return None
        return self.image_store

    def encoder(
        self,
        encode_rows: Callable[[list[Fields], DataConfig], list[T]],
        stage: str,
        max_tokens: int | None,
        advice: str,
    ) -> Callable[[list[Source], str], EncodedSet[T]]:
        """Return a function that checks and encodes a named set, without its overlong rows."""
        # The stage and the set's name tell which function encodes.
        settings = [stage, sorted(self.eos_ids), self.image_store is None]
        cache = TokenCache(self.tokenizer, settings, has_images=lambda: self.images is not None)
        encode = checked(encode_rows, max_tokens)
        return lambda sources, name: EncodedSet(
            sources, encode, name, max_tokens, advice, cache=cache
        )

    def prompt_encoder(
        self, stage: str, max_tokens: int | None, advice: str
    ) -> Callable[[list[Source], str], EncodedSet[Prompt]]:
        """Return the `encoder` of prompts to sample from."""
        encode_rows = partial(encode_prompts, self.tokenizer, images=self.image_store)
        return self.encoder(encode_rows, stage, max_tokens, advice)

    def open_critic(self, name: str, model: ModelConfig) -> Pretrained:
        """Return the checkpoint that a separate critic starts from, if it reads these tokens."""
        options = replace(LoadOptions.of_policy(model), revision=None, tokenizer=None)
        critic = open_model(name, "critic.name", model.trust_remote_code, options)
        if critic.tokenizer().get_vocab() != self.tokenizer.get_vocab():
            raise UserError(
                f"critic.name={name} has another vocabulary than the policy, and a critic reads "
                "the policy's tokens. Choose a critic with the same tokenizer, or leave "
                "critic.name null."
            )
        return critic
