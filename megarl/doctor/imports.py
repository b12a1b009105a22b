"""Whether installed packages can be imported. The Dockerfile runs this module, with their names, as its last check."""

import os
import subprocess
import sys

_TIMEOUT_S = 600  # a first import from a network disk can take minutes
# Each package is imported as far as a run needs it: the top of SGLang, for one, loads none of its compiled libraries.
# Ray and the engines are first given the settings that keep them from contacting anything.
_STATEMENTS = {
    "torch": "import torch",
    "transformers": "from transformers import AutoTokenizer, PreTrainedModel",
    "transformer-engine": "import torch, transformer_engine.pytorch",  # torch loads the NCCL that it needs
    "fla-core": "import fla.ops.gated_delta_rule",
    "megatron-core": "import megatron.core",
    "ray": "from megarl.cluster.ray.runtime import import_ray; import_ray(loopback=True)",
    "sglang": (
        "import torch; from megarl.rollout.sglang.settings import select_device; "
        "select_device('cuda' if torch.cuda.device_count() else 'cpu'); import sglang.srt.entrypoints.engine"
    ),
    "vllm": (
        "import torch; from megarl.rollout.vllm.settings import prepare_environment; "
        "prepare_environment('cuda' if torch.cuda.device_count() else 'cpu'); import vllm.v1.engine.async_llm"
    ),
}


def import_failure(package: str) -> str | None:
    """Import a package in a process of its own, which it may crash. Return the error's last line, or None."""
    command = [sys.executable, "-P", "-c", _STATEMENTS[package]]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"the import had not ended after {_TIMEOUT_S} s"
    if done.returncode < 0:
        return f"the import was killed by signal {-done.returncode}"
    if done.returncode:
        return (done.stderr.strip() or f"exit status {done.returncode}").splitlines()[-1]
    return None


def main(packages: list[str]) -> int:
    if not packages or not set(packages) <= _STATEMENTS.keys():
        print(f"error: name one or more of {', '.join(_STATEMENTS)}", file=sys.stderr)
        return 2
    status = os.EX_OK
    for package in packages:
        if failure := import_failure(package):
            print(f"{package} cannot be imported: {failure}", file=sys.stderr, flush=True)
            status = 1
        else:
            print(f"{package} imports", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
