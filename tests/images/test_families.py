"""Each family is sampled, scored and exported as stock transformers would, from the pixels."""

import pytest
import torch

from tests.helpers import tiny
from tests.helpers.families import IMAGE
from tests.helpers.running import experience_of, policy_of
from tests.helpers.vision import VISION_FAMILIES, Stock, needs_images, picture, question

pytestmark = [pytest.mark.slow, needs_images]

PACKED = {"idefics3", "llava", "llava_next", "gemma4", "qwen2_5_vl", "qwen3_vl", "qwen3_5"}
OTHER_PLACEHOLDERS = {"video_token_id", "audio_token_id"}
# The first two differ only in their image. The others have two images, or none.
PROMPTS = [
    [question("Look at this: ", picture(0), "What is it?")],
    [question("Look at this: ", picture(1), "What is it?")],
    [question("Look at this: ", picture(0), " and ", picture(2, (56, 168)), "Which?")],
    [question("Look at nothing.")],
]


def write_prompts(folder, **columns):
    rows = []
    for number, (message,) in enumerate(PROMPTS):
        parts = []
        for index, part in enumerate(message["content"]):
            if part["type"] == "image":
                part["image"].save(folder / f"{number}-{index}.png")
                part = {"type": "image", "image": f"{number}-{index}.png"}
            parts.append(part)
        rows.append({"prompt": [message | {"content": parts}], **columns})
    path = tiny.write_rows(folder / "rows.jsonl", rows)
    return f"data.path={path}", f"data.eval_path={path}", "data.hold_out=rows"


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_sampled_and_trained_logprobs_are_those_of_stock_transformers(
    runs, checkpoint, tmp_path, family
):
    stock = Stock(checkpoint(family))
    settings = VISION_FAMILIES[family].get("model", {})
    banned = [IMAGE, *(settings[key] for key in settings.keys() & OTHER_PLACEHOLDERS)]
    options = ["algorithm=grpo", "kl.coef=0.1", "rollout.prompts=4", "rollout.samples=2"]
    options.append("rollout.max_rows=3")  # so that rows of several prompts come and go
    with runs.trainer(
        f"model.name={checkpoint(family)}", *write_prompts(tmp_path), *options
    ) as trainer:
        assert policy_of(trainer).capabilities.packing == (family in PACKED)
        trainer.generator.publish()
        episodes, batch = experience_of(trainer)

    stock_prompts = [stock.inputs(prompt)["input_ids"][0].tolist() for prompt in PROMPTS]
    met = set()
    for row, episode in enumerate(episodes):
        prompt = [IMAGE if token < 0 else token for token in episode.tokens[: episode.start]]
        response = episode.tokens[episode.start :]
        sampled = torch.tensor(episode.logprobs)
        matches = [
            index
            for index, tokens in enumerate(stock_prompts)
            if tokens == prompt
            and torch.allclose(sampled, stock.logprobs(PROMPTS[index], response, banned), atol=1e-4)
        ]
        assert len(matches) == 1  # so the other image would have given other log-probabilities
        met.update(matches)
        scored = batch.ref_logprobs[row, : len(response)]
        torch.testing.assert_close(scored, sampled, atol=1e-4, rtol=0)
    assert met == {0, 1, 2, 3}
