"""The prompts, the reward and the environment of a command that samples, before any weights."""

from collections.abc import Sequence
from contextlib import ExitStack

from rlhf.config.entries import judge_entries, reward_entries
from rlhf.config.schema import Config, RewardSource
from rlhf.core.evaluator import Evaluator
from rlhf.core.generator import Generator, OpenSampler
from rlhf.core.judges import load_judges, naming_judge
from rlhf.core.policy import Policy
from rlhf.core.prompts import Prompts
from rlhf.core.reward import Reward, Term
from rlhf.distributed.world import World
from rlhf.envs.foreign import own_reward
from rlhf.errors import UserError, refuse_first
from rlhf.models.loading.pretrained import Pretrained
from rlhf.run.settle import settle_steps
from rlhf.run.task import Task
from rlhf.run.teacher import TeacherSource, check_teacher_sees_images
from rlhf.run.vllm import Room, check_vllm
from rlhf.utils.devices import is_planned
from rlhf.utils.plugins import Objects


class SamplingPlan:
    """Every rank must make one.

    Attributes:
        train: The training prompts, unless the command only evaluates.
        held_out: The evaluation sets, by name.
        judges: The entries of `eval.rewards`, by name.
        reward_code: The user's functions that decide a score.
        interaction: What plays the episodes, unless each is a single response.
    """

    def __init__(
        self,
        config: Config,
        task: Task,
        world: World,
        objects: Objects,
        for_training: bool,
        critic: Pretrained | None = None,
        teacher: TeacherSource | None = None,
    ) -> None:
        self._config = config
        files = task.files
        with world.propagate_errors():
            models = [model for model in (files.source, teacher, critic) if model is not None]
            # A rehearsal has no servers to ask.
            rooms = (
                [] if is_planned(world.device) else check_vllm(config, files.source, for_training)
            )
            limit = _prompt_limit(config, [*models, *rooms])
            advice = "Raise data.max_prompt_tokens, or lower rollout.max_new_tokens."
            encode = files.prompt_encoder(config.stage, limit, advice)
            rows = task.encode(encode, "prompts", for_training)
            self.held_out = {name: Prompts(each, config.data) for name, each in rows.eval.items()}
            self.sets = list(self.held_out.values())
            self.train = None
            if rows.train is not None:
                self.train = Prompts(rows.train, config.data, self.held_out)
                self.sets.insert(0, self.train)
                config = settle_steps(config, len(rows.train))  # A reward is told the steps.
            if files.images is not None:
                _check_images_are_seen(config, critic)
                if teacher is not None:
                    check_teacher_sees_images(teacher, files.images, config)
            self.reward = Reward(config.reward, sandbox=config.sandbox, objects=objects)
            self.judges = load_judges(config, objects) if self.held_out else {}
            self.reward_code = self.reward.user_functions + task.code.scoring
            _complete_reward(self.reward, config, task)
            self.interaction = task.code.interaction(files, self.sets[0].rows[0], limit, world)
        context = (files.tokenizer, world, config.model, config.parallel, config.run.steps)
        has_instances = task.code.factories is not None
        longest = max(config.rollout.max_new_tokens, config.eval.max_new_tokens or 0)
        self.reward.check(self.sets, *context, config.env.name is not None, has_instances, longest)
        for name, judge in self.judges.items():
            with naming_judge(name):
                judge.check(list(self.held_out.values()), *context, False, has_instances, longest)

    def generator(
        self, policy: Policy, resources: ExitStack, open_sampler: OpenSampler | None = None
    ) -> Generator:
        """Return the generator, and start the server that any agent calls."""
        rollout = self._config.rollout
        generator = Generator(
            policy,
            rollout.max_new_tokens,
            interaction=self.interaction,
            open_sampler=open_sampler,
            top_p=rollout.top_p,
            top_k=rollout.top_k,
            stop=rollout.stop,
            max_rows=rollout.max_rows,
            max_staleness=rollout.max_staleness,
            carry_over=rollout.carry_over,
        )
        if serving := getattr(self.interaction, "serving", None):
            resources.enter_context(serving())
        return generator

    def evaluator(self, generator: Generator, is_training: bool = False) -> Evaluator:
        """Return the evaluator, with any reward models loaded. Every rank must call this."""
        parts = (self.held_out, generator, self.reward, self.judges)
        return Evaluator(*parts, self._config, self.reward_code, is_training)


def _complete_reward(reward: Reward, config: Config, task: Task) -> None:
    reward.is_needed = config.algorithm.uses_reward
    factories = task.code.factories
    if factories is not None and factories.has_reward:
        source = RewardSource(function="rlhf.envs.foreign:own_reward")
        reward.terms.append(Term("get_reward", source, 1.0, own_reward))
    if factories is not None and not reward.terms and reward.is_needed:
        raise UserError(
            f"No reward: give the instances of {factories.name} a get_reward method, or set "
            "reward.function."
        )
    has_model = any(term.source.model for term in reward.terms)
    if has_model and config.parallel.mode == "fsdp2" and config.rollout.max_staleness:
        raise UserError(
            "A sharded reward.model cannot score while the policy trains. Serve it at reward.url, "
            "or set parallel.mode=ddp or rollout.max_staleness=0."
        )


def _check_images_are_seen(config: Config, critic: Pretrained | None) -> None:
    """Refuse the parts of a run that would not see the images."""
    entries = [*reward_entries(config.reward).values(), *judge_entries(config.eval).values()]
    terms = [term for term, _ in entries]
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
                config.data.strict and any(term.url for term in terms),
                "The rows have images, and a reward.url or a reward.judge is sent the text alone. "
                "If it can score without them, set data.strict=false. A reward.function is given "
                "the images.",
            ),
        ]
    )


def _prompt_limit(config: Config, models: Sequence[TeacherSource | Room]) -> int | None:
    """Return the longest prompt that leaves room for a whole response in each of the models."""
    limit = config.data.max_prompt_tokens
    key = "rollout.max_new_tokens"
    max_new_tokens = config.rollout.max_new_tokens
    if config.eval.max_new_tokens is not None and config.eval.max_new_tokens > max_new_tokens:
        key = "eval.max_new_tokens"
        max_new_tokens = config.eval.max_new_tokens
    contexts = [(model.context, model.name) for model in models if model.context]
    if not contexts:
        return limit
    context, name = min(contexts)
    if (limit or 1) + max_new_tokens > context:
        culprit = "them" if limit else key
        raise UserError(
            f"A prompt (data.max_prompt_tokens={limit}) and a response ({key}="
            f"{max_new_tokens}) do not fit in the {context}-token context of {name}. "
            f"Lower {culprit}."
        )
    return limit or context - max_new_tokens
