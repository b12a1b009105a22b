"""`megarl plan`, and formatting a plan as text. The planner is imported late, so that `megarl --help` is quick."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer

from megarl.cli.arguments import Overrides, RecipeName
from megarl.cli.terminal import printable


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    device: Annotated[str | None, typer.Option(help="A GPU such as h100, a memory size such as 48GiB, or cpu.")] = None,
    host_memory: Annotated[
        str | None, typer.Option(help="A node's, such as 2TiB. Otherwise it is not checked.")
    ] = None,
    search: Annotated[bool, typer.Option("--search", help="Rank the layouts that fit, and print the best.")] = False,
    sft: Annotated[bool, typer.Option("--sft", help="Plan `megarl sft`, and not `megarl train`.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say whether a run fits its devices, how it is laid out, and how long a step may take."""
    from megarl.config.checks import keys_for_rl
    from megarl.data.images.settings import with_images_decided
    from megarl.planner.hardware import likely_device, memory_size, named_device
    from megarl.planner.layouts import suggesting_layouts
    from megarl.planner.plan import make_plan
    from megarl.trainer.commands import load

    loaded = load(recipe, overrides or [], "sft" if sft else "plan")
    if any(map(os.path.exists, loaded.data.train)):  # a plan downloads and generates no data
        loaded = with_images_decided(loaded)
    hardware = likely_device(loaded.cluster) if device is None else named_device(device)
    host_bytes = memory_size(host_memory, "--host-memory takes") if host_memory else None
    with suggesting_layouts(with_engines=not sft):
        made = make_plan(loaded, hardware, host_bytes, search, sft)
    if sft and (unused := keys_for_rl(loaded)):
        print(f"Supervised training does not use {', '.join(unused)}", file=sys.stderr)
    elif not sft and not keys_for_rl(loaded):  # a plan reads no data, so nothing else tells the two kinds apart
        print(
            "Warning: this plan is for `megarl train`, and the recipe sets nothing for reinforcement learning. "
            "If it is for `megarl sft`, add --sft.",
            file=sys.stderr,
        )
    print(json.dumps(made, indent=2) if as_json else printable("\n".join(plan_lines(made))))


def plan_lines(plan: Mapping[str, Any]) -> Iterator[str]:
    """Yield a plan as lines of text: the placement, the batch, the time, memory by phase, and whether it fits."""
    from megarl.planner.phases import PARTS, gib
    from megarl.planner.reserves import RESERVES

    batch, nodes = plan["batch"], f" on {plan['nodes']} nodes" if plan["nodes"] > 1 else ""
    yield f"model      {plan['model']} ({plan['family']}, {plan['parameters']:,} parameters, {plan['dtype']})"
    yield f"devices    {plan['devices']} x {plan['device']}{nodes}, {gib(plan['device_bytes'])}" + (
        " of free memory a node" if plan["device"] == "CPU" else " each"
    )
    for role, placement in plan["placement"].items():
        yield f"{role:<10} {_role(dict(placement))}"
    yield (
        "batch      {prompts} prompts x {samples_per_prompt} = {samples} samples of up to {longest_tokens} tokens; "
        "{updates} update(s) of {samples_per_update}\n"
        "           up to {micro_batches} micro-batch(es) of {micro_batch_tokens} tokens for each copy"
    ).format(**batch)
    yield from (f"           {notice}" for notice in plan["notices"])
    if "rollout" in plan["placement"]:
        yield f"cache      {plan['sequences_in_cache']} of the longest samples at once in a replica"
        yield f"sync       {gib(plan['sync_bytes'])} between devices, in all"
    yield f"host       {gib(plan['host_bytes'])} a node"
    parts = ", ".join(f"{name} {_duration(s)}" for name, s in plan["seconds"].items() if s and name != "step")
    yield f"step       about {_duration(plan['seconds']['step'])} if all samples are that long: {parts}"
    yield ""
    yield from _table("GiB", (*PARTS, "reserve", "total"), plan["phases"], width=12)
    yield ""
    yield from _table("reserve", RESERVES, [phase | phase["reserves"] for phase in plan["phases"]], width=15)
    yield ""
    yield from _verdict(plan)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:,.0f} s"


def _table(title: str, columns: Sequence[str], phases: Sequence[Mapping[str, Any]], width: int) -> Iterator[str]:
    """Yield the lines of a table with one row for each phase, and its byte counts in GiB."""
    yield title.ljust(10) + "".join(name.rjust(width) for name in columns)
    for phase in phases:
        cells = (f"{phase[name] / 2**30:.2f}" if phase[name] else "-" for name in columns)
        yield f"{phase['phase']:<10}" + "".join(cell.rjust(width) for cell in cells)


def _role(placement: dict[str, Any]) -> str:
    first, count, layers = placement.pop("first_device"), placement.pop("devices"), placement.pop("layers", [])
    sizes = [f"{key}={size}" for key, size in placement.items() if size != 1 or key in ("tp", "replicas")]
    uneven = f", layers {' '.join(map(str, layers))}" if len(set(layers)) > 1 else ""
    return f"{first}-{first + count - 1}: {' '.join(sizes)}{uneven}"


def _verdict(plan: Mapping[str, Any]) -> Iterator[str]:
    if layouts := plan.get("layouts"):
        yield "Layouts that fit, by a step's time, with what the update loses to communication, bubbles and extra work:"
        for layout in layouts:
            costs = "".join(f"{layout[name]:>6.0%}" for name in ("communication", "bubble", "extra"))
            yield f"{_duration(layout['seconds']['step']):>9}{costs}  {layout['overrides'] or 'the recipe as it is'}"
        yield f"\nThe plan above is the first one's. It fits{', with:' if layouts[0]['overrides'] else ' as it is.'}"
        if layouts[0]["overrides"]:
            yield layouts[0]["overrides"]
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
