"""A byte tokenizer, which spells any text and so lets a test read exactly what is trained."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.helpers import tiny

END = 256
CHAT_TEMPLATE = (
    "{{ tools | tojson if tools else '' }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt else '' }}"
)


def byte_tokenizer(template=CHAT_TEMPLATE, special=()):
    """The EOS `<end>` has the id 256, and the `special` tokens follow it."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    return tokenizer


def save_byte_model(folder, tokenizer, **changes):
    """Save a tiny random model with a byte tokenizer, and return its name."""
    settings = {
        "vocab_size": len(tokenizer),
        "eos_token_id": END,
        "bos_token_id": None,
        "pad_token_id": None,
        "max_position_embeddings": 512,
    }
    return tiny.save_model(folder, tokenizer=tokenizer, **settings | changes)


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}
