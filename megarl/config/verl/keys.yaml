# What becomes of each key of verl 0.8 and 0.9. The first section that has a key decides it, and `*` matches anything.
# A key in no section is refused. sft_keys.yaml says what differs for the SFT trainer.

# Each spelling is read as the one after it. The short names are used below.
short_names:
  actor_rollout_ref.actor.: ACTOR.
  actor_rollout_ref.rollout.: ROLLOUT.
  actor_rollout_ref.model.: MODEL.
  actor_rollout_ref.ref.: REF.
  distillation.distillation_loss.: DISTILLATION.
  ACTOR.megatron.override_transformer_config.: LAYERS.
spellings:
  custom_reward_function.: reward.custom_reward_function.
  sandbox_fusion.: reward.sandbox_fusion.
  reward_model.sandbox_fusion.: reward.sandbox_fusion.
  reward_model.reward_kwargs.: reward.reward_kwargs.
  reward_model.overlong_buffer.: reward.reward_kwargs.overlong_buffer_cfg.
  reward_model.reward_manager.: reward.reward_manager.name.
  reward_model.num_workers.: reward.num_workers.
  reward_model.model.path.: reward.reward_model.model_path.
  reward_model.: reward.reward_model.
  ACTOR.grad_clip.: ACTOR.optim.clip_grad.
  critic.grad_clip.: critic.optim.clip_grad.
  ACTOR.optim.lr_decay_style.: ACTOR.optim.lr_scheduler_type.
  ACTOR.optim.warmup_style.: ACTOR.optim.lr_scheduler_type.
  critic.optim.lr_decay_style.: critic.optim.lr_scheduler_type.
  critic.optim.warmup_style.: critic.optim.lr_scheduler_type.
  ACTOR.fsdp_config.ulysses_sequence_parallel_size.: ACTOR.ulysses_sequence_parallel_size.
  ACTOR.megatron.router_replay.: ACTOR.router_replay.
  ACTOR.veomni.router_replay.: ACTOR.router_replay.
  MODEL.override_config.model_config.: MODEL.override_config.

