"""launch/slurm_submit.sh, by itself and on a real Slurm whose two nodes have different addresses."""

import contextlib
import json
import os
import re
import resource
import shlex
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from megarl.cli.slurm import join_timeout_s
from megarl.cluster.ray.kernel_caches import keep_kernels_in
from megarl.config.loading import RECIPES, load_recipe

from hosts import require, start_slurm, two_hosts, wait_until
from rigs import column, read_jsonl, saved_steps

pytestmark = pytest.mark.slow

SUBMIT = Path(__file__).parents[2] / "launch/slurm_submit.sh"
AWKWARD = 'it\'s a "run" $HOME `id`'


def dry_run(folder, *args):
    caches = {"HF_HOME": str(folder / "hub"), "MEGARL_KERNEL_CACHE": str(folder / "kernels")}
    environment = os.environ | {"MEGARL_PYTHON": sys.executable} | caches
    return subprocess.run([SUBMIT, "--dry-run", *args], cwd=folder, env=environment, capture_output=True, text=True)


def words(command):
    """As bash reads them."""
    return subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"], text=True).split("\0")[:-1]


def test_a_dry_run_prints_a_command_that_keeps_every_argument(tmp_path, tiny_run):
    recipe = [*tiny_run[1:], f"run.dir={AWKWARD}", "actor.parallel={tp: 4, pp: 2}"]
    result = dry_run(tmp_path, "-N", "2", "--gres=gpu:h100:4", "--comment", "a b", "--", *recipe)
    assert result.returncode == 0, result.stderr
    command = words(result.stdout)
    assert command[0] == "sbatch" and command[-len(recipe) :] == recipe
    assert {"--nodes=2", "--requeue", "--signal=B:USR1@90", "--gres=gpu:h100:4", "a b"} <= set(command)
    assert "--nodes=3" in words(dry_run(tmp_path, "--force", "--", *tiny_run[1:], "cluster.nodes=3").stdout)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--container-image=x.sqsh", "--container-image=x.sqsh --container-mounts={1} --container-workdir={0}"),
        ("--apptainer=x.sif", "apptainer exec --bind {1} --pwd {0} x.sif"),
    ],
)
def test_a_container_wraps_each_task(tmp_path, option, expected):
    options = (option, "--container-mounts", "/m:/m:ro", "--gpus-per-node=1")
    inside = ("data.train=/m/only-inside.jsonl", "model.path=/m/model", "reward.function=/m/score.py:score")
    result = dry_run(tmp_path, *options, "--", "quickstart", *inside)
    command, hub, kernels = words(result.stdout), tmp_path / "hub", tmp_path / "kernels"
    mounts = f"{tmp_path}:{tmp_path},/m:/m:ro,{hub}:{hub},{kernels}:{kernels}"
    wrapper = command[command.index("--in-job") + 1 : command.index("python")]
    assert wrapper == shlex.split(expected.format(tmp_path, mounts)) and "--container" in command
    assert "Not checked outside the container" in result.stderr


@pytest.mark.sglang
@pytest.mark.skipif(find_spec("torchvision") is not None, reason="this is not SGLang's installation for a CPU")
def test_a_login_node_whose_engine_is_installed_for_a_cpu_can_queue_a_container(tmp_path, tiny_run, monkeypatch):
    monkeypatch.delenv("SGLANG_PLATFORM", raising=False)  # which an earlier test's engine has set in this process
    recipe = [*tiny_run[1:], "cluster.device=cuda", "rollout={engine: sglang, engine_args: {page_size: 4}}"]
    result = dry_run(tmp_path, "--gpus-per-node=1", "--apptainer=x.sif", "--", *recipe)
    assert result.returncode == 0 and "outside the container: rollout.engine_args" in result.stderr
    result = dry_run(tmp_path, "--gpus-per-node=1", "--", *recipe)
    assert result.returncode == 2 and "run `make install DEVICE=cuda ENGINE=sglang`" in result.stderr


