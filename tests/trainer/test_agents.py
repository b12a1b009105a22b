"""Whole runs with tools, on real engines and Megatron."""

import json
import random
from statistics import fmean

import pytest
import torch
import transformers

from megarl.config.loading import build_recipe
from megarl.data.prefixes import count_rows
from megarl.errors import InputError
from megarl.sample import Sample
from megarl.trainer.logs.rollouts import load_rollouts
from megarl.trainer.loops.evaluation import run_evaluation
from megarl.trainer.loops.sft import run_sft
from megarl.trainer.preflight.prepare import prepare
from megarl.trainer.preflight.supervised import prepare_sft
from megarl.trainer.stopping import Stop
from megarl.trajectory import by_group

import chats
from rigs import Notices, column, read_jsonl, train, write_jsonl

pytestmark = pytest.mark.slow

# Whole tokens, so that a very small model has little to learn but the task.
WORDS = [
    "system\nBe useful.",
    "\n<tools>calculator;</tools>",
    "user\n",
    "assistant\n",
    '<tool_call>\n{"name": "calculator", "arguments": {"expression": "',
    '"}}\n</tool_call>',
    "<tool_response>\n",
    "\n</tool_response>",
    *map(str, range(10, 60)),
]
PAIRS = random.Random(0).sample([(a, b) for a in range(10, 30) for b in range(10, 30)], 400)
DEMONSTRATED, TRAINED, HELD_OUT = PAIRS[:150], PAIRS[150:300], PAIRS[300:]
AGENT = """
import openai

async def through_the_endpoint(chat):
    async with chat.endpoint() as (url, key), openai.AsyncOpenAI(base_url=url, api_key=key) as client:
        for messages in (chat.messages, [{"role": "user", "content": "11+12"}], chat.messages):
            await client.chat.completions.create(model="", messages=messages, tools=chat.tools.schemas)
"""


def transcript(a, b, uses_tool, guess):
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": f"{a}+{b}"}}}
    work = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": str(a + b)}]
    answer = {"role": "assistant", "content": str(a + b if uses_tool else guess)}
    return {"messages": [{"role": "user", "content": f"{a}+{b}"}, *(work if uses_tool else []), answer]}


def recipe_of(folder, command="train", **changes):
    tree = {
        "model": {"path": str(folder / "sft/hf")},
        "data": {"train": str(folder / "train.jsonl"), "val": str(folder / "val.jsonl"), "max_prompt_tokens": 32},
        "rollout": {"samples_per_prompt": 8, "max_response_tokens": 40, "val": {"temperature": 1.0}},
        "actor": {"optimizer": {"lr": 5e-4, "decay": "linear"}},
        "agent": {"tools": "calculator", "max_turns": 2},
        "cluster": {"device": "cpu"},
        "run": {"steps": 60, "prompts_per_step": 8, "save_every": 0, "eval_every": 0},
    }
    return build_recipe({name: tree.get(name, {}) | changes.get(name, {}) for name in tree | changes}, command)


