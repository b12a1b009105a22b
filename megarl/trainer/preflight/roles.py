"""The models beside the actor: reference, teachers, critic, judge and reward model, each checked against the job."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from megarl.config.engines import CAPABILITIES
from megarl.config.parallel import EngineParallel
from megarl.config.placement import learner_config
from megarl.config.plugins import load_function
from megarl.config.reward import JudgeConfig
from megarl.config.roles import CRITIC, JUDGE, REFERENCE, REWARD_MODEL, TEACHER, Role, teacher_for, teacher_roles
from megarl.config.schema import Recipe
from megarl.data.images.processor import ImageProcessor
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError, did_you_mean
from megarl.images import ImageKey
from megarl.models.architecture import Architecture
from megarl.planner.models import Models, with_its_tower
from megarl.planner.shortcuts import savings_of
from megarl.planner.validation import engine_layout_error
from megarl.trainer.preflight.job import Job, ServedJudgeSpec
from megarl.trainer.preflight.sizes import check_tokens
from megarl.trajectory import Sampling, before_answer
from megarl.weights.files.folder import ModelFolder, find_architecture, open_settings, with_megatron_weights

if TYPE_CHECKING:
    from megarl.learners.learner import LearnerSpec

OpenModel = Callable[[str, Architecture, str], ModelFolder]  # as `open_folder`
_PROBE_SIZES = (40, 30), (640, 480), (3000, 2000)


def open_actor(recipe: Recipe, architecture: Architecture, open_model: OpenModel) -> ModelFolder:
    """Open `model.path`, with the weights of `model.megatron_weights` if that is set. Raises InputError."""
    if checkpoint := recipe.model.megatron_weights:
        return with_megatron_weights(open_settings(recipe.model.path, architecture), checkpoint)
    return open_model(recipe.model.path, architecture, "model.path")


def reader_spec(
    recipe: Recipe,
    role: Role,
    actor: "LearnerSpec",
    tokenizer: Tokenizer,
    model: Architecture,
    longest: int,
    open_model: OpenModel,
) -> "LearnerSpec":
    """Return the spec of a reference or a teacher, which must read the actor's tokens, `longest` in a sequence."""
    spec = _frozen(recipe, actor, role)
    if role is REFERENCE and recipe.reference.path is None:
        return spec
    path = str(role.model_path(recipe))
    given = f"{role.model_key}={path}"
    if model.scalar_head:
        raise InputError(f"{given} is a sequence classifier, where a causal model is needed")
    folder = open_model(path, model, role.model_key)
    if difference := tokenizer.vocabulary_difference(folder.tokenizer_path):
        raise InputError(f"{given} must have model.path's vocabulary, since it reads its tokens, and {difference}")
    if model.vocab < min(tokenizer.size, actor.architecture.vocab):
        raise InputError(f"{given} has {model.vocab} rows in its embedding, fewer than the vocabulary has tokens")
    if role.truncated and actor.sampling.allowed_sets and model.vocab < actor.architecture.vocab:
        raise InputError(f"{given} has fewer logits than the actor, so it cannot follow rollout.top_p and top_k")
    if longest > model.context:
        raise InputError(
            f"{given} can read {model.context} tokens, and a sequence may have {longest}; lower the limits"
        )
    if role is not REFERENCE and (temperature := recipe.teacher.temperature):
        spec = replace(spec, sampling=replace(spec.sampling, temperature=temperature))
    return replace(spec, model=folder, images=_processor_for(given, folder, actor))


def _processor_for(given: str, folder: ModelFolder, actor: "LearnerSpec") -> ImageProcessor | None:
    """Return another model's own image processor. Raises InputError unless it gives an image the actor's tokens."""
    if actor.images is None:
        return None
    processor = replace(actor.images, folder=folder.path)
    for key in (ImageKey(b"", *size) for size in _PROBE_SIZES):
        if processor.text_of(key) != actor.images.text_of(key):
            raise InputError(
                f"{given} must make the same tokens of an image as model.path, since it reads that model's, and "
                f"does not for {key.width} x {key.height} pixels"
            )
    return processor


def with_other_roles(
    job: Job, models: Models, open_model: OpenModel, longest: int, notice: Callable[[str], None]
) -> Job:
    """Return the job with its other models. `longest` bounds a sequence in training. Raises InputError."""
    recipe, reward = job.recipe, job.recipe.reward
    readers = {REFERENCE: longest} if recipe.loads_reference else {}
    if teachers := teacher_roles(recipe):
        _check_teachers(job, models, notice)
        readers |= dict.fromkeys(teachers, job.engine.max_sequence_tokens)  # they read validation's answers too
    frozen = (
        reader_spec(recipe, role, job.actor, job.tokenizer, models[role.name], tokens, open_model)
        for role, tokens in readers.items()
    )
    job = replace(job, others=(*frozen, *_critic(job, open_model, longest)))
    if job.actor.images and (reward.judge or reward.model):
        notice("Warning: a judge or a reward model reads only the text of a prompt, and does not see its images")
    if reward.judge is not None and reward.judge.url is None:
        job = _with_served_judge(job, reward.judge, models["judge"], open_model)
    return job if reward.model is None else _with_reward_model(job, reward.model, models["reward"], open_model)


def end_tokens(folder: ModelFolder, tokenizer: Tokenizer, multi_turn: bool) -> tuple[int, ...]:
    """Return the tokens that end a turn: those in the model's settings, and those that its chat template uses."""
    return tuple(sorted(folder.stop_tokens() | tokenizer.end_tokens(with_calls=multi_turn)))


