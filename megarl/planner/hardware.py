"""The devices that a plan is made for."""

import re
import shutil
import subprocess
from dataclasses import dataclass, replace

from megarl.cluster.memory import free_host_bytes
from megarl.config.cluster import ClusterConfig
from megarl.errors import InputError

GIB = 1 << 30


@dataclass(frozen=True)
class Device:
    """A GPU or CPU that a plan is made for. Its rates are per second and one way, and serve for estimates."""

    name: str
    memory: int  # on a CPU, that of the whole node
    flops: float = 989e12
    inside_node: float = 450e9
    between_nodes: float = 50e9
    kind: str = "cuda"
    bandwidth: float = 3.35e12  # of its own memory
    fp8: bool = True  # SGLang can compute with FP8 weights on it


# Memory as the driver reports it, and dense bf16 rates and bandwidths from NVIDIA's data sheets.
GPUS = {
    "a100-40gb": Device("A100 40GB", 40 * GIB, 312e12, 300e9, 25e9, bandwidth=1.555e12, fp8=False),
    "a100": Device("A100", 80 * GIB, 312e12, 300e9, 25e9, bandwidth=2.039e12, fp8=False),
    "h100": Device("H100", 81559 << 20),
    "h800": Device("H800", 81559 << 20, inside_node=200e9),
    "h200": Device("H200", 143771 << 20, bandwidth=4.8e12),
    "b200": Device("B200", 183359 << 20, 2250e12, 900e9, bandwidth=8e12),
}


def named_device(name: str) -> Device:
    """Return the device that `--device` names: a known GPU, `cpu`, or a memory size. Raises InputError."""
    key = name.strip().lower()
    if key in GPUS:
        return GPUS[key]
    if key == "cpu":
        return Device("CPU", free_host_bytes(), 1e11, 5e9, 1e9, "cpu", bandwidth=2e10)
    return replace(GPUS["h100"], name="GPU", memory=memory_size(name, f"--device takes {', '.join(GPUS)}, cpu, or"))


def memory_size(text: str, asking: str) -> int:
    """Parse a size such as `48GiB` into bytes. GB means GiB, as on a GPU's label. `asking` begins the error."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d{1,6})?) ?(?:([mgt])(?:i?b)?)?", text.strip().lower())
    if not match or not float(match[1]):
        raise InputError(f"{asking} a memory size such as 48GiB, and not {text!r}")
    return int(float(match[1]) * {"m": GIB >> 10, "g": GIB, "t": GIB << 10}[match[2] or "g"])


def local_gpu() -> Device | None:
    if shutil.which("nvidia-smi") is None:
        return None
    command = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        name, mib = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout.split("\n")[0].split(",")
        known = next((gpu for key, gpu in GPUS.items() if key in name.lower()), GPUS["h100"])
        return replace(known, name=name.removeprefix("NVIDIA "), memory=int(mib) << 20)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def likely_device(cluster: ClusterConfig) -> Device:
    """Return this machine's device, or an H100 if the recipe is plainly meant for other machines' GPUs."""
    if cluster.device != "cpu" and (gpu := local_gpu()):
        return gpu
    if cluster.device == "cuda" or (cluster.device == "auto" and cluster.nodes > 1):
        return replace(GPUS["h100"], name="H100 (assumed; see --device)")
    return named_device("cpu")
