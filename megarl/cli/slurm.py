"""What slurm_submit.sh runs: a check on the login node, and then one task on each node of the job."""

import contextlib
import os
import re
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from megarl.cli.app import run_recipe, try_recipe
from megarl.cli.arguments import Overrides, RecipeName
from megarl.cli.signals import StopSignals
from megarl.cli.terminal import exit_statuses
from megarl.cli.view import Lines
from megarl.cluster.devices import DeviceKind
from megarl.cluster.network import join_address
from megarl.cluster.ray.kernel_caches import keep_kernels_in
from megarl.cluster.ray.node import ray_node, wait_for_end, wait_for_head, wait_for_nodes
from megarl.cluster.signals import STOP_SIGNALS
from megarl.config.cluster import ClusterConfig
from megarl.config.loading import apply_override
from megarl.config.schema import Recipe
from megarl.config.secrets import hide, literal_credentials
from megarl.errors import InputError
from megarl.planner.hardware import GPUS, Device, named_device
from megarl.trainer.commands import load

_CONTAINER_JOIN_TIMEOUT_S = 1800.0

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
Command = Annotated[Literal["train", "sft", "dpo", "reward-model"], typer.Option()]


@app.command()
def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    command: Command = "train",
    nodes: int = 0,
    gpus_per_node: int = 0,
    gpus: int = 0,
    files: bool = True,
    gpu_type: str = "",
    device: str = "",
    doctor: bool = False,
    force: bool = False,
) -> None:
    """Check a recipe against the allocation that is to be asked for, and print its number of nodes.

    After that number come the positions, from 1, of the overrides that spell out a secret.
    """
    if gpus and nodes != 1:
        raise InputError("Slurm may spread --gpus unevenly over nodes; use --gpus-per-node, or give --nodes=1")
    gpus_per_node = gpus_per_node or gpus
    loaded = _load(recipe, _allocation(nodes, gpus_per_node), overrides or [], command, doctor)
    for key, wanted, allocated in (
        ("nodes", loaded.cluster.nodes, nodes),
        ("devices_per_node", loaded.cluster.devices_per_node, gpus_per_node),
    ):
        if allocated and wanted > allocated and not doctor:
            raise InputError(f"cluster.{key}={wanted} asks for more than the {allocated} that the job would have")
    if loaded.cluster.address is not None:
        raise InputError("cluster.address cannot be set: the job starts a Ray of its own")
    gpu = named_device(device) if device else GPUS.get(gpu_type.lower())
    if doctor and device:
        raise InputError("--device is for the check of a run's memory, which --doctor does not make")
    if not force:
        with contextlib.redirect_stdout(sys.stderr):  # the script reads the output, and a user's file may print
            _check_run(loaded, command, bool(gpus_per_node), gpu, in_container=not files, doctor=doctor)
    print(nodes or loaded.cluster.nodes, *(index for index, word in enumerate(overrides or [], 1) if _has_secret(word)))


def _has_secret(override: str) -> bool:
    tree: dict[str, Any] = {}
    apply_override(tree, override)
    return bool(literal_credentials(tree)) or hide(override) != override


def _from_environment(override: str) -> str:
    """Return an override, reading it from the environment if the argument is a name such as `MEGARL_OVERRIDE_1`.

    Slurm shows a job's command line to every user, so the script moves an override with a secret to a variable.
    """
    if not re.fullmatch(r"MEGARL_OVERRIDE_\d+", override):
        return override
    if override not in os.environ:
        raise InputError(
            f"{override} holds an override with a secret, and did not reach the job; drop sbatch's --export"
        )
    return os.environ[override]