@pytest.mark.parametrize(
    ("options", "whole"),
    [
        ("--exclusive", True),
        ("", False),
        ("--exclusive=user", False),
        ("--exclusive --mem 64G", False),
        ("--mem-per-gpu=8G --exclusive", False),
    ],
)
def test_a_job_that_takes_whole_nodes_asks_for_their_memory_unless_told_otherwise(tmp_path, options, whole):
    command = words(dry_run(tmp_path, "--force", *options.split(), "--", "quickstart").stdout)
    assert command[0] == "sbatch" and ("--mem=0" in command) == whole


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("-N2 -- run.stpes=1", "did you mean run.steps"),
        ("-N2 --gpus-per-node 3 -- actor.parallel.pp=4", "does not divide the 6 device"),
        ("--nodes=2 --gpus=6 --", "may spread --gpus unevenly"),
        ("--nodes=1 --gpus=6 -- actor.parallel.tp=3", "does not divide the model's 2 key-value heads"),
        ("--nodes 2 -- cluster.nodes=4", "cluster.nodes=4 asks for more than the 2"),
        ("--gres gpu:2 -- cluster.devices_per_node=8", "cluster.devices_per_node=8 asks for more than the 2"),
        ("--gres=gpu:a100 -- cluster.devices_per_node=2", "asks for more than the 1"),
        ("--gpus-per-task 2 -- cluster.devices_per_node=4", "asks for more than the 2"),
        ("-- data.train=nowhere.jsonl", "nowhere.jsonl does not exist"),
        ("--sft -- data.train=nowhere.jsonl", "nowhere.jsonl does not exist"),
        ("--device=h1000 --", "--device takes a100"),
        ("-N 2-4 --", "one number of nodes"),
        ("--nodes --", "--nodes needs a value"),
    ],
)
def test_a_mistake_is_found_before_the_job_is_queued(tmp_path, tiny_run, args, message):
    options, _, overrides = f" {args} ".partition(" -- ")
    result = dry_run(tmp_path, *options.split(), "--", *tiny_run[1:], *overrides.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


IN_IMAGE = "--container-image=x.sqsh"
ON_GPUS = "cluster.device=cuda rollout.engine=sglang"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("-- reward.function=length.py:rewadr", "defines no function rewadr"),
        (f"{IN_IMAGE} -- reward.function=length.py:rewadr", "defines no function rewadr"),
        (f"{IN_IMAGE} -- reward.function=lenght.py:reward", "lenght.py does not exist"),
        (f"--gpus-per-node=1 -- {ON_GPUS} rollout.engine_args.tp_size=2", "tp_size cannot be set: set rollout.tp"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                (f"{IN_IMAGE} -- {ON_GPUS} rollout.engine_args.tp_size=2", "tp_size cannot be set"),
                ("-- rollout.engine=sglang rollout.engine_args.page_sise=2", "did you mean page_size"),
                ("-- actor.megatron_args.recompute_num_layer=2", "did you mean recompute_num_layers"),
                ("-- algorithm.loss=length.py:reward", "must take two arguments"),
                ("-- data.max_prompt_tokens=2", "over data.max_prompt_tokens=2"),
            ]
        ),
    ],
)
def test_what_the_run_would_refuse_is_refused_before_the_job_is_queued(tmp_path, tiny_run, args, message):
    options, _, overrides = f" {args} ".partition(" -- ")
    result = dry_run(tmp_path, *options.split(), "--", *tiny_run[1:], *overrides.split())
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("options", "layout", "status", "message"),
    [
        ("--gpus-per-node=1", "{tp: 1}", 2, "Even on B200s, by estimate this run does not fit"),
        ("--gres=gpu:a100-40gb:8", "{tp: 8}", 2, "On A100 40GBs, by estimate this run does not fit"),
        ("--gpus-per-node=8 --device 24GiB", "{tp: 8}", 2, "does not fit"),
        (f"--gpus-per-node=8 {IN_IMAGE}", "{tp: 4}", 0, "Warning: on H100s, by estimate this run does not fit"),
        ("--gpus-per-node=1 --force", "{tp: 1}", 0, ""),
    ],
)
def test_a_recipe_that_does_not_fit_its_gpus_is_not_queued(tmp_path, options, layout, status, message):
    """Weights, gradients and Adam's state take 549 GiB here. On 8 GPUs that is 69 each at tp=8, and 92 at tp=4."""
    sizes = json.loads((RECIPES / "models.json").read_text())["Qwen/Qwen3-32B"]
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    recipe = ["quickstart", f"model.path={tmp_path}", f"actor.parallel={layout}"]
    result = dry_run(tmp_path, "-N1", *options.split(), "--", *recipe)
    assert message in result.stderr and result.returncode == status, result.stderr


def test_a_recipe_that_lacks_room_only_for_the_reserves_is_queued_with_a_warning(tmp_path):
    result = dry_run(tmp_path, "--gres=gpu:h100:8", IN_IMAGE, "--", "grpo_one_node", "rollout.memory_fraction=0.85")
    assert result.returncode == 0 and "Warning: on H100s" in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("-- quickstart model.path=/no/such/model", "/no/such/model"),
        ("-- quickstart cluster.devices_per_node=8 actor.parallel.tp=8", "heads"),
        ("-- quickstart rollout.engine=transformers rollout.engine_args.nonsense=1", "nonsense"),
        ("--device=h100 -- quickstart", "--doctor does not"),
    ],
)
def test_what_the_doctor_would_refuse_is_not_queued(tmp_path, args, message):
    result = dry_run(tmp_path, "--doctor", "-N1", "--gpus-per-node=8", *args.split())
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr, result.stderr


