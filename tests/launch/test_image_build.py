"""The Dockerfile's `cpu` target, built by buildah on a base that debootstrap makes, so that no registry is needed."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import reference
from rigs import column

pytestmark = [pytest.mark.slow, pytest.mark.full, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parents[2]


@pytest.fixture
def buildah(tmp_path, program):
    """Runs buildah with no daemon and a store of its own, which is gigabytes and is removed afterwards."""
    if os.geteuid():
        pytest.skip("debootstrap needs root")
    store = tmp_path / "store"
    command = [program("buildah"), f"--root={store}/root", f"--runroot={store}/run", "--storage-driver=vfs"]

    def run(*args):
        environment = os.environ | {"BUILDAH_ISOLATION": "chroot"}
        done = subprocess.run([*command, *map(str, args)], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout.strip()

    yield run
    shutil.rmtree(store)


def make_base(buildah, debootstrap):
    """Debian 12 with Python 3.11 and pip under /usr/local, as the default base has, and this machine's pip settings."""
    container = buildah("from", "scratch")
    root = buildah("mount", container)
    options = ["--variant=minbase", "--include=ca-certificates,python3-venv"]
    subprocess.run([debootstrap, *options, "bookworm", root], check=True, stdout=subprocess.DEVNULL)
    settings = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
    buildah("config", *(f"--env={name}={value}" for name, value in settings.items()), container)
    buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
    buildah("run", container, "--", "python3", "-m", "venv", "/usr/local")
    buildah("commit", "--rm", container, "localhost/base")
    return [f"--volume={path}:{path}:ro" for path in settings.values() if path.startswith("/") and Path(path).exists()]


def test_the_cpu_image_converts_a_checkpoint_and_trains_it_from_a_mount(buildah, program, tmp_path, model_folder):
    pip_mounts = make_base(buildah, program("debootstrap"))
    arguments = ["--build-arg=CPU_BASE=localhost/base", "--target=cpu", "--tag=localhost/megarl:cpu"]
    buildah("build", "--pull-never", *pip_mounts, *arguments, ROOT)
    image = json.loads(buildah("inspect", "--type=image", "localhost/megarl:cpu"))["OCIv1"]["config"]
    container = buildah("from", "--pull-never", "localhost/megarl:cpu")

    models, workspace = tmp_path / "models", tmp_path / "workspace"
    shutil.copytree(model_folder("qwen2"), models / "hf")
    workspace.mkdir()
    (workspace / "length.py").write_text("def reward(solution_str, **_):\n    return sum(map(ord, solution_str)) % 7\n")
    subprocess.run(["chown", "--recursive", image["User"], models, workspace], check=True)

    def run(*command, models_are="ro"):
        mounts = [f"--volume={models}:/models:{models_are}", f"--volume={workspace}:{image['WorkingDir']}"]
        return buildah("run", *mounts, container, "--", *command)

    assert run("id", "-u") == "1000"
    run("convert_hf_to_mcore.py", "--hf-path=/models/hf", "--output=/models/converted", "--verify", models_are="rw")
    assert not list((models / "converted").glob("*.safetensors"))
    keys = ["model.path=/models/converted", "reward.function=length.py:reward", "run.dir=run", "run.steps=3"]
    keys += ["actor.optimizer.lr=1e-3", "cluster.devices_per_node=2", "actor.parallel.tp=2"]
    run(*image["Entrypoint"], "train", "quickstart", *keys, "rollout.engine=sglang", "rollout.tp=2", "data.val=null")

    assert column(workspace / "run", "step") == [1, 2, 3]
    assert max(column(workspace / "run", "training/rollout_log_probs_diff_max")) < 1e-4
    before, after = (reference.load(folder).state_dict() for folder in (models / "hf", workspace / "run/hf"))
    changes = torch.stack([(after[name] - before[name]).abs().max() for name in before])
    assert changes.min() > 0 and changes.max() < 1e-2  # three steps of Adam from the mounted weights
