"""verl's command lines. The expected recipes are written from what verl 0.8 and 0.9 do with each key."""

import csv
import json
import os
import shlex
from collections import Counter
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from megarl.cli.app import app
from megarl.cli.verl import recipe_to_run
from megarl.config.checks import keys_for_rl
from megarl.config.loading import load_recipe, recipe_keys
from megarl.config.parallel import EngineParallel
from megarl.config.references import leaves
from megarl.config.verl import rules
from megarl.config.verl.table import fate_of, short_name, table
from megarl.config.verl.translation import translate
from megarl.errors import InputError
from megarl.planner.hardware import GPUS
from megarl.planner.models import _known_sizes
from megarl.planner.plan import make_plan

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
LAYERS = f"+{ACTOR}.megatron.override_transformer_config"
GRPO = f"algorithm.adv_estimator=grpo {ROLLOUT}.n=5"
REF, LOSS, TEACHERS = "actor_rollout_ref.ref", "distillation.distillation_loss", "+distillation.teacher_models"
DISTILL = f"distillation.enabled=True {TEACHERS}.teacher_model.model_path=big"
PURE = f"{DISTILL} {LOSS}.use_task_rewards=False"
MODE = f"{GRPO} {ACTOR}.policy_loss.loss_mode"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(line):
    return CliRunner().invoke(app, ["verl", "--print", *shlex.split(line)], catch_exceptions=False).stdout


def recipe(line):
    return load_recipe(yaml.safe_load(printed(line)), command="plan")


def value(line, key):
    found = recipe(line)
    for name in key.split("."):
        found = getattr(found, name)
    return found


def test_verls_defaults_apply_and_its_batch_sizes_count_prompts():
    found = recipe(f"{ROLLOUT}.name=sglang")
    assert (found.algorithm.name, found.algorithm.kl_coef, found.algorithm.dual_clip) == ("ppo", 0, 3)
    assert (found.run.prompts_per_step, found.run.updates_per_step, found.rollout.samples_per_prompt) == (1024, 4, 1)
    assert (found.run.epochs, found.run.save_every, found.run.eval_every, found.cluster.devices) == (30, 0, 0, 8)
    assert (found.rollout.tp, found.rollout.memory_fraction, found.data.max_prompt_tokens) == (2, 0.5, 512)
    assert (found.actor.optimizer.lr, found.critic.optimizer.lr, found.actor.recompute) == (1e-6, 1e-5, "full")
    assert found.run.dir.endswith("checkpoints/verl_examples/gsm8k") and found.run.wandb.project == "verl_examples"
    run = recipe(f"{GRPO} data.train_batch_size=96 {ACTOR}.ppo_mini_batch_size=32 {ACTOR}.ppo_epochs=2").run
    assert (run.prompts_per_step, run.updates_per_step, run.passes_per_step) == (96, 3, 2)


OVERLONG = "reward_manager=dapo data.max_response_length=100 +{0}enable=True +{0}len=40 +{0}penalty_factor=2"
OVERLONG_08 = "reward_model." + OVERLONG.format("reward_model.reward_kwargs.overlong_buffer_cfg.")
OVERLONG_09 = "reward." + OVERLONG.format("reward.reward_kwargs.overlong_buffer_cfg.").replace("=dapo", ".name=dapo")


