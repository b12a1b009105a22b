"""vLLM's entry points. Every vLLM process loads them, and they do nothing in one that megarl did not start."""

import logging
import os

from megarl.cluster import process_tree

CPU_VARIABLE, PARENT_VARIABLE = "MEGARL_VLLM_ON_CPU", "MEGARL_VLLM_PARENT"


def select_platform() -> str | None:
    if not os.environ.get(CPU_VARIABLE):
        return None
    # Each process would print a traceback for the video decoder, which a CPU installation leaves out.
    logging.getLogger("vllm.utils.import_utils").addFilter(lambda record: "torchcodec" not in record.getMessage())
    return "megarl.rollout.vllm.cpu.platform.VLLMCpuPlatform"


def die_with_parent() -> None:
    """Make this vLLM process end with the replica's. vLLM 0.35.0's engine core would outlive a killed parent."""
    if os.environ.get(PARENT_VARIABLE, str(os.getpid())) != str(os.getpid()):
        process_tree.die_with_parent()
        try:
            os.kill(int(os.environ[PARENT_VARIABLE]), 0)
        except ProcessLookupError:  # it died while this process was importing
            os._exit(1)
