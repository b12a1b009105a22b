"""The recipe's `run` section: a run's length, its steps' sizes, and what it saves and logs."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megarl.config.fields import (
    Count,
    CountOrZero,
    Epochs,
    OneOrList,
    Positive,
    Prompts,
    Repeats,
    Seconds,
    Section,
    Seed,
    Staleness,
    Text,
)
from megarl.config.trackers import MlflowConfig, SwanlabConfig, WandbConfig


class RunConfig(Section):
    dir: Text = Field(
        "runs/example", description="The [run folder](runs.md#the-run-folder), which gets all of the run's output."
    )
    steps: Count | None = Field(
        None, description="The number of steps to train. If neither this nor `epochs` is set, it is 100."
    )
    epochs: Epochs | None = Field(
        None, description="The number of passes over `data.train`, rounded up to a whole step."
    )
    max_epochs: Count | None = Field(
        None,
        description="With `steps`, stop earlier if this many epochs are done first. Each epoch is rounded down to "
        "whole steps.",
    )
    prompts_per_step: Prompts = Field(256, description="The number of prompts in one step, over all devices.")
    updates_per_step: Prompts = Field(
        1,
        description="The number of optimizer updates (mini-batches) in one step. Each takes an equal share of the "
        "prompts.",
    )
    passes_per_step: Repeats = Field(1, description="How many times a step trains on its samples (PPO epochs).")
    max_staleness: Staleness = Field(
        0,
        description="How many steps old a trained token may be. In split placement, generation runs that far ahead of "
        "training. Colocated placement needs `rollout.extra_prompts`, with which the default is 4.",
    )
    fixed_order: bool | Literal["auto"] = Field(
        "auto",
        description="Take groups in the order in which they were drawn, and not as they finish, so that timing cannot "
        "change a bit of the result. `auto`: on a CPU, for single-turn runs without `rollout.extra_prompts`.",
    )
    seed: Seed = Field(0, description="Fixes the order of the prompts, and the sampling of every answer.")
    eval_every: CountOrZero = Field(
        10,
        description="The number of steps between validations. A run also validates before its first step and after its "
        "last, and with 0 only then.",
    )
    save_every: CountOrZero = Field(
        50,
        description="The number of steps between checkpoints. A run also saves after its last step. With 0 it saves "
        "only if it is stopped or fails.",
    )
    save_interval_s: Seconds | None = Field(
        1800.0,
        description="Also save when this many seconds have passed since the last checkpoint, unless `save_every` is 0.",
    )
    keep_checkpoints: Count = Field(2, description="How many of the newest checkpoints to keep.")
    keep_best: CountOrZero = Field(
        0, description="How many of the checkpoints with the best `best_metric` to keep as well."
    )
    best_metric: Text | None = Field(
        None,
        description="The metric that ranks checkpoints, with a `-` before it if lower is better. null: the validation "
        "reward or, without one, the KL to the teacher or the validation loss.",
    )
    save_hf: bool = Field(False, description="Also put the actor in each checkpoint as a Hugging Face folder.")
    save_in_background: bool = Field(
        True, description="Write checkpoints while training continues, if there is enough host memory."
    )
    time_limit_s: Seconds | None = Field(
        None, description="Save a checkpoint and exit with status 75 within this many seconds of the command's start."
    )
    max_restarts: CountOrZero = Field(
        3, description="How many times the run may restart all workers after one has died or stalled."
    )
    max_skipped_steps: Count = Field(3, description="Stop after this many steps in a row with a non-finite gradient.")
    save_rollouts: bool = Field(False, description="Write each step's scored trajectories to `rollouts/`.")
    replay: Text | None = Field(
        None,
        description="Train on saved rollouts, from a folder or one file, and start no engine. See "
        "[Replaying](algorithms.md#replaying).",
    )
    prometheus: bool = Field(False, description="Serve Prometheus metrics from the driver and from every engine.")
    prometheus_targets: Text | None = Field(
        None,
        description="The service-discovery file that lists the metrics' addresses. null: `prometheus.json` in the run "
        "folder.",
    )
    wandb: WandbConfig | None = None
    mlflow: MlflowConfig | None = None
    swanlab: SwanlabConfig | None = None
    profile_steps: Annotated[list[Count], OneOrList] = Field(
        [], description="The steps for which a profiler trace is written."
    )
    profile_ranks: Literal["all"] | Annotated[list[CountOrZero], OneOrList] = Field(
        [0], description="The trainer ranks that write profiler traces, or `all`."
    )
    max_log_prob_gap: Positive = Field(
        0.5,
        description="Stop if the engine's and the trainer's log-probs differ by more than this on average. It does not "
        "apply to a replay.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and epochs are both set; keep one")
        if self.max_epochs and self.steps is None:
            raise ValueError("max_epochs has no effect without steps")
        if self.best_metric is not None and not self.keep_best:
            raise ValueError("best_metric has no effect at keep_best=0")
        if self.prometheus_targets and not self.prometheus:
            raise ValueError("prometheus_targets has no effect without prometheus=true")
        if self.profile_ranks != [0] and not (self.profile_steps and self.profile_ranks):
            raise ValueError("profile_ranks must name a rank, and has no effect without profile_steps")
        if self.keep_best and not self.save_every:
            raise ValueError("keep_best has no effect at save_every=0")
        if self.prompts_per_step % self.updates_per_step:
            raise ValueError(
                f"updates_per_step={self.updates_per_step} does not divide prompts_per_step={self.prompts_per_step}"
            )
        return self

    def total_steps(self, rows: int) -> int:
        if self.steps and self.max_epochs:
            return min(self.steps, self.max_epochs * max(rows // self.prompts_per_step, 1))
        return math.ceil(self.epochs * rows / self.prompts_per_step) if self.epochs else self.steps or 100

    def validates_at(self, step: int, total_steps: int) -> bool:
        return step in (0, total_steps) or bool(self.eval_every and step % self.eval_every == 0)
