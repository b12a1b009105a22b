"""A loop of your own: sample a group, and imitate its best answer.

python examples/best_of_n.py quickstart run.dir=runs/best_of_n

It drives megarl's internal parts, which may change in any release. Pin the version that you build on.
"""

import asyncio
import sys

from megarl.algorithms.objectives import LikelihoodObjective, with_equal_token_weights
from megarl.cli.view import open_view
from megarl.config.loading import load_recipe
from megarl.trainer.export import export_actor
from megarl.trainer.logs.metrics import batch_metrics
from megarl.trainer.loops.rl import started
from megarl.trainer.preflight.prepare import prepare
from megarl.trajectory import by_group


async def main(name: str, *overrides: str) -> None:
    with open_view() as view:
        recipe = load_recipe(name, overrides)
        job = prepare(recipe, view.notice)
        async with started(job, view, "Best of n") as (folder, parts, experience):
            await parts.hybrid_engine.publish()
            async for batch in experience.batches():  # or call parts.router.generate with requests of your own
                groups = by_group(t for t in batch.trajectories if t.reward is not None)
                best = with_equal_token_weights([max(group, key=lambda t: t.reward or 0.0) for group in groups])
                async with parts.hybrid_engine.training():
                    metrics = await parts.actor.train([best], LikelihoodObjective(), recipe.actor.optimizer.lr)
                metrics |= batch_metrics(batch.trajectories)
                folder.log_metrics(batch.step, metrics)
                view.step(batch.step, job.steps, metrics)
            await parts.hybrid_engine.reclaim("weights")
            await export_actor(parts.actor, recipe.cluster, folder.path / "hf")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
