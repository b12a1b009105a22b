"""Supervised fine-tuning, on the same learner and packing as RL."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from megarl.algorithms.objectives import LikelihoodObjective, with_equal_token_weights
from megarl.cluster.devices import find_devices
from megarl.cluster.launch import open_cluster
from megarl.config.schema import Recipe
from megarl.data.conversations import Conversation, read_conversations, to_trajectories
from megarl.data.stream import PromptStream
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.hybrid_engine.startup import start_learners
from megarl.trainer.export import export_actor
from megarl.trainer.metrics import Metrics
from megarl.trainer.progress import Progress
from megarl.trainer.run_folder import open_run_folder
from megarl.trainer.sizes import check_learner_sizes, check_vocabulary
from megarl.training.group import LearnerGroup
from megarl.training.learner import LearnerSpec
from megarl.training.megatron import check_spec
from megarl.training.schedule import learning_rate
from megarl.trajectory import Sampling, Trajectory
from megarl.weights.folder import find_architecture, open_folder

Example = list[Trajectory]  # one conversation


@dataclass(frozen=True)
class SupervisedJob:
    recipe: Recipe
    steps: int
    tokenizer: Tokenizer
    train: list[Example]
    val: list[Example]
    actor: LearnerSpec


def prepare_sft(recipe: Recipe, notice: Callable[[str], None]) -> SupervisedJob:
    """Raises InputError."""
    files = {"data.train": read_conversations(recipe.data.train), "data.val": read_conversations(recipe.data.val or [])}
    architecture = find_architecture(recipe.model.path)
    check_learner_sizes("actor", recipe.actor.parallel, architecture)
    device, folder = find_devices(recipe.cluster), open_folder(recipe.model.path, architecture)
    actor = LearnerSpec(folder, recipe.actor, recipe.model.dtype_on(device), device, Sampling(1.0, 0, ()))
    check_spec(actor)
    tokenizer = Tokenizer(folder.path, recipe.data.chat_template_args)
    train, val = (_examples(key, found, tokenizer, actor, notice) for key, found in files.items())
    if unused := _keys_for_rl(recipe):
        notice(f"Supervised training does not use {', '.join(unused)}")
    return SupervisedJob(recipe, recipe.run.total_steps(len(train)), tokenizer, train, val, actor)


async def run_sft(job: SupervisedJob, progress: Progress) -> None:
    recipe, run = job.recipe, job.recipe.run
    stream = PromptStream(job.train, run.seed, recipe.data.shuffle)
    with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
        progress.notice(f"{job.steps} steps of {run.prompts_per_step} conversations, from {len(job.train)}")
        progress.phase("starting workers")
        async with open_cluster(recipe.cluster, job.actor.device) as cluster:
            actor, _ = await start_learners(cluster, recipe.cluster, job.actor)
            progress.phase("training")
            for step in range(job.steps + 1):
                metrics = (
                    await _train(job, actor, step, list(stream.draw(run.prompts_per_step).values())) if step else {}
                )
                if job.val and run.validates_at(step, job.steps):
                    metrics["val/loss"] = await _mean_loss(actor, _numbered(job.val))
                folder.log_metrics(step, metrics)
                progress.step(step, job.steps, metrics)
            await export_actor(actor, recipe.cluster, folder.path / "hf")
    progress.notice(f"Done. The trained model is in {folder.path / 'hf'}")


async def _train(job: SupervisedJob, actor: LearnerGroup, step: int, examples: list[Example]) -> Metrics:
    started, lr = time.perf_counter(), learning_rate(job.recipe.actor.optimizer, step, job.steps)
    metrics = await actor.train([with_equal_token_weights(_numbered(examples))], LikelihoodObjective(), lr)
    seconds = time.perf_counter() - started
    return metrics | {"timing_s/step": seconds, "perf/mfu/actor": actor.flops / seconds / actor.peak_flops}


async def _mean_loss(actor: LearnerGroup, batch: list[Trajectory]) -> float:
    log_probs = await actor.outputs(batch)
    return -sum(float(own.sum(dtype=float)) for own in log_probs) / sum(map(len, log_probs))


def _numbered(examples: Sequence[Example]) -> list[Trajectory]:
    return [replace(t, group=group, sample=i) for group, example in enumerate(examples) for i, t in enumerate(example)]


def _examples(
    key: str, found: list[Conversation], tokenizer: Tokenizer, actor: LearnerSpec, notice: Callable[[str], None]
) -> list[Example]:
    examples = [to_trajectories(conversation, tokenizer) for conversation in found]
    kept = [own for own in examples if all(len(t.prompt.tokens) + len(t.response) <= actor.max_tokens for t in own)]
    limit = f"over the {actor.max_tokens} tokens that actor.max_tokens_per_microbatch and the model allow"
    if found and not kept:
        raise InputError(f"every conversation of {key} is {limit}")
    if len(kept) < len(found):
        notice(f"Dropped {len(found) - len(kept)} of {len(found)} rows of {key}: {limit}")
    check_vocabulary(actor.architecture, (part for own in kept for t in own for part in (t.prompt.tokens, t.response)))
    return kept


def _keys_for_rl(recipe: Recipe) -> list[str]:
    given = recipe.model_dump(exclude_defaults=True)
    sections = [name for name in ("algorithm", "rollout", "critic", "reward") if given.get(name)]
    keys = {"data": ["max_prompt_tokens"], "run": ["updates_per_step", "passes_per_step", "save_rollouts", "replay"]}
    return sections + [f"{name}.{key}" for name, own in keys.items() for key in own if key in given.get(name, {})]
