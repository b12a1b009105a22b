# GRPO for Qwen3.5-9B on Geometry3K, whose problems each have a diagram, on 8 GPUs of 80 GB.
#   megarl train qwen3_5_9b_geometry
model:
  path: Qwen/Qwen3.5-9B
  images: true
  image_processor_args: {max_pixels: 1048576}  # 1,024 tokens
data:
  train: hf://hiyouga/geometry3k
  val: hf://hiyouga/geometry3k
  prompt_template: "{problem}\n\nReason step by step, and put the final answer in \\boxed{{}}."
  default_source: hiyouga/geometry3k
  max_prompt_tokens: 2048
algorithm:
  correction: truncate
rollout:
  tp: 4
  max_response_tokens: 8192
actor:
  parallel: {tp: 2}
  adam_on_host: true
cluster:
  device: cuda
  devices_per_node: 8
run:
  dir: runs/qwen3_5_9b_geometry
  epochs: 10
  prompts_per_step: 256
  updates_per_step: 4
  save_every: 10