def _check_run(
    recipe: Recipe, command: Command, gpus_asked: bool, gpu: Device | None, in_container: bool, doctor: bool
) -> None:
    """Run the login node's checks for the kind of device that the job will have, or for either if that is unknown."""
    from megarl.trainer.preflight.login import check_for_doctor, check_run, check_run_in_container

    def check_on(device: DeviceKind) -> None:
        if doctor:
            check_for_doctor(recipe, command, device, in_container, Lines().notice)
        else:
            check_function = check_run_in_container if in_container else check_run
            check_function(recipe, command, device, gpu, Lines().notice)

    if recipe.cluster.device != "auto" or gpus_asked:
        check_on("cpu" if recipe.cluster.device == "cpu" else "cuda")
        return
    try:
        check_on("cpu")
    except InputError as error:
        try:
            check_on("cuda")  # Slurm may grant GPUs that were not asked for
        except InputError:
            raise error from None


@app.command()
def task(
    recipe: RecipeName,
    overrides: Overrides = None,
    command: Command = "train",
    doctor: bool = False,
    container: bool = False,
) -> None:
    """Run this node's part of a Slurm job.

    The first node is the Ray head and the driver. Any other is a Ray node for as long as the head lives.
    """
    names, gpus = os.environ["MEGARL_NODES"].split(","), int(os.environ.get("SLURM_GPUS_ON_NODE", "0"))
    head, name = (os.environ["MEGARL_HEAD_ADDRESS"], int(os.environ["MEGARL_HEAD_PORT"])), os.environ["SLURMD_NODENAME"]
    cores = int(os.environ.get("SLURM_CPUS_ON_NODE", "0")) or None
    address = join_address(*head) if len(names) > 1 else "local"
    allocation = _allocation(len(names), gpus)
    overrides = [*map(_from_environment, overrides or []), f"cluster.address='{address}'"]
    if kernels := os.environ.get("MEGARL_KERNEL_CACHE"):
        keep_kernels_in(Path(kernels, name))

    if name != names[0]:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        try:
            timeout_s = join_timeout_s(_load(recipe, allocation, overrides, command, doctor), container)
        except InputError:
            return  # the first node reports it
        if wait_for_head(head, timeout_s):
            with ray_node(head, False, name, gpus, cores):
                wait_for_end(head)
        return

    # Slurm repeats its signals, and ends the job itself when its patience runs out.
    with StopSignals(resumable=not doctor, second_exits=False) as signals, contextlib.ExitStack() as stack:
        # Even an early signal waits for the run, which knows whether a requeue would get any further.
        signals.working = True
        loaded = _load(recipe, allocation, overrides, command, doctor)
        if len(names) > 1:
            stack.enter_context(ray_node(head, True, name, gpus, cores))
            wait_for_nodes(head, names, join_timeout_s(loaded, container))
        if doctor:
            try_recipe(loaded, command, signals)
        else:
            run_recipe(loaded, command, signals)


def _load(recipe: str, allocation: list[str], overrides: list[str], command: Command, doctor: bool) -> Recipe:
    """Load the recipe with the allocation's sizes. For the doctor, fall back to the recipe's own sizes.

    The doctor may be given fewer devices than the recipe's layout needs, and then scales that layout down.
    """
    if doctor and command not in ("train", "sft"):
        raise InputError(f"the doctor has no trial of `megarl {command}`; give --sft, which tries the same trainer")
    try:
        return load(recipe, [*allocation, *overrides], command)
    except InputError:
        if not doctor:
            raise
    return load(recipe, overrides, command)


def join_timeout_s(recipe: Recipe, container: bool) -> float:
    """Return how long nodes may take to join Ray. In a container the default is longer.

    A node's task starts only once that node has the image, which some get many minutes later than others.
    """
    timeout_s = recipe.cluster.join_timeout_s
    return _CONTAINER_JOIN_TIMEOUT_S if container and timeout_s == ClusterConfig().join_timeout_s else timeout_s


def _allocation(nodes: int, gpus_per_node: int) -> list[str]:
    """Return the overrides that set the cluster's size to the allocation's. The user's overrides come after them."""
    sizes = {"cluster.nodes": nodes, "cluster.devices_per_node": gpus_per_node}
    return [f"{key}={size}" for key, size in sizes.items() if size]


if __name__ == "__main__":
    with exit_statuses():
        app(prog_name="megarl.cli.slurm")
