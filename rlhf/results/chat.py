"""Conversations with a result and with its base model, prompted as training prompted them."""

from dataclasses import dataclass, field, replace

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.data.messages import Messages
from rlhf.data.prompts import Prompt, encode_prompts
from rlhf.data.schemas import Fields
from rlhf.data.tables import Row
from rlhf.errors import UserError
from rlhf.models.adapters.low_rank import round_without_bias
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.longrope import rereading_whole
from rlhf.models.precision import Precision
from rlhf.results.stored import StoredResult


@dataclass
class Conversation:
    """One model's side of a chat. Without a chat template, each message stands alone.

    Attributes:
        data: Says how a message becomes a prompt.
        context: The most tokens that the model can take, if that is known.
    """

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    data: DataConfig
    generation: GenerationConfig
    context: int | None
    history: Messages = field(default_factory=list)

    def reply(self, message: str) -> str:
        """Return the model's reply, and remember the exchange."""
        prompt = self._encode(message)
        if self.context and prompt.size + self.generation.max_new_tokens > self.context:
            raise UserError(
                f"The conversation and a reply do not fit in {self.context} tokens. Start anew "
                "with an empty line, or lower --max-new-tokens."
            )
        input_ids = torch.tensor([prompt.tokens], device=self.model.device)
        with rereading_whole(self.model):
            output = self.model.generate(
                input_ids,
                attention_mask=torch.ones_like(input_ids),
                generation_config=self.generation,
                tokenizer=self.tokenizer,
            )
        text = self.tokenizer.decode(output[0, prompt.size :], skip_special_tokens=True)
        if prompt.messages is not None:
            self.history = prompt.with_reply([{"role": "assistant", "content": text}])
        return str(text)

    def clear(self) -> None:
        """Forget what has been said."""
        self.history = []

    def _encode(self, message: str) -> Prompt:
        data = self.data
        content: str | Messages = message
        if self.history:
            # The first message states the task, so only that one is put in `data.template`.
            data = replace(data, template=None)
            content = [*self.history, {"role": "user", "content": message}]
        row = Fields(Row({data.prompt_column: content}, "The message"), data)
        return encode_prompts(self.tokenizer, [row], data)[0]


def open_conversations(
    result: StoredResult, with_base: bool, temperature: float, max_new_tokens: int | None
) -> dict[str, Conversation]:
    """Load the result as "after", and if asked its base model as "before"."""
    trained = result.open()
    if trained.is_classifier:
        raise UserError("A reward model writes no text. Score it with rlhf evaluate.")
    sources = {"after": trained}
    if with_base:
        sources = {"before": result.open_base(), "after": trained}

    settings = result.settings
    tokenizer = trained.tokenizer()
    eos_ids = sorted(result.stop_ids(trained, tokenizer))
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    generation = GenerationConfig(
        max_new_tokens=max_new_tokens or settings.rollout.max_new_tokens,
        eos_token_id=eos_ids,
        pad_token_id=eos_ids[0],
        stop_strings=settings.rollout.stop or None,
        **sampling,
    )
    return {
        label: Conversation(_load(source), tokenizer, settings.data, generation, source.context)
        for label, source in sources.items()
    }


def _load(source: Pretrained) -> PreTrainedModel:
    model, _ = source.load(source.policy_class, "causal language model")
    # The checkpoint's own defaults, such as a repetition penalty, had no part in training.
    model.generation_config = GenerationConfig()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = Precision.resolve("auto", device)
    dtype = precision.matmul_dtype if precision.can_hold(model.config) else torch.float32
    # Buffers, such as rotary frequencies, stay in float32.
    for name, weight in model.named_parameters():
        weight.data = round_without_bias(weight.data.to(device), dtype, name)
    return model.to(device)
