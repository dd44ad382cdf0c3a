"""Choose the sampler, and the way in which the policy's weights reach it."""

from typing import NamedTuple

from rlhf.config.schema import Config
from rlhf.errors import UserError
from rlhf.inference.engine import DecodeEngine
from rlhf.inference.generate_sampler import GenerateSampler
from rlhf.inference.padded_sampler import PaddedSampler
from rlhf.inference.sampler_model import SamplerModel
from rlhf.inference.sampling import Sampler, StopRule
from rlhf.inference.steps import decode_step
from rlhf.inference.weight_sync import LiveWeights, SnapshotWeights, WeightSync
from rlhf.kernels.cuda.graphs import compile_static
from rlhf.models.capabilities import Capabilities
from rlhf.models.image_probe import ban_media_tokens
from rlhf.models.multimodal import set_text_attention
from rlhf.models.precision import Precision
from rlhf.models.weights import ModelWeights


class SamplingPolicy(NamedTuple):
    """What a sampler needs to know about the policy."""

    weights: ModelWeights
    capabilities: Capabilities
    precision: Precision


def build_local_sampler(
    config: Config, policy: SamplingPolicy, stop: StopRule, runs_ahead: bool = False
) -> tuple[Sampler, WeightSync]:
    """Return a sampler in this process. One that `runs_ahead` samples while the policy trains."""
    rollout = config.rollout
    weight_sync_class = SnapshotWeights if runs_ahead else LiveWeights
    weight_sync = weight_sync_class(policy.weights, policy.precision)
    skeleton = policy.weights.new_skeleton()
    ban_media_tokens(skeleton)
    model = SamplerModel(skeleton, weight_sync.stream, policy.precision, static=rollout.compile)
    if not policy.capabilities.decode_engine:
        if rollout.compile:
            raise UserError(
                "rollout.compile needs our decode engine, which cannot serve this model. "
                "Set it to false."
            )
        set_text_attention(skeleton, policy.capabilities.stock_attention)
        if policy.capabilities.padded_decoding:
            budget = config.update.token_budget
            return PaddedSampler(model, stop, rollout.max_rows, budget), weight_sync
        return GenerateSampler(model, stop, rollout.max_rows), weight_sync
    compiled_step = compile_static(decode_step, model.device) if rollout.compile else None
    prefill_tokens = config.update.token_budget
    return DecodeEngine(model, stop, rollout.max_rows, prefill_tokens, compiled_step), weight_sync