@pytest.mark.parametrize(
    ("line", "key", "expected"),
    [
        ("data.train_files=[a.parquet,b.parquet]", "data.train", ["a.parquet", "b.parquet"]),
        ("\"data.train_files=['a b.parquet', 'c.parquet']\"", "data.train", ["a b.parquet", "c.parquet"]),
        ("'data.train_files=\"[a.parquet, b.parquet]\"'", "data.train", ["a.parquet", "b.parquet"]),
        ("'data.train_files=[${data.val_files},b]' data.val_files=a", "data.train", ["a", "b"]),
        (
            "'+data.apply_chat_template_kwargs={enable_thinking:False,a:b}'",
            "data.chat_template_args",
            {"enable_thinking": False, "a": "b"},
        ),
        (f"{ACTOR}.optim.lr=1 ++{ACTOR}.optim.lr=3e-6", "actor.optimizer.lr", 3e-6),
        (f"{ACTOR}.optim.lr=1 ~{ACTOR}.optim", "actor.optimizer.lr", 1e-6),
        ("'trainer.experiment_name=lr: 1e-6 #2'", "run.wandb.name", "lr: 1e-6 #2"),
        ("'trainer.experiment_name=${oc.env:NOT_SET,x}-${data.train_batch_size}'", "run.wandb.name", "x-1024"),
        ("trainer.logger=console", "run.wandb", None),
        ("'trainer.logger=[console,mlflow]' trainer.project_name=p", "run.mlflow.project", "p"),
        ("'trainer.logger=[swanlab,wandb]' trainer.experiment_name=007", "run.swanlab.name", "007"),
        ("trainer.logger=swanlab", "run.wandb", None),
        (f"{ROLLOUT}.top_p=0.9 {ROLLOUT}.top_k=0", "rollout.top_p", 0.9),
        (f"{ROLLOUT}.val_kwargs={{temperature:1.0,top_p:0.7,top_k:-1,do_sample:True}}", "rollout.val.top_p", 0.7),
        (f"{MODE}=sapo {ACTOR}.tau_neg=1.2", "algorithm.tau_negative", 1.2),
        (f"{MODE}=geo_mean {ACTOR}.clip_ratio_low=0.4", "algorithm.loss_aggregation", "sequence"),
        (f"{MODE}=clip_cov {ACTOR}.policy_loss.clip_cov_ub=4", "algorithm.covariance_band", (1, 4)),
        (f"{MODE}=kl_cov {ACTOR}.clip_ratio_low=1", "algorithm.drift_coef", 0.1),
        (f"{MODE}=dppo_kl {ACTOR}.clip_ratio_c=10000", "algorithm.dual_clip", 10000),
        (f"{MODE}=gpg algorithm.adv_estimator=gpg", "algorithm.loss", "reinforce"),
        (f"{GRPO} algorithm.adv_estimator=optimal_token_baseline", "algorithm.loss", "ppo"),
        (f"{GRPO} algorithm.adv_estimator=grpo_passk", "algorithm.advantage", "pass_at_k"),
        (
            f"{GRPO} algorithm.adv_estimator=gdpo +algorithm.gdpo_reward_keys=[a,b]",
            "algorithm.reward_parts",
            {"a": 1, "b": 1},
        ),
        (f"{GRPO} {ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_type=k3+", "algorithm.estimator", "k2"),
        ("algorithm.rollout_correction={bypass_mode:True,rollout_is:token}", "algorithm.correction", "bypass"),
        (f"{ACTOR}.use_kl_loss=True +{REF}.model.path=base", "reference.path", "base"),
        (f"+{REF}.model.path=base", "reference.path", None),
        (f"{ACTOR}.megatron={{use_dist_checkpointing:True,dist_checkpointing_path:w}}", "model.megatron_weights", "w"),
        (f"{ACTOR}.megatron.dist_checkpointing_path=w", "model.megatron_weights", None),
        (
            "+actor_rollout_ref.model.override_config={model_config:{max_position_embeddings:9},attn_implementation:eager}",
            "model.override_config",
            {"max_position_embeddings": 9},
        ),
        (f"{PURE} {ACTOR}.use_kl_loss=True {ACTOR}.clip_ratio_high=0.3", "algorithm.name", "distill"),
        (f"{PURE} {LOSS}.loss_mode=k1 {LOSS}.use_policy_gradient=True", "algorithm.divergence", "sampled"),
        (f"{PURE} {LOSS}.loss_mode=forward_kl_topk {LOSS}.topk=64", "algorithm.divergence", "forward_kl"),
        (f"{PURE} {LOSS}.loss_max_clamp=10.0 distillation.nnodes=1", "algorithm.divergence_limit", 10),
        (f"{GRPO} {DISTILL} {LOSS}.distillation_loss_coef=0.5", "algorithm.distill_coef", 0.5),
        (f"{GRPO} {DISTILL}", "teacher.path", "big"),
        (f"{PURE} {ROLLOUT}.temperature=0.6", "teacher.temperature", 1),
        (
            f"{PURE} {TEACHERS}.a={{key:x/y.z,model_path:one}} {TEACHERS}.b={{key:w,model_path:two}}",
            "teacher.by_source",
            {"x/y.z": "one", "w": "two"},
        ),
        (f"{LOSS}.loss_mode=k1 {TEACHERS}.teacher_model.model_path=big", "teacher.path", None),
        ("trainer.total_training_steps=7 trainer.total_epochs=2", "run.steps", 7),
        ("trainer.critic_warmup=3", "critic.warmup_steps", 2),
        (f"{GRPO} {ACTOR}.use_kl_loss=True", "algorithm.kl_coef", 0.001),
        (f"{ACTOR}.use_kl_loss=True", "algorithm.kl_in", "loss"),
        (f"{GRPO} {ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_coef=0.0 {ACTOR}.kl_loss_type=mse", "algorithm.kl_coef", 0),
        (f"{GRPO} {ACTOR}.kl_loss_coef=0.5 algorithm.kl_ctrl.kl_coef=0.5", "algorithm.kl_coef", 0),
        (f"{GRPO} algorithm.use_kl_in_reward=True", "algorithm.estimator", "k1"),
        ("algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive", "algorithm.kl_target", 0.1),
        (f"{GRPO} algorithm.lam=0.9 critic.optim.lr=1 critic.ppo_epochs=9 trainer.critic_warmup=0", "critic", None),
        (f"{GRPO} {ACTOR}.loss_agg_mode=seq-mean-token-sum-norm", "algorithm.loss_aggregation", "constant"),
        (f"{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10", "algorithm.clip_low", 1),
        ("algorithm.rollout_correction.rollout_is=token", "algorithm.correction", "truncate"),
        (
            f"{GRPO} +algorithm.filter_groups={{enable:True,max_num_gen_batches:4}} data.gen_batch_size=3072",
            "algorithm.max_sampling_rounds",
            12,
        ),
        (OVERLONG_08, "algorithm.overlong_tokens", 40),
        (
            f"{OVERLONG_09} +reward.reward_kwargs.max_resp_len=120",
            "algorithm.overlong_penalty",
            1,
        ),  # 2 * (100 - 80) / 40
        (OVERLONG_08.replace("dapo", "naive"), "algorithm.overlong_penalty", 0),
        ("custom_reward_function.path=r.py custom_reward_function.name=f", "reward.function", "r.py:f"),
        ("reward.custom_reward_function.path=r.py", "reward.function", "r.py:compute_score"),
        (
            "custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.a.b=1",
            "reward.kwargs",
            {"a": {"b": 1}},
        ),
        ("reward_model.enable=True reward_model.model.path=a/b", "reward.model", "a/b"),
        ("reward.reward_model.enable=False reward.reward_model.model_path=a/b", "reward.model", None),
        ("--config-name=ppo_megatron_trainer.yaml --config-path config", "actor.recompute", "none"),
        ("model_engine=megatron", "actor.recompute", "none"),
        (f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size=2", "actor.parallel.vpp", 1),
        (f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=4", "actor.max_tokens_per_microbatch", 4 * 16384),
        (f"{ACTOR}.ppo_max_token_len_per_gpu=10 data.max_response_length=640", "actor.max_tokens_per_microbatch", 1152),
        (
            f"{ROLLOUT}.tensor_model_parallel_size=4 {ROLLOUT}.data_parallel_size=2",
            "rollout.parallel",
            EngineParallel(8, 1, 2),
        ),
        (f"{ACTOR}.optim.lr_warmup_steps_ratio=0.1", "actor.optimizer.warmup_share", 0.1),
        (f"{ACTOR}.optim.lr_scheduler_type=cosine {ACTOR}.optim.min_lr_ratio=0.5", "actor.optimizer.min_lr", 5e-7),
        (f"{ROLLOUT}.val_kwargs.n=4 {ROLLOUT}.val_kwargs.top_p=0.7", "rollout.val.samples_per_prompt", 1),
        (f"{LAYERS}.moe_aux_loss_coeff=0.01", "actor.aux_loss_coef", 0),
        (
            f"{LAYERS}.moe_aux_loss_coeff=0.01 {LAYERS}.moe_router_load_balancing_type=aux_loss",
            "actor.aux_loss_coef",
            0.01,
        ),
        (
            f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_coef=0 algorithm.use_kl_in_reward=True",
            "algorithm.kl_in",
            "reward",
        ),
        ("trainer.save_freq=5 trainer.max_actor_ckpt_to_keep=0", "run.keep_checkpoints", 1000000),
        (f"trainer.val_only=True {ROLLOUT}.temperature=0 trainer.experiment_name=0107", "run.wandb.name", "0107"),
        ("custom_reward_function.path=pkg://json.decoder", "reward.function", f"{json.decoder.__file__}:compute_score"),
        ("megarl.run.max_restarts=0", "run.max_restarts", 0),
    ],
)
def test_a_line_means_what_it_does_in_verl(line, key, expected):
    assert value(line, key) == expected


def test_a_run_ends_at_the_earlier_of_its_steps_and_epochs():
    run = recipe("trainer.total_training_steps=20 trainer.total_epochs=2").run
    assert (run.total_steps(7473), run.total_steps(70_000)) == (14, 20)


def test_a_users_yaml_may_have_groups_helper_keys_and_omegaconfs_booleans(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/short.yaml").write_text(
        "max_prompt_length: ${size}\napply_chat_template_kwargs: {a: off, b: 'off'}"
    )
    (tmp_path / "mine.yaml").write_text("defaults: [ppo_trainer, {data: short}]\nsize: 77")
    data = recipe("-cn mine").data
    assert (data.max_prompt_tokens, data.chat_template_args) == (77, {"a": False, "b": "off"})


def test_a_users_yaml_builds_on_verls_and_on_another(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "defaults: [ppo_trainer, {override model_engine: megatron}]\ndata: {train_batch_size: 512, seed: 1}"
    )
    (tmp_path / "mine.yaml").write_text(
        "hydra: {searchpath: [file://verl/trainer/config]}\ndefaults: [base, _self_]\n"
        "data:\n  seed: 2\n  max_prompt_length: 64\n  max_response_length: ${.max_prompt_length}\n"
    )
    found = recipe(f"--config-path={tmp_path} -cn mine data.max_prompt_length=99")
    assert (found.run.prompts_per_step, found.run.seed, found.rollout.max_response_tokens) == (512, 2, 99)
    assert found.actor.recompute == "none"
    (tmp_path / "base.yaml").write_text("defaults: [mine]")
    with pytest.raises(InputError, match="lead back to it"):
        recipe("-cn mine")


def test_a_key_with_no_effect_is_listed_as_it_was_spelt_and_stays_a_comment():
    keys = [
        f"{ACTOR}.fsdp_config.param_offload",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu",
        "reward_model.model.path",
        "algorithm.lam",
    ]
    text = printed(
        " ".join(f"{key}=1" for key in keys) + f" {GRPO} 'trainer.logger=[clearml]' '+ray_kwargs.a\nrun: x\x1b=1'"
    )
    comments = " ".join(line for line in text.splitlines() if line.startswith("#")).split()
    assert {*keys, "trainer.logger=clearml"} <= set(comments) and "\x1b" not in text
    assert yaml.safe_load(text)["run"]["prompts_per_step"] == 1024


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            f"{ROLLOUT}.repetition_penalty=1.1 actor_rollout_ref.model.lora_adapter_path=old",
            r"2 of .*\n.*repetition_penalty=1.1: the trainer .*\n.*lora_adapter_path=old: an adapter starts anew",
        ),
        (f"{ROLLOUT}.do_sample=False", "could not score answers"),
        ("algorithm.adv_estimator=mine", "use gae or grpo"),
        (f"{ACTOR}.policy_loss.loss_mode=dro", "dro_beta=0: the dro loss needs it above 0"),
        (f"{ACTOR}.megatron.use_dist_checkpointing=True", "it needs dist_checkpointing_path"),
        (
            f"{ACTOR}.use_kl_loss=True {REF}.megatron={{use_dist_checkpointing:True,dist_checkpointing_path:b}}",
            "must be the actor's",
        ),
        ("distillation.enabled=True", "teacher_model.model_path"),
        (f"{DISTILL} {LOSS}.loss_mode=k3 {LOSS}.use_policy_gradient=True", "use k1 or kl"),
        (f"{DISTILL} distillation.teacher_key=ability", "use data_source"),
        ("-m verl.trainer.main_eval a=1", "use main_ppo or sft_trainer"),
        ("--node_rank=1 model.path=m", "started only once"),
        ("model.path=m data.messages_key=dialog", "use messages or conversations"),
        ("model.path=m algorithm.adv_estimator=grpo", "does not know this key"),
        (f"{ACTOR}.use_kl_loss=True algorithm.use_kl_in_reward=True", "not both"),
        ("data.max_prompt_length=many", "not of the kind"),
        ("critic.ppo_epochs=2", "must equal actor_rollout_ref.actor.ppo_epochs, which is 1"),
        (f"{ACTOR}.optim.override_optimizer_config.weight_decay=0.5", "the optimizer is AdamW"),
        (f"{LAYERS}.attention_dropout=0.1", "a model has one config"),
        (f"{LAYERS}.window_size=4", "does not know this key"),
        (f"{GRPO} trainer.critic_warmup=5", "there is no critic"),
        (f"'data.seed=${{{ACTOR}.entropy_coeff}}'", "has no value here"),
        ("critic.enable=False", "critic.enable=false"),
        ("data.train_batchsize=8", "does not know this key; did you mean data.train_batch_size"),
        (f"{ROLLOUT}.multi_turn.tool_config_path=none.yaml", "none.yaml: it cannot be read"),
        ("'data.seed=${data.seed}'", "refers to itself"),
        ("'data.seed=${nothing}'", "has no value here"),
        ("data.train_files=[a", "cannot read the value"),
        ("python3 -m verl.trainer.main_ppo", "give what follows main_ppo"),
        ("--config-name=other", "there is no config"),
    ],
)
def test_what_would_change_the_result_is_refused_with_the_reason(line, message):
    with pytest.raises(InputError, match=message):
        printed(line)


