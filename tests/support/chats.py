"""Four families' ways of writing a conversation, a tokenizer for each, and an engine that says what it is told to."""

import asyncio
import contextlib
import json
from dataclasses import dataclass

import numpy as np

from megarl.agents.episodes import open_episodes
from megarl.agents.runner import RunnerSpec
from megarl.agents.single_turn import Episode
from megarl.agents.tools.toolbox import describe_tools, schemas_of
from megarl.config.agent import AgentConfig, SandboxConfig
from megarl.data.rows import Row
from megarl.data.tokenizer import Tokenizer
from megarl.rollout.requests import Completion
from megarl.trajectory import Sampling

_CHATML = """\
{%- set own = messages[0].role == 'system' -%}
<|im_start|>system\n{{ messages[0].content if own else 'Be useful.' }}
{%- if tools %}{{ '\n<tools>' }}{% for t in tools %}{{ t.function.name }};{% endfor %}</tools>{% endif %}<|im_end|>
{% set asked = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set asked.last = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'user' %}<|im_start|>user\n{{ m.content }}<|im_end|>{{ '\n' }}
  {%- elif m.role == 'assistant' %}<|im_start|>assistant{{ '\n' }}THOUGHT{{ m.content }}
    {%- for call in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}<tool_call>{{ '\n' }}
      {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}{{ '\n' }}</tool_call>
    {%- endfor %}<|im_end|>{{ '\n' }}
  {%- elif m.role == 'tool' %}
    {{- '<|im_start|>user' if loop.previtem.role != 'tool' }}
    {{- '\n' }}<tool_response>\n{{ m.content }}\n</tool_response>
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{{ '<think>\n' if forced }}{% endif %}"""
# Qwen3 keeps reasoning only since the last user message, and gives a last message that has none an empty block.
_THOUGHT = """{% if loop.index0 > asked.last and (loop.last or m.reasoning_content) -%}
<think>\n{{ m.reasoning_content }}\n</think>{{ '\n\n' }}{% endif %}"""
_LLAMA3 = """\
{%- macro head(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\n\n' }}{% endmacro -%}
<|begin_of_text|>{{ head('system') }}{% for t in tools or [] %}{{ t.function.name }};{% endfor %}<|eot_id|>
{%- for m in messages %}
  {%- if m.tool_calls %}
    {%- if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
    {%- set call = m.tool_calls[0].function %}
    {{- head('assistant') }}{{ {'name': call.name, 'parameters': call.arguments} | tojson }}<|eot_id|>
  {%- elif m.role == 'tool' %}{{ head('ipython') }}{{ m.content | tojson }}<|eot_id|>
  {%- else %}{{ head(m.role) }}{{ m.content | trim }}<|eot_id|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}"""