# to:      the recipe key. With none, another entry's `rule` or `when` reads the key.
# default: verl's, where that is not null.
# values:  what each value becomes. Any other is refused, unless there is a `*`, which keeps it. null sets nothing.
# why:     the reason for such a refusal.
# when:    the key has no effect unless each of these is true, false, or one of a list.
# rule:    a function of rules.py, which gives the value.
# except:  patterns of keys that the entry's `*` does not take.
translated:
  MODEL.path: {to: model.path, default: ~/models/deepseek-llm-7b-chat}
  MODEL.override_config.*: {to: model.override_config.*, except: ["*attn_implementation", "*dropout", "*.moe_config.*"]}
  ACTOR.megatron.use_dist_checkpointing: {rule: megatron_weights}
  ACTOR.megatron.dist_checkpointing_path: {when: &megatron_weights {ACTOR.megatron.use_dist_checkpointing: true}}
  ACTOR.megatron.dist_checkpointing_prefix:
    {values: {"": null}, when: *megatron_weights, why: the checkpoint's tensors must have Megatron's own names}
  REF.megatron.use_dist_checkpointing: {}
  REF.megatron.dist_checkpointing_path: {rule: the_actors_weights, when: {REF.megatron.use_dist_checkpointing: true, reference: true}}
  critic.megatron.use_dist_checkpointing: {}
  critic.megatron.dist_checkpointing_path:
    {rule: the_actors_weights, when: {algorithm.adv_estimator: [gae], critic.megatron.use_dist_checkpointing: true}}
  REF.model.path: {to: reference.path, rule: other_model, when: {reference: true}}
  ROLLOUT.dtype: {to: model.dtype, values: {bfloat16: null, float32: float32}}

  data.train_files: {to: data.train, default: ~/data/rlhf/gsm8k/train.parquet}
  data.val_files: {to: data.val, default: ~/data/rlhf/gsm8k/test.parquet}
  data.prompt_key: {to: data.prompt_column, values: {prompt: null, "*": "*"}}
  data.max_prompt_length: {to: data.max_prompt_tokens, default: 512}
  data.filter_overlong_prompts: {to: data.overlong_prompts, default: false, values: {true: drop, false: refuse}}
  data.shuffle: {to: data.shuffle}
  data.image_key: {rule: images}
  ACTOR.freeze_vision_tower: {rule: frozen_tower}
  data.mm_processor_kwargs.*: {to: model.image_processor_args.*}
  data.apply_chat_template_kwargs.*: {to: data.chat_template_args.*}

  algorithm.adv_estimator:
    to: algorithm.name
    default: gae
    values: {gae: ppo, grpo: grpo, grpo_vectorized: grpo, rloo: rloo, rloo_vectorized: rloo, remax: remax,
             reinforce_plus_plus: reinforce_pp, reinforce_plus_plus_baseline: reinforce_pp_baseline,
             gpg: gpg, opo: opo, grpo_passk: pass_at_k, gdpo: gdpo, optimal_token_baseline: otb,
             tir_optimal_token_baseline: otb, unused: distill}
  algorithm.norm_adv_by_std_in_grpo:
    {to: algorithm.scale_by_std, when: {algorithm.adv_estimator: [grpo, grpo_vectorized, grpo_passk, gdpo]}}
  algorithm.gdpo_reward_keys: {to: algorithm.reward_parts, rule: reward_parts, when: &gdpo {algorithm.adv_estimator: [gdpo]}}
  algorithm.gdpo_reward_weights: {when: *gdpo}
  algorithm.gamma: {to: algorithm.gamma, when: {algorithm.adv_estimator: [gae, reinforce_plus_plus]}}
  algorithm.lam: {to: algorithm.gae_lambda, when: &ppo {algorithm.adv_estimator: [gae]}}
  ACTOR.policy_loss.loss_mode:
    to: algorithm.loss
    default: vanilla
    values: {vanilla: ppo, gspo: gspo, cispo: cispo, sapo: sapo, geo_mean: gmpo, gpg: reinforce, clip_cov: clip_cov,
             kl_cov: kl_cov, dppo_tv: dppo_tv, dppo_kl: dppo_kl, dro: dro, bypass_mode: ppo, unused: null}
  ACTOR.clip_ratio_low:
    to: algorithm.clip_low
    default: 0.2
    rule: at_most_one
    when: &clipping {ACTOR.policy_loss.loss_mode: [vanilla, gspo, cispo, geo_mean, clip_cov, dppo_tv, dppo_kl, bypass_mode]}
  ACTOR.clip_ratio_high: {to: algorithm.clip_high, default: 0.2, when: *clipping}
  ACTOR.clip_ratio_c: {to: algorithm.dual_clip, default: 3.0, when: {ACTOR.policy_loss.loss_mode: [vanilla, dppo_tv, dppo_kl, bypass_mode]}}
  ACTOR.tau_pos: {to: algorithm.tau_positive, when: &sapo {ACTOR.policy_loss.loss_mode: [sapo]}}
  ACTOR.tau_neg: {to: algorithm.tau_negative, when: *sapo}
  ACTOR.policy_loss.clip_cov_ratio: {to: algorithm.covariance_share, when: &clip_cov {ACTOR.policy_loss.loss_mode: [clip_cov]}}
  ACTOR.policy_loss.clip_cov_lb: {to: algorithm.covariance_band, default: 1.0, rule: covariance_band, when: *clip_cov}
  ACTOR.policy_loss.clip_cov_ub: {default: 5.0, when: *clip_cov}
  ACTOR.policy_loss.kl_cov_ratio: {to: algorithm.covariance_share, when: &kl_cov {ACTOR.policy_loss.loss_mode: [kl_cov]}}
  ACTOR.policy_loss.ppo_kl_coef: {to: algorithm.drift_coef, default: 0.1, when: *kl_cov}
  ACTOR.policy_loss.dro_beta: {to: algorithm.drift_coef, default: 0, rule: dro_beta, when: {ACTOR.policy_loss.loss_mode: [dro]}}
  ACTOR.loss_agg_mode:
    to: algorithm.loss_aggregation
    default: token-mean
    values: {token-mean: token, seq-mean-token-mean: sequence, seq-mean-token-sum-norm: constant,
             seq-mean-token-sum: sequence_sum, token-sum: sum}
    rule: aggregation
  ACTOR.entropy_coeff: {to: algorithm.entropy_coef, when: &rewards {rewards: true}}
  ACTOR.use_kl_loss: {to: algorithm.kl_in, values: {true: loss, false: null}, when: {<<: *rewards, ACTOR.kl_loss_coef: true}}
  ACTOR.kl_loss_coef: {to: algorithm.kl_coef, default: 0.001, when: &kl_loss {<<: *rewards, ACTOR.use_kl_loss: true, ACTOR.kl_loss_coef: true}}
  ACTOR.kl_loss_type:
    to: algorithm.kl_estimator
    default: low_var_kl
    values: {kl: k1, k1: k1, mse: k2, k2: k2, low_var_kl: k3, k3: k3, abs: abs,
             kl+: k2, k1+: k2, k2+: k2, k3+: k2, low_var_kl+: k2}  # a + asks for k2's gradient
    when: *kl_loss
  algorithm.use_kl_in_reward: {to: algorithm.kl_in, values: {true: reward, false: null}, when: {<<: *rewards, algorithm.kl_ctrl.kl_coef: true}}
  algorithm.kl_ctrl.kl_coef:
    {to: algorithm.kl_coef, default: 0.001, when: &kl_reward {<<: *rewards, algorithm.use_kl_in_reward: true, algorithm.kl_ctrl.kl_coef: true}}
  algorithm.kl_penalty: {to: algorithm.kl_estimator, default: kl, when: *kl_reward,
                         values: {kl: k1, k1: k1, mse: k2, k2: k2, low_var_kl: k3, k3: k3, abs: abs}}
  algorithm.kl_ctrl.type: {values: {fixed: null, adaptive: null}}
  algorithm.kl_ctrl.target_kl:
    {to: algorithm.kl_target, default: 0.1, when: &adaptive {<<: *kl_reward, algorithm.kl_ctrl.type: [adaptive]}}
  algorithm.kl_ctrl.horizon: {to: algorithm.kl_horizon_samples, default: 10000, when: *adaptive}
  algorithm.rollout_correction.bypass_mode: {to: algorithm.correction, values: {true: bypass, false: null}}
  algorithm.rollout_correction.loss_type:
    {values: {ppo_clip: null}, when: {algorithm.rollout_correction.bypass_mode: true}, why: its weights would have no fixed anchor}
  algorithm.rollout_correction.rollout_is:
    {to: algorithm.correction_level, values: {token: token, sequence: sequence}, when: &weighted {algorithm.rollout_correction.bypass_mode: false}}
  algorithm.rollout_correction.rollout_is_threshold:
    {default: 2.0, rule: truncated_weights, when: {<<: *weighted, algorithm.rollout_correction.rollout_is: true}}
  algorithm.filter_groups.enable: {}
  algorithm.filter_groups.max_num_gen_batches:
    {to: algorithm.max_sampling_rounds, default: 0, rule: sampling_rounds, when: &filtering {<<: *rewards, algorithm.filter_groups.enable: true}}
  data.gen_batch_size: {rule: drawn_at_once}
  algorithm.filter_groups.metric: {values: {acc: null, score: null, reward: null, seq_reward: null}, when: *filtering}
  ACTOR.router_replay.mode: {to: algorithm.routing_replay, values: {disabled: null, R3: true}}

  distillation.enabled: {rule: teachers}
  distillation.teacher_key: {values: {data_source: null}, when: &distilling {distillation.enabled: true}, why: rows find their teacher by that column}
  distillation.teacher_models.*.model_path: {when: *distilling}
  distillation.teacher_models.*.key: {when: *distilling}
  DISTILLATION.use_task_rewards: {default: true, when: *distilling}
  DISTILLATION.distillation_loss_coef: {to: algorithm.distill_coef, default: 1.0, when: {<<: *distilling, rewards: true}}
  DISTILLATION.loss_mode: {to: algorithm.divergence, default: k3, rule: divergence, when: *distilling}
  DISTILLATION.use_policy_gradient: {when: *distilling}
  DISTILLATION.policy_loss_mode: {values: {vanilla: null}, when: {<<: *distilling, DISTILLATION.use_policy_gradient: true}}
  DISTILLATION.loss_max_clamp: {to: algorithm.divergence_limit, when: *distilling}

  ROLLOUT.name: {to: rollout.engine, values: {sglang: sglang, hf: transformers, vllm: auto, trtllm: auto, "???": auto}}
  ROLLOUT.tensor_model_parallel_size: {to: rollout.tp, default: 2, rule: replica_size}
  ROLLOUT.data_parallel_size: {to: rollout.dp}
  ROLLOUT.expert_parallel_size: {to: rollout.ep}
  ROLLOUT.n: {to: rollout.samples_per_prompt, default: 1, when: &trains {trainer.val_only: false}}
  data.max_response_length: {to: rollout.max_response_tokens, default: 512}
  ROLLOUT.temperature: {to: rollout.temperature, default: 1.0, when: *trains}
  ROLLOUT.top_p: {to: rollout.top_p, values: &top_p {1: null, "*": "*"}, when: *trains}
  ROLLOUT.top_k: {to: rollout.top_k, values: &top_k {-1: null, 0: null, "*": "*"}, when: *trains}
  ROLLOUT.max_model_len: {rule: holds_every_sample}
  ROLLOUT.quantization: {to: rollout.quantization}
  ROLLOUT.ignore_eos: {to: rollout.ignore_eos}
  ROLLOUT.gpu_memory_utilization: {to: rollout.memory_fraction, default: 0.5, values: {1: 0.95, "*": "*"}}
  ROLLOUT.val_kwargs.temperature: {to: rollout.val.temperature}
  ROLLOUT.val_kwargs.n: {to: rollout.val.samples_per_prompt, when: &sampled {ROLLOUT.val_kwargs.temperature: true}}
  ROLLOUT.val_kwargs.top_p: {to: rollout.val.top_p, values: *top_p, when: *sampled}
  ROLLOUT.val_kwargs.top_k: {to: rollout.val.top_k, values: *top_k, when: *sampled}
  ROLLOUT.engine_kwargs.sglang.attention_backend: {to: rollout.engine_args.attention_backend, when: {ROLLOUT.name: [sglang]}}

  model_engine: {default: dp}
  ACTOR.strategy: {}
  ACTOR.megatron.tensor_model_parallel_size: {to: actor.parallel.tp}
  ACTOR.megatron.pipeline_model_parallel_size: {to: actor.parallel.pp, default: 1}
  ACTOR.megatron.virtual_pipeline_model_parallel_size: {to: actor.parallel.vpp, rule: if_pipelined}
  LAYERS.num_layers_in_first_pipeline_stage: {to: actor.parallel.first_layers, rule: if_pipelined}
  LAYERS.num_layers_in_last_pipeline_stage: {to: actor.parallel.last_layers, rule: if_pipelined}
  ACTOR.megatron.expert_model_parallel_size: {to: actor.parallel.ep}
  ACTOR.ulysses_sequence_parallel_size: {to: actor.parallel.cp, values: &above_one {1: null, "*": "*"}}
  ACTOR.megatron.context_parallel_size: {to: actor.parallel.cp, values: *above_one}
  ACTOR.ppo_max_token_len_per_gpu: {to: actor.max_tokens_per_microbatch, default: 16384, rule: token_cap}
  MODEL.enable_gradient_checkpointing: {to: actor.recompute, default: true, rule: recomputation}
  LAYERS.recompute_granularity: {to: actor.recompute}
  ACTOR.optim.override_optimizer_config.optimizer_cpu_offload: {to: actor.adam_on_host}
  LAYERS.moe_aux_loss_coeff: {to: actor.aux_loss_coef, when: {LAYERS.moe_router_load_balancing_type: [aux_loss]}}
  LAYERS.moe_router_load_balancing_type: {values: {none: null, aux_loss: null}, why: the balancing loss is over micro-batches}
  ACTOR.optim.lr: {to: actor.optimizer.lr, default: 1.0e-6}
  ACTOR.optim.weight_decay: {to: actor.optimizer.weight_decay}
  ACTOR.optim.betas: {to: actor.optimizer.betas}
  ACTOR.optim.clip_grad: {to: actor.optimizer.max_grad_norm}
  ACTOR.optim.lr_warmup_steps: {to: actor.optimizer.warmup_steps, values: &steps {-1: null, 0: null, "*": "*"}}
  ACTOR.optim.lr_warmup_steps_ratio: {to: actor.optimizer.warmup_share, when: {ACTOR.optim.lr_warmup_steps: [null, -1, 0]}}
  ACTOR.optim.lr_scheduler_type: {to: actor.optimizer.decay, values: &decays {constant: constant, linear: linear, cosine: cosine}}
  ACTOR.optim.min_lr: {to: actor.optimizer.min_lr, when: &decaying {ACTOR.optim.lr_scheduler_type: [linear, cosine]}}
  ACTOR.optim.min_lr_ratio: {to: actor.optimizer.min_lr, rule: share_of_lr, when: *decaying}

  critic.enable: {values: {true: null}, when: *ppo, why: GAE needs a critic}
  critic.model.path: {to: critic.path, when: *ppo}
  critic.cliprange_value: {to: critic.value_clip, when: *ppo}
  trainer.critic_warmup: {to: critic.warmup_steps, rule: critic_warmup}
  MODEL.lora_rank: {to: actor.lora.rank, values: &above_zero {0: null, "*": "*"}}
  MODEL.lora_alpha: {to: actor.lora.alpha, default: 16, when: &lora {MODEL.lora_rank: true}}
  MODEL.target_modules: {to: actor.lora.targets, rule: lora_targets, when: *lora}
  MODEL.lora.rank: {to: actor.lora.rank, values: *above_zero}
  MODEL.lora.alpha: {to: actor.lora.alpha, when: &megatron_lora {MODEL.lora.rank: true}}
  MODEL.lora.target_modules: {to: actor.lora.targets, rule: lora_targets, when: *megatron_lora}
  MODEL.lora.type: {values: {lora: null}, when: *megatron_lora}
  critic.model.lora_rank: {to: critic.lora.rank, values: *above_zero, when: *ppo}
  critic.model.lora_alpha:
    {to: critic.lora.alpha, default: 16, when: &critic_lora {algorithm.adv_estimator: [gae], critic.model.lora_rank: true}}
  critic.model.target_modules: {to: critic.lora.targets, rule: lora_targets, when: *critic_lora}
  critic.optim.lr: {to: critic.optimizer.lr, default: 1.0e-5, when: *ppo}
  critic.optim.weight_decay: {to: critic.optimizer.weight_decay, when: *ppo}
  critic.optim.betas: {to: critic.optimizer.betas, when: *ppo}
  critic.optim.clip_grad: {to: critic.optimizer.max_grad_norm, when: *ppo}
  critic.optim.lr_warmup_steps: {to: critic.optimizer.warmup_steps, values: *steps, when: *ppo}
  critic.optim.lr_warmup_steps_ratio: {to: critic.optimizer.warmup_share, when: {<<: *ppo, critic.optim.lr_warmup_steps: [null, -1, 0]}}
  critic.optim.lr_scheduler_type: {to: critic.optimizer.decay, values: *decays, when: *ppo}
  critic.optim.min_lr: {to: critic.optimizer.min_lr, when: &critic_decaying {<<: *ppo, critic.optim.lr_scheduler_type: [linear, cosine]}}
  critic.optim.min_lr_ratio: {to: critic.optimizer.min_lr, rule: share_of_lr, when: *critic_decaying}

  reward.custom_reward_function.path: {to: reward.function, rule: reward_function}
  reward.custom_reward_function.name: {default: compute_score, when: &own_reward {reward.custom_reward_function.path: true}}
  reward.custom_reward_function.reward_kwargs.*: {to: reward.kwargs.*, when: *own_reward}
  reward.num_workers: {to: reward.workers}
  reward.reward_manager.name: {values: {naive: null, prime: null, dapo: null, remote: null, rate_limited: null}}
  reward.reward_kwargs.overlong_buffer_cfg.enable: {when: {reward.reward_manager.name: [dapo]}}
  reward.reward_kwargs.overlong_buffer_cfg.len:
    {rule: overlong_penalty, when: &overlong {<<: *rewards, reward.reward_manager.name: [dapo], reward.reward_kwargs.overlong_buffer_cfg.enable: true}}
  reward.reward_kwargs.overlong_buffer_cfg.penalty_factor: {default: 1.0, when: *overlong}
  reward.reward_kwargs.max_resp_len: {when: *overlong}
  reward.reward_model.enable: {}
  reward.reward_model.model_path: {to: reward.model, default: ~/models/FsfairX-LLaMA3-RM-v0.1, when: {reward.reward_model.enable: true}}

  ROLLOUT.multi_turn.tool_config_path: {to: agent.tools, rule: tools}
  ROLLOUT.multi_turn.interaction_config_path: {to: agent.interactions, rule: interactions}
  ROLLOUT.multi_turn.enable: {when: &episodes {episodes: true}}
  ROLLOUT.agent.default_agent_loop: {default: unset, rule: episodes, values: {unset: unset, single_turn_agent: "*", tool_agent: "*"}, when: *episodes}
  ROLLOUT.multi_turn.max_assistant_turns: {when: *episodes}
  ROLLOUT.multi_turn.max_user_turns: {when: *episodes}
  ROLLOUT.multi_turn.max_parallel_calls: {to: agent.max_parallel_calls, default: 1, when: *episodes}
  ROLLOUT.multi_turn.max_tool_response_length: {to: agent.max_tool_output_chars, default: 256, when: *episodes}
  ROLLOUT.multi_turn.tool_response_truncate_side: {values: {middle: null}, when: *episodes}
  ROLLOUT.multi_turn.format: {to: agent.parser, default: hermes, values: {qwen: hermes, qwen25: hermes, "*": "*"}, when: *episodes}

  trainer.nnodes: {to: cluster.nodes, default: 1}
  trainer.n_gpus_per_node: {to: cluster.devices_per_node, default: 8}
  trainer.device: {to: cluster.device, values: {cuda: null, cpu: cpu}}

  trainer.default_local_dir: {to: run.dir, default: "checkpoints/${trainer.project_name}/${trainer.experiment_name}"}
  trainer.total_training_steps: {to: run.steps}
  trainer.total_epochs: {default: 30, rule: epochs}
  data.train_batch_size: {to: run.prompts_per_step, default: 1024}
  ACTOR.ppo_mini_batch_size: {to: run.updates_per_step, default: 256, rule: updates}
  ACTOR.ppo_epochs: {to: run.passes_per_step, default: 1}
  data.seed: {to: run.seed}
  trainer.test_freq: {to: run.eval_every, default: -1, rule: interval}
  trainer.save_freq: {to: run.save_every, default: -1, rule: interval}
  trainer.max_actor_ckpt_to_keep: {to: run.keep_checkpoints, default: 0, values: {0: 1000000, -1: 1000000, "*": "*"}, when: {trainer.save_freq: true}}
  trainer.resume_mode: {values: {auto: null, disable: null}, why: a run resumes from its own folder}
  trainer.val_only: {}
  trainer.project_name: {default: verl_examples}
  trainer.experiment_name: {default: gsm8k}
  trainer.logger: {default: [console, wandb], rule: loggers}
  ROLLOUT.prometheus.enable: {to: run.prometheus}
  global_profiler.steps: {to: run.profile_steps}