def test_sizes_that_do_not_suit_each_other_are_printed_and_not_run():
    assert all("# Left out" in printed(line) for line in (f"{ROLLOUT}.max_model_len=600", "data.gen_batch_size=8"))
    assert "# Left out, and refused in a run: by default, " in printed(
        "data.train_batch_size=100 trainer.n_gpus_per_node=3"
    )
    with pytest.raises(InputError, match=r"ppo_mini_batch_size=256: it must divide data.train_batch_size=100"):
        recipe_to_run(["data.train_batch_size=100"])


def test_the_table_names_only_recipe_keys_and_rules_that_exist():
    keys = {key for key, _ in recipe_keys()}
    for name, entry in table()["translated"].items():
        assert entry.keys() <= {"to", "default", "values", "when", "why", "rule", "except"}, name
        assert "to" not in entry or entry["to"] in keys or entry["to"].rpartition(".")[0] in keys, name
        assert callable(getattr(rules, entry.get("rule", "updates"))), name
        assert entry.get("when", {}).keys() <= {*table()["translated"], "episodes", "rewards", "reference"}, name


def test_the_sft_trainers_command_line_and_defaults():
    line = (
        "--standalone --nproc_per_node=4 -m verl.trainer.sft_trainer data.train_files=a.parquet model.path=m "
        "engine=megatron optim=megatron optim.lr=2e-5 optim.lr_decay_style=cosine optim.min_lr=2e-6 "
        "engine.tensor_model_parallel_size=2 data.max_token_len_per_gpu=4096 data.messages_key=messages "
        "model.use_remove_padding=True checkpoint.save_contents=[model] trainer.logger=console"
    )
    assert "Run this with `megarl sft`" in printed(line)
    found = load_recipe(yaml.safe_load(printed(line)), command="sft")
    assert (found.cluster.devices, found.actor.parallel.tp, found.actor.max_tokens_per_microbatch) == (4, 2, 4096)
    assert (found.actor.optimizer.lr, found.actor.optimizer.decay, found.actor.recompute) == (2e-5, "cosine", "none")
    assert (found.run.epochs, found.run.prompts_per_step, found.run.seed, found.data.val) == (4, 256, 1, None)
    assert keys_for_rl(found) == [] and found.run.dir.endswith("checkpoints/gsm8k-sft/test")
    assert recipe("--master_addr head --node-rank=0 model.path=m").actor.optimizer.lr == 1e-3
    assert "trainer.test_freq" in printed("model.path=m trainer.test_freq=after_each_epoch").partition("count steps")[2]
    older = recipe("model.partial_pretrain=m data.response_key=a model.lora_rank=8 optim.lr_warmup_steps_ratio=0.2")
    assert (older.data.answer_column, older.actor.lora.rank) == ("a", 8)
    optimizer = older.actor.optimizer
    assert (optimizer.lr, optimizer.betas, optimizer.decay, optimizer.warmup_share) == (
        1e-5,
        (0.9, 0.95),
        "cosine",
        0.2,
    )


