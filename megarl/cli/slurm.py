"""What launch/slurm_submit.sh runs: a check on the login node, and then one task on each node of the job."""

import contextlib
import os
import signal
from typing import Annotated, Literal

import typer

from megarl.cli.app import Overrides, RecipeName, run_recipe
from megarl.cli.signals import StopSignals
from megarl.cli.terminal import exit_statuses
from megarl.cluster.network import join_address
from megarl.cluster.ray.node import ray_node, wait_for_end, wait_for_head, wait_for_nodes
from megarl.cluster.signals import STOP_SIGNALS
from megarl.config.loading import load_recipe
from megarl.errors import InputError
from megarl.trainer.commands import load

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
Command = Annotated[Literal["train", "sft"], typer.Option()]


@app.command()
def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    command: Command = "train",
    nodes: int = 0,
    gpus_per_node: int = 0,
    gpus: int = 0,
    files: bool = True,
) -> None:
    """Check a recipe against the allocation that is to be asked for, and print its number of nodes."""
    overrides = overrides or []
    if gpus and nodes != 1:
        raise InputError("Slurm may spread --gpus unevenly over nodes; use --gpus-per-node, or give --nodes=1")
    gpus_per_node = gpus_per_node or gpus
    loaded = load(recipe, [*_allocation(nodes, gpus_per_node), *overrides], command)
    for key, wanted, allocated in (
        ("nodes", loaded.cluster.nodes, nodes),
        ("devices_per_node", loaded.cluster.devices_per_node, gpus_per_node),
    ):
        if allocated and wanted > allocated:
            raise InputError(f"cluster.{key}={wanted} asks for more than the {allocated} that the job would have")
    if loaded.cluster.address is not None:
        raise InputError("cluster.address cannot be set: the job starts a Ray of its own")
    if files:
        from megarl.trainer.preflight.prepare import check_inputs, check_sft_inputs

        (check_inputs if command == "train" else check_sft_inputs)(loaded)
    print(nodes or loaded.cluster.nodes)


@app.command()
def task(recipe: RecipeName, overrides: Overrides = None, command: Command = "train") -> None:
    """The first node's task is the Ray head and the driver. Any other is a Ray node for as long as the head lives."""
    names, gpus = os.environ["MEGARL_NODES"].split(","), int(os.environ.get("SLURM_GPUS_ON_NODE", "0"))
    head, name = (os.environ["MEGARL_HEAD_ADDRESS"], int(os.environ["MEGARL_HEAD_PORT"])), os.environ["SLURMD_NODENAME"]
    cores = int(os.environ.get("SLURM_CPUS_ON_NODE", "0")) or None
    address = join_address(*head) if len(names) > 1 else "local"
    overrides = [*_allocation(len(names), gpus), *(overrides or []), f"cluster.address='{address}'"]

    if name != names[0]:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        try:
            timeout_s = load_recipe(recipe, overrides, command).cluster.join_timeout_s
        except InputError:
            return  # the first node reports it
        if wait_for_head(head, timeout_s):
            with ray_node(head, False, name, gpus, cores):
                wait_for_end(head)
        return

    # Slurm repeats its signals, and ends the job itself when its patience runs out.
    with StopSignals(resumable=True, second_exits=False) as signals, contextlib.ExitStack() as stack:
        # Even an early signal waits for the run, which knows whether a requeue would get any further.
        signals.working = True
        loaded = load_recipe(recipe, overrides, command)
        if len(names) > 1:
            stack.enter_context(ray_node(head, True, name, gpus, cores))
            wait_for_nodes(head, names, loaded.cluster.join_timeout_s)
        run_recipe(loaded, command, signals)


def _allocation(nodes: int, gpus_per_node: int) -> list[str]:
    """Overrides that replace the recipe file's numbers. Those on the command line come after them."""
    sizes = {"cluster.nodes": nodes, "cluster.devices_per_node": gpus_per_node}
    return [f"{key}={size}" for key, size in sizes.items() if size]


if __name__ == "__main__":
    with exit_statuses():
        app(prog_name="megarl.cli.slurm")