@pytest.fixture(scope="module")
async def folder(tmp_path_factory):
    """A random model after `megarl sft` on transcripts of which two in five use the calculator. The rest guess."""
    folder, guesses = tmp_path_factory.mktemp("calculator"), random.Random(1)
    tokenizer = chats.save_tokenizer("qwen2.5", folder / "base", WORDS)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"tie_word_embeddings": True, "initializer_range": 0.08}
    config = transformers.AutoConfig.for_model("llama", vocab_size=len(tokenizer), eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    rows = [transcript(a, b, i in (0, 1), guesses.randrange(20, 59)) for a, b in DEMONSTRATED for i in range(5)]
    write_jsonl(folder / "transcripts.jsonl", rows)
    for name, pairs in (("train", TRAINED), ("val", HELD_OUT)):
        write_jsonl(folder / f"{name}.jsonl", [{"prompt": f"{a}+{b}", "answer": a + b} for a, b in pairs])
    sft = recipe_of(
        folder,
        "sft",
        model={"path": str(folder / "base")},
        data={"train": str(folder / "transcripts.jsonl"), "val": None},
        actor={"optimizer": {"lr": 3e-3, "warmup_steps": 10, "decay": "cosine"}},
        run={"dir": str(folder / "sft"), "steps": 400, "prompts_per_step": 16},
    )
    await run_sft(prepare_sft(sft, print), Notices(), Stop())
    return folder


@pytest.mark.full
async def test_a_tiny_model_learns_to_use_the_calculator_and_scores_higher_with_it(folder, figure):
    await train(recipe_of(folder, run={"dir": str(folder / "rl")}))
    calls, rewards = (column(folder / "rl", name) for name in ("agent/tool_calls/mean", "critic/score/mean"))
    before, after = column(folder / "rl", "val-core/default/reward/mean@1")

    unarmed = {"model": {"path": str(folder / "rl/hf")}, "agent": {"tools": None, "max_turns": 1}}
    await run_evaluation(
        prepare(recipe_of(folder, "eval", **unarmed, run={"dir": str(folder)}), print), Notices(), Stop()
    )
    (without,) = column(folder / "eval", "val-core/default/reward/mean@1")
    shown = {"calls at first": calls[0], "calls at last": calls[-1], "held out before RL": before, "after": after}
    for name, value in (shown | {"without the tool": without}).items():
        figure(f"{name}, in %", round(100 * value))
    assert calls[0] < 0.6 and fmean(calls[-10:]) > 0.8 and fmean(rewards[-10:]) > fmean(rewards[:3]) + 0.2
    assert before < after - 0.25 and without < after - 0.5
    assert max(column(folder / "rl", "training/rollout_log_probs_diff_max")) < 1e-4
    roles = [[message["role"] for message in row["messages"]] for row in read_jsonl(folder / "rl/samples/val_60.jsonl")]
    assert ["user", "assistant", "tool", "assistant"] in roles


@pytest.mark.sglang
@pytest.mark.full
async def test_tool_episodes_run_on_sglang_from_workers_and_each_token_is_trained_once(
    folder, tmp_path, on_the_shared_ray, figure
):
    (tmp_path / "agent.py").write_text(AGENT)
    loops = ["tool_agent", "tool_agent", "single_turn_agent", "own"]
    rows = [{"prompt": f"{a}+{b}", "answer": a + b, "agent_name": loops[i % 4]} for i, (a, b) in enumerate(TRAINED)]
    recipe = recipe_of(
        folder,
        data={"train": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "val": None, "shuffle": False},
        algorithm={"entropy_coef": 0.001},  # so that no answer skips the trainer
        rollout={"engine": "sglang"},
        agent={"workers": 2, "max_turns": 3, "loops": {"own": f"{tmp_path}/agent.py:through_the_endpoint"}},
        cluster={"devices_per_node": 2},
        run={"dir": str(tmp_path), "steps": 2, "prompts_per_step": 4, "save_rollouts": True},
    )
    await train(recipe)
    figure(
        "SGLang against the trainer, with tools", gap := max(column(tmp_path, "training/rollout_log_probs_diff_max"))
    )
    assert gap < 1e-4 and column(tmp_path, "reward/failed") == [0, 0]

    batch = load_rollouts(tmp_path / "rollouts/step_1.parquet")
    first, second, single, custom = by_group(batch)
    assert column(tmp_path, "actor/trained_tokens")[0] == sum(t.sampled_count for t in batch)
    assert any(len(t.turns) == 2 and t.reward == 1 and not t.sampled.all() for t in first + second)
    sequences = [(*t.prompt.tokens, *t.response) for t in first]
    prefixes = {tokens[:end] for tokens in sequences for end in range(1, len(tokens))}
    assert count_rows(map(Sample.of, first)) == len(prefixes)
    assert all(t.sampled.all() for t in single) and len(single[0].prompt.tokens) < len(first[0].prompt.tokens)
    assert [len(Sample.of(t).segments()) for t in custom] == [3] * 8


def test_a_prompt_is_measured_with_its_tools_and_a_row_must_name_a_known_loop(folder, tmp_path):
    rows = [{"prompt": "1+1", "answer": 2, "agent_name": name} for name in ("single_turn_agent", None)]
    data = {"train": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "val": None, "max_prompt_tokens": 13}
    job = prepare(recipe_of(folder, data=data), (notices := Notices()).notice)
    assert [prompt.loop for prompt in job.train] == [None] and "Dropped 1 of 2" in notices[0]

    (tmp_path / "rows.jsonl").write_text(json.dumps(rows[0] | {"agent_name": "evil.py:run"}))
    with pytest.raises(InputError, match=r"line 1: `agent_name` is 'evil\.py:run'; use one of single_turn_agent"):
        prepare(recipe_of(folder, data=data), print)