def assert_classified(keys, figure, sft=False):
    fates = {key: fate_of(key, sft) for key in keys}
    for fate, count in sorted(Counter(fates.values()).items()):
        figure(fate, count)
    assert len(fates) > 300 and [key for key, fate in fates.items() if fate == "unknown"] == []


def test_every_key_of_verls_example_scripts_is_classified(figure):
    if not (path := os.environ.get("MEGARL_VERL_KEYS")):
        pytest.skip("set MEGARL_VERL_KEYS to a TSV file whose first column lists verl's keys")
    with open(path) as file:
        assert_classified([row[0] for row in csv.reader(file, delimiter="\t")][1:], figure)


@pytest.fixture
def verls_settings():
    """Gives the keys and values of the files that match a pattern in the configs of verl's own package."""
    if not (folder := os.environ.get("MEGARL_VERL_DIR")):
        pytest.skip("set MEGARL_VERL_DIR to the folder of verl's package, which need not be importable")

    def read(pattern, prefix=()):
        trees = [yaml.safe_load(file.read_text()) for file in sorted(Path(folder, "trainer/config").glob(pattern))]
        found = {}
        for place, value in (leaf for tree in trees for leaf in leaves(tree)):
            if place[0] != "defaults" and place[-1] != "override_optimizer_config":  # which is a section
                found[".".join(part for part in (*prefix, *place) if isinstance(part, str))] = value
        return found

    return read


