# For `megarl dpo` and `megarl reward-model`: the shorter answer to a sum is preferred. It runs on two CPU cores.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sum_pairs/train.jsonl
  val: sum_pairs/val.jsonl
actor:
  optimizer: {lr: 2.0e-5}
run:
  dir: runs/pairs
  epochs: 1
  prompts_per_step: 16
  eval_every: 4
