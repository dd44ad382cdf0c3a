"""Make, save and load a choice policy. An encoder is stored so that transformers loads it too."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModel

from rlhf.checkpoint.formats import Checkpoint, is_checkpoint, verify
from rlhf.classic.gaussian import Bounds, GaussianPolicy
from rlhf.classic.networks import ChoicePolicy, EncoderPolicy, MlpPolicy
from rlhf.classic.situation import Situation
from rlhf.config.schema import ModelConfig
from rlhf.config.stored import stored_settings
from rlhf.distributed.tensors import full_tensor
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.trained import check_base, load_weights
from rlhf.utils.files import new_folder
from rlhf.utils.seeding import derive_seed

# Format 2 added the Gaussian policy. The others are still written in 1, which any release opens.
FORMAT_VERSION = 2
MLP = "builtin:mlp"
_SETTINGS = "choice_policy.json"
_WEIGHTS = "choice_policy.safetensors"


def is_saved_policy(name: str) -> bool:
    """Whether `name` is a folder that `save_policy` wrote."""
    return Path(name, _SETTINGS).exists()


def starting_policy(
    config: ModelConfig, example: Situation, bounds: Bounds | None, seed: int
) -> tuple[ChoicePolicy, str]:
    """Return the policy that `model.name` names, and its fingerprint.

    A new MLP takes its sizes from the `example`. With `bounds`, its actions are continuous.
    """
    if is_checkpoint(Path(config.name)):
        return _checkpoint_policy(verify(Path(config.name)), config, example, bounds)
    if is_saved_policy(config.name):
        digest = hashlib.sha256(Path(config.name, _WEIGHTS).read_bytes()).hexdigest()[:16]
        return load_policy(config.name, config.trust_remote_code), digest
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        if config.name == MLP and bounds is not None:
            gaussian = GaussianPolicy(len(example.state), bounds, config.hidden)
            return gaussian, f"Gaussian {config.hidden}"
        if config.name == MLP:
            policy = MlpPolicy(len(example.state), len(example.valid), config.hidden)
            return policy, str(config.hidden)
        return _encoder_policy(Pretrained(config.name, "model.name", config.trust_remote_code))


def _checkpoint_policy(
    checkpoint: Checkpoint, config: ModelConfig, example: Situation, bounds: Bounds | None
) -> tuple[ChoicePolicy, str]:
    settings = stored_settings(checkpoint.config, ("model.", "run.seed"))
    if settings.model.kind != "choice":
        raise UserError(f"model.name={config.name} holds a language model, not a choice policy.")
    start = replace(settings.model, trust_remote_code=config.trust_remote_code)
    seed = derive_seed(settings.run.seed, "policy")
    policy, fingerprint = starting_policy(start, example, bounds, seed)
    check_base(checkpoint, start.name, fingerprint)
    load_weights(policy, checkpoint, roles=("policy", "critic"))
    return policy, checkpoint.fingerprint


def _encoder_policy(source: Pretrained) -> tuple[EncoderPolicy, str]:
    encoder, fingerprint = source.load(AutoModel, "encoder", new_head=True)
    tokenizer = source.tokenizer()
    is_causal = any(getattr(module, "is_causal", False) for module in encoder.modules())
    if is_causal or encoder.config.is_encoder_decoder or tokenizer.pad_token_id is None:
        raise UserError(
            f"model.name={source.name} is not an encoder with a padding token, whose first token "
            "sees all the text. Name one such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return EncoderPolicy(encoder, tokenizer).eval(), fingerprint


def load_policy(folder: str | Path, trust_remote_code: bool = False) -> ChoicePolicy:
    """Load what `save_policy` wrote."""
    try:
        settings = json.loads(Path(folder, _SETTINGS).read_bytes())
    except (OSError, ValueError):
        raise UserError(
            f"{folder} holds no choice policy: it has no {_SETTINGS}. Name a run's final/."
        ) from None
    if settings["format"] > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format {settings['format']}, from a newer rlhf. Upgrade to open it."
        )
    tensors = load_file(Path(folder, _WEIGHTS))
    policy: ChoicePolicy
    if "gaussian" in settings:
        bounds = Bounds(tensors["low"], tensors["high"])
        policy = GaussianPolicy(bounds=bounds, **settings["gaussian"])
    elif "mlp" in settings:
        policy = MlpPolicy(**settings["mlp"])
    else:
        policy, _ = _encoder_policy(Pretrained(str(folder), "model.name", trust_remote_code))
    # The file holds every weight but the encoder's, which is loaded already.
    policy.load_state_dict(policy.state_dict() | tensors)
    policy.temperature = settings["temperature"]
    return policy.eval()


def full_state_dict(policy: torch.nn.Module) -> dict[str, Tensor]:
    """Return all the weights, unsharded and on the host. Every rank must call this."""
    state = policy.state_dict()
    return {name: full_tensor(value).cpu().contiguous() for name, value in state.items()}


def save_policy(path: Path, policy: ChoicePolicy, world: World) -> None:
    """Write the policy to a new folder. Every rank must call this."""
    tensors = full_state_dict(policy)

    def write() -> None:
        settings: dict[str, object] = {"format": 1, "temperature": policy.temperature}
        with new_folder(path) as folder:
            if isinstance(policy, EncoderPolicy):
                names = policy.encoder.state_dict()
                encoder_tensors = {name: tensors.pop(f"encoder.{name}") for name in names}
                policy.encoder.save_pretrained(folder, state_dict=encoder_tensors)
                policy.tokenizer.save_pretrained(folder)
            elif isinstance(policy, GaussianPolicy):
                settings["format"] = FORMAT_VERSION
                settings["gaussian"] = {"features": policy.features, "hidden": policy.hidden}
            else:
                settings["mlp"] = {
                    "features": policy.features,
                    "actions": policy.actions,
                    "hidden": policy.hidden,
                }
            save_file(tensors, folder / _WEIGHTS)
            (folder / _SETTINGS).write_text(json.dumps(settings))

    world.on_main(write)