# These may be given only with the other key's value.
same_as:
  ROLLOUT.prompt_length: data.max_prompt_length
  ROLLOUT.response_length: data.max_response_length
  ACTOR.loss_scale_factor: data.max_response_length
  critic.ppo_mini_batch_size: ACTOR.ppo_mini_batch_size
  critic.ppo_epochs: ACTOR.ppo_epochs
  critic.loss_agg_mode: ACTOR.loss_agg_mode
  MODEL.tokenizer_path: MODEL.path
  MODEL.hf_config_path: MODEL.path
  data.tokenizer: MODEL.path
  ACTOR.optim.lr_decay_steps: trainer.total_training_steps
  critic.optim.lr_decay_steps: trainer.total_training_steps

# By reason: keys that cannot all be on.
exclusive:
  the KL enters the loss or the reward, and not both:
    [ACTOR.use_kl_loss, algorithm.use_kl_in_reward, ACTOR.kl_loss_coef, algorithm.kl_ctrl.kl_coef]
  a function cannot call the reward model; see reward.judge: [reward.reward_model.enable, reward.custom_reward_function.path]

# By reason: keys that would change the result, each with the values that would not. Null and false never do.
refused:
  the trainer could not score answers that were sampled in this way:
    {ROLLOUT.do_sample: [true], ROLLOUT.logprobs_mode: [processed_logprobs],
     ROLLOUT.repetition_penalty: [1], ROLLOUT.over_sample_rate: [0], ROLLOUT.multi_turn.num_repeat_rollouts: []}
  an adapter starts anew, with B at zero, on the linear layers that actor.lora.targets names:
    {"*.lora_adapter_path": [], "*.lora.adapter_path": [], "*.lora.lora_B_init_method": [zero], "*.exclude_modules": [[]],
     "*.target_parameters": [[]], critic.model.lora.rank: [0]}
  of quantisation, only rollout in blocks of FP8 is offered:
    {ROLLOUT.quantization_config_file: [], "*.qat.enable": [], LAYERS.fp8*: [], "*.kv_cache_dtype": [auto],
     "*.megatron.dtype": [bfloat16], "*.fsdp*.dtype": [bfloat16], ROLLOUT.engine_kwargs.*.quantization: []}
  multi-token prediction is not offered: {"*.mtp.enable": []}
  the optimizer is AdamW, with a schedule over the whole run:
    {"*.optim.optimizer": [adam, AdamW, adamw], "*.optim.name": [AdamW], "*.optim.eps": [1.0e-8], "*.optim.lr_start": [0],
     "*.optim.lr_min": [0], "*.optim.lr_decay_ratio": [1], "*.optim.decay_type": [constant], "*.optim.min_lr_factor": [0],
     "*.optim.optimizer_impl": [torch.optim], "*.optim.lr_warmup_init": [0],
     "*.optim.num_cycles": [0.5], "*.optim.weight_decay_incr_style": [constant], "*.optim.total_training_steps": [-1],
     "*.optim.override_optimizer_config.*eps": [1.0e-8], "*.optim.override_optimizer_config.*beta*": [],
     "*.optim.override_optimizer_config.*decay*": [], "*.optim.override_optimizer_config.*grad": [], "*.optim.override_optimizer_config.*lr": []}
  this loss or correction is not offered; see algorithm.loss and algorithm.correction:
    {algorithm.use_pf_ppo: [], algorithm.rollout_correction.rollout_rs: [], "*.freeze_moe_router": [],
     algorithm.rollout_correction.rollout_is_batch_normalize: [], LAYERS.moe_z_loss_coeff: [0], LAYERS.moe_router_bias_update_rate: [0],
     LAYERS.dsa_indexer_loss_coeff: [0], ACTOR.shuffle: [], critic.shuffle: []}
  a model has one config for trainer and engine; see model.override_config and model.chat_template:
    {critic.model.override_config.*max_position_embeddings: [], critic.model.override_config.rope*: [], "*dropout": [0], "*.override_mcore_model_config.*": [],
     LAYERS.rotary_*: [], "*.moe_router_topk*": [], "*.moe_expert_capacity_factor": [], "*.hf_overrides*": [], "*.json_model_override_args*": [],
     "*.override_generation_config*": [], "*.preferred_sampling_params*": [],
     "*.custom_chat_template": [], "*.external_lib": [], "*.load_weight": [true], critic.model.hf_config_path: [], LAYERS.num_layers: []}
  verl's checkpoints cannot be resumed; merge one into a Hugging Face folder, and give that as the model:
    {trainer.resume_from_path: []}
  files are read whole and by megarl; see data.sampler and data.generator:
    {data.custom_cls.path: [], data.sampler.class_path: [], data.datagen.path: [], data.train_max_samples: [-1],
     data.val_max_samples: [-1], data.reward_fn_key: [data_source]}
  verl's classes for this cannot be loaded; see agent.tools, agent.loops and reward.function:
    {ROLLOUT.multi_turn.function_tool_path: [], ROLLOUT.agent.agent_loop_config_path: [], ROLLOUT.agent.custom_async_server.path: [],
     reward.reward_manager.source: [register], reward.reward_manager.module.path: [], trainer.checkpoint_callback_class: [],
     trainer.v1.sampler.custom_sampler.path: []}
  stored rollouts are used with run.replay: {"*skip*.enable": [], ROLLOUT.skip_rollout: []}
  code runs in a local sandbox; see the `sandbox` section: {reward.sandbox_fusion.url: []}
  verl's asynchronous trainers differ; see run.max_staleness: {trainer.v1.trainer_mode: [sync]}

