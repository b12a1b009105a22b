"""Joining a Ray cluster that already runs, on two hosts with different addresses. Its GPUs are logical ones."""

import json
import secrets
import sys

import pytest

from hosts import two_hosts, wait_until
from rigs import column

pytestmark = pytest.mark.slow

HEAD = "10.99.0.2", 6390  # on the second host, so that the head is not the first node by address
NODE = f"""
import sys, time
from megarl.cluster.ray.node import ray_node, wait_for_head
is_head = sys.argv[1] == "n2"
assert is_head or wait_for_head({HEAD}, 100)
with ray_node({HEAD}, is_head, sys.argv[1], 2, None):
    print("up", flush=True)
    time.sleep(3600)
"""
WHERE = """
import asyncio, json
from megarl.cluster.launch import find_devices, open_cluster
from megarl.cluster.workers import WorkerGroup
from megarl.config.cluster import ClusterConfig
from megarl.errors import RunError
from probes import Subject

async def main(config):
    async with open_cluster(config, find_devices(config)) as cluster:
        processes = [*cluster.processes, cluster.process_on([3, 2])]
        group = await WorkerGroup.create("rank", processes, Subject, [(0,)] * 5)
        found = [await group.call(Subject.environment, name) for name in ("CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME")]
        print(json.dumps(found), flush=True)
        await asyncio.to_thread(input)

asyncio.run(main(ClusterConfig(nodes=2, devices_per_node=2)))
"""
# On the second host, the first sampled answer kills the worker that holds that node's scorers. The first host then
# holds up that step until the replacement scores its trial answer, so that the run cannot end before that.
SCORER = """
import os, socket, time, psutil

def reward(solution_str, ground_truth, **_):
    second = "wire1" in dict(socket.if_nameindex()).values()
    if second and solution_str != str(ground_truth) and not os.path.exists("killed"):
        open("killed", "w").close()
        next(parent for parent in psutil.Process().parents() if "_RayHost" in parent.cmdline()[0]).kill()
    elif second and os.path.exists("killed") and solution_str == str(ground_truth):
        open("replaced", "w").close()
    while not second and os.path.exists("killed") and not os.path.exists("replaced"):
        time.sleep(0.1)
    time.sleep(0.2)
    return {"score": int(os.environ["A_USERS_VARIABLE"]), "on_second_host": second}
"""
# Its functions and its neighbour exist only on the first host, whose /dev/shm the second cannot see.
SCRIPT = """
import json, sys, time
import megarl
from beside import host

class Game:
    def reset(self, seed):
        return "1"

    def step(self, action):
        return None, 0, True, {"host": host()}

def of_groups(completions):
    time.sleep(0.3)
    return [{"score": 0, "host": host()}] * len(completions)

of_one = lambda completion: {"score": len(completion), "host": host()}
megarl.train("quickstart", *sys.argv[1:], reward={"one": of_one, "all": of_groups}, env=Game)
"""
BESIDE = "import socket\ndef host():\n    return 'wire1' in dict(socket.if_nameindex()).values()\n"


@pytest.fixture(scope="module")
def cluster():
    with two_hosts() as hosts:
        hosts.environment |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ADDRESS": f"{HEAD[0]}:{HEAD[1]}"}
        nodes = [
            hosts.start(host, "env", f"CUDA_VISIBLE_DEVICES={gpus}", sys.executable, "-c", NODE, f"n{host + 1}")
            for host, gpus in enumerate(["9,10", "2,5"])
        ]
        for node in nodes:
            assert "up\n" in node.stdout
        yield hosts


def megarl(cluster, folder, *args, status=0):
    return cluster.run(0, sys.executable, "-m", "megarl", *args, cwd=folder, status=status)


