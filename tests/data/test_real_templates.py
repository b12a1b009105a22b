"""Each original chat template that TRL ships, in an RL prompt, SFT with and without reasoning, and a tool episode.

Each cell is compared with what transformers renders from the same template. `pytest -v` lists the cells.
"""

import fnmatch
import json

import jinja2
import numpy as np
import pytest

from megarl.agents.chat_format import ChatFormat
from megarl.agents.records import Call
from megarl.data.conversations import Conversation
from megarl.data.rows import Row
from megarl.data.supervised import to_samples

from real_templates import EOS, NAMES, tokenizers_for

# The token at which each family's answers end, read off its template. The first pattern that matches counts.
ANSWER_ENDS = {
    "cohere*": "<|END_OF_TURN_TOKEN|>",
    "deepseek*": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "*gemma4*": "<turn|>",
    "diffusion_gemma": "<turn|>",
    "gemma*": "<end_of_turn>",
    "glm*": "<|user|>",
    "gptoss": "<|return|>",
    "idefics*": "<end_of_utterance>",
    "smolvlm*": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna*": "</assistant>",
    "llama3*": "<|eot_id|>",
    "llava_next": "</s>",
    "mistral*": EOS,
    "muse*": "<|eot|>",
    "olmo3*": EOS,
    "phi4": "<|im_end|>",
    "phi*": "<|end|>",
    "*": "<|im_end|>",
}
TAKE_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
RULES, QUESTION, AGAIN = "Be brief.", "What is 2 + 3?", "And doubled?"
THOUGHT, FIRST, SECOND = "Perhaps 7. No, count again.", "It is 5.", "That makes 10."
ARGUMENTS = {"expression": "2 < 3 & so", "label": "007", "digits": 2, "exact": True, "units": ["m", "s"]}
TYPES = {"expression": "string", "label": "string", "digits": "integer", "exact": "boolean", "units": "array"}
PROPERTIES = {name: {"type": kind, "description": f"The {name}."} for name, kind in TYPES.items()}
PROPERTIES["units"]["items"] = {"type": "string"}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["expression"]}
TOOLS = [{"type": "function", "function": {"name": "abacus", "description": "Does sums.", "parameters": PARAMETERS}}]
CALL = {"id": "c00000000", "type": "function", "function": {"name": "abacus", "arguments": ARGUMENTS}}
OUTPUT = {"role": "tool", "content": "five", "name": "abacus", "tool_call_id": "c00000000"}


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


class Template:
    def __init__(self, name):
        self.name, (self.ours, self.theirs) = name, tokenizers_for(name)
        self.end = next(end for pattern, end in ANSWER_ENDS.items() if fnmatch.fnmatch(name, pattern))

    def rendered_by_transformers(self, messages, generation=False, **options):
        """The template's own rendering. Empty if it refuses the messages."""
        if self.name in TAKE_PARTS:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            return self.theirs.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generation, **options
            )
        except (jinja2.TemplateError, TypeError):
            return ""

    def text(self, tokens):
        return self.theirs.decode(tokens.tolist())

    def prompt(self, messages, tools=()):
        (prompt,) = self.ours.prompts([Row("row", messages, "", None, {}, "tools" if tools else None)], tools)
        return prompt.tokens

    def trained_turns(self, messages, tools=None):
        """Each trained text, with all that precedes it."""
        trained = tuple(index for index, message in enumerate(messages) if message["role"] == "assistant")
        turns = []
        for sample in to_samples(Conversation("row", messages, trained, tools), self.ours):
            tokens = np.append(sample.prompt, sample.response)
            edges = np.flatnonzero(np.diff(sample.mask, prepend=False, append=False))
            for start, stop in (edges + len(sample.prompt)).reshape(-1, 2):
                turns.append((self.text(tokens[:start]), self.text(tokens[start:stop])))
        return turns

    def check_ending(self, turn):
        """Phi's templates write EOS after the token that ends the turn."""
        assert turn.endswith(self.end) or turn.removesuffix(EOS).rstrip().endswith(self.end)

    def read(self, context, turn):
        """The answer and the reasoning, as a scorer gets them."""
        return self.ours.answer_and_reasoning(self.ours.turn_text(self.ours.encode(context), self.ours.encode(turn)))


