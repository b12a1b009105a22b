"""`megarl dpo` and `megarl reward-model`, against transformers and TRL."""

import random
import string
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megarl.algorithms.preferences import Pair, PreferenceObjective, bundled
from megarl.config.dpo import DpoConfig
from megarl.config.loading import build_recipe
from megarl.config.placement import place_actor
from megarl.config.roles import ACTOR, REFERENCE
from megarl.errors import InputError
from megarl.sample import Sample
from megarl.trainer.loops.preferences import learn_from_pairs
from megarl.trainer.preflight import login
from megarl.trainer.preview import preview
from megarl.trainer.session import AsyncSession

import reference
import rigs
import tiny
from rigs import TEMPERATURE, column, outcome, read_jsonl, stop_after, train, write_jsonl

CONFIGS = [DpoConfig(beta=0.3), DpoConfig(loss="ipo"), DpoConfig(loss="simpo", margin=0.7)]
answers = st.lists(st.tuples(*[st.integers(-24, 0).map(lambda n: n / 7.3)] * 2), min_size=1, max_size=4)


@pytest.mark.parametrize("config", [*CONFIGS, None], ids=str)
@given(st.lists(st.tuples(answers, answers), min_size=1, max_size=3))
def test_the_losses_and_their_gradients_equal_a_loop_over_pairs(config, pairs):
    tables = [torch.tensor(side if config else side[:1], dtype=torch.float64) for pair in pairs for side in pair]
    sides = [Sample([1], [2] * len(table)) for table in tables]
    samples = bundled([Pair([chosen], [rejected]) for chosen, rejected in zip(sides[::2], sides[1::2], strict=True)])
    lengths, ours = list(map(len, tables)), torch.cat(tables)[:, 0].clone().requires_grad_()
    numbers, weights = (
        torch.tensor(np.repeat(values, lengths))
        for values in zip(*((s.columns["answer"], s.weight) for s in samples), strict=True)
    )
    columns = {"answer": numbers, "reference_log_probs": torch.cat(tables)[:, 1]}
    found = (PreferenceObjective(config, len(pairs))((ours,), columns, numbers.long()).loss * weights).sum()
    scored = [(own, table[:, 1]) if config else own[0] for own, table in zip(ours.split(lengths), tables, strict=True)]
    expected = sum(reference.preference_loss(config, *scored[i : i + 2]) for i in range(0, len(scored), 2)) / len(pairs)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, ours) for loss in (found, expected)))


def token_pairs():
    """Pairs with prompts that begin alike, answers of many lengths, and tokens that are not trained."""
    draw = np.random.default_rng(0)
    system, pairs = draw.integers(tiny.VOCAB, size=5), []
    for prompt_length, *lengths in ((3, 1, 9), (8, 12, 2), (1, 5, 5), (4, 7, 11), (2, 3, 1)):
        prompt = [*system, *draw.integers(tiny.VOCAB, size=prompt_length)]
        sides = (Sample(prompt, draw.integers(tiny.VOCAB, size=n), np.arange(n) % 5 < 4) for n in lengths)
        pairs.append(Pair(*([side] for side in sides)))
    return pairs


def session_of(cluster, learners, config):
    tree = {"model": {"path": "unused"}, "data": {"train": "unused"}, "dpo": config and config.model_dump()}
    return AsyncSession(build_recipe(tree, "dpo" if config else "reward-model"), cluster, learners)


LAYOUTS = [
    pytest.param("qwen3", 4, {"tp": 2, "pp": 2}, id="tp2-pp2"),
    pytest.param("qwen2", 2, {"max_tokens_per_microbatch": 28}, id="dp2-a-pair-at-a-time"),
    pytest.param("lfm2", 2, {"backend": "fsdp"}, id="unpacked"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "devices", "layout"), LAYOUTS)
