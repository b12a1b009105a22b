import os
import subprocess
import sys
from importlib import metadata

import pytest

from commands import MEGARL

pytestmark = pytest.mark.slow


def doctor(**variables):
    done = subprocess.run([*MEGARL, "doctor"], env=os.environ | variables, capture_output=True, text=True)
    return done.returncode, " ".join(done.stdout.split())


def test_a_sound_installation_has_no_problem():
    status, text = doctor()
    assert status == 0 and text.endswith("No problems found.")
    assert all(subject in text for subject in ("ok megatron-core 0.", "ok ray 2.61", "NCCL", "shared memory"))


def test_each_conflict_comes_with_its_fix(tmp_path):
    for name, version in {"apex": "0.9.10", "ray": "2.9.0"}.items():
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (tmp_path / "torch.py").write_text("raise OSError('libcudart is missing')")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    status, text = doctor(PYTHONPATH=path, RAY_ADDRESS="auto", PYTORCH_ALLOC_CONF="expandable_segments:True")
    assert status == 1 and "cannot be imported: OSError: libcudart is missing" in text
    fixes = ("pip install 'ray==2.61.0'", "pip uninstall apex", "unset RAY_ADDRESS", "unset PYTORCH_ALLOC_CONF")
    assert all(f"Fix: {fix}" in text for fix in fixes)
    assert "problem megatron-core" in text  # whose version is right


def test_an_image_build_fails_on_a_package_that_cannot_be_imported(tmp_path):
    """As Transformer Engine fails without cuDNN on the library path."""
    (tmp_path / "transformer_engine.py").write_text("import ctypes; ctypes.CDLL('libcudnn_missing.so.9')")
    command = [sys.executable, "-m", "megarl.doctor.imports", "ray", "transformer-engine"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "ray imports\n")
    assert "transformer-engine cannot be imported: OSError: libcudnn_missing.so.9" in done.stderr


def test_the_version_is_the_installed_one():
    assert subprocess.check_output([*MEGARL, "--version"], text=True) == f"megarl {metadata.version('megarl')}\n"
