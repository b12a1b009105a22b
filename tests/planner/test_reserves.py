"""The planner's figure for SGLang's workspace, against the share of a GPU that SGLang would choose for itself."""

import json
import subprocess
import sys

import pytest

from megarl.config.parallel import EngineParallel
from megarl.config.schema import LearnerConfig
from megarl.errors import InputError
from megarl.planner.hardware import GPUS
from megarl.planner.reserves import learner_groups, sglang_workspace
from megarl.weights.files.folder import find_architecture

# It runs SGLang's own steps of resolving its arguments, told only how large the GPU is.
SGLANG = """
import json, sys
from megarl.rollout.sglang.settings import select_device
select_device("cpu")
from sglang.srt.arg_groups import cuda_graph_hook, memory_hook, parallel_hook
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.server_args import ServerArgs

fractions = []
for mib, arguments in json.load(sys.stdin):
    memory_hook.get_device_memory_capacity = lambda device: mib
    on = not (arguments.get("disable_cuda_graph") or arguments.get("disable_prefill_cuda_graph"))
    given = ServerArgs(device="cuda", cuda_graph_backend_prefill="breakable" if on else None, **arguments)
    cuda_graph_hook.parse_cuda_graph_config(given)
    memory_hook.handle_gpu_memory_settings(given)
    parallel_hook.handle_data_parallelism(given)
    memory_hook.handle_mem_fraction_static(given)
    fractions.append(resolving_view(given).mem_fraction_static)
print(json.dumps(fractions))
"""
SIZES = sorted({16 << 30, *(gpu.memory for gpu in GPUS.values())})
LAYOUTS = [("qwen2", 1, 1), ("qwen2", 8, 1), ("qwen3-moe", 8, 2), ("deepseek", 32, 4)]
ARGUMENTS = [
    {},
    {"max_running_requests": 512},
    {"chunked_prefill_size": 2048},
    {"chunked_prefill_size": -1, "max_prefill_tokens": 20000},
    {"max_running_requests": 2048, "cuda_graph_max_bs_decode": 64},
    {"disable_cuda_graph": True},
    {"disable_prefill_cuda_graph": True},
]


@pytest.mark.slow
@pytest.mark.sglang
def test_the_workspace_is_what_sglang_would_leave_itself(model_folder):
    asked, planned = [], []
    for name, tp, dp in LAYOUTS:
        folder = str(model_folder(name))
        for memory in SIZES:
            for args in ARGUMENTS:
                asked.append((memory >> 20, {"model_path": folder, "tp_size": tp, "attn_dp_size": dp, **args}))
                workspace = sglang_workspace(memory, find_architecture(folder), EngineParallel(tp, 1, dp), args)
                planned.append(1 - workspace / memory)
    result = subprocess.run([sys.executable, "-c", SGLANG], input=json.dumps(asked), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    chosen = json.loads(result.stdout.splitlines()[-1])
    assert [round(fraction, 3) for fraction in planned] == chosen  # as SGLang rounds it


def test_a_size_that_is_no_number_is_refused(model_folder):
    model = find_architecture(str(model_folder("qwen2")))
    with pytest.raises(InputError, match="chunked_prefill_size='4k' must be a whole number"):
        sglang_workspace(80 << 30, model, EngineParallel(1), {"chunked_prefill_size": "4k"})


@pytest.mark.parametrize(("devices", "groups"), [(1, set()), (4, {"world"}), (16, {"world", "shard"})])
def test_a_frozen_model_is_sharded_over_no_more_devices_than_it_has(model_folder, devices, groups):
    model, of_actor = find_architecture(str(model_folder("qwen2"))), LearnerConfig(backend="fsdp", fsdp_size=8)
    assert learner_groups(model, of_actor, devices, trained=False) == groups