async def test_dpo_ipo_and_simpo_have_transformers_gradient(ray_cluster, model_folder, figure, name, devices, layout):
    spec, pairs, worst = rigs.unclipped_spec(model_folder(name), **layout), token_pairs(), 0.0
    frozen = replace(rigs.learner_spec(model_folder("llama"), **layout), role=REFERENCE, frozen=True)
    models = reference.load(model_folder(name)), reference.load(model_folder("llama")).requires_grad_(False)

    def log_probs(sample):
        t = tiny.trajectory(sample.prompt, sample.response, sampled=sample.mask)
        return [reference.log_probs_and_entropy(model, t, TEMPERATURE)[0] for model in models]

    async with rigs.learners_on(ray_cluster, devices, spec, [frozen]) as (actor, others):
        for config in CONFIGS:
            metrics = await learn_from_pairs(session_of(ray_cluster, {ACTOR: actor, **others}, config), pairs, lr=0)
            models[0].zero_grad()
            loss = sum(reference.preference_loss(config, *map(log_probs, pair.samples)) for pair in pairs) / len(pairs)
            loss.backward()
            worst = max(worst, (await rigs.gradient_error(actor, reference.gradients(models[0])))[0])
            assert worst < 1e-4 and metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5), config
    figure("relative gradient error", worst)
    once = sum(len(p.chosen[0].prompt) + sum(len(s.response) - 1 for s in p.samples) for p in pairs)
    assert metrics["perf/computed_tokens"] <= once or not actor.packs


@pytest.mark.slow
@pytest.mark.parametrize(("name", "devices", "layout"), LAYOUTS[:2])
async def test_bradley_terry_has_transformers_gradient(ray_cluster, tmp_path, figure, name, devices, layout):
    folder = tiny.save_model(name, tmp_path, classifier=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    model.model.embed_tokens.padding_idx = model.config.pad_token_id = None
    pairs = [Pair(*([Sample([*s.prompt, *s.response], [0])] for s in pair.samples)) for pair in token_pairs()]
    scores = [[model(torch.tensor(s.prompt)[None].long()).logits[0, 0] for s in pair.samples] for pair in pairs]
    (sum(reference.preference_loss(None, *two) for two in scores) / len(pairs)).backward()
    spec = replace(rigs.unclipped_spec(folder, **layout | {"max_tokens_per_microbatch": 30}), classifier=True)
    async with rigs.actor_on(ray_cluster, devices, spec) as actor:
        await learn_from_pairs(session_of(ray_cluster, {ACTOR: actor}, None), pairs, lr=0)
        error, _ = await rigs.gradient_error(actor, {key: weight.grad for key, weight in model.named_parameters()})
    figure("relative gradient error", error)
    assert error < 1e-4


def digit_pairs(count, seed):
    """The answer with more digits is the chosen one."""
    draw, rows = random.Random(seed), []
    while len(rows) < count:
        symbols = string.digits * 2 + string.ascii_lowercase + string.punctuation
        two = sorted(
            ("".join(draw.choices(symbols, k=6)) for _ in range(2)), key=lambda text: -sum(map(str.isdigit, text))
        )
        if len({sum(map(str.isdigit, text)) for text in two}) == 2:
            rows.append({"prompt": f"{draw.randrange(9)} + {draw.randrange(50)}", "chosen": two[0], "rejected": two[1]})
    return rows


@pytest.fixture
def on_pairs(recipe, tmp_path):
    for name, count in (("train", 2000), ("val", 200)):
        write_jsonl(tmp_path / f"{name}.jsonl", digit_pairs(count, name))
    data = f"data={{train: {tmp_path}/train.jsonl, val: {tmp_path}/val.jsonl}}"
    return lambda command, *keys: recipe(data, "actor.optimizer.lr=1e-3", *keys, command=command)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "trls"), [("dpo", "sigmoid"), ("ipo", "ipo")])
