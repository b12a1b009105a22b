"""The RL algorithm, from top to bottom: generate, score, compute advantages, update, and sync the weights."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial

from megarl.algorithms.algorithm import Algorithm
from megarl.algorithms.objectives import Objective, ValueObjective
from megarl.cluster.workers import together
from megarl.config.roles import ACTOR, CRITIC, REFERENCE, Role
from megarl.learners.schedule import learning_rate
from megarl.trainer.checkpoints.changes import describe_experiment
from megarl.trainer.logs.metrics import Metrics, kl_metrics
from megarl.trainer.logs.run_folder import open_run_folder
from megarl.trainer.loops.experience import Early, Experience
from megarl.trainer.loops.head_start import HeadStart, annotating_roles
from megarl.trainer.loops.rule_scoring import open_rule_scoring
from megarl.trainer.preflight.job import Job
from megarl.trainer.preflight.summary import describe
from megarl.trainer.progress import Progress
from megarl.trainer.run import Batch, EarlyPart, Run
from megarl.trainer.session import AsyncSession
from megarl.trainer.stopping import Stop
from megarl.trainer.supervisor import Supervisor
from megarl.trajectory import Trajectory

Batches = Callable[[Early], AsyncGenerator[Batch[Trajectory], None]]


async def run_rl(job: Job, progress: Progress, stop: Stop) -> None:
    """Start or resume the run in `run.dir`. If `stop` is requested, save a checkpoint and raise Stopped."""

    async def loop(session: AsyncSession, run: Run) -> None:
        async with scorers.spread_over(session.cluster, progress.notice):
            experience = Experience(job, session, scorers, folder, progress)
            await run.begin(experience.validate)
            await train(session, run, partial(experience.batches, run.state), job.steps)

    async with open_rule_scoring(job, progress.notice) as scorers:
        experiment = describe_experiment("train", job.recipe, job.steps, (job.actor, *job.others), job.train.digests)
        with open_run_folder(job.recipe, job.tokenizer, progress.notice) as folder:
            progress.notice(describe(job))
            await Supervisor(job.session, experiment, loop, folder, progress, stop).run()


async def train(session: AsyncSession, run: Run, batches: Batches, steps: int) -> None:
    """Take one RL step on each batch of scored trajectories. The learning-rate schedules span `steps` steps."""
    algorithm = Algorithm.of(session.recipe, run.state.kl_coef)
    head_start = HeadStart(session, algorithm)

    async def start_early(part: EarlyPart) -> None:
        with run.uninterrupted():
            await head_start.add(part)

    async with contextlib.aclosing(batches(start_early)) as generated:
        async for batch in generated:  # 1. Generate, and 2. score each answer as it ends
            async with run.step(batch):  # on leaving, this validates if that is due, and logs
                metrics = batch.metrics | await session.probe_metrics()
                metrics |= await learn(
                    session, algorithm, batch.items, batch.step, steps, head_start, run.log_advantages
                )
                await run.accept(batch, metrics, algorithm.kl_coef)  # this saves a checkpoint if one is due
                await session.update_weights()  # 6. Sync the new weights to the engines
            head_start = HeadStart(session, algorithm)


async def learn(
    session: AsyncSession,
    algorithm: Algorithm,
    batch: Sequence[Trajectory],
    step: int,
    steps: int,
    early: HeadStart,
    log_advantages: Callable[[Sequence[Trajectory]], None] = lambda _: None,
) -> Metrics:
    """Update the critic, if there is one, and the actor on one step's trajectories. `step` counts from 1 to `steps`."""
    recipe, critic = session.recipe, session.recipe.critic
    scored = [trajectory for trajectory in early.annotated(batch) if trajectory.reward is not None]

    # 3. Compute what the advantages and losses need, from the reference, the teachers, the critic and the actor.
    scored, timings = await session.annotated(scored, annotating_roles(session, algorithm))
    metrics = early.timings | {name: seconds + early.timings[name] for name, seconds in timings.items()}

    # 4. Compute advantages, and the critic's returns.
    scored = algorithm.with_advantages(scored)
    log_advantages(scored)

    # 5. Update the critic and the actor, at the same time if they have different devices.
    async def update(role: Role, objective: Objective, lr: float) -> Metrics:
        if early.began(role):
            return await early.finish(role, scored, objective, lr)
        divide = algorithm.updates if role is ACTOR else algorithm.weighted
        updates = divide(scored, recipe.run.updates_per_step)
        return await session.train(role, updates, objective, lr, recipe.run.passes_per_step)

    training = []
    if critic:
        training.append(update(CRITIC, ValueObjective(critic.value_clip), learning_rate(critic.optimizer, step, steps)))
    warmup = critic.warmup_steps if critic else 0
    if step > warmup:  # the actor's schedule begins when the critic's warm-up ends
        lr = learning_rate(recipe.actor.optimizer, step - warmup, steps - warmup)
        training.append(update(ACTOR, algorithm.objective, lr))
    for trained in await together(training):
        metrics |= trained

    if session.has(REFERENCE):
        kl = algorithm.mean_kl(scored) if algorithm.kl_in_reward else metrics.get("actor/kl")
        metrics |= kl_metrics(kl, algorithm.kl_coef, recipe.algorithm.kl_in)
        if kl is not None:
            algorithm.adapt_kl_coef(kl, len(scored))
    return metrics