def test_an_engines_own_cache_variable_takes_the_other_kernels_along(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"SGLANG_CACHE_DIR": "/local/kernels"})
    keep_kernels_in(tmp_path)
    assert len(os.environ) > 1 and all(folder.startswith("/local/kernels") for folder in os.environ.values())


@pytest.fixture
def slurm(slurm_hosts):
    """Cancels the jobs that a failed test leaves, which would starve the later ones."""
    yield slurm_hosts
    slurm_hosts.run(0, "scancel", "--me")


@pytest.fixture(scope="module")
def slurm_hosts():
    require("sbatch", "slurmctld", "slurmd", "munged")
    with two_hosts() as hosts:
        hosts.environment |= {"MEGARL_PYTHON": sys.executable, "MEGARL_KERNEL_CACHE": str(hosts.folder / "kernels")}
        start_slurm(hosts)
        yield hosts


class Job:
    def __init__(self, hosts, folder, *args):
        self.hosts = hosts
        self.id = hosts.run(0, SUBMIT, "--parsable", "--time=30", *args, cwd=folder).split()[-1]
        self._log = folder / f"slurm-{self.id}.out"

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.hosts.run(0, "scontrol", "show", "job", self.id))[1]

    def has_ended(self):
        return self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED")

    def wait_for(self, text, count=1):
        wait_until(lambda: self.log().count(text) >= count or self.has_ended(), self.log)
        assert self.log().count(text) >= count, self.log()

    def end(self):
        wait_until(self.has_ended, self.log)
        return self.field("JobState"), int(self.field("Restarts"))


def assert_nothing_is_left(hosts):
    def left():
        return [line for line in hosts.commands() if re.search(r"ray|megarl|sglang", line) and line[0] != "Z"]

    wait_until(lambda: not left(), left, 30)


REPORTING_LOSS = """
import json, os, pathlib, resource

def loss(tokens, config):
    limits = [resource.getrlimit(limit) for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK)]
    report = pathlib.Path(__file__).with_name(os.environ["SLURMD_NODENAME"] + ".json")
    report.write_text(json.dumps([*limits, os.environ.get("SGLANG_CACHE_DIR")]))
    return -tokens.advantages * tokens.log_probs
"""


@contextlib.contextmanager
def soft_limit(limit, value):
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(limit, before)


def test_a_job_on_two_nodes_trains_with_raised_limits_and_its_own_kernel_caches_and_leaves_nothing_behind(
    slurm, tmp_path, tiny_run
):
    (tmp_path / "loss.py").write_text(REPORTING_LOSS)
    recipe = [*tiny_run[1:], "data.val=null", "actor.parallel.tp=2", "algorithm.loss=loss.py:loss"]
    with soft_limit(resource.RLIMIT_NOFILE, 1024), soft_limit(resource.RLIMIT_MEMLOCK, 1 << 16):  # a login shell's
        job = Job(slurm, tmp_path, "-N2", "--", *recipe)
    assert job.end() == ("COMPLETED", 0), job.log()
    for node in ("n1", "n2"):
        (files, most_files), (locked, most_locked), kernels = json.loads((tmp_path / f"{node}.json").read_text())
        assert files == min(most_files, 1 << 20) > 1024 and locked == most_locked != 1 << 16
        assert kernels == str(slurm.folder / "kernels" / node / "sglang")
    assert "2 x cpu on 2 nodes" in job.log() and column(tmp_path / "a run", "step") == [1, 2, 3]
    assert max(column(tmp_path / "a run", "training/rollout_log_probs_diff_max")) < 1e-4
    assert_nothing_is_left(slurm)


