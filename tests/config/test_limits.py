"""Every number of a recipe has bounds, and every file that is read whole has a limit in bytes."""

import json
import os
import shutil
import types
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from megarl.config.loading import load_recipe
from megarl.config.schema import Recipe
from megarl.config.verl.translation import translate
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.planner.hardware import named_device
from megarl.planner.plan import make_plan
from megarl.trainer.commands import load
from megarl.weights.files.folder import find_architecture

BASE = {"model": {"path": "Qwen/Qwen2.5-7B-Instruct"}, "data": {"train": "rows.jsonl"}}
PPO, REWARD_MODEL = ["algorithm.name=ppo"], ["reward.model=Qwen/Qwen2.5-7B-Instruct"]
SERVED = ["reward.judge.model=Qwen/Qwen2.5-7B-Instruct"]
# What a key needs beside it to have any effect. The first prefix that matches counts.
CONTEXT = {
    "critic.lora.": [*PPO, "critic.lora.rank=4"],
    "critic.": PPO,
    "actor.lora.": ["actor.lora.rank=4"],
    "reference.": ["algorithm.kl_coef=0.1"],
    "algorithm.kl_": ["algorithm.kl_coef=0.1", "algorithm.kl_target=0.1"],
    "algorithm.correction": ["algorithm.correction=truncate"],
    "algorithm.overlong": ["algorithm.name=dapo"],
    "algorithm.ga": PPO,
    **dict.fromkeys(("reward.judge.tp", "reward.judge.max_prompt", "reward.judge.memory"), SERVED),
    "reward.judge.": ["reward.judge={model: judge, url: 'http://127.0.0.1:1/v1'}"],
    "reward.terms.": ["reward.terms.length.function=length.py:reward"],
    **dict.fromkeys(("reward.model", "reward.devices", "reward.parallel"), REWARD_MODEL),
    "agent.": ["agent={tools: calculator, max_turns: 2}"],
    "rollout.val.": ["rollout.val.temperature=1"],
    "run.max_epochs": ["run.steps=5"],
    "run.max_staleness": ["cluster={placement: split, devices_per_node: 2}"],
    "run.profile_ranks": ["run.profile_steps=1"],
}
BEYOND_ANY_BOUND = ["1e308", "-1e308", ".inf", "-.inf", ".nan", "1" + "0" * 60, "-1" + "0" * 60, "0x" + "f" * 5000]
EXTREMES = ["0", "0.0", "-1", "1e-9", "1e-320", "0.5", "1000000000", str(2**31), str(2**63), "true", "''", "[]"]


def numeric_keys(kind=Recipe, key="", template="{}"):
    """Each key that takes a number, from the schema. `template` writes a number as that key's value."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind in (int, float):
        yield key, template
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            if template == "{}":
                yield from numeric_keys(field.annotation, f"{key}.{name}".lstrip("."))
            else:  # an entry of `agent.tools` or `agent.interactions`
                yield from numeric_keys(field.annotation, key, f"[{{use: calculator, {name}: {{}}}}]")
    elif origin is typing.Annotated:
        yield from numeric_keys(parts[0], key, template)
    elif origin in (typing.Union, types.UnionType):
        yield from (found for part in parts for found in numeric_keys(part, key, template))
    elif origin in (list, tuple):
        yield from numeric_keys(parts[0], key, "[{}]" if origin is list else "[{}, 0.5]")
    elif origin is dict:
        yield from numeric_keys(parts[1], f"{key}.length", template)


KEYS = dict(numeric_keys())


def overrides_for(key, number):
    context = next((needed for prefix, needed in CONTEXT.items() if key.startswith(prefix)), [])
    return [*context, f"{key}={KEYS[key].replace('{}', number)}"]


def outcome(overrides, plan=False):
    """The message of a refusal, or None for a recipe that passes and survives the arithmetic of a run's start."""
    try:
        recipe = load(BASE, overrides, "train")
        assert all(1 <= recipe.run.total_steps(rows) < 2**64 for rows in (1, 10**9))
        json.dumps(recipe.without_secrets(), allow_nan=False)
        if plan:
            json.dumps(make_plan(recipe, named_device("2TiB")), allow_nan=False)
    except InputError as error:
        assert "\n" not in str(error) and len(str(error)) < 700
        return str(error)
    return None


def bounds_of(key):
    """The highest value that a key takes, as its refusal states it, and a few at the lower end."""
    message = outcome(overrides_for(key, "1" + "0" * 60))
    stated = message.rpartition("less than or equal to ")[2]
    return ["1", "1e-30", "0.0001", "0.999999999", *([stated] if stated != message else [])]


def test_the_keys_are_found_in_sections_lists_and_entries():
    nested = {"critic.lora.rank", "actor.optimizer.betas", "data.weights", "agent.tools", "reward.terms.length.weight"}
    assert nested <= KEYS.keys() and len(KEYS) > 130


def test_every_numeric_key_has_bounds():
    for key in KEYS:
        for number in BEYOND_ANY_BOUND:
            message = outcome(overrides_for(key, number))
            assert message and (key in message or "integer of over" in message), (key, number[:20], message)


def test_an_extreme_of_any_key_gives_a_valid_recipe_or_one_message():
    results = [outcome(overrides_for(key, number)) for key in KEYS for number in EXTREMES]
    assert 100 < results.count(None) < len(results)


