"""What `megarl.Session` does on its event loop: checking each call, and keeping count of steps, seeds and gradients."""

import contextlib
import math
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megarl.agents.single_turn import Episode
from megarl.agents.tools.toolbox import schemas_of
from megarl.algorithms.covariance import SELECTED, with_selection
from megarl.algorithms.objectives import FunctionObjective, LikelihoodObjective, Objective, PolicyObjective
from megarl.api import checkpoints
from megarl.api.inputs import checked_samples, to_prompts
from megarl.api.losses import Loss, Normaliser, objective_for, weighted
from megarl.cluster.workers import together
from megarl.config.fields import MAX_SAMPLES_PER_STEP
from megarl.config.roles import ACTOR, CRITIC, REFERENCE, TEACHER, Role, role_named
from megarl.config.schema import Recipe
from megarl.errors import InputError, RunError, WorkerLostError, did_you_mean
from megarl.learners.group import LossError
from megarl.learners.learner import Learner
from megarl.learners.metrics import loss_metrics, update_metrics
from megarl.rewards.transcripts import with_transcript
from megarl.sample import BUILT_IN_COLUMNS, FIELDS, Sample
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.checkpoints.models import ModelFiles
from megarl.trainer.logs.metrics import Metrics
from megarl.trainer.preflight.job import Job
from megarl.trainer.preflight.session import prepare_session
from megarl.trainer.session import TRAINING_SEEDS, AsyncSession, open_session
from megarl.trainer.stopping import to_the_end
from megarl.trajectory import Floats, SampleCall, Trajectory

_HOW_TO_GET = {
    REFERENCE: "set algorithm.kl_coef above 0",
    CRITIC: "set algorithm.name=ppo",
    TEACHER: "set algorithm.name=distill and teacher.path",
}


