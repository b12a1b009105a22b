"""The doctor's comparisons, made on what a trial left in its run folder."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from megarl.algorithms.algorithm import Algorithm
from megarl.algorithms.objectives import LikelihoodObjective, Objective
from megarl.doctor import tolerances
from megarl.doctor.reference import ReferenceModel, adapter_gradient
from megarl.doctor.states import Tensors, TrainingState
from megarl.doctor.tolerances import Deviation, relative_errors, worst
from megarl.learners.learner import LearnerSpec
from megarl.report.files import metric_lines
from megarl.sample import Sample, with_token_mean
from megarl.trainer.checkpoints.folder import CheckpointFolder
from megarl.trainer.logs.rollouts import find_rollouts, load_rollouts
from megarl.trainer.preflight.job import Job
from megarl.trainer.preflight.supervised import SupervisedJob
from megarl.trajectory import Floats, Trajectory


class Checks:
    """Compares a trial run with transformers and torch. Each check returns its worst deviation."""

    def __init__(self, job: Job | SupervisedJob) -> None:
        self._job, self._actor, self._folder = job, job.actor, Path(job.recipe.run.dir)
        others = job.others if isinstance(job, Job) else ()
        self._trained = [spec for spec in (job.actor, *others) if not spec.frozen]
        in_tf32 = job.actor.device == "cuda" and os.environ.get("NVIDIA_TF32_OVERRIDE") == "1"
        self._exact = job.actor.dtype == "float32" and not in_tf32

    def gradient(self) -> Deviation:
        """Compare the actor's gradient at step 1 with transformers'."""
        state = self._state(self._actor, 1)
        expected = self._reference_gradient(torch.float32, state)
        errors = relative_errors(state.gradient(None, self._actor.config.optimizer), expected)
        limits = dict.fromkeys(errors, tolerances.FP32)
        if not self._exact:
            rounding = relative_errors(self._reference_gradient(torch.bfloat16, state), expected)
            trained = {name: error for name, error in rounding.items() if ".lora_A." not in name}  # which have none
            limits |= tolerances.bf16_limits(trained)
        return worst(Deviation(name, error, limits[name]) for name, error in errors.items())

    def engine(self, step: int) -> Deviation:
        """Compare the log-probs that the engines gave their samples with the trainer's for the same tokens."""
        metrics, (mean_limit, token_limit) = self._metrics(step), self._log_prob_limits
        return worst(
            [
                Deviation("the mean log-prob", metrics["training/rollout_log_probs_diff_mean"], mean_limit),
                Deviation("one token's log-prob", metrics["training/rollout_log_probs_diff_max"], token_limit),
            ]
        )

    def optimizer(self, step: int) -> Deviation:
        """Compare each trained model's checkpoint of this step with one update by torch's Adam from the one before."""
        deviations = []
        for spec in self._trained:
            before, after, config = self._state(spec, step - 1), self._state(spec, step), spec.config.optimizer
            expected = before.after_adam(after.gradient(before, config), step - 1, config)
            compared = {
                "second moment": (after.second_moment, expected.second_moment),
                "update": (_change(before, after), _change(before, expected)),
            }
            for what, tensors in compared.items():
                for name, error in relative_errors(*tensors).items():
                    deviations.append(Deviation(f"the {spec.role.name}'s {what} of {name}", error, tolerances.ADAM))
        return worst(deviations)

    def served(self, step: int, export: Path) -> Deviation:
        """Compare what the workers computed at this step with transformers on the model exported just before it."""
        batch = self._samples(step)
        expected = np.concatenate(self._reference(export, torch.float32).log_probs(batch))
        if isinstance(self._job, Job):
            found = np.concatenate([sample.columns["engine_log_probs"] for sample in batch])
            subject, error = "the mean log-prob", np.abs(found - expected).mean()
        else:
            subject, error = "the loss", abs(self._metrics(step)["train/loss"] + expected.mean())
        return Deviation(subject, float(error), self._log_prob_limits[0])

    @functools.cached_property
    def _log_prob_limits(self) -> tuple[float, float]:
        """The limits for the mean log-prob difference, and for the largest.

        One replica's fault is diluted in the mean.
        """
        if self._exact:
            return tolerances.FP32, 10 * tolerances.FP32
        batch, folder = self._samples(1), self._actor.model.path
        exact, rounded = (self._reference(folder, dtype).log_probs(batch) for dtype in (torch.float32, torch.bfloat16))
        rounding = np.abs(np.concatenate(exact) - np.concatenate(rounded))
        # A token that is nearly tied between experts may go to either, and then its log-prob can change by any amount.
        has_experts = any("expert" in name for name in self._actor.architecture.tensors())
        largest = np.inf if has_experts else float(rounding.max())
        return tolerances.BF16_MARGIN * float(rounding.mean()), tolerances.BF16_MARGIN * largest

    def _reference_gradient(self, dtype: torch.dtype, state: TrainingState) -> Tensors:
        reference, architecture = self._reference(self._actor.model.path, dtype), self._actor.architecture
        gradient = reference.gradient(*self._first_update(reference), architecture)
        lora = self._actor.config.lora
        return adapter_gradient(gradient, state.weights, architecture, lora) if lora else gradient

    def _first_update(self, reference: ReferenceModel) -> tuple[Sequence[Sample], Objective]:
        """Rebuild step 1's samples and objective.

        At that step the KL's reference equals the actor, and a new critic gives zeros.
        """
        recipe, samples = self._job.recipe, self._samples(1)
        if isinstance(self._job, SupervisedJob):
            return with_token_mean(samples), LikelihoodObjective()

        def annotated(trajectory: Trajectory, log_probs: Floats) -> Trajectory:
            values = np.zeros_like(log_probs) if recipe.critic else None
            return trajectory.with_fields(old_log_probs=log_probs, reference_log_probs=log_probs, values=values)

        algorithm = Algorithm(
            recipe.algorithm.model_copy(update={"distill_coef": 0.0}), recipe.rollout.max_response_tokens
        )
        batch = list(map(annotated, self._rollouts(1), reference.log_probs(samples)))
        return algorithm.weighted(algorithm.with_advantages(batch), 1)[0], algorithm.objective

    def _reference(self, folder: Path, dtype: torch.dtype) -> ReferenceModel:
        return ReferenceModel(folder, dtype, self._actor.sampling.temperature)

    def _samples(self, step: int) -> list[Sample]:
        if isinstance(self._job, SupervisedJob):
            return [sample for example in self._job.train for sample in example]
        return list(map(Sample.of, self._rollouts(step)))

    def _rollouts(self, step: int) -> list[Trajectory]:
        return load_rollouts(find_rollouts(self._folder)[step])

    def _metrics(self, step: int) -> dict[str, float]:
        return next(row for row, _ in metric_lines(self._folder) if row.get("step") == step)

    def _state(self, spec: LearnerSpec, step: int) -> TrainingState:
        return TrainingState.read(
            CheckpointFolder(self._folder / "checkpoints").steps()[step] / spec.role.name, spec.saved
        )


def _change(before: TrainingState, after: TrainingState) -> Tensors:
    return {name: weight - before.weights[name] for name, weight in after.weights.items()}
