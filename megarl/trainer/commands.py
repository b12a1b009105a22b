"""Turning a command and its recipe into a run.

Heavy imports wait until the recipe has passed its checks, so that a mistake in it is reported quickly.
"""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from megarl.cluster.collector import few_collections
from megarl.cluster.devices import tune_this_process
from megarl.config.checks import OFFLINE, Command
from megarl.config.loading import load_recipe
from megarl.config.plugins import forget_user_code
from megarl.config.schema import Recipe
from megarl.planner.layouts import suggesting_layouts
from megarl.trainer.progress import Progress, SecretsHidden
from megarl.trainer.stopping import Stop


def load(
    source: str | Mapping[str, Any],
    overrides: Sequence[str],
    command: Command,
    amend: Callable[[dict[str, Any]], None] | None = None,
) -> Recipe:
    """Load a recipe as `load_recipe` does. If its parallel layout is refused, the error also names some that work."""
    with suggesting_layouts(with_engines=command not in OFFLINE):
        return load_recipe(source, overrides, command, amend)


@few_collections()
def prepared(recipe: Recipe, command: Command, progress: Progress, stop: Stop) -> Coroutine[None, None, None]:
    """Check the data and the models, and return the command's run as a coroutine. Raises InputError if a check fails.

    No worker starts until the coroutine is awaited.
    """
    tune_this_process()
    forget_user_code()
    progress = SecretsHidden(progress)
    if command == "sft":
        from megarl.trainer.loops.sft import run_sft
        from megarl.trainer.preflight.supervised import prepare_sft

        return run_sft(prepare_sft(recipe, progress.notice), progress, stop)
    if command in OFFLINE:
        from megarl.trainer.loops.preferences import run_pairs
        from megarl.trainer.preflight.pairs import prepare_pairs

        return run_pairs(prepare_pairs(recipe, command, progress.notice), progress, stop)
    from megarl.trainer.preflight.prepare import prepare

    job = prepare(recipe, progress.notice, trains=command != "eval")
    from megarl.trainer.loops import evaluation, replay, rl

    if command == "eval":
        return evaluation.run_evaluation(job, progress, stop)
    run = replay.run_replay if recipe.run.replay else rl.run_rl
    return run(job, progress, stop)
