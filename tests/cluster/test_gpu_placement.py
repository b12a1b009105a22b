"""Ray's logical GPUs need no hardware, so which process sees which GPU can be tested anywhere."""

import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, json
from megarl.cluster.launch import open_cluster
from megarl.cluster.workers import WorkerGroup
from megarl.config.cluster import ClusterConfig
from probes import Subject

async def main():
    async with open_cluster(ClusterConfig(devices_per_node=4), "cuda") as cluster:
        processes = [*cluster.processes, cluster.process_on([3, 1])]
        group = await WorkerGroup.create("rank", processes, Subject, [(0,)] * 5)
        print(json.dumps(await group.call(Subject.environment, "CUDA_VISIBLE_DEVICES")))

asyncio.run(main())
"""


@pytest.mark.slow
def test_ranks_follow_device_order_and_a_replica_sees_its_gpus_in_rank_order():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "2,5,9,10"}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == ["2", "5", "9", "10", "10,5"]
