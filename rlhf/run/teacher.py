"""Find a run's teacher, check that it can read the policy's tokens, and load it."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from rlhf.checkpoint.formats import is_checkpoint
from rlhf.config.entries import read_key
from rlhf.config.schema import Config
from rlhf.core.teacher import Teacher
from rlhf.data.image_store import ImageStore
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.inference.vllm.client import Server
from rlhf.inference.vllm.teacher import ServedTeacher
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.loading.loader import LOADING_ADVICE, ModelLoader
from rlhf.models.loading.policy_files import PolicyFiles
from rlhf.models.loading.pretrained import LoadOptions, Pretrained
from rlhf.models.loading.trained import open_model
from rlhf.models.longrope import score_as_sampled
from rlhf.models.teacher import Ends, LocalTeacher
from rlhf.models.vision.images import ban_media_tokens
from rlhf.utils.devices import memory_advice

TeacherSource = Pretrained | ServedTeacher


def check_has_teacher(config: Config) -> None:
    """Refuse to train with nothing to learn from. An evaluation can do without its teacher."""
    if not (config.algorithm.uses_reward or config.teacher.name):
        raise UserError(
            f"algorithm={config.algorithm.name} learns from a teacher. Set teacher.name to a model "
            "with the policy's tokenizer."
        )


def open_teacher(config: Config, files: PolicyFiles, world: World) -> TeacherSource | None:
    """Return the teacher's checkpoint or server, if the run has a teacher. No weights are read."""
    teacher = config.teacher
    if not teacher.name:
        return None
    if teacher.url:
        key = read_key(teacher.key_variable, "teacher.key_variable")
        server = Server(teacher.url, config.vllm.timeout_seconds, key)
        return ServedTeacher(server, teacher.name, files.tokenizer, config.vllm.retries, world)

    if teacher.quantization and is_checkpoint(Path(teacher.name)):
        raise UserError(
            f"teacher.name={teacher.name} is a training checkpoint, to which teacher.quantization "
            "does not apply. Write it out with rlhf export --merge, and name that."
        )
    options = LoadOptions(
        nf4=teacher.quantization == "nf4", keeps_4_bits=config.parallel.mode != "fsdp2"
    )
    source = open_model(teacher.name, "teacher.name", config.model.trust_remote_code, options)
    if source.is_classifier:
        raise UserError(
            f"teacher.name={teacher.name} scores whole sequences. Name a language model, or set "
            "reward.model to it."
        )
    _check_vocabulary(teacher.name, source.tokenizer(), files.tokenizer)
    return source


def load_teacher(
    source: TeacherSource,
    files: PolicyFiles,
    config: Config,
    loader: ModelLoader,
) -> Teacher:
    """Put the teacher on the ranks, unless it is served. Every rank must call this."""
    if isinstance(source, ServedTeacher):
        source.learn_ends(files.eos_ids, files.stop_ids)
        return source
    tokenizer = source.tokenizer()
    ends = Ends.between(files.eos_ids, files.stop_ids, source.eos_ids(tokenizer))
    policy_ids = files.tokenizer.get_vocab().values()
    num_ids = max(policy_ids) + 1 if len(tokenizer.get_vocab()) > len(policy_ids) else None
    with loader.world.phase("load"), memory_advice(LOADING_ADVICE):
        model, fingerprint = loader.reader.load(
            source, source.policy_class, "causal language model"
        )
    score_as_sampled(model)
    capabilities = loader.probe(model, "teacher")
    ban_media_tokens(model)
    network = PolicyNetwork(
        model, capabilities, config.rollout.temperature, config.update.head_chunk_size
    )
    beta = config.teacher.beta if config.teacher.form == "full" else None
    return LocalTeacher(
        network, fingerprint, beta, loader.parallel, loader.precision, num_ids, ends
    )


def check_teacher_sees_images(teacher: TeacherSource, images: ImageStore, config: Config) -> None:
    """Refuse a teacher that would not read the pixels which the policy's processor makes."""
    if isinstance(teacher, ServedTeacher):
        raise UserError(
            "The rows have images, and those are not sent to vLLM. Set teacher.url=null to load "
            "the teacher on the ranks."
        )
    if not teacher.is_multimodal:
        raise UserError(
            f"The rows have images, and teacher.name={config.teacher.name} reads only text. "
            "Choose a teacher of the policy's family."
        )
    teacher.processor_kwargs = config.model.processor_kwargs
    processor = teacher.processor().load(images.tokenizer)
    if processor.image_processor.to_dict() != images.processor.image_processor.to_dict():
        raise UserError(
            f"teacher.name={config.teacher.name} prepares images in another way than the policy, "
            "and is shown the policy's. Choose a teacher with the same image processor."
        )


def _check_vocabulary(
    name: str, tokenizer: PreTrainedTokenizerBase, policy_tokenizer: PreTrainedTokenizerBase
) -> None:
    """The teacher must read each of the policy's ids alike. It may have more."""
    tokens = {index: token for token, index in tokenizer.get_vocab().items()}
    policy_tokens = {index: token for token, index in policy_tokenizer.get_vocab().items()}
    if policy_tokens.items() <= tokens.items():
        return
    index, _ = min(policy_tokens.items() - tokens.items())
    raise UserError(
        f"teacher.name={name} has another vocabulary than the policy, whose tokens it must score: "
        f"id {index} is {_quoted(tokens.get(index))} to it, and "
        f"{_quoted(policy_tokens.get(index))} to the policy. Choose a teacher with the same "
        "tokenizer."
    )


def _quoted(token: str | None) -> str:
    return "unknown" if token is None else repr(token)
