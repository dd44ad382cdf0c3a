"""Choose the built-in sampler that suits a model, and the way in which its weights reach it."""

from rlhf.config.schema import RolloutConfig
from rlhf.inference.engine import DecodeEngine
from rlhf.inference.plain_samplers import GenerateSampler, PaddedSampler
from rlhf.inference.sampler_model import LiveWeights, SamplerModel, SnapshotWeights, WeightSync
from rlhf.inference.sampling import Sampler, StopRule
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.loading.loader import LoadedNetwork
from rlhf.models.precision import Precision
from rlhf.models.structure import set_text_attention
from rlhf.models.vision.images import ban_media_tokens

_MOST_ROWS = 256  # About here a decode step begins to cost as much as its rows do.


def local_sampler(
    policy: LoadedNetwork[PolicyNetwork],
    precision: Precision,
    stop: StopRule,
    rollout: RolloutConfig,
    prefill_tokens: int,
) -> tuple[Sampler, WeightSync]:
    """Return a sampler in this process. With `max_staleness`, it runs beside the update."""
    capabilities = policy.module.capabilities
    weight_sync_class = SnapshotWeights if rollout.max_staleness else LiveWeights
    weight_sync = weight_sync_class(policy.weights, precision)
    skeleton = policy.weights.new_skeleton()
    ban_media_tokens(skeleton)
    model = SamplerModel(skeleton, weight_sync.stream, precision)
    if not capabilities.decode_engine:
        set_text_attention(skeleton, capabilities.stock_attention)
        if capabilities.padded_decoding:
            return PaddedSampler(model, stop, rollout.full_rows, prefill_tokens), weight_sync
        return GenerateSampler(model, stop, rollout.full_rows), weight_sync
    engine = DecodeEngine(model, stop, rollout.full_rows, prefill_tokens)
    if rollout.max_rows is None:
        engine.max_rows = _MOST_ROWS
    return engine, weight_sync