@pytest.mark.full
def test_a_job_on_two_nodes_is_signalled_requeues_resumes_and_completes_beside_another(slurm, tmp_path, tiny_run):
    recipe = [*tiny_run[1:], "run={steps: 30, save_every: 0}", "data.val=null"]
    other = Job(slurm, tmp_path, "-N2", "--", *recipe, "run.steps=100000", "run.dir=other", "actor.parallel.pp=2")
    other.wait_for("\nstep ")  # first, or the short job might finish meanwhile
    job = Job(slurm, tmp_path, "-N2", "--gres=gpu:2", "--", *recipe, f"run.dir={AWKWARD}", "actor.parallel.tp=2")
    job.wait_for("\nstep ")
    assert "4 x cpu on 2 nodes: Megatron at tp=2 pp=1 dp=2" in job.log()  # from the allocation
    assert not any("RAY_AUTH_TOKEN" in line for line in slurm.commands())

    slurm.run(0, "scancel", "--batch", "--signal=USR1", job.id)
    job.wait_for("Requeueing")
    before = other.log().count("\nstep ")
    job.wait_for("Resuming after step")
    other.wait_for("\nstep ", before + 2)  # one job's end leaves the other's Ray alone
    slurm.run(0, "scancel", other.id)
    assert job.end() == ("COMPLETED", 1), job.log()
    assert other.end() == ("CANCELLED", 0)
    assert "Lost a worker" not in job.log() + other.log()
    assert "external connectivity" not in job.log()  # Ray's complaint when it has looked for a public DNS server
    assert_nothing_is_left(slurm)

    folder = tmp_path / AWKWARD
    assert column(folder, "step") == list(range(1, 31)) and saved_steps(folder)[0] < 30
    assert max(column(folder, "training/rollout_log_probs_diff_max")) < 1e-4 < min(column(folder, "sync/bytes_moved"))
    slurm.run(0, sys.executable, "-m", "megarl", "train", *recipe, "run.steps=2", "run.dir=alone", cwd=tmp_path)
    assert column(folder, "actor/grad_norm")[:2] == pytest.approx(
        column(tmp_path / "alone", "actor/grad_norm"), rel=1e-4
    )


@pytest.mark.full
@pytest.mark.sglang
def test_an_sglang_replica_spans_the_nodes_and_the_job_outlives_pre_emption(slurm, tmp_path, tiny_run):
    layout = ["rollout.engine=sglang", "rollout.tp=2", "actor.parallel.pp=2", "data.val=null", "run.steps=12"]
    job = Job(slurm, tmp_path, "-N2", "--", *tiny_run[1:], *layout)
    job.wait_for("\nstep ")
    for _ in range(2):  # what pre-emption with a grace time sends: to the tasks, and again later
        slurm.run(0, "scancel", "--signal=TERM", job.id)
        time.sleep(0.5)
    assert job.end() == ("COMPLETED", 1), job.log()
    assert "Stopped by SIGTERM" in job.log() and "Resuming after step" in job.log() and "Lost" not in job.log()
    rows = read_jsonl(tmp_path / "a run/metrics.jsonl")
    assert [row["step"] for row in rows if row["training/rollout_log_probs_diff_max"] < 1e-4] == list(range(1, 13))
    assert_nothing_is_left(slurm)


def test_a_limit_too_short_for_a_step_fails_the_job_and_does_not_requeue_it(slurm, tmp_path, tiny_run):
    job = Job(slurm, tmp_path, "--time=2", "--force", "--", *tiny_run[1:])
    wait_until(lambda: any("slurm task" in line and "srun" in line for line in slurm.commands()), job.log)
    slurm.run(0, "scancel", "--batch", "--signal=USR1", job.id)  # the warning, which Slurm would send a little later
    assert job.end() == ("FAILED", 0) and "the time limit came before" in job.log(), job.log()


@pytest.mark.full
def test_a_node_that_never_joins_is_named(slurm, tmp_path, tiny_run):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n[ "$SLURMD_NODENAME" != n2 ] && exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(slurm.environment, "MEGARL_PYTHON", str(python))
        job = Job(slurm, tmp_path, "-N2", "--force", "--", *tiny_run[1:], "cluster.join_timeout_s=3")
    assert job.end() == ("FAILED", 0)
    assert re.search(r"error: n2 did not join .* 1 of 2 nodes did", job.log()), job.log()
    assert_nothing_is_left(slurm)


@pytest.mark.full
def test_the_doctor_scales_a_recipe_down_to_an_allocation_of_two_nodes(slurm, tmp_path, tiny_run):
    recipe = [*tiny_run[1:], "cluster={nodes: 4, devices_per_node: 1}", "actor.parallel={tp: 2, pp: 2}"]
    job = Job(slurm, tmp_path, "--doctor", "-N2", "--", *recipe)
    assert job.end() == ("COMPLETED", 0), job.log()
    assert "2 x cpu on 2 node(s); actor: megatron tp=2 dp=1" in job.log() and "No problems found" in job.log()
    assert not (tmp_path / "a run").exists() and not list(tmp_path.glob("doctor-*"))
    assert_nothing_is_left(slurm)


def test_nodes_that_must_first_fetch_an_image_are_given_longer_to_join():
    def timeout_s(container, *overrides):
        return join_timeout_s(load_recipe("quickstart", overrides), container)

    assert (timeout_s(False), timeout_s(True), timeout_s(True, "cluster.join_timeout_s=60")) == (180, 1800, 60)
