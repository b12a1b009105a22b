"""Measure one rank's time and memory to plan a recipe's weight sync, and then check the plans of all ranks.

python benchmarks/sync_plan.py [RECIPE [key=value ...]]     deepseek_v3_671b by default
"""

import resource
import sys
import time
from collections import Counter, defaultdict

from megarl.config.loading import load_recipe
from megarl.config.placement import place
from megarl.models.layout import Box, Layout, intersect, volume
from megarl.planner.models import recipe_models
from megarl.weights.sync.plan import Round
from megarl.weights.sync.spec import INBOXES, SyncSpec


def written_once(rounds: list[Round], target: Layout) -> bool:
    """Return whether the rounds write each element of the target exactly once.

    They do if the written boxes lie within each parameter's filled rows, do not overlap, and add up to those rows.
    """
    boxes: dict[str, list[Box]] = defaultdict(list)
    for slot in (slot for step in rounds for slot in step.unpack):
        boxes[slot.parameter].append(slot.box)
    for parameter, filled in target.filled().items():
        _, *trailing = target.shapes[parameter]
        inner = tuple((0, size) for size in trailing)
        whole: Box = ((0, filled // volume(inner)), *inner)
        earlier: list[Box] = []
        for box in sorted(boxes[parameter]):
            earlier = [other for other in earlier if other[0][1] > box[0][0]]
            if intersect(box, whole) != box or any(intersect(box, other) for other in earlier):
                return False
            earlier.append(box)
        if sum(map(volume, boxes[parameter])) != filled:
            return False
    return True


def main(name: str = "deepseek_v3_671b", *overrides: str) -> None:
    recipe = load_recipe(name, overrides)
    started, sizes = time.perf_counter(), (recipe.actor, recipe.rollout.parallel)
    sync_spec = SyncSpec(recipe_models(recipe)["actor"], "bfloat16", place(recipe), *sizes, "sglang")
    transfer = sync_spec.transfer(recipe.cluster.bucket_mib)
    transfer.rounds(len(sync_spec.members) - 1)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"one of {len(sync_spec.members)} ranks: {time.perf_counter() - started:.1f} s, {peak_gb:.2f} GB in all")

    loads, unmatched, busiest = [], Counter[tuple[int, ...]](), 0
    for device, target in enumerate(sync_spec.targets):
        rounds = transfer.rounds(device)
        if not written_once(rounds, target):
            sys.exit(f"device {device} does not get each element once")
        for index, step in enumerate(rounds):
            unmatched.update((index, device, peer, stop - start) for peer, start, stop in step.sends)
            unmatched.subtract((index, peer, device, stop - start) for peer, start, stop in step.receives)
        loads.append(sum(stop - start for step in rounds for _, start, stop in step.sends))
        busiest = max(busiest, loads[-1], sum(step.inbox_bytes for step in rounds))
    if any(unmatched.values()) or sum(loads) != sync_spec.minimum_bytes():
        sys.exit("a send has no receive in its round, or more moves than must")
    senders, least = len(sync_spec.placement.of("actor")), INBOXES * busiest / recipe.cluster.bucket_mib / 2**20
    print("all ranks: each element is written once, each send has its receive, and the minimum moves")
    print(f"the busiest of {senders} senders has {max(loads) * senders / sum(loads):.2f} x the mean load")
    print(f"{transfer.length} rounds, where the busiest device fills {least:.0f} inboxes")


if __name__ == "__main__":
    main(*sys.argv[1:])
