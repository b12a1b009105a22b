# `make image` builds this, and docs/cluster.md shows how to run it. Models, data and runs are mounts.

FROM python:3.11-slim-bookworm AS cpu
RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /opt/megarl
COPY constraints constraints
# The default build of torch brings gigabytes of CUDA, which an index of CPU builds spares.
ARG TORCH_INDEX_URL=""
RUN pip install --constraint constraints/cpu.txt ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} torch \
    && pip install --constraint constraints/cpu.txt --requirement constraints/engines-cpu.txt \
    && pip install --constraint constraints/cpu.txt --no-deps sglang vllm compressed-tensors xgrammar apache-tvm-ffi
COPY . .
RUN pip install --constraint constraints/cpu.txt . && install tools/*.py /usr/local/bin/
# Any user id works, with a read-only root: all caches go to /tmp, and torch finds a name without /etc/passwd.
ENV HOME=/tmp USER=megarl
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["megarl"]
CMD ["--help"]

# It has neither Transformer Engine nor Apex, which FSDP and LoRA do not use. vLLM builds kernels as it runs.
FROM nvidia/cuda:13.2.1-devel-ubuntu24.04 AS vllm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap ibverbs-providers libnuma1 python3.12-dev python3.12-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3.12 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /opt/megarl
COPY constraints constraints
RUN pip install --constraint constraints/vllm.txt vllm
COPY . .
RUN pip install --constraint constraints/vllm.txt ".[vllm]" && install tools/*.py /opt/venv/bin/
ENV HOME=/tmp USER=megarl
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["megarl"]
CMD ["--help"]

# The compiler stays in the image, since SGLang builds kernels as it runs.
FROM nvidia/cuda:13.2.1-devel-ubuntu24.04 AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap git ibverbs-providers libnuma1 python3.12-dev python3.12-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3.12 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /opt/megarl
COPY constraints constraints
RUN pip install --constraint constraints/cuda.txt sglang cmake pybind11 setuptools wheel

# Both compile against the torch and cuDNN above. `apex` on PyPI is an unrelated package.
ARG MAX_JOBS=8
ARG TORCH_CUDA_ARCH_LIST="8.0;9.0;10.0"
ARG APEX_COMMIT=10417aceddd7d5d05d7cbf7b0fc2daad1105f8b4
ENV CUDNN_PATH=/opt/venv/lib/python3.12/site-packages/nvidia/cudnn
RUN CPATH="$CUDNN_PATH/include" pip install --constraint constraints/cuda.txt --no-build-isolation \
    "transformer-engine[core_cu13,pytorch]"
RUN git clone --filter=blob:none https://github.com/NVIDIA/apex.git /tmp/apex \
    && git -C /tmp/apex checkout "$APEX_COMMIT" \
    && pip install --no-deps --no-build-isolation --config-settings "--build-option=--cpp_ext --cuda_ext" /tmp/apex \
    && rm -rf /tmp/apex \
    && python -c "import importlib.util as u; assert u.find_spec('fused_weight_gradient_mlp_cuda')"

COPY . .
RUN pip install --constraint constraints/cuda.txt ".[sglang]" && install tools/*.py /opt/venv/bin/
ENV HOME=/tmp USER=megarl
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["megarl"]
CMD ["--help"]
