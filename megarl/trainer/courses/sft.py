"""Supervised fine-tuning, on the same learner and packing as RL."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace

from megarl.agents.tools.toolbox import describe_tools, schemas_of
from megarl.algorithms.objectives import LikelihoodObjective, with_equal_token_weights
from megarl.cluster.launch import find_devices, open_cluster
from megarl.config.placement import place_actor
from megarl.config.schema import Recipe
from megarl.data.adaptive import AdaptiveStream
from megarl.data.conversations import Conversation, to_trajectories
from megarl.data.tokenizer import Tokenizer, Tools
from megarl.errors import InputError
from megarl.hybrid_engine.startup import start_learners
from megarl.trainer.checkpoints.changes import describe_experiment, tokens_digest
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.courses.interface import Batch, Course, Devices, Engines, Unshared
from megarl.trainer.logs.metrics import Metrics
from megarl.trainer.logs.run_folder import open_run_folder
from megarl.trainer.preflight.prepare import check_sft_inputs
from megarl.trainer.preflight.prompts import dropped_notice
from megarl.trainer.preflight.sizes import check_vocabulary
from megarl.trainer.progress import Progress
from megarl.trainer.stopping import Stop
from megarl.trainer.supervisor import Supervisor
from megarl.training.backends import check_spec
from megarl.training.group import LearnerGroup
from megarl.training.learner import LearnerSpec
from megarl.training.schedule import learning_rate
from megarl.trajectory import Sampling, Trajectory
from megarl.weights.files.folder import open_folder

Example = list[Trajectory]  # one conversation


@dataclass(frozen=True)
class SupervisedJob:
    recipe: Recipe
    steps: int
    tokenizer: Tokenizer
    train: list[Example]
    val: list[Example]
    actor: LearnerSpec
    sizes: list[int]  # how many of `train` each file gave


def prepare_sft(recipe: Recipe, notice: Callable[[str], None]) -> SupervisedJob:
    """Raises InputError."""
    files, architecture = check_sft_inputs(recipe)
    device, folder = find_devices(recipe.cluster), open_folder(recipe.model.path, architecture)
    actor = LearnerSpec(
        folder, recipe.actor, recipe.model.dtype_on(device), device, Sampling(1.0, 0, ()), seed=recipe.run.seed
    )
    check_spec(actor)
    for text in folder.notices():
        notice(text)
    tokenizer = Tokenizer(folder.path, recipe.data.chat_template_args)
    tools = schemas_of(describe_tools(recipe.agent, recipe.sandbox))
    by_file = [_examples(key, found, tokenizer, tools, actor, notice) for key, found in files.items()]
    train, val = ([example for own in found for example in own] for found in by_file)
    if recipe.data.weights and not all(by_file[0]):
        raise InputError(
            f"no conversation of {recipe.data.train[by_file[0].index([])]} fits, so it cannot have a weight"
        )
    if unused := _keys_for_rl(recipe):
        notice(f"Supervised training does not use {', '.join(unused)}")
    return SupervisedJob(
        recipe, recipe.run.total_steps(len(train)), tokenizer, train, val, actor, list(map(len, by_file[0]))
    )


async def run_sft(job: SupervisedJob, progress: Progress, stop: Stop | None = None) -> None:
    recipe = job.recipe

    @contextlib.asynccontextmanager
    async def start(resuming: bool) -> AsyncIterator[Course]:
        async with open_cluster(recipe.cluster, job.actor.device) as cluster:
            actor, _ = await start_learners(cluster, place_actor(recipe), replace(job.actor, resuming=resuming))
            yield _Supervised(job, actor)

    texts = (part for example in job.train for t in example for part in (t.prompt.tokens, t.response))
    experiment = describe_experiment("sft", recipe, job.steps, [job.actor], tokens_digest(texts))
    with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
        progress.notice(f"{job.steps} steps of {recipe.run.prompts_per_step} conversations, from {len(job.train)}")
        await Supervisor(recipe, experiment, start, folder, progress, stop or Stop()).run()


class _Supervised:
    def __init__(self, job: SupervisedJob, actor: LearnerGroup) -> None:
        self._job, self._actor = job, actor
        self.devices: Devices = Unshared()
        self.trained, self.engines = [actor], Engines()

    async def batches(self, after: RunState) -> AsyncGenerator[Batch, None]:
        recipe = self._job.recipe
        data = recipe.data.model_copy(update={"sampler": None, "generator": None})
        stream = AdaptiveStream(self._job.train, self._job.sizes, data, recipe.run.seed)
        stream.resume(after.prompts_drawn, (), after.stream)
        for step in range(after.step + 1, self._job.steps + 1):
            started, drawn = time.perf_counter(), stream.draw(recipe.run.prompts_per_step)
            stream.use_up(drawn)
            batch = _numbered(list(drawn.values()))
            yield Batch(step, batch, batch, stream.drawn, [], started, started, stream.state())

    async def learn(self, batch: Batch, state: RunState) -> tuple[Metrics, RunState]:
        lr = learning_rate(self._job.recipe.actor.optimizer, batch.step, self._job.steps)
        return await self._actor.train([with_equal_token_weights(batch.trajectories)], LikelihoodObjective(), lr), state

    async def validate(self, step: int) -> Metrics:
        if not self._job.val:
            return {}
        log_probs = await self._actor.outputs(_numbered(self._job.val))
        return {"val/loss": -sum(float(own.sum(dtype=float)) for own in log_probs) / sum(map(len, log_probs))}


def _numbered(examples: Sequence[Example]) -> list[Trajectory]:
    return [replace(t, group=group, sample=i) for group, example in enumerate(examples) for i, t in enumerate(example)]


def _examples(
    key: str,
    files: list[list[Conversation]],
    tokenizer: Tokenizer,
    tools: Tools,
    actor: LearnerSpec,
    notice: Callable[[str], None],
) -> list[list[Example]]:
    def fits(example: Example) -> bool:
        return all(len(t.prompt.tokens) + len(t.response) <= actor.max_tokens for t in example)

    made = [[(own.origin, to_trajectories(own, tokenizer, tools)) for own in file] for file in files]
    kept = [[example for _, example in file if fits(example)] for file in made]
    found, left = sum(map(len, files)), [t for file in kept for example in file for t in example]
    limit = f"over the {actor.max_tokens} tokens that actor.max_tokens_per_microbatch and the model allow"
    if found and not left:
        raise InputError(f"every conversation of {key} is {limit}")
    if dropped := [origin for file in made for origin, example in file if not fits(example)]:
        notice(dropped_notice(key, len(dropped), found - len(dropped), limit, dropped))
    check_vocabulary(actor.architecture, (part for t in left for part in (t.prompt.tokens, t.response)))
    return kept


def _keys_for_rl(recipe: Recipe) -> list[str]:
    given = recipe.model_dump(exclude_defaults=True)
    sections = [name for name in ("algorithm", "rollout", "critic", "reference", "reward") if given.get(name)]
    keys = {
        "data": ["max_prompt_tokens", "sampler", "generator"],
        "cluster": ["placement"],
        "run": ["max_staleness", "updates_per_step", "passes_per_step", "save_rollouts", "replay"],
    }
    return sections + [f"{name}.{key}" for name, own in keys.items() for key in own if key in given.get(name, {})]
