"""The work on a very long prompt or conversation is bounded. It is counted here, and not timed."""

import numpy as np
import pytest
import transformers

from megarl.data import supervised
from megarl.data.conversations import Conversation
from megarl.data.supervised import to_samples
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError

import real_templates

HUGE = "word " * 3_000_000
CALL = {"id": "c00000000", "type": "function", "function": {"name": "abacus", "arguments": {"sum": "1+1"}}}
NUMBERED = "{% for m in messages %}[{{ loop.index }}] {{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
NUMBERED += "{% if add_generation_prompt %}[{{ messages | length + 1 }}] assistant: {% endif %}"


def conversation(turns, varied=False):
    """A varied one has a system message, tool calls, reasoning, and turns that are not trained."""
    messages = [{"role": "system", "content": "Be brief."}] if varied else []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"And {turn}?"})
        if varied and turn % 4 == 1:
            messages.append({"role": "assistant", "content": "", "tool_calls": [CALL]})
            messages.append({"role": "tool", "content": "2", "name": "abacus", "tool_call_id": CALL["id"]})
        thought = "<think>\nHm.\n</think>\n\n" if varied and turn == turns - 4 else ""
        messages.append({"role": "assistant", "content": f"{thought}It is {turn}."})
    said = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return Conversation("row", messages, tuple(index for index in said if not (varied and index % 7 == 0)))


@pytest.fixture
def rendered(monkeypatch):
    """The number of messages in each rendering."""
    counts, render = [], transformers.PreTrainedTokenizerBase.apply_chat_template

    def counting(self, messages, **options):
        counts.append(len(messages))
        return render(self, messages, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "apply_chat_template", counting)
    return counts


def test_sft_renders_each_message_a_fixed_number_of_times(rendered):
    tokenizer, theirs = real_templates.tokenizers_for("qwen2_5")
    (sample,) = to_samples(conversation(1000), tokenizer, limit=100_000)
    assert sum(rendered) < 20 * 2000
    assert theirs.decode(sample.response[sample.mask]) == "".join(f"It is {n}.<|im_end|>" for n in range(1000))


def test_a_long_conversation_that_does_not_fit_is_dropped_before_its_turns_are_rendered(rendered):
    assert to_samples(conversation(1000), real_templates.tokenizers_for("qwen3")[0], limit=4096) == []
    assert sum(rendered) < 5 * 2000


def as_lists(tokenizer, given):
    try:
        made = to_samples(given, tokenizer)
    except InputError as error:
        return str(error)
    return [(np.append(t.prompt, t.response).tolist(), t.mask.tolist()) for t in made]


def assert_as_with_whole_histories(tokenizer, monkeypatch):
    given = [conversation(14), conversation(14, varied=True)]
    abridged = [as_lists(tokenizer, each) for each in given]
    monkeypatch.setattr(supervised, "_SHORT_HISTORY", 10**9)
    assert abridged == [as_lists(tokenizer, each) for each in given] and isinstance(abridged[0], list)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("qwen3", "llama3_1") else pytest.param(name, marks=pytest.mark.full)
        for name in real_templates.NAMES
    ],
)
def test_a_long_conversation_is_trained_as_if_each_turn_were_rendered_after_all_before_it(name, monkeypatch):
    assert_as_with_whole_histories(real_templates.tokenizers_for(name)[0], monkeypatch)


def test_a_template_that_numbers_its_messages_keeps_its_numbers(tmp_path, monkeypatch):
    real_templates.save_tokenizer(NUMBERED, tmp_path)
    assert_as_with_whole_histories(Tokenizer(tmp_path, {}), monkeypatch)


@pytest.mark.parametrize("sft", [False, True], ids=["rl", "sft"])
def test_a_huge_prompt_is_dropped_without_being_tokenised(previewed, monkeypatch, sft):
    seen = []

    def measured(encode):
        def measuring(self, text, **options):
            seen.append(len("".join(text)))
            return encode(self, text, **options)

        return measuring

    for name in ("_encode", "_encode_many"):
        monkeypatch.setattr(Tokenizer, name, measured(getattr(Tokenizer, name)))
    rows = [{"prompt": prompt, "response" if sft else "answer": "2"} for prompt in ("1 + 1?", HUGE, "3 - 1?")]
    report = previewed(rows, sft=sft)
    assert report["dropped"] == {"too_long": 1} and "3 - 1?" in report["rows"][1]["prompt"]
    assert sum(seen) < len(HUGE) / 100


@pytest.mark.full
def test_a_prompt_of_many_pieces_is_kept_up_to_its_last_token(previewed):
    rows = [{"prompt": "word " * 30_000, "answer": "2"}, {"prompt": "1 + 1?", "answer": "2"}]
    tokens = previewed(rows, "data.max_prompt_tokens=1000000")["rows"][0]["prompt_tokens"]
    assert previewed(rows, f"data.max_prompt_tokens={tokens}")["dropped"] == {}
    assert previewed(rows, f"data.max_prompt_tokens={tokens - 1}")["dropped"] == {"too_long": 1}
    with pytest.raises(InputError, match=r"the shortest has \d+ or more"):
        previewed(rows[:1])
