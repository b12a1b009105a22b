"""Where a job's nodes keep the kernels that SGLang, vLLM and torch compile as they run."""

import os
from pathlib import Path

# SGLang 1.0.1 derives FlashInfer's, Triton's and several more cache folders from SGLANG_CACHE_DIR, but only once it is
# imported, and does not derive SGLANG_JIT_CACHE_DIR. The trainer and vLLM never import it.
_FOLDERS = {
    "SGLANG_CACHE_DIR": "sglang",
    "SGLANG_JIT_CACHE_DIR": "sglang/jit",
    "VLLM_CACHE_ROOT": "vllm",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "CUDA_CACHE_PATH": "cuda",
}


def keep_kernels_in(folder: Path) -> None:
    """Point the kernel caches of this process and its children at subfolders of `folder`.

    A variable that the user has set is kept, and SGLANG_CACHE_DIR or VLLM_CACHE_ROOT takes the place of `folder`. The
    folder must be this node's alone, or all nodes take the same locks. Unlike /tmp, it outlives a container.
    """
    folder = Path(os.environ.get("SGLANG_CACHE_DIR") or os.environ.get("VLLM_CACHE_ROOT") or folder).expanduser()
    for variable, name in _FOLDERS.items():
        os.environ.setdefault(variable, str(folder / name))