_HARMONY = """\
<|start|>system<|message|>Channels: analysis, commentary, final.<|end|>
{%- if tools %}<|start|>developer<|message|>{% for t in tools %}{{ t.function.name }};{% endfor %}<|end|>{% endif %}
{%- for m in messages %}
  {%- if m.tool_calls %}{% set call = m.tool_calls[0].function -%}
    <|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>
    {{- call.arguments | tojson }}<|call|>
  {%- elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}
    {{- '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}
  {%- elif m.role == 'tool' -%}
    <|start|>functions.{{ loop.previtem.tool_calls[0].function.name }} to=assistant<|channel|>commentary<|message|>
    {{- m.content }}<|end|>
  {%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
# Like SmolLM2's, it knows nothing of calls.
_PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Family:
    template: str
    special: str


FAMILIES = {
    "qwen2.5": Family(_CHATML.replace("THOUGHT", ""), "<|im_end|> <|im_start|>"),
    "qwen3": Family(_CHATML.replace("THOUGHT", _THOUGHT), "<|im_end|> <|im_start|>"),
    "llama3": Family(
        _LLAMA3, "<|eot_id|> <|eom_id|> <|begin_of_text|> <|start_header_id|> <|end_header_id|> <|python_tag|>"
    ),
    "gpt-oss": Family(_HARMONY, "<|return|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>"),
    "plain": Family(_PLAIN, "<|im_end|> <|im_start|>"),
}


def save_tokenizer(family, folder, words=()):
    """Bytes, with "the" as one token so that a text can be split in two ways. The first special token has id 0."""
    import tokenizers
    import transformers

    special = FAMILIES[family].special.split()
    symbols = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th", "the"]
    model = tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, merges=[("t", "h"), ("th", "e")])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    backend.add_tokens(list(words))
    saved = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[0], chat_template=FAMILIES[family].template
    )
    saved.save_pretrained(folder)
    return saved


def spelt_out(tokenizer, text):
    """As a model may sample it, and as no tokenizer would split it."""
    whole, letters = tokenizer.encode("the")[0], [tokenizer.encode(letter)[0] for letter in "the"]
    return [piece for token in tokenizer.encode(text) for piece in (letters if token == whole else [token])]


class Script:
    """In a router's place. `turns` are texts or tokens, or a function from a request's text to one."""

    def __init__(self, tokenizer, turns):
        self.tokenizer, self.turns, self.requests, self.completions = tokenizer, turns, [], []

    def conversation(self, group):
        return contextlib.nullcontext()

    async def generate(self, request, on_tokens=None):
        seen = self.tokenizer.decode(request.prompt, special=True)
        turn = self.turns(seen) if callable(self.turns) else self.turns[len(self.requests)]
        whole = spelt_out(self.tokenizer, turn) if isinstance(turn, str) else turn
        tokens = np.array(whole[: request.sampling.max_tokens], np.int32)
        log_probs = -np.random.default_rng(request.seed).random(len(tokens), np.float32)
        for count in range(1, len(tokens) if on_tokens else 0):
            on_tokens(tokens[:count].tolist())
            await asyncio.sleep(0)
        finish = "stop" if tokens[-1] in request.sampling.stop_tokens else "length"
        self.requests.append(request)
        self.completions.append(
            Completion(tokens, log_probs, np.full(len(tokens), len(self.requests), np.int32), finish)
        )
        return self.completions[-1]


class Theatre:
    """Real runners, tools and formats around a `Script`."""

    def __init__(self, family, folder, template_args=None, sandbox=None, images=None, **agent):
        """With no family, the folder has a tokenizer already."""
        if family:
            save_tokenizer(family, folder)
        self.tokenizer = Tokenizer(folder, template_args or {}, images=images)
        self.config = AgentConfig(**{"max_turns": 8} | agent)
        self.ends, sandbox = tuple(self.tokenizer.end_tokens(with_calls=True)), sandbox or SandboxConfig()
        tools = describe_tools(self.config, sandbox)
        self.spec = RunnerSpec(self.config, sandbox, self.tokenizer, tools, self.ends, 5000).checked()
        self.schemas, self.script = schemas_of(tools), Script(self.tokenizer, [])

    @contextlib.asynccontextmanager
    async def running(self):
        async with open_episodes(self.spec, self.script) as self.run:
            yield self

    def episode(self, question="What is the sum?", sample=0, max_tokens=4000, loop=None, truth="5", **extra_info):
        row = Row("", question, "sums", truth, extra_info, loop or self.config.default_loop)
        (prompt,) = self.tokenizer.prompts([row], self.schemas)
        return Episode(prompt, 0, sample, Sampling(1.0, max_tokens, self.ends), (0,))

    async def play(self, turns, **row):
        self.script.__init__(self.tokenizer, turns)
        return await self.run(self.episode(**row))

    def text(self, tokens):
        return self.tokenizer.decode(tokens, special=True)


def call(name, arguments):
    """In Hermes's format. Text stands as it is."""
    body = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {body}}}\n</tool_call>'


def outputs(trajectory, role="tool"):
    return [message["content"] for message in trajectory.messages if message["role"] == role]