async def test_the_loss_equals_trls_on_the_same_pairs(on_pairs, model_folder, tmp_path, figure, loss, trls):
    import datasets
    import trl

    rows = [
        {
            key: [{"role": "user" if key == "prompt" else "assistant", "content": text[: 1 + i]}]
            for key, text in row.items()
        }
        for i, row in enumerate(digit_pairs(8, 0))
    ]
    file = write_jsonl(tmp_path / "eight.jsonl", rows)
    keys = (
        f"data={{train: {file}, val: {file}}}",
        f"reference.path={model_folder('llama')}",
        f"dpo={{loss: {loss}, beta: 0.2}}",
    )
    await train(on_pairs("dpo", *keys, "run={steps: 1, prompts_per_step: 8}"), command="dpo")
    settings = trl.DPOConfig(
        tmp_path / "trl", loss_type=trls, beta=0.2, use_cpu=True, bf16=False, report_to=[], per_device_eval_batch_size=8
    )
    data, models = datasets.Dataset.from_list(rows), [reference.load(model_folder(name)) for name in ("qwen3", "llama")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder("qwen3"))
    theirs = trl.DPOTrainer(
        *models, args=settings, train_dataset=data, eval_dataset=data, processing_class=tokenizer
    ).evaluate()
    first = {name: column(tmp_path / "run", name)[0] for name in ("train/loss", "val/loss")}
    figure("relative difference to TRL", abs(first["train/loss"] / theirs["eval_loss"] - 1))
    assert list(first.values()) == pytest.approx([theirs["eval_loss"]] * 2, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [(), ("actor.lora.rank=4",), ("dpo.loss=simpo",)], ids=str)
async def test_dpo_learns_the_preference_and_a_resume_is_exact(on_pairs, tmp_path, keys):
    keys = *keys, "run={steps: 8, prompts_per_step: 16}"
    await train(on_pairs("dpo", *keys), command="dpo")
    losses = column(tmp_path / "run", "val/loss")
    assert losses[-1] < 0.95 * losses[0] and column(tmp_path / "run", "val/accuracy")[-1] > 0.6
    assert "dpo.loss=simpo" in keys or losses[0] == pytest.approx(np.log(2))
    resumed = on_pairs("dpo", *keys, f"run.dir={tmp_path}/resumed")
    await stop_after(3, resumed, command="dpo")
    await train(resumed, command="dpo")
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "run")


@pytest.mark.slow
async def test_a_trained_reward_model_ranks_held_out_pairs_and_grpo_against_it_raises_the_rule(
    on_pairs, recipe, tmp_path, figure
):
    keys = (
        f"run={{steps: 120, prompts_per_step: 32, eval_every: 0, dir: {tmp_path}/rm}}",
        "actor.optimizer.decay=linear",
    )
    await train(on_pairs("reward-model", *keys, "actor.optimizer.lr=3e-3"), command="reward-model")
    figure("held-out accuracy", accuracy := column(tmp_path / "rm", "val/accuracy")[-1])
    assert accuracy > 0.9
    assert column(tmp_path / "rm", "val/margin")[-1] == pytest.approx(
        mean_margin(tmp_path / "rm/hf", tmp_path), rel=1e-4
    )

    scoring = f"reward={{model: {tmp_path}/rm/hf, rule_weight: 1e-9}}"  # so the rule is logged, and decides nothing
    await train(recipe(scoring, "run.steps=15", "rollout.samples_per_prompt=8"))
    rule = column(tmp_path / "run", "reward/rule/mean")
    figure("the rule's first score", rule[0])
    figure("the rule's last score", rule[-1])
    assert rule[0] < 0.3 and rule[-1] > 0.6


