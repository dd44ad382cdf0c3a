"""Decide whether a run can show its model the images in its rows."""

import logging
from functools import partial

from transformers import PreTrainedTokenizerBase

from rlhf.config.entries import reward_entries
from rlhf.config.schema import Config
from rlhf.data.image_store import ImageStore
from rlhf.errors import UserError, refuse_first
from rlhf.models.loading import Pretrained

logger = logging.getLogger(__name__)


def build_image_store(policy: Pretrained, tokenizer: PreTrainedTokenizerBase) -> ImageStore | None:
    """Return an empty store, or None if the policy has no placeholder for images."""
    token_id = getattr(policy.config, "image_token_id", None)
    if policy.is_multimodal and token_id is not None:
        return ImageStore(tokenizer, partial(policy.processor().load, tokenizer), token_id)
    if policy.processor_kwargs:
        raise UserError(f"model.processor_kwargs is set, but {policy.name} reads only text.")
    return None


def check_rollout_with_images(config: Config, critic: Pretrained | None) -> None:
    """Refuse the parts of a run that would not see the images."""
    terms = [term for term, _ in reward_entries(config.reward).values()]
    refuse_first(
        [
            (
                config.vllm.is_used,
                "The rows have images, and those are not sent to vLLM. Set 'vllm.urls=[]' and "
                "vllm.colocate=false.",
            ),
            (
                config.agent.function is not None,
                "The rows have images, and an agent's calls may hold only text. Set "
                "data.image_column=null.",
            ),
            (
                any(term.model for term in terms),
                "The rows have images, and a reward.model reads only text. Score them with a "
                "reward.function, which is given the images.",
            ),
            (
                critic is not None and not critic.is_multimodal,
                f"The rows have images, and critic.name={config.critic.name} reads only text. "
                "Leave critic.name null.",
            ),
            (
                config.data.strict and any(term.judge for term in terms),
                "The rows have images, and a reward.judge is sent the text alone. If it can judge "
                "without them, set data.strict=false. A reward.function is given the images.",
            ),
        ]
    )
    if any(term.judge or term.url for term in terms):
        logger.warning("A judge or a reward server is sent the text alone, without the images.")
