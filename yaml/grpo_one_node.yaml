# GRPO on one node of 8 GPUs, which the actor and SGLang share. Make the data first: python tools/prepare_gsm8k.py
model:
  path: Qwen/Qwen3-8B
data:
  train: data/gsm8k/train.parquet
  val: data/gsm8k/test.parquet
  max_prompt_tokens: 512
  chat_template_args: {enable_thinking: false}
rollout:
  tp: 2
  max_response_tokens: 1024
actor:
  parallel: {tp: 4}
cluster:
  device: cuda
  devices_per_node: 8
run:
  dir: runs/grpo_one_node
  epochs: 2
  prompts_per_step: 128
  save_every: 20