def mean_margin(folder, tmp_path):
    """By transformers' own classifier and chat template."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer, margins = transformers.AutoTokenizer.from_pretrained(folder), []
    for row in read_jsonl(tmp_path / "val.jsonl"):
        chats = [
            [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
            for side in ("chosen", "rejected")
        ]
        chosen, rejected = (
            model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in chats
        )
        margins.append(chosen - rejected)
    return np.mean(margins)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", ["actor.lora.rank=2"]),
        ("gpt2", ["actor.backend=fsdp"]),
        pytest.param("qwen3-moe", ["actor.backend=fsdp"], marks=pytest.mark.full),
        pytest.param("gemma3-vl", [], marks=pytest.mark.full),
    ],
)
async def test_transformers_reads_a_reward_model_of_any_kind_and_training_can_go_on_from_it(
    on_pairs, model_folder, tmp_path, name, keys
):
    await train(on_pairs("reward-model", f"model.path={model_folder(name)}", *keys), command="reward-model")
    margin = column(tmp_path / "run", "val/margin")[-1]
    assert margin and margin == pytest.approx(mean_margin(tmp_path / "run/hf", tmp_path), rel=1e-3)
    further = f"model.path={tmp_path}/run/hf", f"run.dir={tmp_path}/further"
    await train(on_pairs("reward-model", *further, *keys), command="reward-model")
    assert column(tmp_path / "further", "val/margin")[0] == pytest.approx(margin, rel=1e-3)


@pytest.mark.slow
async def test_pairs_that_do_not_fit_are_counted_and_unusable_keys_are_refused(on_pairs, tmp_path):
    file = write_jsonl(
        tmp_path / "mixed.jsonl", [{"prompt": "a", "chosen": "b" * n, "rejected": "c" * n} for n in (2, 20)]
    )
    said = await train(on_pairs("dpo", f"data.train={file}", "actor.max_tokens_per_microbatch=40"), command="dpo")
    assert "over actor.max_tokens_per_microbatch=40 with both answers" in said and "from 1" in said
    for command, keys, message in (
        ("dpo", ["dpo.loss=simpo", "reference.path=x"], "no effect with dpo.loss=simpo"),
        ("dpo", ["dpo.margin=1"], "no effect unless loss is simpo"),
        ("dpo", ["data.answer_column=x"], "no effect on pairs"),
        ("sft", [], "use `megarl dpo`"),
        ("reward-model", [], "holds a run of `megarl dpo`"),
    ):
        with pytest.raises(InputError, match=message):
            await train(on_pairs(command, *keys), command=command)


@pytest.mark.slow
async def test_a_reference_on_its_own_device_gives_the_same_losses(on_pairs, model_folder, tmp_path, on_the_shared_ray):
    keys = f"reference.path={model_folder('llama')}", "data.val=null"
    await train(on_pairs("dpo", *keys), command="dpo")
    apart = "cluster.devices_per_node=3", "reference={devices: 2, parallel: {tp: 2}}", f"run.dir={tmp_path}/apart"
    await train(on_pairs("dpo", *keys, *apart), command="dpo")
    assert column(tmp_path / "apart", "train/loss") == pytest.approx(column(tmp_path / "run", "train/loss"), rel=1e-3)


@pytest.mark.slow
def test_a_preview_shows_both_answers_and_what_is_trained(on_pairs, tmp_path):
    shown = preview(on_pairs("sft"), True, 1, None, False, pairs=True)["rows"]
    (row, *_) = read_jsonl(tmp_path / "train.jsonl")
    assert [(side["side"], side["trained"]) for side in shown] == [
        (side, [f"{row[side]}</s>\n"]) for side in ("chosen", "rejected")
    ]


@pytest.mark.parametrize("check", [login.check_run, login.check_run_in_container])
def test_a_login_node_checks_sft_without_the_dpo_section_as_the_job_runs_it(recipe, tmp_path, monkeypatch, check):
    rows = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "1 + 1", "response": "2"}])
    keys = f"data.train={rows}", "dpo.beta=0.2", "cluster.devices_per_node=2", "reference.devices=1"
    planned, notices = [], []
    monkeypatch.setattr(login, "_check_memory", lambda given, *_: planned.append(place_actor(given).pools))
    check(recipe(*keys, command="sft"), "sft", "cpu", None, notices.append)
    assert planned == [{"actor": range(2)}]
    assert "The `dpo` section is read only by `megarl dpo`" in notices
