# GRPO for Qwen3.5-9B on 8 GPUs of 80 GB. Its language model trains, and the export keeps its vision tower.
#   python tools/prepare_gsm8k.py
#   megarl train qwen3_5_9b
model:
  path: Qwen/Qwen3.5-9B
data:
  train: data/gsm8k/train.parquet
  val: data/gsm8k/test.parquet
  max_prompt_tokens: 1024
rollout:
  tp: 1
  max_response_tokens: 7168
actor:
  parallel: {tp: 4}
  max_tokens_per_microbatch: 8192
cluster:
  device: cuda
  devices_per_node: 8
run:
  dir: runs/qwen3_5_9b
  epochs: 2
  prompts_per_step: 256
  save_every: 10
