"""Supervised fine-tuning, from the file to the loss."""

import shutil

import numpy as np
import pytest
import torch

from megarl.data.conversations import read_conversations
from megarl.data.supervised import to_samples
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.trainer.loops.sft import run_sft
from megarl.trainer.preflight.supervised import prepare_sft
from megarl.trainer.stopping import Stop
from megarl.weights.files.folder import find_architecture, open_folder

import reference
import tiny
from rigs import Notices, column, read_jsonl, train, write_jsonl


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


ROWS = [
    {"messages": [{"role": "system", "content": "sum"}, *chat("1+1", "2", "+3", "it is 5", "bye")]},
    {"prompt": "2+2", "response": 4},
    {"prompt": chat("0+1", "1", "+6"), "response": "7."},
]
# What each row should come to, with the trained parts between bars.
MARKED = [
    "<s>s:sum\nu:1+1\na:|2</s>|\nu:+3\na:|it is 5</s>|",
    "<s>u:2+2\na:|4</s>|",
    "<s>u:0+1\na:1</s>\nu:+6\na:|7.</s>|",
]


def marked(folder, tmp_path, rows):
    tokenizer, texts = Tokenizer(folder, {}), []
    for conversation in read_conversations([write_jsonl(tmp_path / "chats.jsonl", rows)]):
        for t in to_samples(conversation, tokenizer):
            runs = np.split(t.response, np.flatnonzero(np.diff(t.mask)) + 1)
            texts.append("|".join(tokenizer.decode(part, special=True) for part in [t.prompt, *runs]) + "|")
    return texts


def test_only_the_assistants_tokens_and_its_end_token_are_trained(model_folder, tmp_path):
    assert marked(model_folder("llama"), tmp_path, ROWS) == MARKED


def test_a_template_that_rewrites_history_trains_each_turn_in_its_own_context(model_folder, tmp_path):
    shutil.copy(model_folder("llama") / "config.json", tmp_path)
    dropping = "{{ m.content if loop.last else m.content.split('!')[-1] }}"
    tiny.save_tokenizer(tmp_path, tiny.TEMPLATE.replace("{{ m.content }}", dropping))
    texts = marked(tmp_path, tmp_path, [{"messages": chat("a", "hm!b", "c", "so!d")}])
    assert texts == ["<s>u:a\na:|hm!b</s>|", "<s>u:a\na:b</s>\nu:c\na:|so!d</s>|"]


def test_a_model_without_a_template_continues_its_prompt(model_folder, tmp_path):
    shutil.copy(model_folder("llama") / "config.json", tmp_path)
    tiny.save_tokenizer(tmp_path, template=None)
    assert marked(tmp_path, tmp_path, ROWS[1:2]) == ["<s>2+2|4</s>|"]


@pytest.mark.slow
def test_smollm2s_own_template_is_masked_rightly(tmp_path):
    folder = open_folder(tiny.SMOLLM, find_architecture(tiny.SMOLLM)).path
    [text] = marked(folder, tmp_path, [{"messages": chat("Hi", "Hello.", "And 2 + 2?", "4")}])
    assert text.count("<|im_start|>system") == 1
    assert text.endswith(
        "assistant\n|Hello.<|im_end|>|\n<|im_start|>user\nAnd 2 + 2?<|im_end|>\n<|im_start|>assistant\n|4<|im_end|>|"
    )


@pytest.mark.slow
@pytest.mark.full
async def test_smollm2s_loss_equals_transformers(recipe, tmp_path, figure):
    import transformers

    messages = chat("What is 2 + 2?", "It is 4.")
    data = f"data.train={write_jsonl(tmp_path / 'chats.jsonl', [{'messages': messages}])}"
    keys = (f"model.path={tiny.SMOLLM}", data, "run={steps: 1, prompts_per_step: 1}")
    await run_sft(prepare_sft(recipe(*keys, command="sft"), print), Notices(), Stop())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM)
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode("It is 4.<|im_end|>")
    logits = reference.load(tiny.SMOLLM)(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    # In fp32, as transformers computes it, a softmax over this vocabulary is itself off by 1e-5.
    loss = torch.nn.functional.cross_entropy(logits.double(), torch.tensor(answer))
    [ours] = column(tmp_path / "run", "train/loss")
    figure("relative SFT loss error", abs(ours / loss.item() - 1))
    assert ours == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "reply": "b"}, "needs `messages`, or `prompt` and `response`; this one has prompt, reply"),
        ({"messages": chat("a")}, "needs an assistant message"),
        ({"messages": [{"role": "user"}]}, "message 1 of `messages` needs text"),
        ({"prompt": "a", "response": ["b"]}, "`response` must be text"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_conversations([write_jsonl(tmp_path / "chats.jsonl", [ROWS[0], row])])


def transformers_loss(folder):
    import transformers

    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(folder), []
    for text in MARKED:
        parts = [tokenizer.encode(part, add_special_tokens=False) for part in text.split("|")]
        rows.append([(token, token if i % 2 else -100) for i, part in enumerate(parts) for token in part])
    table = torch.tensor([row + [(0, -100)] * (max(map(len, rows)) - len(row)) for row in rows])
    model = reference.load(folder)
    loss = model(input_ids=table[..., 0], labels=table[..., 1].contiguous()).loss
    loss.backward()
    return loss.item(), torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()


@pytest.mark.slow
async def test_the_loss_equals_transformers_and_the_result_is_a_model_for_rl(recipe, tmp_path, model_folder, figure):
    file = write_jsonl(tmp_path / "chats.jsonl", [*ROWS, {"prompt": "9" * 300, "response": "long"}])
    keys = (
        f"data.train={file}",
        f"data.val={file}",
        "run.steps=40",
        "run.prompts_per_step=3",
        "rollout.temperature=0.5",
    )
    notices = Notices()
    await run_sft(
        prepare_sft(recipe(*keys, "actor.max_tokens_per_microbatch=48", command="sft"), notices.notice), notices, Stop()
    )
    assert notices[0].startswith("Dropped 1 of 4 rows of data.train: over the 48 tokens")
    assert notices[2].startswith("Warning: 3 of the 3 prompts of data.val are also in data.train")
    assert notices[3] == "Supervised training does not use rollout, reward, data.max_prompt_tokens"

    folder, (loss, norm) = tmp_path / "run", transformers_loss(model_folder("qwen3"))
    losses = column(folder, "val/loss")
    figure("relative SFT loss error", abs(column(folder, "train/loss")[0] / loss - 1))
    assert [column(folder, "train/loss")[0], losses[0], column(folder, "actor/grad_norm")[0]] == pytest.approx(
        [loss, loss, norm], rel=1e-5
    )
    assert losses[-1] == pytest.approx(transformers_loss(folder / "hf")[0], rel=1e-4) and losses[-1] < 0.3

    asked = write_jsonl(tmp_path / "asked.jsonl", [{"prompt": "2+2", "extra_info": {"row": 0}}])
    await train(recipe(f"model.path={folder}/hf", f"data.val={asked}", f"run.dir={tmp_path}/rl", "run.steps=1"))
    [answer] = read_jsonl(tmp_path / "rl/samples/val_0.jsonl")
    assert (answer["response"], answer["finish"]) == ("4", "stop")