def test_ranks_follow_node_and_gpu_and_a_busy_cluster_is_explained(cluster, tmp_path, tiny_run):
    holder = cluster.start(0, sys.executable, "-c", WHERE, stdin=-1)
    gpus, interfaces = json.loads(next(line for line in holder.stdout if line.startswith("[[")))
    assert gpus == ["9", "10", "2", "5", "5,2"]
    assert interfaces == ["wire0", "wire0", "wire1", "wire1", "wire1"]
    busy = megarl(cluster, tmp_path, *tiny_run, "cluster={device: auto, join_timeout_s: 2}", status=1)
    assert (
        "wants 1 node(s) with 1 GPU(s) each, and after cluster.join_timeout_s=2 the Ray cluster has 0 such free" in busy
    )
    holder.communicate("\n")
    assert holder.returncode == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.nodes=3", "wants 3 node(s) with a CPU each, and the Ray cluster has 2 such"),
        ("cluster={device: auto, devices_per_node: 4}", "with 4 GPU(s) each, and the Ray cluster has 0 such: 2 with"),
        (f"cluster.address={HEAD[0]}:6391", "no Ray answers at"),
        ("cluster.address=head", "is not the HOST:PORT"),
    ],
)
def test_more_than_the_cluster_has_is_refused(cluster, tmp_path, tiny_run, override, message):
    output = megarl(cluster, tmp_path, *tiny_run, override, status=2)
    assert message in output and output.count("\n") == 1


def test_scorers_run_on_both_hosts_and_a_lost_node_costs_no_answer(cluster, tmp_path, tiny_run):
    (tmp_path / "where.py").write_text(SCORER)
    cluster.environment["A_USERS_VARIABLE"] = "3"
    keys = "reward={function: where.py:reward, timeout_s: 200}", "cluster.nodes=2", "run={steps: 4, max_restarts: 0}"
    output = megarl(cluster, tmp_path, *tiny_run, *keys, "data.val=null")
    assert "Replaced scoring node 1" in output and "Scoring failed" not in output
    on_second = column(tmp_path / "a run", "reward/on_second_host/mean")
    assert 0 < on_second[-1] < 1
    assert column(tmp_path / "a run", "critic/score/min") == [3] * 4


@pytest.mark.full
def test_a_scripts_own_functions_run_on_both_hosts(cluster, tmp_path, tiny_run):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text(BESIDE)
    cluster.run(0, "sh", "-c", "mkdir /dev/shm/mine && mv script.py beside.py /dev/shm/mine", cwd=tmp_path)
    keys = *tiny_run[2:], "cluster.nodes=2", "run.steps=1", "data.val=null", "rollout.max_response_tokens=4"
    cluster.run(0, sys.executable, "/dev/shm/mine/script.py", *keys, cwd=tmp_path)
    for name in ("reward/one/host/mean", "reward/all/host/mean", "agent/host/mean"):
        assert 0 < column(tmp_path / "a run", name)[0] < 1


@pytest.mark.full
def test_a_node_whose_scorer_hides_a_failure_is_left_out(cluster, tmp_path, tiny_run):
    scorer = "import socket\ndef reward(**_):\n    return 'wire0' in dict(socket.if_nameindex()).values()\n"
    (tmp_path / "local.py").write_text(scorer)
    output = megarl(cluster, tmp_path, *tiny_run, "reward.function=local.py:reward", "cluster.nodes=2", "data.val=null")
    assert "1 of 2 node(s) will score no answers. On scoring node 1, " in output and "scored 0, and 1 on the" in output
    assert column(tmp_path / "a run", "critic/score/min") == [1] * 3


@pytest.mark.full
def test_one_host_trains_while_the_other_generates_and_ray_is_left_running(cluster, tmp_path, tiny_run):
    layout = ("cluster={nodes: 2, placement: split}", "run={steps: 5, max_staleness: 1}")
    assert "on 2 nodes: Megatron on 0-0" in megarl(cluster, tmp_path, *tiny_run, *layout)
    assert column(tmp_path / "a run", "training/rollout_log_probs_diff_max")[0] < 1e-4
    assert column(tmp_path / "a run", "training/staleness/max")[-1] == 1
    wait_until(lambda: not any("_RayHost" in line for line in cluster.commands()), cluster.commands, 30)
    assert sum("raylet --raylet_socket_name" in line for line in cluster.commands()) == 2


@pytest.mark.full
def test_a_run_folder_that_a_node_cannot_see_is_refused_before_training(cluster, tmp_path, tiny_run):
    output = megarl(cluster, tmp_path, *tiny_run, "cluster.nodes=2", "run.dir=/dev/shm/run", status=2)
    assert "must be on a shared disk; 10.99.0.2 cannot see it" in output