class SessionClient:
    """The asynchronous implementation of `megarl.Session`, where the calls are documented.

    Each method checks its arguments before it changes anything.
    """

    def __init__(self, job: Job, session: AsyncSession, files: ModelFiles, notice: Callable[[str], None]) -> None:
        self.job, self._session, self._files, self._notice = job, session, files, notice
        self.step = 0
        self._prompts_sampled = 0  # numbers the groups, and so seeds them as `megarl train` does
        self._gradients: dict[Role, Normaliser] = {}  # for each model with a gradient that is not yet applied
        self._current_from = 0  # the first version of the engines' weights that equals the actor's present weights
        self._id = secrets.token_hex(8)  # marks the trajectories that this session sampled
        self._weights_problem: str | None = None  # why the weights may be a mix of two sets, if they may
        self._gradient_is_lost = False  # a rank failed in the middle of a pass, and may hold part of a gradient
        self._said: set[str] = set()

    async def sample(self, given: Iterable[Any], n: int, temperature: float, max_tokens: int) -> list[list[Trajectory]]:
        job, sampling = self.job, self.job.actor.sampling
        self._check_weights_are_whole()
        prompts = to_prompts(given, job, schemas_of(job.agents.tools) if job.agents else ())
        if max_tokens > sampling.max_tokens:
            raise InputError(f"max_tokens={max_tokens} is above rollout.max_response_tokens={sampling.max_tokens}")
        if len(prompts) * n > MAX_SAMPLES_PER_STEP:
            raise InputError(f"{len(prompts)} prompts x n={n} is over the limit of {MAX_SAMPLES_PER_STEP} in a call")
        sampling = replace(
            sampling if temperature else sampling.greedy(), temperature=temperature, max_tokens=max_tokens
        )
        seed, first = (job.recipe.run.seed, TRAINING_SEEDS), self._prompts_sampled
        episodes = [
            Episode(prompt, group, index, sampling, seed)
            for group, prompt in enumerate(prompts, first)
            for index in range(n)
        ]
        await to_the_end(self._session.update_weights())  # Ctrl-C must not leave a sync half done
        answers = await together(map(self._session.generate, episodes))
        self._prompts_sampled += len(prompts)
        if failures := [answer.failure for answer in answers if answer.failure]:
            self._notice(f"{len(failures)} of {len(answers)} episodes failed. The first: {failures[0]}")
        call = SampleCall(self._id, temperature)
        answers = [with_transcript(answer, job.tokenizer).with_fields(sample_call=call) for answer in answers]
        return [answers[start : start + n] for start in range(0, len(answers), n)]

    async def outputs(self, role_name: str, given: Iterable[Sample]) -> list[Floats]:
        """Return the named model's log-probs, or the critic's values, at each sample's trained tokens."""
        role = role_named(role_name)
        self._check_weights_are_whole()
        if not self._session.has(role):
            raise InputError(f"this session has no {role.name} model; {_HOW_TO_GET[role]}")
        model = self._session.learners.get(role, self._session.actor).spec
        return await self._session.outputs(role, checked_samples(given, model))

    async def forward_backward(self, given: Iterable[Sample], loss: Loss | None) -> Metrics:
        self._check_can_train()
        samples = checked_samples(given, self.job.actor)
        role, objective = objective_for(loss, self.job.recipe, samples)
        if role is not ACTOR:
            checked_samples(samples, self._session.learners[role].spec)
        samples = [sample for sample in samples if sample.trained_tokens]
        if not samples:
            raise InputError("forward_backward needs at least one trained token, and these samples have none")
        samples, normaliser = weighted(samples, self.job.recipe)
        total = self._gradients[role].plus(normaliser) if role in self._gradients else normaliser
        if "old_log_probs" in objective.columns:
            samples = [self._with_old_log_probs(sample, objective) for sample in samples]
        if isinstance(objective, FunctionObjective):
            await self._check_loss_can_be_sent(objective)
        else:
            self._warn_of_unread_columns(samples)
        if isinstance(objective, PolicyObjective):
            samples = await self._with_what_it_reads(samples, objective)
        elif isinstance(objective, LikelihoodObjective):  # the likelihood of given tokens is over the whole vocabulary
            samples = [sample.with_fields(allowed=None) for sample in samples]
        try:
            losses = await self._session.forward_backward(role, samples, objective)
        except LossError as error:
            self._gradients.pop(role, None)
            raise InputError(f"{error}\nThe gradient since the last optim_step was dropped") from None
        except RunError:
            self._gradients.clear()
            self._gradient_is_lost = True
            raise
        self._gradients[role] = total
        return _without_unmeasured_gaps(loss_metrics(losses, normaliser.scale))

    async def optim_step(self, rates: Mapping[str, float]) -> Metrics:
        self._check_can_train()
        if not self._gradients:
            raise InputError("there is no gradient to step with; call forward_backward first")
        metrics: Metrics = {}
        for role in list(self._gradients):
            lr, scale = rates[role.name], self._gradients.pop(role).scale
            self._weights_problem = f"the {role.name}'s update failed part of the way; open a new Session"
            record = await self._session.optim_step(role, lr, scale)
            self._weights_problem = None
            metrics |= update_metrics(role.name, [record]) | {f"{role.name}/lr": lr}
            if not math.isfinite(record.step.grad_norm):
                self._notice(f"Warning: the {role.name}'s gradient is not finite, so its update was skipped")
            elif role is ACTOR:
                self._mark_weights_changed()
        self.step += 1
        return _without_unmeasured_gaps(metrics)

    async def save(self, path: checkpoints.PathLike) -> Path:
        self._check_weights_are_whole()
        if self._gradients:
            raise InputError("a checkpoint holds no gradient, and there is one; call optim_step first")
        state = RunState(step=self.step, prompts_drawn=self._prompts_sampled)
        return await checkpoints.save_checkpoint(self._session, self._files, state, path)

    async def load(self, path: checkpoints.PathLike) -> None:
        checkpoint = checkpoints.find_checkpoint(self._session, path, self._notice)
        await self._files.check_shared(checkpoint.path, str(checkpoint.path))
        await self._session.begin_training()
        for role in list(self._gradients):
            del self._gradients[role]
            await self._session.discard_gradient(role)
        self._weights_problem = f"{checkpoint.path} was loaded only in part; load another checkpoint first"
        self._mark_weights_changed()
        await self._files.load(checkpoint.path, checkpoint.manifest.updates)
        self._weights_problem = None
        self.step, self._prompts_sampled = checkpoint.manifest.state.step, checkpoint.manifest.state.prompts_drawn

    async def export(self, path: checkpoints.PathLike) -> Path:
        self._check_weights_are_whole()
        return await checkpoints.export_model(self._session, self._files, path)

    def _check_weights_are_whole(self) -> None:
        """Raise RunError if a `load` or an update failed part-way, and so may have left two sets of weights mixed."""
        if self._weights_problem:
            raise RunError(self._weights_problem)

    def _check_can_train(self) -> None:
        self._check_weights_are_whole()
        if self._gradient_is_lost:
            raise RunError("a rank failed in an earlier forward_backward; `save`, and `load` that into a new Session")

    async def _check_loss_can_be_sent(self, objective: Objective) -> None:
        try:
            await self._session.actor.ranks.call(Learner.receive, objective)
        except WorkerLostError:
            raise
        except (RunError, TypeError) as error:  # Ray raises TypeError for what it cannot pickle
            raise InputError(
                "the loss cannot be sent to the trainer's processes. It must not refer to the session, an open file or "
                f"a lock, and its module must have been importable when the session opened: {error}"
            ) from None

    def _warn_of_unread_columns(self, samples: Sequence[Sample]) -> None:
        """Name each column that no built-in loss reads, since it may be a misspelling."""
        for name in sorted({name for sample in samples for name in sample.columns}.difference(BUILT_IN_COLUMNS)):
            hint = did_you_mean(name, (*BUILT_IN_COLUMNS, *FIELDS))
            self._say_once(f"Warning: the built-in losses do not read the column {name}{hint}")

    def _say_once(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            self._notice(notice)

    def _mark_weights_changed(self) -> None:
        self._current_from = self._session.workers.hybrid_engine.version + 1

    def _with_old_log_probs(self, sample: Sample, objective: Objective) -> Sample:
        """Use the engine's log-probs as old log-probs, if a sample has none and was drawn with other weights."""
        call, temperature = sample.sample_call, self.job.recipe.rollout.temperature
        if sample.version is None or "old_log_probs" in sample.columns:
            return sample
        if call and call.session == self._id and sample.version >= self._current_from:
            return sample
        if call and call.temperature != temperature:
            problem = (
                f"a sample was drawn by earlier weights at temperature {call.temperature:g}, so the engine's log-probs "
                f"cannot be its old log-probs at rollout.temperature={temperature:g}. Before the next optim_step after "
                "sampling, give it the result of `log_probs` as the column old_log_probs"
            )
            if not isinstance(objective, FunctionObjective):
                raise InputError(problem)
            self._say_once(f"Warning, if your loss reads tokens.old_log_probs: {problem}")
        return sample.with_fields(columns={**sample.columns, "old_log_probs": sample.columns["engine_log_probs"]})

    async def _with_what_it_reads(self, samples: list[Sample], objective: PolicyObjective) -> list[Sample]:
        """Return the samples with whatever the loss needs of the reference, the teacher and the old policy."""
        if objective.kl_coef:
            samples = await self._with_column(samples, REFERENCE)
        if objective.config.distills_whole_vocabulary:
            states = await self._session.teacher_states(TEACHER, samples)
            samples = [sample.with_fields(teacher_states=state) for sample, state in zip(samples, states, strict=True)]
        elif objective.config.distill_coef:
            samples = await self._with_column(samples, TEACHER)
        if SELECTED in objective.columns:
            samples = with_selection(await self._with_column(samples, ACTOR), objective.config)
        return samples

    async def _with_column(self, samples: list[Sample], role: Role) -> list[Sample]:
        """Return the samples, with a model's log-probs computed for those that lack them."""
        lacking = [sample for sample in samples if role.column not in sample.columns]
        found = dict(zip(lacking, await self.outputs(role.name, lacking) if lacking else [], strict=True))
        return [
            sample.with_fields(columns={**sample.columns, role.column: found[sample]}) if sample in found else sample
            for sample in samples
        ]


@contextlib.asynccontextmanager
async def open_client(recipe: Recipe, notice: Callable[[str], None]) -> AsyncIterator[SessionClient]:
    """Start the recipe's workers, and yield a client for them. Raises InputError if its models fail their checks."""
    job = prepare_session(recipe, notice)
    async with open_session(job.session, notice) as session:
        yield SessionClient(job, session, await ModelFiles.start(session), notice)


def _without_unmeasured_gaps(metrics: Metrics) -> Metrics:
    """Drop the comparisons with the engine if they are NaN, as they are for samples that no engine drew."""
    return {
        name: value
        for name, value in metrics.items()
        if not (name.startswith("training/rollout_") and math.isnan(value))
    }