def _check_teachers(job: Job, models: Models, notice: Callable[[str], None]) -> None:
    recipe, sources = job.recipe, {prompt.data_source for prompt in job.probe_prompts}
    used = {teacher_for(recipe, source) for source in sorted(sources)}
    if sources and recipe.teacher.path and TEACHER not in used:
        notice("Warning: teacher.by_source leaves teacher.path no rows, and it is loaded all the same")
    if sources:
        for source in sorted(recipe.teacher.by_source.keys() - sources):
            notice(f"Warning: teacher.by_source names {source!r}, which no row has{did_you_mean(source, sources)}")
    for role in ("actor", *(teacher.name for teacher in teacher_roles(recipe))):
        if recipe.algorithm.distills_whole_vocabulary and not savings_of(recipe, role, models[role]).chunked_head:
            raise InputError(
                f"algorithm.divergence={recipe.algorithm.divergence} needs logits that are a plain product, and the "
                f"{role}'s `{models[role].family}` scales, caps or shifts them; use algorithm.divergence=sampled"
            )


def _critic(job: Job, open_model: OpenModel, longest: int) -> Iterator["LearnerSpec"]:
    from megarl.learners.backends import check_spec

    recipe, critic, folder, images = job.recipe, job.recipe.critic, job.actor.model, job.actor.images
    if critic is None:
        return
    if critic.warmup_steps >= job.steps:
        raise InputError(f"critic.warmup_steps={critic.warmup_steps} leaves none of the {job.steps} steps to the actor")
    if critic.path is not None:
        architecture = with_its_tower(recipe, "critic", find_architecture(critic.path, "critic.path", critic.backend))
        if longest > check_tokens(recipe, architecture, job.train, job.val):
            raise InputError(f"critic.path={critic.path} cannot read {longest} tokens; lower data.max_prompt_tokens")
        folder = open_model(critic.path, architecture, "critic.path")
        same_tokens = job.tokenizer.has_the_vocabulary_of(folder.tokenizer_path)
        if architecture.vocab < job.actor.architecture.vocab or not same_tokens:
            raise InputError(f"critic.path={critic.path} must have model.path's vocabulary, since it reads its tokens")
        images = _processor_for(f"critic.path={critic.path}", folder, job.actor)
    alone = "critic" in job.placement.pools
    spec = replace(job.actor, role=CRITIC, model=folder, config=critic, alone=alone, images=images)
    check_spec(spec)
    yield spec


def _with_served_judge(job: Job, config: JudgeConfig, model: Architecture, open_model: OpenModel) -> Job:
    from megarl.rollout.backends import ENGINES

    key = "reward.judge.model"
    if model.scalar_head:
        raise InputError(f"{key}={config.model} is a sequence classifier; give it as reward.model")
    if problem := engine_layout_error("reward.judge", EngineParallel(config.tp), model):
        raise InputError(problem)
    if config.tp > 1 and not CAPABILITIES[job.engine.name].tensor_parallel:
        raise InputError(f"reward.judge.tp={config.tp} needs rollout.engine=sglang or vllm")
    room = min(config.max_prompt_tokens, model.context - config.max_tokens)
    if room < 1:
        raise InputError(f"reward.judge.max_tokens={config.max_tokens} leaves the judge no room for its prompt")
    if config.parse:
        load_function("reward.judge.parse", config.parse)
    folder = open_model(config.model, model, key)
    tokenizer = Tokenizer(folder.tokenizer_path, {})
    learner = replace(_frozen(job.recipe, job.actor, JUDGE), model=folder)
    engine = replace(
        job.engine,
        folder=folder.path,
        architecture=model,
        parallel=EngineParallel(config.tp),
        max_sequence_tokens=room + config.max_tokens,
        memory_fraction=config.memory_fraction,
        metrics=False,
        routes=False,
        fp8=False,
        allowed_sets=False,
        tokenizer=None,
        images=None,
    )
    ENGINES[job.engine.name].check(replace(engine, args={}))
    sampling = Sampling(0.0, config.max_tokens, end_tokens(folder, tokenizer, multi_turn=False))
    return replace(job, others=(*job.others, learner), judge=ServedJudgeSpec(engine, tokenizer, sampling, room))


def _with_reward_model(job: Job, path: str, architecture: Architecture, open_model: OpenModel) -> Job:
    if not architecture.scalar_head:
        raise InputError(f"reward.model={path} is a causal language model, not a sequence classifier")
    spec = replace(_frozen(job.recipe, job.actor, REWARD_MODEL), model=open_model(path, architecture, "reward.model"))
    tokenizer = Tokenizer(spec.model.tokenizer_path, {})
    for messages in itertools.chain(job.train.conversations(), job.val.conversations()):  # its template must take all
        answered = [*before_answer(messages), {"role": "assistant", "content": ""}]
        tokenizer.render("reward.model", answered, for_generation=False)
    return replace(job, others=(*job.others, spec), reward_tokenizer=tokenizer)


def _frozen(recipe: Recipe, actor: "LearnerSpec", role: Role) -> "LearnerSpec":
    shares_its_pool = role.section == "teacher" and len(teacher_roles(recipe)) > 1
    alone = bool(role.own_devices(recipe)) and not shares_its_pool
    return replace(actor, role=role, config=learner_config(recipe, role.name), frozen=True, alone=alone)
