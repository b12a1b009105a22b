import re
import runpy
from pathlib import Path

import pytest

from megarl.config import yaml_text
from megarl.config.algorithm import PRESETS
from megarl.config.loading import RECIPES, load_recipe
from megarl.data.files.sources import find_files
from megarl.errors import InputError

CLEAN = "model:\n  path: some/model\ndata:\n  train: rows.jsonl\nactor:\n  optimizer: {lr: 1.0e-6}\nrun:\n  steps: 10\n"


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=CLEAN):
        (tmp_path / "recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(str(tmp_path / "recipe.yaml"), overrides)

    return load


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_load_by_name(path):
    assert load_recipe(path.stem) == load_recipe(str(path))


def test_the_quick_start_finds_its_data_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe("quickstart")
    assert Path(recipe.data.train[0]).is_file()
    assert recipe.run.dir == str(tmp_path / "runs" / "quickstart")


@pytest.mark.parametrize(("name", "folder"), [("quickstart", "sums"), ("pairs", "sum_pairs")])
@pytest.mark.parametrize("split", ["train", "val"])
def test_a_shipped_folder_of_data_gives_the_files_of_its_recipe_and_no_others(name, folder, split):
    named = getattr(load_recipe(name).data, split)
    assert find_files(str(RECIPES / folder), split) == [Path(file) for file in named]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("1.0e-6", "1e-6"),
        CLEAN.replace("10\n", "010\n"),
        CLEAN.replace("10\n", "'10'\n"),
        CLEAN.replace("steps: 10", "steps:\t10\t# ten"),
        CLEAN + "rollout:\n",
        CLEAN.replace("  steps: ", "\xa0\xa0steps:\xa0"),
    ],
)
def test_a_recipe_as_people_save_it_means_the_same(load, text):
    assert load(text=text) == load()


def test_overrides_are_typed_merge_and_apply_in_order(load):
    recipe = load(
        "run.steps=3",
        "run.steps=4",
        "actor.optimizer={betas: [0.5, 0.6]}",
        "data.train=[a.jsonl, b.parquet]",
        "data.val=null",
        "data.chat_template_args.enable_thinking=false",
        "rollout.engine_args.schedule_conservativeness=3e-1",
        "run.dir=007",
    )
    assert (recipe.run.steps, recipe.actor.optimizer.betas, recipe.actor.optimizer.lr) == (4, (0.5, 0.6), 1e-6)
    assert (recipe.data.train, recipe.data.val) == (["a.jsonl", "b.parquet"], None)
    assert recipe.data.chat_template_args == {"enable_thinking": False}
    assert recipe.rollout.engine_args == {"schedule_conservativeness": 0.3}
    assert Path(recipe.run.dir).name == "007"


def test_the_image_column_and_store_are_not_read_as_yaml(load):
    data = load("data.image_column=007", "data.image_store=/scratch/run #2").data
    assert (data.image_column, data.image_store) == ("007", "/scratch/run #2")


def test_epochs_on_the_command_line_replace_steps_in_the_file(load):
    assert (load("run.epochs=2").run.steps, load("run.epochs=2").run.epochs) == (None, 2)


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_needs_only_its_inputs_and_its_resolved_recipe_loads_as_itself(load, name):
    inputs = {"gdpo": ["algorithm.reward_parts={rule: 1}"], "distill": ["teacher.path=larger"]}
    recipe = load(f"algorithm.name={name}", *inputs.get(name, []))
    assert load(text=yaml_text.dump(recipe.model_dump(mode="json"))) == recipe
    assert (recipe.critic is not None) == (name == "ppo")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("</answer>", ["</answer>"]),
        ("Question:", ["Question:"]),
        ("####", ["####"]),
        (r"\n\n", ["\n\n"]),
        ("[a, 7]", ["a", "7"]),
    ],
)
def test_a_stop_string_is_taken_as_it_is_typed(load, text, expected):
    assert load(f"rollout.stop={text}").rollout.stop == expected


def test_a_part_of_a_preset_can_be_overridden(load):
    algorithm = load("algorithm.name=dapo", "algorithm.overlong_penalty=0").algorithm
    assert (algorithm.overlong_penalty, algorithm.clip_high) == (0, 0.28)


def test_ppo_keeps_its_critic_for_a_users_own_advantage(load):
    assert load("algorithm.name=ppo", "algorithm.advantage=mine.py:f").critic is not None
    assert load("algorithm.advantage=mine.py:f").critic is None


