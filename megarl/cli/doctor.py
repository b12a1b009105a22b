"""`megarl doctor`: what is installed, what is missing, what conflicts, and the fix for each."""

import importlib.util
import json
import os
import platform
import resource
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

from megarl.cluster.devices import usable_cores, without_expandable_segments
from megarl.cluster.memory import free_host_bytes
from megarl.config.agent import SandboxConfig
from megarl.doctor.findings import Finding
from megarl.doctor.imports import import_failure
from megarl.errors import InputError
from megarl.planner.hardware import GIB, local_gpu
from megarl.planner.phases import gib
from megarl.rewards.sandbox import why_no_sandbox

_NAMED = ("torch", "megatron-core", "ray", "transformers")
_OPTIONAL = ("sglang", "vllm", "transformer-engine", "fla-core")
_PROBE_TIMEOUT_S = 180
# A script that probes the GPUs. It prints each fact as it learns it, so that a crash or a hang shows how far it came.
_PROBE = """
import json, torch, torch.distributed
def say(**facts): print(json.dumps(facts), flush=True)
count = torch.cuda.device_count()
say(cuda=torch.version.cuda, gpus=count)
if count:
    import torch.cuda.nccl
    say(devices=[[torch.cuda.get_device_name(i), torch.cuda.get_device_capability(i)[0]] for i in range(count)])
    tensors = [torch.ones(1 << 20, device=i) for i in range(count)]
    torch.cuda.nccl.all_reduce(tensors)
    assert all(tensor.eq(count).all() for tensor in tensors), "the sum is wrong"
    say(nccl=".".join(map(str, torch.cuda.nccl.version())))
"""


def examine() -> Iterator[Finding]:
    """Check this machine's packages, devices, limits and environment, and yield a finding for each."""
    yield Finding("ok", "megarl", f"{_version('megarl')}, on Python {platform.python_version()} in {sys.prefix}")
    installed = list(filter(_version, (*_NAMED, *_OPTIONAL)))
    with ThreadPoolExecutor(usable_cores()) as threads:
        imported = dict(zip(installed, threads.map(_imported, installed), strict=True))
    yield from _requirements(imported)
    facts, failure = _probe()
    yield from _devices(facts, failure)
    on_gpu = bool(facts.get("gpus"))
    yield from _optional_packages(on_gpu, imported)
    yield from _machine(on_gpu)
    yield from _environment()


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _unmet(package: str, extra: str = "") -> Iterator[tuple[Requirement, str | None]]:
    """Yield each requirement of a package that is not met, with the installed version or None."""
    for wanted in map(Requirement, (_version(package) and metadata.requires(package)) or []):
        applies, found = not wanted.marker or wanted.marker.evaluate({"extra": extra}), _version(wanted.name)
        if applies and (found is None or not wanted.specifier.contains(found, prereleases=True)):
            yield wanted, found


def _conflict(package: str, wanted: Requirement, found: str | None) -> Finding:
    spelt, state = f"{wanted.name}{wanted.specifier}", f"{found} is installed" if found else "not installed"
    return Finding("problem", wanted.name, f"{state}, and {package} needs {spelt}", f"pip install '{spelt}'")


def _requirements(imported: dict[str, Finding]) -> Iterator[Finding]:
    unmet = {wanted.name: _conflict("megarl", wanted, found) for wanted, found in _unmet("megarl")}
    yield from (imported[name] for name in _NAMED if name not in unmet)
    yield from unmet.values()


def _imported(package: str) -> Finding:
    """Try to import a package, and return the finding. It can have the right version and still lack a library."""
    if (failure := import_failure(package)) is None:
        return Finding("ok", package, str(_version(package)))
    fix = "make install, in a new .venv"
    if "libcudnn" in failure:
        fix = f"put {sysconfig.get_path('purelib')}/nvidia/cudnn/lib on LD_LIBRARY_PATH"
    return Finding("problem", package, f"{_version(package)} cannot be imported: {failure}", fix)


