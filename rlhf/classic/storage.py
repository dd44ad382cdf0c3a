"""Make a choice policy, and save and load it. An encoder is stored so that stock transformers loads it too."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModel

from rlhf.classic.networks import ChoicePolicy, EncoderPolicy, MlpPolicy
from rlhf.classic.situation import Situation
from rlhf.config.schema import ModelConfig
from rlhf.distributed.world import World, full_tensor
from rlhf.errors import UserError
from rlhf.models.loading import Pretrained
from rlhf.utils.files import new_folder

FORMAT_VERSION = 1
MLP = "builtin:mlp"
_SETTINGS, _WEIGHTS = "choice_policy.json", "choice_policy.safetensors"


def is_saved_policy(name: str) -> bool:
    return Path(name, _SETTINGS).exists()


def starting_policy(
    options: ModelConfig, example: Situation, seed: int
) -> tuple[ChoicePolicy, str]:
    """The policy that `model.name` names, and its fingerprint."""
    if is_saved_policy(options.name):
        digest = hashlib.sha256((Path(options.name) / _WEIGHTS).read_bytes()).hexdigest()[:16]
        return load_policy(options.name, options.trust_remote_code), digest
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        if options.name != MLP:
            source = Pretrained(options.name, "model.name", options.trust_remote_code)
            return _with_encoder(source), source.fingerprint
        return MlpPolicy(len(example.state), len(example.valid), options.hidden), str(
            options.hidden
        )


def _with_encoder(source: Pretrained) -> EncoderPolicy:
    encoder, tokenizer = source.load(AutoModel, "encoder", new_head=True), source.tokenizer()
    is_causal = any(getattr(module, "is_causal", False) for module in encoder.modules())
    if is_causal or encoder.config.is_encoder_decoder or tokenizer.pad_token_id is None:
        raise UserError(
            f"model.name={source.name} is not an encoder with a padding token, whose first token sees all the text. "
            "Name one such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return EncoderPolicy(encoder, tokenizer).eval()


def load_policy(folder: str | Path, trust_remote_code: bool = False) -> ChoicePolicy:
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
    policy: ChoicePolicy
    if "mlp" in settings:
        policy = MlpPolicy(**settings["mlp"])
    else:
        policy = _with_encoder(Pretrained(str(folder), "model.name", trust_remote_code))
    policy.load_state_dict(policy.state_dict() | load_file(Path(folder, _WEIGHTS)))
    policy.temperature = settings["temperature"]
    return policy.eval()


def whole_weights(policy: ChoicePolicy) -> dict[str, Tensor]:
    """Collective."""
    return {
        name: full_tensor(value).cpu().contiguous() for name, value in policy.state_dict().items()
    }


def save_policy(path: Path, policy: ChoicePolicy, world: World) -> None:
    """Collective."""
    tensors = whole_weights(policy)

    def write() -> None:
        settings: dict[str, object] = {"format": FORMAT_VERSION, "temperature": policy.temperature}
        with new_folder(path) as folder:
            if isinstance(policy, EncoderPolicy):
                own = {name: tensors.pop(f"encoder.{name}") for name in policy.encoder.state_dict()}
                policy.encoder.save_pretrained(folder, state_dict=own)
                policy.tokenizer.save_pretrained(folder)
            else:
                settings["mlp"] = {
                    name: getattr(policy, name) for name in ("features", "actions", "hidden")
                }
            save_file(tensors, folder / _WEIGHTS)
            (folder / _SETTINGS).write_text(json.dumps(settings))

    world.on_main(write)
