# GRPO teaches a 135M model to add two numbers. It takes a few minutes on two CPU cores.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sums/train.jsonl
  val: sums/val.jsonl
  max_prompt_tokens: 64
rollout:
  engine: transformers  # works without SGLang or vLLM, also on a GPU
  samples_per_prompt: 8
  max_response_tokens: 12
actor:
  optimizer: {lr: 2.0e-5}
run:
  dir: runs/quickstart
  steps: 10
  prompts_per_step: 4
  eval_every: 5