def test_every_key_of_verls_rl_trainers_is_classified(verls_settings, figure):
    assert_classified(verls_settings("_generated_*.yaml"), figure)


def test_every_key_of_verls_sft_trainer_is_classified(verls_settings, figure):
    groups = (verls_settings(f"{group}/*.yaml", [group]) for group in ("model", "engine", "optim", "profiler"))
    assert_classified(
        {*verls_settings("sft_trainer_engine.yaml"), *(key for group in groups for key in group)}, figure, sft=True
    )


def test_the_tables_defaults_are_verls(verls_settings):
    theirs = {short_name(key): value for key, value in verls_settings("_generated_ppo_trainer.yaml").items()}
    ours = {key: entry["default"] for key, entry in table()["translated"].items() if "default" in entry}
    plain = [key for key in ours if isinstance(theirs.get(key), int | float)]
    assert len(plain) > 25 and {key: ours[key] for key in plain} == {key: theirs[key] for key in plain}


@pytest.fixture
def large(monkeypatch):
    """On GPUs, with the sizes that are shipped for `megarl plan`."""
    monkeypatch.setattr("megarl.planner.models.find_architecture", _known_sizes)
    return f"{GRPO} megarl.cluster.device=cuda actor_rollout_ref.model.path="


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"Qwen/Qwen2.5-7B-Instruct {ROLLOUT}.tensor_model_parallel_size=8", "does not divide the model's 28"),
        (f"Qwen/Qwen3-8B {ACTOR}.ulysses_sequence_parallel_size=3", "does not divide the 8 device"),
        (
            f"Qwen/Qwen3-32B trainer.nnodes=2 {ROLLOUT}.tensor_model_parallel_size=4",
            "by estimate the actor phase needs",
        ),
    ],
)
def test_a_layout_that_would_not_work_here_is_replaced(large, capsys, line, reason):
    found, _ = recipe_to_run(shlex.split(large + line))
    assert reason in capsys.readouterr().out and make_plan(found, GPUS["h100"])["fits"]