def test_a_recipe_at_a_bound_can_be_planned():
    results = [outcome(overrides_for(key, bounds_of(key)[-1]), plan=True) for key in KEYS]
    assert results.count(None) > len(KEYS) / 2


@pytest.mark.full
@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(sorted(KEYS)), st.integers(0, 20)), min_size=2, max_size=4))
def test_several_keys_at_extremes_give_a_plan_or_one_message(choices):
    overrides = []
    for key, index in choices:
        numbers = [*bounds_of(key), bounds_of(key)[-1], "2"]
        overrides += overrides_for(key, numbers[index % len(numbers)])
    outcome(overrides, plan=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("run.epochs=1e308", "run.epochs=1e+308: must be less than or equal to 1e+09"),
        ("run.prompts_per_step=1000000000", "must be less than or equal to 1048576"),
        ("reward.workers=1000000000", "must be less than or equal to 4096"),
        ("cluster.bucket_mib=1e-9", "must be greater than or equal to 0.0001"),
        ("actor.lora.rank=1000000000", "must be less than or equal to 16384"),
        ("rollout.temperature=1e-300", "must not lie between 0 and 1e-30"),
        ("run.prompts_per_step=1000000 rollout.samples_per_prompt=1000", "samples in a step"),
        ("run.max_staleness=60000 cluster.placement=split", "samples under way"),
        ("cluster.nodes=10000 cluster.devices_per_node=1000", "must be at most 131072"),
        ("cluster.bucket_mib=0.001", "buckets; raise it to 1 or more"),
    ],
)
def test_a_number_or_a_product_past_its_bound_is_refused(overrides, message):
    assert message in outcome(overrides.split(), plan=True)


def test_large_values_that_people_use_are_taken():
    never = ["run.save_every=9223372036854775807", "run.max_restarts=999999999", "run.steps=1000000000"]
    large = [
        "run.prompts_per_step=65536",
        "rollout.samples_per_prompt=64",
        "cluster={nodes: 2048, devices_per_node: 8}",
    ]
    loose = ["actor.optimizer={max_grad_norm: 1e20, eps: 1e-15}", "cluster.timeout_s=1e9", f"run.seed={2**100}"]
    assert outcome([*never, *large, *loose, "reward.workers=512", "actor.lora.rank=1024"]) is None


@pytest.mark.parametrize("zero", ["0.0", "-0.0", "'0'", "'0.0'", "0e0", "00"])
def test_a_staleness_of_zero_turns_no_correction_on_however_it_is_written(zero):
    assert load_recipe(BASE, [f"run.max_staleness={zero}"]) == load_recipe(BASE)


def test_a_whole_number_means_the_same_as_a_float():
    split = "cluster={placement: split, devices_per_node: 2}"
    recipe = load_recipe(BASE, [split, "run={max_staleness: 1.0, profile_steps: 2.0}"])
    assert (recipe.algorithm.correction, recipe.run.profile_steps) == ("truncate", [2])


def test_a_recipe_from_python_or_from_overrides_has_the_limits_of_a_file():
    cycle, doubling = {}, ["x"]
    cycle["again"] = cycle
    for _ in range(25):
        doubling = [doubling, doubling]
    for value, message in ((cycle, "nests over"), (doubling, "100000 values"), ("x" * (5 << 20), "4 MiB")):
        with pytest.raises(InputError, match=message):
            load_recipe(BASE | {"rollout": {"engine_args": {"a": value}}})
    assert "nests over" in outcome(["rollout.engine_args" + ".a" * 5000 + "=1"])
    assert "1 MiB" in outcome(["run.dir=" + "x" * (2 << 20)])
    assert "characters left out" in outcome(["run.steps=" + "x" * 100_000])


def test_verl_references_and_defaults_that_multiply_are_refused(tmp_path):
    words = [f"+a{level}=[{','.join([f'${{a{level + 1}}}'] * 10)}]" for level in range(12)]
    with pytest.raises(InputError, match="over 10000 references"):
        translate(["data.train_files=${a0}", *words, "+a12=x"])
    for level in range(12):
        (tmp_path / f"c{level}.yaml").write_text(json.dumps({"defaults": [f"c{level + 1}"] * 10 * (level < 11)}))
    with pytest.raises(InputError, match="over 256 files"):
        translate([f"--config-path={tmp_path}", "--config-name=c0"])


@pytest.mark.parametrize(
    ("name", "mib"),
    [
        ("config.json", 16),
        ("tokenizer_config.json", 16),
        ("tokenizer.json", 256),
        ("chat_template.jinja", 1),
        ("reward.py", 16),
    ],
)
def test_a_file_past_its_limit_is_refused_unread(model_folder, tmp_path, name, mib):
    folder = shutil.copytree(model_folder("qwen3"), tmp_path / "model")
    (folder / name).touch()
    os.truncate(folder / name, (mib << 20) + 1)
    with pytest.raises(InputError, match=f"{name} has .* over the limit of {mib} MiB"):
        load_recipe(BASE, [f"reward.function={folder}/reward.py:score"])
        find_architecture(str(folder))
        Tokenizer(folder, {})


@pytest.mark.parametrize("counts", [{"num_hidden_layers": 10**9}, {"num_experts": 10**9}], ids=str)
def test_a_config_with_endless_layers_or_experts_is_refused(model_folder, tmp_path, counts):
    config = json.loads((model_folder("qwen3") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | counts))
    with pytest.raises(InputError, match="over the limit of 4096"):
        find_architecture(str(tmp_path))
