# What differs from keys.yaml for verl's SFT trainers: sft_trainer, sft_trainer_ray, and the older fsdp_sft_trainer.
# Their keys are read as the RL trainer's keys of the same meaning. The sections are those of keys.yaml.

spellings:
  model.partial_pretrain.: MODEL.path.
  model.: MODEL.
  optim.warmup_steps_ratio.: ACTOR.optim.lr_warmup_steps_ratio.
  optim.lr_scheduler.: ACTOR.optim.lr_scheduler_type.
  optim.: ACTOR.optim.
  engine.ulysses_sequence_parallel_size.: ACTOR.ulysses_sequence_parallel_size.
  ulysses_sequence_parallel_size.: ACTOR.ulysses_sequence_parallel_size.
  engine.override_transformer_config.: LAYERS.
  engine.strategy.: ACTOR.strategy.
  engine.: ACTOR.megatron.
  data.multiturn.: data.
  trainer.max_ckpt_to_keep.: trainer.max_actor_ckpt_to_keep.
  trainer.seed.: data.seed.

# The entries of keys.yaml's `translated` that apply here too: those that set one of these, and those with these names.
kept:
  [model.*, actor.*, cluster.*, data.train, data.val, data.chat_template_args.*, run.dir, run.steps, run.prompts_per_step, run.seed,
   run.eval_every, run.save_every, run.keep_checkpoints, trainer.logger, ACTOR.strategy, ACTOR.megatron.*dist_checkpointing*, MODEL.lora.type,
   LAYERS.moe_router_load_balancing_type, trainer.total_epochs, trainer.resume_mode, trainer.project_name, trainer.experiment_name]
left_out: [ACTOR.ppo_max_token_len_per_gpu, ROLLOUT.*]

defaults:
  data.train_files: ~/data/gsm8k/train.parquet
  data.val_files: null
  data.train_batch_size: 256
  data.seed: 1
  ACTOR.optim.lr: 1.0e-3
  trainer.total_epochs: 4
  trainer.project_name: gsm8k-sft
  trainer.experiment_name: test
  trainer.n_gpus_per_node: 1

translated:
  ACTOR.megatron: {}  # `engine=megatron`
  ACTOR.optim: {}
  MODEL: {}
  data.messages_key: {values: {messages: null, conversations: null, conversation: null}, why: megarl finds conversations by these names}
  data.tools_key: {values: {tools: null}}
  data.prompt_key: {to: data.prompt_column}
  data.response_key: {to: data.answer_column}
  data.enable_thinking_default: {to: data.chat_template_args.enable_thinking, values: {none: null, true: true, false: false}}
  data.max_length: {default: 1024}
  data.max_token_len_per_gpu: {to: actor.max_tokens_per_microbatch, default: 8192, rule: sft_token_cap}

refused:
  a row's own settings for the chat template are not read; see data.chat_template_args: {data.enable_thinking_key: [enable_thinking]}
  nested columns are read with data.prompt_template: {data.prompt_dict_keys: [], data.response_dict_keys: []}
  the optimizer is AdamW, with one schedule over the whole run:
    {ACTOR.optim.init_lr_ratio: [0], ACTOR.optim.wd_incr_style: [constant]}

no_effect:
  a conversation is never cut, and one that is over the token cap is dropped: [data.truncation]
  conversations are packed, and each turn is rendered as it would be generated:
    [data.pad_mode, data.balance_dp_token, data.micro_batch_size*, data.ignore_input_ids_mismatch, data.enable, use_remove_padding]
  checkpoints and traces go to the run folder: [checkpoint.*, profiler.*, trainer.profile_interval]
  master weights are in fp32: [ACTOR.optim.master_weights, ACTOR.optim.store_param_remainders]
