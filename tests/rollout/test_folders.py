"""Where the engines' sockets and compiled kernels go."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from megarl.errors import InputError
from megarl.rollout import folders
from megarl.rollout.processes import EngineProcesses
from megarl.rollout.sglang.settings import select_device
from megarl.rollout.vllm.settings import prepare_environment

BIND = """
import socket, tempfile, uuid
socket.socket(socket.AF_UNIX).bind(path := f"{tempfile.gettempdir()}/{uuid.uuid4()}")
print(path)
"""
# Each library's own account of its caches.
SGLANG = """
import json, os, sglang
from sglang.srt.environ import envs, third_party_cache_defaults
own = envs.SGLANG_CACHE_DIR, envs.SGLANG_JIT_CACHE_DIR, envs.SGLANG_DG_CACHE_DIR, envs.SGLANG_CUTE_AOT_CACHE_DIR
print(json.dumps([variable.get() for variable in own] + [os.environ[name] for name in third_party_cache_defaults()]))
"""


@pytest.mark.parametrize("length", [50, 51, 150])
async def test_a_librarys_process_can_bind_a_socket_under_any_tmpdir(monkeypatch, length):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        (given := Path(f"{short}/".ljust(length, "t"))).mkdir()
        monkeypatch.setenv("TMPDIR", str(given))
        monkeypatch.setattr(tempfile, "tempdir", None)
        processes = EngineProcesses("library", lambda _: False)
        with processes.starting():
            socket = Path(subprocess.check_output([sys.executable, "-c", BIND], text=True).strip())
        assert os.environ["TMPDIR"] == tempfile.gettempdir() == str(given)
        assert socket.parent.stat().st_mode & 0o777 == 0o700 and socket.is_relative_to(given) == (length == 50)
        processes.close()
        assert not socket.parent.exists()


@pytest.fixture
def node_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(folders, "NODE_LOCAL", tmp_path)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home"), "PATH": os.defpath})
    return tmp_path / f"megarl-cache-{os.getuid()}"


@pytest.mark.slow
@pytest.mark.sglang
@pytest.mark.full
def test_sglang_compiles_nothing_into_the_home_folder(node_folder):
    select_device("cuda")
    environment = os.environ | {"SGLANG_PLATFORM": "megarl_cpu"}
    caches = json.loads(subprocess.check_output([sys.executable, "-c", SGLANG], env=environment).splitlines()[-1])
    assert len(caches) > 4 and all(Path(cache).is_relative_to(node_folder) for cache in caches)


@pytest.mark.parametrize(
    ("prepare", "root", "other"),
    [
        (select_device, "SGLANG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR"),
        (prepare_environment, "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR"),
    ],
)
def test_kernels_stay_on_the_node_unless_the_user_chose_a_folder(node_folder, prepare, root, other):
    def tops(**given):
        os.environ.clear()
        os.environ.update(given)
        prepare("cuda")
        return [Path(os.environ[name]).parts[1] for name in (root, other)]

    assert tops(XDG_CACHE_HOME="/xdg") == ["xdg", "xdg"]
    assert tops(XDG_CACHE_HOME="/xdg", **{root: "/mine"}) == ["mine", "mine"]
    assert tops(XDG_CACHE_HOME="/xdg", **{other: "/mine"}) == ["xdg", "mine"]
    assert not node_folder.exists()
    tops()
    assert all(Path(os.environ[name]).is_relative_to(node_folder) for name in (root, other))
    assert node_folder.stat().st_mode & 0o777 == 0o700


def test_a_kernel_folder_that_others_can_write_is_refused(node_folder):
    node_folder.mkdir()
    node_folder.chmod(0o777)
    with pytest.raises(InputError, match=r"is not yours alone.*XDG_CACHE_HOME"):
        select_device("cuda")