def test_a_folder_that_verl_would_treat_otherwise_is_refused(tmp_path):
    for held, line, message in (
        ("global_step_5", "", "verl would resume"),
        ("checkpoints/step_5", "trainer.resume_mode=disable", "megarl would resume"),
    ):
        (tmp_path / held).mkdir(parents=True)
        with pytest.raises(InputError, match=message):
            recipe_to_run(["trainer.default_local_dir=.", line])


@pytest.mark.parametrize(
    ("words", "actor", "critic"),
    [
        ("M.lora_rank=8 M.target_modules=all-linear", {"rank": 8, "alpha": 16, "targets": None}, None),
        (
            "M.lora.rank=4 M.lora.target_modules=[linear_fc1] critic.model.lora_rank=2",
            {"rank": 4, "alpha": 32, "targets": ["gate_proj", "up_proj"]},
            {"rank": 2, "alpha": 16, "targets": None},
        ),
        ("M.lora_rank=0 M.lora_alpha=4", None, None),
    ],
)
def test_lora_has_verls_defaults_and_the_critic_only_its_own(words, actor, critic):
    recipe = load_recipe(translate(words.replace("M.", "actor_rollout_ref.model.").split()).recipe, command="plan")
    found = [
        role.lora and role.lora.model_dump(exclude={"export", "experts"}) for role in (recipe.actor, recipe.critic)
    ]
    assert found == [actor, critic]


