# GRPO teaches SmolVLM-256M to count the circles of one colour in a picture. It takes about 8 minutes on two cores.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  images: true
  image_processor_args: {do_image_splitting: false}  # or each picture would be enlarged, and cut into 17 tiles
data:
  train: pictures://dots?size=120
  val: pictures://dots?size=100
  max_prompt_tokens: 128
rollout:
  engine: transformers
  samples_per_prompt: 16
  max_response_tokens: 4
actor:
  optimizer: {lr: 1.0e-5}
run:
  dir: runs/pictures
  steps: 30
  prompts_per_step: 8
  eval_every: 10
