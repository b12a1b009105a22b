# GRPO for SmolVLM-256M on drawn pictures: it learns to count the dots of one colour. It runs on a CPU.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  # One tile of 256 pixels, in 16 tokens. By default a picture would be enlarged and cut into 17 tiles of 512.
  image_processor_args: {do_image_splitting: false, size: {longest_edge: 256}, max_image_size: {longest_edge: 256}, image_seq_len: 16}
data:
  train: pictures://dots?size=1000
  val: pictures://dots?size=200
  max_prompt_tokens: 128
rollout:
  engine: transformers
  samples_per_prompt: 8
  max_response_tokens: 4
actor:
  optimizer: {lr: 1.0e-5}
run:
  dir: runs/pictures
  steps: 20
  prompts_per_step: 8
  eval_every: 5