def _probe() -> tuple[dict[str, Any], str]:
    """Probe the GPUs and NCCL, and return the facts found and the failure's message, or "" if there was none.

    This runs in another process, since a broken driver can crash or hang the one that touches it.
    """
    with subprocess.Popen([sys.executable, "-c", _PROBE], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            output, errors = process.communicate(timeout=_PROBE_TIMEOUT_S)
            failure = (errors.decode(errors="replace").strip() or f"exit status {process.returncode}").splitlines()[-1]
        except subprocess.TimeoutExpired:
            process.kill()
            output, failure = process.communicate()[0], f"no answer in {_PROBE_TIMEOUT_S} s"
    lines = (json.loads(line) for line in output.splitlines() if line.startswith(b'{"'))
    return {name: fact for line in lines for name, fact in line.items()}, failure if process.returncode else ""


def _devices(facts: dict[str, Any], failure: str) -> Iterator[Finding]:
    if not facts:
        yield Finding("problem", "torch", f"cannot look for GPUs: {failure}", "make install, in a new .venv")
    elif not facts["gpus"] and (gpu := local_gpu()):
        fix = (
            "unset CUDA_VISIBLE_DEVICES if it hides them, or update the driver"
            if facts["cuda"]
            else "make install, in a new .venv"
        )
        built = f"for CUDA {facts['cuda']}" if facts["cuda"] else "without CUDA"
        yield Finding("problem", "GPUs", f"there is a {gpu.name}, and torch, built {built}, sees none", fix)
    elif not facts["gpus"]:
        yield Finding(
            "ok", "devices", f"no GPU, so runs use the {usable_cores()} CPU core(s), and gloo in place of NCCL"
        )
    else:
        names = sorted({name for name, _ in facts.get("devices", [])})
        yield Finding("ok", "GPUs", f"{facts['gpus']} x {' or '.join(names)}, with CUDA {facts['cuda']}")
        if any(major < 8 for _, major in facts.get("devices", [])):
            yield Finding("problem", "GPUs", "they lack bf16 and flash attention", "use an A100 or a later GPU")
        if "nccl" in facts:
            yield Finding("ok", "NCCL", f"{facts['nccl']}; an all-reduce over this node's GPUs works")
        else:
            fix = "run again with NCCL_DEBUG=INFO. After a hang, try NCCL_P2P_DISABLE=1"
            yield Finding("problem", "NCCL", f"an all-reduce over this node's GPUs failed: {failure}", fix)


def _optional_packages(on_gpu: bool, imported: dict[str, Finding]) -> Iterator[Finding]:
    engines = [name for name in ("sglang", "vllm") if _version(name)]
    if not engines:
        text = "not installed, nor is vllm; only rollout.engine=transformers works"
        yield Finding("problem" if on_gpu else "note", "sglang", text, "make install")
    for name in engines:
        ours = [("megarl", *unmet) for unmet in _unmet("megarl", name) if unmet[0].name == name]
        # A CPU run needs few of an engine's dependencies.
        conflicts = ours + [(name, *unmet) for unmet in _unmet(name) if on_gpu]
        yield from [_conflict(*conflict) for conflict in conflicts] or [imported[name]]
    if (apex := _version("apex")) and importlib.util.find_spec("amp_C") is None:
        text = f"{apex} lacks NVIDIA's kernels; `apex` on PyPI is an unrelated package"
        yield Finding("problem", "apex", text, "pip uninstall apex")
    if "transformer-engine" in imported:
        yield imported["transformer-engine"]
    elif on_gpu:
        yield Finding("note", "transformer-engine", "not installed, so Megatron's slower layers are used", "make image")
    if "fla-core" in imported:
        yield imported["fla-core"]
    elif on_gpu:
        yield Finding("note", "fla-core", "not installed, so Qwen3.5's linear attention trains slowly", "make install")
    for name in filter(_version, ("megatron", "megatron-lm", "mindspeed")):
        yield Finding("problem", name, "it replaces or patches megatron-core's modules", f"pip uninstall {name}")


def _machine(on_gpu: bool) -> Iterator[Finding]:
    yield Finding("ok", "host memory", f"{gib(free_host_bytes())} free")
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    needed = 8 * GIB if on_gpu else GIB // 2
    if shared < needed:
        text = f"{gib(shared)} free in /dev/shm, where Ray, SGLang and NCCL want {gib(needed)}"
        yield Finding(
            "problem" if on_gpu else "note", "shared memory", text, "give Docker --shm-size=32g, or enlarge /dev/shm"
        )
    else:
        yield Finding("ok", "shared memory", f"{gib(shared)} free in /dev/shm")
    # A job raises its soft limits itself, so only the hard ones matter. "Unlimited" is -1.
    files, locked = resource.getrlimit(resource.RLIMIT_NOFILE)[1], resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    if 0 <= files < 4096:
        fix = "raise the hard limit nofile to 65536, in limits.conf, slurmd's unit or Docker's --ulimit"
        yield Finding("note", "open files", f"{files} at most, which a large run may pass", fix)
    if on_gpu and 0 <= locked < GIB:
        fix = "lift the hard limit memlock, in limits.conf, slurmd's unit or Docker's --ulimit"
        yield Finding("note", "locked memory", f"{gib(locked)} at most, too little for InfiniBand", fix)
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    if on_gpu and not (shutil.which("nvcc") or shutil.which(f"{toolkit}/bin/nvcc")):
        text = "not found, and SGLang and vLLM build FlashInfer's kernels with it"
        yield Finding("problem", "nvcc", text, "load a CUDA 13 toolkit, or set CUDA_HOME")
    try:
        why_no_sandbox(SandboxConfig())
        yield Finding("ok", "sandbox", "bubblewrap works")
    except InputError as error:
        yield Finding("note", "sandbox", *str(error).rsplit(". ", 1))


def _environment() -> Iterator[Finding]:
    for name in without_expandable_segments():
        text = f"{name} has expandable_segments, which runs with SGLang remove"
        yield Finding("note", "environment", text, f"unset {name}")
    effects = {
        "RAY_ADDRESS": "runs join that Ray cluster",
        "PYTHONDONTWRITEBYTECODE": "each worker may compile its imports anew, and Ray can time out",
        "CUDA_LAUNCH_BLOCKING": "every kernel is waited for",
    }
    for name in (name for name in effects if os.environ.get(name, "0") not in ("", "0")):
        yield Finding("note", "environment", f"{name} is set, so {effects[name]}", f"unset {name}")