# By reason.
no_effect:
  an adapter starts as PEFT's does, and engines get merged weights: ["*.lora*", "*.target_modules"]
  its switch is off, or refused:
    ["*.qat*", "*.mtp*", algorithm.pf_ppo.*, algorithm.rollout_correction.*,
     algorithm.filter_groups.max_inflight_gen_batches, ACTOR.policy_loss.rollout_correction.*, "*.optim.muon_*", "*.optim.lr_wsd_*",
     "*.router_replay.*", ROLLOUT.enable_rollout_routing_replay, "*.dist_checkpointing_p*", data.custom_cls.name, data.sampler.*, data.datagen.name,
     reward.sandbox_fusion.*, reward.reward_manager.module.name, ROLLOUT.agent.custom_async_server.name, trainer.v1.*,
     skip.*, ROLLOUT.skip.*, ROLLOUT.skip_dump_dir]
  the divergence from a teacher is exact over the whole vocabulary, and its policy gradient is not clipped:
    [DISTILLATION.topk, DISTILLATION.log_prob_min_clamp, DISTILLATION.clip_ratio*]
  teachers take turns on the trainer's devices, with no engine; see teacher.devices:
    [distillation.nnodes, distillation.n_gpus_per_node, distillation.teacher_models.*.num_replicas, distillation.teacher_models.*.inference.*]
  verl reads another key in its place:
    [ACTOR.clip_ratio, ACTOR.policy_loss.tau_*, ROLLOUT.val_kwargs.do_sample, "*.rollout_n", data.tool_config_path, data.function_tool_path, critic.loss_scale_factor,
     REF.optim.*]
  a prompt that is too long is dropped or refused, and never cut: [data.truncation]
  the model's own processor prepares the images, and rows with video or audio are refused:
    [data.image_*, data.video_key, data.audio_key, data.mm_processor_kwargs, data.return_multi_modal_inputs]
  no code from a model or data set is run: ["*.trust_remote_code"]
  validation always comes before the first step: [trainer.val_before_train]
  every random choice follows from run.seed: ["*.seed", "*.data_loader_seed", "*.full_determinism", data.validation_shuffle]
  metrics, samples, traces and checkpoints go to the run folder:
    [trainer.log_val_generations, trainer.*_data_dir, trainer.default_hdfs_dir, trainer.del_local_ckpt_after_load, trainer.esi_redundant_time,
     trainer.max_critic_ckpt_to_keep, "*.checkpoint.*", "*profiler.*", trainer.npu_profile.*, ROLLOUT.trace.*, ROLLOUT.prometheus.*, ROLLOUT.disable_log_stats,
     ROLLOUT.calculate_log_probs, ROLLOUT.moe_load_balance_metrics_interval, ACTOR.calculate_*, reward.reward_kwargs.overlong_buffer_cfg.log,
     ROLLOUT.multi_turn.tokenization_sanity_check_mode, "*.optim.use_checkpoint_opt_param_scheduler"]
  weights are loaded, offloaded and synchronised by megarl:
    ["*offload*", "*.use_shm", "*mbridge", ROLLOUT.free_cache_engine, ROLLOUT.load_format, ROLLOUT.layered_summon, ROLLOUT.multi_stage_wake_up,
     ROLLOUT.checkpoint_engine.*, ROLLOUT.update_weights_bucket_megabytes, actor_rollout_ref.hybrid_engine, MODEL.torch_dtype]
  it only chooses how the work is split, or with which kernels:
    ["*_micro_batch_size*", "*use_dynamic_bsz", "*_max_token_len_per_gpu", "*.fsdp_config.*", "*.fsdp.*", "*.veomni.*", "*.torchtitan.*", "*.megatron.*",
     "*.mindspeed.*", ACTOR.engine.*, ACTOR.model_engine, "*.strategy", "*.ulysses_sequence_parallel_size", "*.use_remove_padding",
     "*.use_torch_compile", "*.use_fused_kernels", "*.fused_kernel_options.*", "*.use_liger", "*.tiled_mlp.*", "*.entropy_from_logits_*",
     "*.entropy_checkpointing", "*.enable_gradient_checkpointing", "*.pad_to_length", ACTOR.use_prefix_grouper, "*.override_config.*attn_implementation",
     LAYERS.*fusion, LAYERS.*fused*, LAYERS.recompute_*, LAYERS.*overlap*, LAYERS.*backend*, LAYERS.*parallel*, LAYERS.*pipeline*, LAYERS.*_dtype,
     LAYERS.moe_token_dispatcher_type, LAYERS.moe_enable_deepep, LAYERS.moe_grouped_gemm, LAYERS.moe_router_enable_expert_bias, LAYERS.use_*,
     LAYERS.persist_layer_norm, LAYERS.cp_*, LAYERS.tp_*, LAYERS.cuda_graph*, LAYERS.max_seqlen_*, LAYERS.sequence_packing_*, LAYERS.normalization,
     LAYERS.swiglu, LAYERS.dsa_indexer_use_sparse_loss, "*.override_optimizer_config.overlap_*", "*.override_optimizer_config.use_*",
     "*.override_optimizer_config.*fused*", "*.override_optimizer_config.foreach", "*.optim.*_dtype", "*.optim.use_*_optimizer", "*.optim.zero_indexed_step", trainer.balance_batch,
     reward.reward_model.*, critic.model.tokenizer_path, data.val_batch_size, data.*_workers, data.return_*]
  megarl sets its engine up; see rollout.engine_args:
    [ROLLOUT.engine_kwargs.*, ROLLOUT.mode, ROLLOUT.enforce_eager, ROLLOUT.cudagraph_*, ROLLOUT.enable_*, ROLLOUT.max_num_*,
     ROLLOUT.*_parallel_size, ROLLOUT.scheduling_policy, ROLLOUT.skip_tokenizer_init, ROLLOUT.nnodes, ROLLOUT.n_gpus_per_node, ROLLOUT.disaggregation.*,
     ROLLOUT.router_config_path, ROLLOUT.agent.num_workers, ROLLOUT.multi_turn.use_inference_chat_template]
  it belongs to verl's own machinery:
    [ray_kwargs.*, ray_init.*, hydra.*, "*_target_", "*.nccl_timeout", trainer.use_legacy_worker_impl, trainer.use_v1, trainer.ray_wait_*, transfer_queue.*]
