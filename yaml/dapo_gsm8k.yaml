# DAPO on GSM8K. Make the data first: python tools/prepare_gsm8k.py
# The sizes suit one GPU. README.md has overrides for a CPU and for several devices.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/gsm8k/train.parquet
  val: data/gsm8k/test.parquet
  max_prompt_tokens: 512
algorithm:
  name: dapo
rollout:
  samples_per_prompt: 8
  max_response_tokens: 512
actor:
  optimizer: {lr: 1.0e-6}
run:
  dir: runs/dapo_gsm8k
  epochs: 1
  prompts_per_step: 64
  updates_per_step: 4
  eval_every: 20