def test_the_critic_follows_the_actor_but_for_its_optimizer(load):
    ppo = ("algorithm.name=ppo", "cluster.devices_per_node=2", "actor.parallel.tp=2", "actor.recompute=full")
    critic = load(*ppo, "rollout.samples_per_prompt=1", "critic.optimizer.eps=0.1").critic
    assert (critic.parallel.tp, critic.recompute, critic.optimizer.lr, critic.optimizer.eps) == (2, "full", 1e-5, 0.1)
    with pytest.raises(InputError, match=r"critic\.parallel must equal actor\.parallel"):
        load(*ppo, "critic.parallel.tp=1")
    with pytest.raises(InputError, match=r"did you mean critic\.value_clip"):
        load(*ppo, "critic.value_clpi=1")


def test_the_resolved_recipe_loads_as_itself(load):
    recipe = load("data.chat_template_args={a: '1e5', b: 'no', c: 1e-7, d: é}")
    assert load(text=yaml_text.dump(recipe.model_dump(mode="json"))) == recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.stpes=3", "unknown key run.stpes; did you mean run.steps?"),
        ("acter.parallel.tp=2", "unknown key acter.parallel.tp; did you mean actor.parallel.tp?"),
        ("actor.lr=1", "did you mean actor.optimizer.lr?"),
        ("run.steps", "write key=value"),
        ("run.steps=[1", "cannot read the value in `run.steps=[1`"),
        ("run.seed=", "run.seed has no value"),
        ("run.steps=0", "run.steps=0: must be greater than or equal to 1"),
        ("run.steps=1.5", "run.steps=1.5: must be a valid integer"),
        ("run.steps=true", "run.steps=True: must be a number"),
        ("run.steps.x=1", "steps is a value, not a section"),
        ("actor.optimizer.lr=nan", "must be a finite number"),
        ("actor.optimizer.min_lr=1e-7", "min_lr has no effect"),
        ("actor.parallel=2", "actor.parallel is a section"),
        ("actor.offload=sometimes", "actor.offload='sometimes': must be true, false, auto, or a list of weights"),
        ("model.dtype=fp16", "'auto', 'float32' or 'bfloat16'"),
        ("rollout.temperature=0", "answers identical"),
        ("rollout.samples_per_prompt=1", "nothing to compare"),
        ("rollout.top_k=1", "leaves no distribution to train"),
        ("rollout.top_k=5000", "over the limit of 4096"),
        ("rollout.top_p=0", "greater than 0"),
        ("rollout.val.top_p=0.9", "no effect on greedy decoding"),
        ("rollout.stop=['']", "texts of 1 to 1000 characters"),
        ("algorithm.name=distill", "set teacher.path"),
        ("teacher.path=larger", "set algorithm.name=distill or"),
        ("algorithm.advantage=none", "nothing to learn from"),
        ("algorithm.divergence=jsd", "no effect unless distill_coef is above 0"),
        ("algorithm={name: distill, loss: gspo}", "no effect unless there is an advantage"),
        ("algorithm={name: sapo, clip_high: 0.3}", "clip_high has no effect unless loss is ppo, gspo"),
        ("algorithm.name=gdpo", "needs reward_parts"),
        ("reference.path=other", "no effect at algorithm.kl_coef=0"),
        ("dpo.beta=0.2", "only by `megarl dpo`"),
        ("run.updates_per_step=3", "updates_per_step=3 does not divide prompts_per_step=256"),
        ("actor.max_tokens_per_microbatch=1000", "raise it to 1536"),
        ("actor.parallel.pp=2", "does not divide the 1 device(s)"),
        ("rollout.tp=2", "rollout.tp=2 does not divide the 1 device"),
        ("reference.offload=[optimizer]", "must be true, false or auto"),
        ("reward.kwargs.x=1", "no effect without function"),
        ("algorithm.name=dpo", "there is no preset `dpo`; use one of grpo, dr_grpo"),
        ("algorithm.loss=mine", "kl_cov, dro, or FILE.py:NAME"),
        ("algorithm.gae_lambda=0.9", "gae_lambda has no effect unless advantage is gae"),
        ("algorithm.kl_target=0.1", "kl_target has no effect unless kl_coef is above 0"),
        ("algorithm={kl_coef: 0.1, kl_estimator: k1}", "k1's gradient is zero on average"),
        ("critic.optimizer.lr=1e-5", "the grpo advantage has no critic"),
        ("rollout.val.samples_per_prompt=4", "greedy samples would all be the same"),
        ("reward={model: m, model_weight: 0}", "model has no effect"),
        ("reward={model: m, function: 'f.py:f', rule_weight: 0}", "function has no effect"),
        ("reward.rule_weight=0", "nothing to give a reward"),
        ("reward.judge={model: m, retries: 9}", "retries has no effect without url"),
        ("reward.judge={model: m, tp: 2}", "must divide the actor's 1 device"),
        ("agent.tools=calculator", "before the model sees a tool's output"),
        ("agent.max_turns=3", "max_turns has no effect without tools"),
        ("agent={max_turns: 2, tools: [{mcp: python server.py}]}", "a command as a list"),
        ("agent.loop=tools", "FILE.py:NAME or one of single_turn_agent, tool_agent"),
        ("data.weights=[1, 2, 3]", "weights has 3 number"),
        ("reward.model_weight=2", "no effect without model"),
        ("run.max_staleness=1", "needs cluster.placement=split"),
        ("rollout.extra_prompts=100000", "raise run.max_staleness to"),
        ("rollout.extra_prompts=-1", "rollout.extra_prompts"),
    ],
)
def test_a_bad_override_gets_one_clear_message(load, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "model.path is required"),
        ("model: {path: x}", "data.train is required"),
        (CLEAN + "reward: {terms: {size: {weight: 1}}}", "reward.terms.size.function is required"),
        ("model: {pth: x}", "unknown key model.pth; did you mean model.path?"),
        ("- a list", "must hold sections"),
        (CLEAN + "run:\n  seed: 1\n", "line 9: `run` is given twice"),
        (CLEAN + "  epochs: 1\n", "steps and epochs are both set"),
        (CLEAN + "rollout.tp: 1\n", "nest the sections"),
        (CLEAN.replace("  steps", "\tsteps"), "indent with spaces"),
        (CLEAN.encode() + b"# caf\xe9\n", "not UTF-8"),
    ],
)
def test_a_bad_file_gets_one_clear_message(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text=text)


