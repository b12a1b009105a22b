"""A plan as text."""

from collections.abc import Iterator, Mapping
from typing import Any

from megarl.planner.hardware import GIB
from megarl.planner.phases import PARTS, gib


def plan_lines(plan: Mapping[str, Any]) -> Iterator[str]:
    batch, nodes = plan["batch"], f" on {plan['nodes']} nodes" if plan["nodes"] > 1 else ""
    yield f"model      {plan['model']} ({plan['family']}, {plan['parameters']:,} parameters, {plan['dtype']})"
    yield f"devices    {plan['devices']} x {plan['device']}{nodes}, {gib(plan['device_bytes'])}" + (
        " of free memory a node" if plan["device"] == "CPU" else " each"
    )
    for role, own in plan["placement"].items():
        yield f"{role:<10} {_role(dict(own))}"
    yield (
        "batch      {prompts} prompts x {samples_per_prompt} = {samples} samples of up to {longest_tokens} tokens; "
        "{updates} update(s) of {samples_per_update}\n"
        "           up to {micro_batches} micro-batch(es) of {micro_batch_tokens} tokens for each copy"
    ).format(**batch)
    yield f"cache      {plan['sequences_in_cache']} of the longest samples at once in a replica"
    yield f"sync       {gib(plan['sync_bytes'])} between devices, in all"
    yield f"host       {gib(plan['host_bytes'])} a node"
    columns = (*PARTS, "total")
    yield "\n" + "GiB".ljust(10) + "".join(f"{name:>12}" for name in columns)
    for phase in plan["phases"]:
        cells = (f"{phase[name] / GIB:.2f}" if phase[name] else "-" for name in columns)
        yield f"{phase['phase']:<10}" + "".join(f"{cell:>12}" for cell in cells)
    yield ""
    yield from _verdict(plan)


def _role(own: dict[str, Any]) -> str:
    first, count, layers = own.pop("first_device"), own.pop("devices"), own.pop("layers", [])
    sizes = [f"{key}={size}" for key, size in own.items() if size != 1 or key in ("tp", "replicas")]
    uneven = f", layers {' '.join(map(str, layers))}" if len(set(layers)) > 1 else ""
    return f"{first}-{first + count - 1}: {' '.join(sizes)}{uneven}"


def _verdict(plan: Mapping[str, Any]) -> Iterator[str]:
    if layouts := plan.get("layouts"):
        yield "Layouts that fit, by time lost to communication, the pipeline, and recomputation or Adam on the host:"
        for own in layouts:
            costs = "".join(f"{own[name]:>6.0%}" for name in ("communication", "bubble", "extra"))
            yield f"{costs}  {own['overrides'] or 'the recipe as it is'}"
        yield f"\nThe plan above is the first one's. It fits{', with:' if layouts[0]['overrides'] else ' as it is.'}"
        yield from filter(None, [layouts[0]["overrides"]])
    elif plan["fits"]:
        yield "It fits."
    else:
        yield "It does not fit:"
        yield from (f"  {problem}" for problem in plan["problems"])
        yield (
            "Any of these would do:"
            if plan["advice"]
            else "No layout was found that does; use more or larger devices, or shorten samples."
        )
        yield from (f"  {overrides}" for overrides in plan["advice"])