def test_a_model_outside_the_weight_map_is_trained_by_fsdp(model_folder, capsys):
    words = f"actor_rollout_ref.model.path={model_folder('gpt2')} {ACTOR}.ulysses_sequence_parallel_size=2"
    recipe, _ = recipe_to_run([*words.split(), "data.max_response_length=8", "data.max_prompt_length=8"])
    assert (recipe.actor.backend, recipe.critic.backend, recipe.actor.parallel.cp) == ("fsdp", "fsdp", 1)
    assert "Using actor.backend=fsdp" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "freeze", "column"),
    [
        ("", ["vision"], None),
        ("data.image_key=images", [], None),
        ("data.image_key=figures actor_rollout_ref.actor.freeze_vision_tower=True", ["vision"], "figures"),
        ("actor_rollout_ref.actor.freeze_vision_tower=False", [], None),
        ("data.image_key=images actor_rollout_ref.model.lora_rank=8", ["vision"], None),
    ],
)
def test_a_vision_command_line_trains_the_tower_as_verl_does(keys, freeze, column):
    found = recipe(f"actor_rollout_ref.rollout.name=vllm +data.mm_processor_kwargs.max_pixels=9 {keys}")
    assert (found.model.freeze, found.data.image_column) == (freeze, column)
    assert (found.model.image_processor_args, found.rollout.engine) == ({"max_pixels": 9}, "auto")