def rl_prompt(template):
    asked = [said("user", QUESTION), said("assistant", FIRST), said("user", AGAIN)]
    assert template.prompt(asked).tolist() == template.theirs.encode(template.rendered_by_transformers(asked, True))

    ruled = [said("system", RULES), said("user", QUESTION)]
    expected = template.rendered_by_transformers(ruled, True)
    expected = (
        expected
        if RULES in expected
        else template.rendered_by_transformers([said("user", f"{RULES}\n\n{QUESTION}")], True)
    )
    assert template.text(template.prompt(ruled)) == expected

    begun = [said("user", QUESTION), said("assistant", "First I add")]
    official, generation = template.rendered_by_transformers(begun), template.rendered_by_transformers(begun[:1], True)
    continued = official[: official.index("First I add")] + "First I add"
    assert template.text(template.prompt(begun)) in (continued, generation + "First I add")

    stops = {template.text(np.array([token])) for token in template.ours.end_tokens(with_calls=False)}
    assert any(template.end.endswith(stop) for stop in stops)
    assert all(stop in (EOS, template.end) or template.name.startswith("olmo3") for stop in stops)


def sft(template):
    messages = [said("user", QUESTION), said("assistant", FIRST), said("user", AGAIN), said("assistant", SECOND)]
    for index, (context, turn) in zip((1, 3), template.trained_turns(messages), strict=True):
        generation, official = (
            template.rendered_by_transformers(messages[:index], True),
            template.rendered_by_transformers(messages[: index + 1]),
        )
        assert context.rstrip(" ") == generation.rstrip(" ")
        template.check_ending(turn)
        answer, thought = template.read(context, turn)
        assert (answer.strip(), thought) == (messages[index]["content"], "")
        if official.startswith(generation):
            assert (official + template.end).startswith(context + turn) or context + turn == official.rstrip() + EOS


def sft_with_reasoning(template):
    fields = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), THOUGHT)
    question = said("user", QUESTION)
    official = template.rendered_by_transformers([question, said("assistant", FIRST, **fields)])
    forms = [said("assistant", f"<think>\n{THOUGHT}\n</think>\n\n{FIRST}")]
    forms += [said("assistant", FIRST, **{field: THOUGHT}) for field in fields]
    for message in forms:
        ((context, turn),) = template.trained_turns([question, message])
        assert (
            template.rendered_by_transformers([question], True).startswith(context.rstrip(" ")) and QUESTION in context
        )
        template.check_ending(turn)
        answer, thought = template.read(context, turn)
        assert (answer.strip(), thought) == (FIRST, THOUGHT)
        assert (context + turn).partition(QUESTION)[2].count("<think>") <= 1
        if THOUGHT in official:
            assert "".join((official + template.end).split()).startswith("".join((context + turn).split()))
            assert "<think>" in message["content"] or (official + template.end).startswith(context + turn)


def tool_episode(template):
    question, calling = said("user", QUESTION), said("assistant", "", tool_calls=[CALL])
    ends = sorted(template.ours.end_tokens(with_calls=True))
    form, opening = ChatFormat(template.ours, "auto", ends), template.prompt([question], TOOLS)
    assert all(text in template.text(opening) for text in ("abacus", "Does sums.", "digits", QUESTION))

    offered, official = (
        template.rendered_by_transformers([question], True, tools=TOOLS),
        template.rendered_by_transformers([question, calling, OUTPUT], True, tools=TOOLS),
    )
    if "abacus" in offered and "007" in official and "five" in official:
        assert template.text(opening) == offered
    else:  # the template has no place for tools, and they are written in Hermes's format
        hermes = f"<tool_call>{json.dumps(CALL['function'])}</tool_call>"
        official = template.rendered_by_transformers(
            [question, said("assistant", hermes), said("user", "<tool_response>five</tool_response>")], True
        )

    # What SFT teaches is what an episode reads, and it stops at the turn's end.
    (context, turn), (_, last) = template.trained_turns([question, calling, OUTPUT, said("assistant", FIRST)], TOOLS)
    assert context.rstrip(" ") == template.text(opening).rstrip(" ") and FIRST in last and "five" not in turn + last
    sampled = template.ours.encode(turn)
    sampled = sampled[: np.isin(sampled, ends).argmax() + 1]
    message = form.parse_turn(opening, sampled, TOOLS)
    assert (message.content, message.calls) == ("", (Call("abacus", ARGUMENTS),))

    numbered = type(message)("", (Call("abacus", ARGUMENTS, id=CALL["id"]),))
    whole = template.text(np.append(sampled, form.continuation(int(sampled[-1]), numbered, [OUTPUT], TOOLS)))
    after_call = whole.rpartition("units")[2]
    if template.name.startswith("olmo3"):  # which ends its last turn with EOS, and rewrites that afterwards
        after_call = after_call.replace(EOS, "<|im_end|>")
    assert after_call == official.rpartition("units")[2]


@pytest.mark.parametrize("use", [rl_prompt, sft, sft_with_reasoning, tool_episode])
@pytest.mark.parametrize("name", NAMES)
def test_the_template_is_used_rightly(name, use):
    use(Template(name))


def test_the_templates_are_there():
    assert len(NAMES) > 100
