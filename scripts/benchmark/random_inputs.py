"""Randomly initialised models and random prompts, for a benchmark that downloads nothing."""

import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

LIKE_SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
WIDE_VOCABULARY = {
    "vocab_size": 150_000,
    "hidden_size": 64,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}


def questions(count: int) -> list[str]:
    rng = random.Random(0)
    return [
        " ".join(str(rng.randrange(1000)) for _ in range(rng.randint(80, 150)))
        for _ in range(count)
    ]


def save_tokenizer(folder: Path, vocab_size: int) -> None:
    """Save a tokenizer whose words are numbers, with the ids 0 for padding and 1 for EOS."""
    words = [*_SPECIAL.values(), *map(str, range(vocab_size - len(_SPECIAL)))]
    backend = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **_SPECIAL
    ).save_pretrained(folder)


def save_model(folder: Path, shape: dict[str, int]) -> str:
    """Save a model whose words are numbers. It rarely draws EOS, so responses run to the limit."""
    save_tokenizer(folder, shape["vocab_size"])
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    torch.manual_seed(0)
    shape = {"max_position_embeddings": 4096} | shape
    config = LlamaConfig(**shape, **ids, tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)