def test_the_manual_lists_every_key_as_the_schema_declares_it():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "write_key_table.py"))
    assert tool["MANUAL"].read_text() == tool["rewritten"](), "run docs/write_key_table.py"
    assert "| `run.seed` | `0` | Fixes the order" in tool["MANUAL"].read_text()


def test_a_recipe_with_crlf_and_tabs_in_values_is_the_clean_one(tmp_path):
    clean = "model: {path: a/b}\ndata:\n  train: a.csv\nactor:\n  optimizer:\n    lr: 0.000003\n"
    typed = clean.replace(": a.csv", ":\ta.csv\t# here").replace(" 0.000003", "\t3e-6\t").replace("\n", "\r\n")
    for name, text in (("clean.yaml", clean), ("typed.yaml", "\ufeff" + typed)):
        (tmp_path / name).write_bytes(text.encode())
    assert load_recipe(str(tmp_path / "typed.yaml")) == load_recipe(str(tmp_path / "clean.yaml"))


def test_the_critic_inherits_the_adapters_export_and_cannot_have_its_own(load):
    ppo = "algorithm.name=ppo", "actor.lora={rank: 2, export: adapter}"
    assert load(*ppo, "critic.lora={rank: 4, export: adapter}").critic.lora.rank == 4  # as in a run's config.yaml
    with pytest.raises(InputError, match="only the actor is exported"):
        load(*ppo, "critic.lora.export=merged")


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (1 << 20) + "\n", "over the limit of 1 MiB"),
        ("a: " + "[" * 40 + "]" * 40, "line 1: it nests over 32 deep"),
        ("a: " + "[" * 500_000, "line 1: .*nest"),
        (LAUGHS, "over 100000 values"),
        ("a: &a [*a]", "over 100000 values"),
    ],
    ids=["large", "deep", "endless", "aliases", "cycle"],
)
def test_a_recipe_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(str(tmp_path / "recipe.yaml"))


def test_overriding_part_of_a_section_leaves_its_other_paths_beside_the_recipe(tmp_path):
    (tmp_path / "score.py").touch()
    (tmp_path / "recipe.yaml").write_text("model: {path: m}\ndata: {train: d}\nreward: {function: score.py:f}\n")

    def function(override):
        return load_recipe(str(tmp_path / "recipe.yaml"), [override], "plan").reward.function

    assert function("reward={timeout_s: 5}") == f"{tmp_path}/score.py:f"
    assert function("reward={function: score.py:g}") == "score.py:g"  # the command line means the working folder
