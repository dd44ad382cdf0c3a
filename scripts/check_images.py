"""Score one reply after two prompts that differ only in their image, here and in transformers.

    python -m scripts.check_images +recipe=shapes

It takes the recipe's model and its processor settings, and exits with status 1 if they disagree.
"""

import sys

import torch
from transformers import AutoModelForImageTextToText

from rlhf.config.loader import load_config
from rlhf.data.episode import Episode
from rlhf.data.prompts import encode_prompts
from rlhf.data.schemas import Fields
from rlhf.data.tables import Row
from rlhf.envs.tasks.shapes import shapes
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.layouts.microbatch import Microbatch
from rlhf.models.layouts.packing import Pack
from rlhf.models.layouts.padding import PaddedRows
from rlhf.models.loading.policy_files import PolicyFiles
from rlhf.models.loading.trained import open_policy
from rlhf.models.vision.images import enable_images

_TOLERANCE = 1e-3


@torch.no_grad()
def main(arguments: list[str]) -> int:
    config = load_config(arguments)
    source = open_policy(config.model, None)
    files = PolicyFiles(source, config.data)
    tokenizer, store = files.tokenizer, files.image_store
    assert store is not None, "The model must be a vision-language model."
    rows = shapes()["test"][:2]
    (reply, *_) = tokenizer.encode(" " + rows[0]["answer"], add_special_tokens=False)

    model = source.load(source.policy_class, "vision-language model").model
    policy = PolicyNetwork(model, enable_images(model, store, "policy"), 1.0, head_chunk_size=16)
    fields = [Fields(Row(row, "shapes"), config.data) for row in rows]
    episodes = [
        Episode([*prompt.tokens, reply], [False] * prompt.size + [True], [0.0])
        for prompt in encode_prompts(tokenizer, fields, config.data, store)
    ]
    layout_class = Pack if policy.capabilities.packing else PaddedRows
    batch = Microbatch(episodes, torch.device("cpu"), layout_class)
    ours = policy(batch).logprobs[:, 0].tolist()

    stock_model = AutoModelForImageTextToText.from_pretrained(source.name, dtype=torch.float32)
    gaps = []
    for row, logprob in zip(rows, ours, strict=True):
        parts = [{"type": "image", "image": row["image"]}, {"type": "text", "text": row["prompt"]}]
        inputs = store.processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        stock = stock_model(**inputs).logits[0, -1].log_softmax(-1)[reply].item()
        gaps.append(abs(logprob - stock))
        print(f"{row['answer']} at the bottom: ours {logprob:.6f}, stock {stock:.6f}")
    return int(max(gaps) > _TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
