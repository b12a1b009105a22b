"""`megarl plan` as a user runs it, with no hub."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from megarl.cli.app import app
from megarl.config.loading import RECIPES, load_recipe
from megarl.errors import InputError

from commands import MEGARL

pytestmark = pytest.mark.slow

GIB = 1 << 30
LARGE = [file.stem for file in sorted(RECIPES.glob("*.yaml")) if "of 80 GB" in file.read_text()]
# A plain layout with every size given, which the tests vary.
QWEN = ("qwen2_5_7b", "actor.parallel={tp: 4, cp: 1}", "run.updates_per_step=1")
QWEN += ("rollout={tp: 1, max_response_tokens: 3072, memory_fraction: 0.7}",)


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)


def text(*args):
    return CliRunner().invoke(app, ["plan", *args], catch_exceptions=False).stdout


def plan(*args):
    return json.loads(text(*args, "--json"))


@pytest.mark.parametrize(
    ("recipe", "devices", "parameters"),  # the hub's counts; DeepSeek's without its prediction layer
    [
        ("qwen2_5_7b", 8, 7_615_616_512),
        ("qwen3_30b_a3b", 32, 30_532_122_624),
        ("llama3_70b", 64, 70_553_706_496),
        ("deepseek_v3_671b", 512, 671_026_419_200),
    ],
)
def test_each_large_recipe_fits_its_gpus(recipe, devices, parameters):
    found = plan(recipe, "--device", "h100")
    assert (found["fits"], found["devices"], found["parameters"]) == (True, devices, parameters)
    assert [phase["phase"] for phase in found["phases"]] == ["generate", "actor", "sync"]
    assert found["sync_bytes"] < devices * found["phases"][0]["weights"]  # some are already in place


@pytest.mark.parametrize(
    ("recipe", "devices", "model_type", "changes"),
    [
        ("qwen3_5_9b", 8, "qwen3_5_text", {}),
        ("qwen3_5_35b_a3b", 32, "qwen3_5_moe_text", {}),
        ("glm4_5_air", 64, "glm4_moe", {"head_dim": 128, "attention_bias": True}),
        ("gpt_oss_120b", 64, "gpt_oss", {}),
    ],
)
def test_each_recipe_for_a_newer_family_fits_its_gpus(recipe, devices, model_type, changes):
    """transformers' default sizes for each family are those of the recipe's model, but for `changes`."""
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **changes))
    found, parameters = plan(recipe, "--device", "h100"), sum(t.numel() for t in model.state_dict().values())
    assert (found["fits"], found["devices"], found["parameters"]) == (True, devices, parameters)


@pytest.mark.parametrize("recipe", LARGE)
def test_each_large_recipe_has_the_best_layout_long_answers_several_updates_and_a_correction(recipe):
    found = plan(recipe, "--device", "h100", "--search")
    assert found["fits"] and found["layouts"][0]["overrides"] == ""
    assert all(phase["total"] <= 0.92 * found["device_bytes"] for phase in found["phases"] if phase["phase"] == "actor")
    assert found["batch"]["longest_tokens"] >= 8192 and found["batch"]["updates"] > 1
    assert load_recipe(recipe).algorithm.correction == "truncate"


def test_the_steps_time_follows_from_its_parts_and_each_part_from_its_work():
    def seconds(*keys):
        return plan(*QWEN, "--device", "h100", *keys)["seconds"]

    plain, arithmetic = seconds(), 6 * 7.07e9 * 2048 * 4096 / 8 / (0.5 * 989e12)  # without the embedding
    assert plain["step"] == pytest.approx(plain["generation"] + plain["update"] + plain["sync"] + plain["driver"])
    assert arithmetic < plain["update"] < 1.3 * arithmetic  # attention and communication add the rest
    cache_read = 2048 / 8 * 3072 * (1024 + 3072 / 2) * (28 * 2 * 4 * 128 * 2) / (0.7 * 3.35e12)
    assert cache_read < plain["generation"] < 2 * cache_read  # the weights add the rest
    assert seconds("rollout.quantization=fp8")["generation"] < plain["generation"]
    assert seconds("actor.recompute=full")["update"] > 1.25 * plain["update"]
    ahead = seconds("cluster.placement=split", "run.max_staleness=1")
    assert ahead["step"] == pytest.approx(max(ahead["generation"], ahead["update"]) + ahead["sync"] + ahead["driver"])
    assert f"step       about {plain['step']:,.0f} s" in text(*QWEN, "--device", "h100")


def test_auto_gives_the_engine_what_is_free_and_the_longest_sample_a_micro_batch():
    def share(*keys):
        found = plan(*QWEN, "rollout.memory_fraction=auto", "--device", "h100", *keys)
        assert found["fits"] and 0.96 < found["phases"][0]["total"] / found["device_bytes"] < 0.99
        return found["placement"]["rollout"]["memory_fraction"]

    assert share("actor.offload=false") < share() - 0.2
    tokens = [plan(*QWEN, f"rollout.max_response_tokens={n}")["batch"]["micro_batch_tokens"] for n in (512, 11264)]
    assert tokens == [8192, 1024 + 11264]


def test_the_planner_counts_fp8_weights_and_their_scales():
    plain, fp8 = plan(*QWEN), plan(*QWEN, "rollout.quantization=fp8")
    matrices = 28 * 3584 * (3 * 18944 + 2 * 3584 + 2 * 512)
    assert plain["phases"][0]["weights"] - fp8["phases"][0]["weights"] == matrices - 4 * matrices // 128**2
    assert fp8["sync_bytes"] < 0.6 * plain["sync_bytes"] and fp8["sequences_in_cache"] > plain["sequences_in_cache"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["qwen2_5_7b", "rollout.engine=vllm"], "rollout.quantization=fp8"),
        (["qwen2_5_7b", "--device", "a100"], "needs a GPU with FP8 arithmetic, and not A100"),
        (["gpt_oss_120b"], "fp8 is not offered for this `gpt_oss` model"),
    ],
)
def test_fp8_is_refused_where_nothing_would_be_quantised(keys, message):
    with pytest.raises(InputError, match=message):
        plan(*keys, "rollout.quantization=fp8")


def test_with_speculation_the_search_keeps_to_what_sglang_offers():
    args = "qwen3_30b_a3b", "rollout.engine_args.speculative_algorithm=NGRAM", "--device", "h100"
    with pytest.raises(InputError, match=r"SGLang does not offer it with rollout\.dp=2"):
        plan(*args)
    with pytest.raises(InputError, match="routes of drafts that were rejected"):
        plan(*args, "rollout.dp=1")
    assert "rollout.dp=1" in plan(*args, "algorithm.routing_replay=false", "--search")["layouts"][0]["overrides"]


def test_the_plan_says_when_packing_is_off(model_folder):
    keys = ["quickstart", "actor.backend=fsdp", "--device", "h100"]
    assert "Sequence packing is off for" in text(*keys, f"model.path={model_folder('lfm2')}")
    assert plan(*keys, f"model.path={model_folder('qwen3.5')}")["notices"] == []


def test_the_arithmetic_of_a_plain_layout():
    found = plan(*QWEN, "actor.parallel.tp=1", "--device", "h200")
    generate, actor, _ = found["phases"]
    per_parameter = [actor[part] / found["parameters"] for part in ("weights", "gradients", "optimizer")]
    assert per_parameter == pytest.approx([2, 4, 12 / 8], rel=1e-6)
    assert generate["weights"] + generate["kv_cache"] == int(0.7 * found["device_bytes"])
    assert found["sequences_in_cache"] == generate["kv_cache"] // (4096 * 28 * 2 * 4 * 128 * 2)
    assert (found["sync_bytes"], generate["optimizer"], found["batch"]["micro_batches"]) == (0, 0, 2048 // 8 // 2)
    assert found["host_bytes"] > 8 * (actor["weights"] + actor["optimizer"])


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ([*QWEN, "actor.parallel.tp=1", "actor.max_tokens_per_microbatch=32768"], "the actor phase needs"),
        ([*QWEN, "actor.offload=false", "algorithm.name=ppo"], "the generate phase needs"),
        (["llama3_70b", "rollout.tp=2"], "leave no room for a sequence of 8192 tokens in the 72% that is free"),
        (["qwen3_30b_a3b", "cluster.nodes=1", "--device", "56GB"], "the actor phase needs"),
        ([*QWEN, "--device", "24GiB"], "the generate phase needs"),  # with another share for the engine
        ([*QWEN, "--host-memory", "100GB"], "of host memory"),
    ],
)
def test_what_does_not_fit_is_named_and_each_remedy_works(args, problem):
    args = ["--device", "h100", *args]
    found = plan(*args)
    assert not found["fits"] and problem in found["problems"][0] and found["advice"]
    assert all(plan(*args, *advice.split())["fits"] for advice in found["advice"])
    assert f"It does not fit:\n  {found['problems'][0]}" in text(*args)


def test_a_cluster_that_is_too_small_gets_no_false_hope():
    for options in ([], ["--search"]):
        found = plan("llama3_70b", "cluster.nodes=1", "actor.parallel={pp: 1, vpp: 1}", "--device", "24GB", *options)
        assert (found["fits"], found["advice"], found.get("layouts", [])) == (False, [], [])
    assert "host memory" in plan("llama3_70b", "--host-memory", "64GiB")["problems"][0]


@pytest.mark.parametrize(
    "args",
    [
        ["qwen3_30b_a3b", "cluster.nodes=3", "actor.parallel.cp=1"],
        ["llama3_70b", "algorithm.name=ppo"],
        [*QWEN, "rollout.memory_fraction=0.9"],
    ],
)
def test_a_search_ranks_layouts_that_fit_and_ends_with_the_best_as_overrides(args):
    args = [*args, "--device", "h100"]
    layouts = plan(*args, "--search")["layouts"]
    costs = [own["seconds"]["step"] for own in layouts]
    assert len({own["overrides"] for own in layouts}) == 5 and costs == sorted(costs)
    assert all(plan(*args, *own["overrides"].split())["fits"] for own in layouts)
    assert text(*args, "--search").splitlines()[-1] == layouts[0]["overrides"]


@pytest.mark.parametrize(
    ("recipe", "mistake", "message"),
    [
        ("qwen2_5_7b", "rollout.tp=8", "does not divide the model's 28 attention heads"),
        ("qwen2_5_7b", "actor.parallel.cp=3", "does not divide the 8 device"),
        ("qwen2_5_7b", "actor.parallel.ep=2", "needs a model with experts"),
        ("qwen3_30b_a3b", "actor.parallel.ep=64", "ep=64"),
        ("qwen3_30b_a3b", "rollout.dp=16", "rollout.dp=16 does not divide rollout.tp=8"),
        ("llama3_70b", "actor.parallel.vpp=32", "more than the model's 80 layers"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_near_ones_that_can(recipe, mistake, message):
    with pytest.raises(InputError, match=message) as refusal:
        plan(recipe, mistake)
    nearest = str(refusal.value).split("The nearest layouts that work: ")[1].split(" | ")
    assert len(nearest) == 3 and len(nearest[0].split()) == 1
    assert all(plan(recipe, mistake, *overrides.split())["phases"] for overrides in nearest)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("rollout.max_response_tokens=40960", "no room for a prompt"),
        ("rollout.engine=transformers", "is not parallel"),
        ("actor={deep_ep: true, parallel: {ep: 1}}", "needs actor.parallel.ep to be 2, 4 or a multiple of 8"),
    ],
)
def test_what_no_data_could_train_on_is_refused(mistake, message):
    with pytest.raises(InputError, match=message):
        plan("qwen3_30b_a3b", mistake, "actor.max_tokens_per_microbatch=65536")


@pytest.mark.parametrize("recipe", ["quickstart", "ppo_gsm8k", "grpo_one_node", "grpo_multi_node"])
def test_the_smaller_recipes_fit_too(recipe):
    assert plan(recipe, "--device", "h100")["fits"]


@pytest.mark.parametrize(("device", "size"), [("80", 80 * GIB), ("79.5 GiB", 79.5 * GIB), ("A100", 80 * GIB)])
def test_a_device_is_a_name_or_a_size(device, size):
    assert plan(*QWEN, "--device", device)["device_bytes"] == size
    with pytest.raises(InputError, match="--device takes a100"):
        plan(*QWEN, "--device", f"{device}!")


def test_a_plan_needs_only_a_config_and_imports_no_torch(tmp_path):
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "llama", "num_attention_heads": 2}))
    command = [sys.executable, "-X", "importtime", *MEGARL[1:], "plan", "quickstart", "model.path=."]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "(llama, 712 parameters" in result.stdout and result.stdout.endswith("It fits.\n")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and imported.isdisjoint({"torch", "ray", "transformers"})


def test_a_supervised_plan_has_no_engine_and_one_conversation_for_each_row():
    found = plan("sft_gsm8k", "--sft", "--device", "h100")
    assert [phase["phase"] for phase in found["phases"]] == list(found["placement"]) == ["actor"]
    assert (found["batch"]["samples"], found["batch"]["longest_tokens"], found["sync_bytes"]) == (64, 8192, 0)
    assert (found["phases"][0]["buckets"], found["fits"]) == (0, True)
    assert "rollout" not in text("sft_gsm8k", "--sft", "--device", "h100")


def test_a_supervised_run_that_does_not_fit_gets_advice_that_works_and_drops_no_conversation():
    args = [*QWEN, "actor.parallel.tp=1", "actor.max_tokens_per_microbatch=32768", "--sft", "--device", "h100"]
    found = plan(*args)
    assert not found["fits"] and found["advice"]
    for advice in [*found["advice"], *(layout["overrides"] for layout in plan(*args, "--search")["layouts"])]:
        assert "max_tokens" not in advice and "rollout" not in advice and plan(*args, *advice.split())["fits"]


def test_a_recipe_that_may_be_for_the_other_command_draws_a_warning():
    def warning(*args):
        return CliRunner().invoke(app, ["plan", *args], catch_exceptions=False).stderr

    assert "add --sft" in warning("sft_gsm8k") and "does not use algorithm, rollout" in warning("qwen2_5_7b", "--sft")
    assert warning("sft_gsm8k", "--sft") == warning("qwen2_5_7b") == ""


def test_a_search_does_not_prefer_tiny_micro_batches():
    args = [*QWEN, "data.max_prompt_tokens=1024", "rollout.max_response_tokens=512", "--device", "h100"]
    assert plan(*args, "--search")["batch"]["micro_batch_tokens"] > 1536


def test_the_trainers_communicators_count_during_generation_too():
    def communicators(*args):
        return [phase["reserves"]["communicators"] for phase in plan(*QWEN, *args)["phases"]]

    assert communicators("actor.parallel.tp=1", "cluster.devices_per_node=1") == [0, 0, 0]
    plain, cut = communicators("actor.parallel.tp=1"), communicators("actor.parallel={tp: 2, pp: 2}")
    assert len(set(plain)) == len(set(cut)) == 1 and 0 < plain[0] < cut[0]


@pytest.mark.parametrize(("recipe", "fraction"), [("deepseek_v3_671b", 0.8), ("qwen2_5_7b", 0.85)])
def test_a_share_that_leaves_sglang_no_workspace_does_not_fit(recipe, fraction):
    found = plan(recipe, f"rollout.memory_fraction={fraction}", "--device", "h100")
    assert "the generate phase needs" in found["problems"][0] and "rollout.memory_fraction=" in found["advice"][0]


def test_eager_attentions_scores_are_counted(tmp_path):
    import transformers

    transformers.Gemma2Config(
        num_hidden_layers=2, num_attention_heads=64, max_position_embeddings=32768
    ).save_pretrained(tmp_path)
    args = ["llama3_70b", "model.path=.", "actor={backend: fsdp, recompute: full, parallel: {tp: 1, pp: 1, cp: 1}}"]
    found = plan(*args, "rollout.max_response_tokens=31744", "actor.max_tokens_per_microbatch=32768")
    assert not found["fits"] and found["phases"][1]["activations"] > 64 * 32768**2 * 2  # heads, tokens and bf16


def test_the_plan_of_a_run_with_images_counts_the_vision_tower():
    import torch
    import transformers

    with torch.device("meta"):
        tower = transformers.AutoModel.from_config(transformers.Qwen3_5VisionConfig(out_hidden_size=4096))
    size = sum(parameter.numel() for parameter in tower.parameters())
    keys = ["model.images=false"], [], ["model.freeze=[]", "actor.recompute=full"]
    text, frozen, trained = (plan("qwen3_5_9b_geometry", *given, "--device", "h100") for given in keys)
    assert frozen["fits"] and trained["fits"] and frozen["parameters"] == text["parameters"] + size
    (text, frozen, trained) = ({phase["phase"]: phase for phase in one["phases"]} for one in (text, frozen, trained))
    for phase in ("generate", "actor"):
        assert frozen[phase]["weights"] == text[phase]["weights"] + 2 * size
    assert frozen["actor"]["gradients"] == text["actor"]["gradients"]
    assert trained["actor"]["gradients"] == pytest.approx(text["actor"]["gradients"] + 4 * size, rel=1e-4)
