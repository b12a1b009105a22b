# GRPO with routing replay for DeepSeek-V3 on 512 GPUs of 80 GB. Its FP8 weights are trained and served in bf16.
#   python tools/prepare_gsm8k.py
#   launch/slurm_submit.sh --nodes=64 --gpus-per-node=8 --exclusive --time=4:00:00 -- deepseek_v3_671b
model:
  path: deepseek-ai/DeepSeek-V3
data:
  train: data/gsm8k/train.parquet
  val: data/gsm8k/test.parquet
  max_prompt_tokens: 1024
algorithm:
  routing_replay: true
rollout:
  tp: 32
  ep: 32
  dp: 4
  samples_per_prompt: 16
  max_response_tokens: 3072
  # SGLang's CUDA graphs grow with max_running_requests. With its default, only 1 GiB would be left for the KV cache.
  engine_args: {max_running_requests: 512}
  memory_fraction: 0.65
actor:
  parallel: {tp: 2, pp: 16, ep: 32}
  max_tokens_per_microbatch: 4096
  recompute: full
cluster:
  device: cuda
  nodes: 64
  devices_per_node: 8
run:
  dir: runs/deepseek_v3_671b
  steps: 100
  prompts_per_step: 1024
  save_every: 10
