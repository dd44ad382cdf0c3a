"""`builtin:fluency`: how likely a language model finds a response."""

import torch
import torch.nn.functional as F

from rlhf.data.chat import as_text, encode_texts
from rlhf.data.episode import common_length
from rlhf.data.messages import Content
from rlhf.models.layouts.padding import PaddedRows, split_by_length
from rlhf.models.loading.pretrained import Pretrained

_BATCH_TOKENS = 512  # Their logits all exist at once.


class Fluency:
    """Scores the mean log-probability of a response's tokens, as plain text after its prompt."""

    def __init__(self, model: str = "openai-community/gpt2") -> None:
        source = Pretrained(model, "reward.kwargs.model")
        self._tokenizer = source.tokenizer()
        self._eos = min(source.eos_ids(self._tokenizer))
        self._context = source.context or _BATCH_TOKENS
        # A run on GPUs has chosen this rank's by now.
        self._device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        loaded = source.load(source.policy_class, "causal language model")
        self._model = loaded.model.requires_grad_(False).to(self._device)

    def __call__(
        self, prompts: list[Content], completions: list[Content], **_: object
    ) -> list[float]:
        texts = list(map(self._encode, prompts, completions))
        lengths = {row: len(tokens) for row, (tokens, _) in enumerate(texts)}
        scores = torch.zeros(len(texts), device=self._device)
        for rows in split_by_length(lengths, _BATCH_TOKENS):
            ids = PaddedRows([texts[row][0] for row in rows], self._device).tokens
            logits = self._model(input_ids=ids[:, :-1], use_cache=False).logits
            for place, row in enumerate(rows):
                start, end = texts[row][1], lengths[row]
                scores[row] = -F.cross_entropy(
                    logits[place, start - 1 : end - 1], ids[place, start:end]
                )
        return scores.tolist()

    def _encode(self, prompt: Content, completion: Content) -> tuple[list[int], int]:
        """Return the last tokens that fit the model, and where the response begins among them."""
        start = as_text(prompt) + ("" if isinstance(prompt, str) else "\n\n")
        before, tokens = encode_texts(self._tokenizer, [start, start + as_text(completion)])
        first = common_length(before, tokens)
        if first == len(tokens):  # An empty response is as likely as an end at that place.
            tokens.append(self._eos)
        if first == 0:  # Nothing would predict its first token.
            tokens, first = [self._eos, *tokens], 1
        dropped = max(len(tokens) - self._context, 0)
        return tokens[dropped:], max(first - dropped, 1)
