# For `megarl sft`: GSM8K's worked solutions. Make the data first: python tools/prepare_gsm8k.py --sft
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/gsm8k/train_sft.parquet
  val: data/gsm8k/test_sft.parquet
actor:
  optimizer: {lr: 5.0e-5, warmup_steps: 10, decay: cosine}
run:
  dir: runs/sft_gsm8k
  epochs: 2
  prompts_per_step: 64
  eval_every: 50
