import os
import subprocess
import sys

import psutil
import pytest

from megarl.cluster.devices import disable_expandable_segments, usable_cores
from megarl.cluster.launch import find_devices, open_cluster
from megarl.cluster.workers import WorkerGroup
from megarl.config.cluster import ClusterConfig
from megarl.errors import InputError, RunError

from probes import Subject


async def subjects(processes):
    return await WorkerGroup.create("rank", processes, Subject, [(rank,) for rank in range(len(processes))])


async def test_one_device_runs_in_the_drivers_process():
    async with open_cluster(ClusterConfig(), "cpu") as cluster:
        group = await subjects(cluster.processes)
        assert await group.call(Subject.describe, "a") == [(0, os.getpid(), ("a",))]
        with pytest.raises(RunError, match=r"(?s)rank 0 failed in misbehave: Traceback.*ValueError: the first error"):
            await group.call(Subject.misbehave, "raise")


WITH_ONE_GIB_FREE = """
from megarl.cluster.ray.runtime import import_ray, private_ray
ray = import_ray(loopback=True)
ray._private.utils.estimate_available_memory = lambda: 1 << 30
with private_ray(1, 0):
    print(int(ray.cluster_resources()["object_store_memory"]))
"""


@pytest.mark.slow
def test_ray_starts_where_little_of_the_machines_memory_is_free_as_in_a_small_container():
    done = subprocess.run([sys.executable, "-c", WITH_ONE_GIB_FREE], capture_output=True, text=True)
    assert done.returncode == 0 and int(done.stdout) <= 1 << 29, done.stderr


@pytest.mark.slow
async def test_ray_workers_reply_in_rank_order_from_their_own_processes(ray_cluster):
    import ray

    replies = await (await subjects(ray_cluster.processes)).scatter(
        Subject.describe, [(rank * 2,) for rank in range(8)]
    )
    assert [(rank, args) for rank, _, args in replies] == [(rank, (rank * 2,)) for rank in range(8)]
    assert len({pid for _, pid, _ in replies} - {os.getpid()}) == 8
    assert [group["state"] for group in ray.util.placement_group_table().values()] == ["CREATED"]
    assert ray.cluster_resources()["CPU"] == usable_cores()


@pytest.mark.slow
async def test_ray_runs_no_api_server_which_would_probe_cloud_metadata(ray_cluster):
    commands = [child.cmdline() for child in psutil.Process().children()]
    scripts = {os.path.basename(word) for command in commands for word in command[:4]}
    assert "raylet" in scripts
    assert "dashboard.py" not in scripts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("raise", RunError, r"(?s)rank 1 failed in misbehave: Traceback.*ValueError: the first error"),
        ("exit", RunError, "rank 1 failed in misbehave: its process died"),
        ("refuse", InputError, "^a bad input$"),
        ("nothing", RunError, "^rank 0 did not finish misbehave within cluster.timeout_s=3$"),
    ],
)
async def test_a_failure_is_reported_without_waiting_for_a_stuck_rank(ray_cluster, how, kind, message):
    import ray

    processes = [ray_cluster.process_on([device]) for device in range(2)]
    group = await subjects(processes)
    processes[0].timeout_s = 3 if how == "nothing" else 200
    with pytest.raises(kind, match=message):
        await group.scatter(Subject.misbehave, [("hang",), (how,)])
    for process in processes:
        ray.kill(process.actor)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"nodes": 2}, "cluster.nodes=2 asks for more than the 1 node"),
        ({"devices_per_node": 1000, "device": "cpu"}, r"devices_per_node=1000 asks for more than the \d+ CPU devices"),
        ({"devices_per_node": 99, "device": "cuda"}, r"devices_per_node=99 asks for more than the \d+ GPU"),
    ],
)
def test_more_than_exists_is_refused_with_both_counts(config, message):
    with pytest.raises(InputError, match=message):
        find_devices(ClusterConfig(**config))


def test_expandable_segments_are_taken_out_of_the_environment(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64, expandable_segments:True")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False")
    assert disable_expandable_segments() == ["PYTORCH_CUDA_ALLOC_CONF"]
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64"


def test_a_deaf_worker_stays_deaf_after_starting_children():
    script = """
import signal
from megarl.cluster.signals import STOP_SIGNALS, stop_signals_blocked_in_children
signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
with stop_signals_blocked_in_children():
    pass
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
