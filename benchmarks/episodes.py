"""Measure how much longer 2,048 concurrent tool episodes take than the engine alone needs for their requests.

python benchmarks/episodes.py [key=value ...]

A small model, fitted to one transcript, calls a plain function that sleeps for 1 s, and then answers. The episodes'
time includes scoring. To time the engine alone, the same requests are sent to it directly: first all of the first
turns, and then all of the second turns.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

_PROMPTS, _SAMPLES = 256, 8
_CALL = '<tool_call>{"name": "nap", "arguments": {}}</tool_call>'
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }} {{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}{{ 'assistant ' if add_generation_prompt }}"
)


def nap() -> str:
    """Sleep."""
    time.sleep(1)
    return "5"


def save_model(folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    symbols = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_tokens([_CALL, "user ", "assistant ", "tool "])
    tokenizer: Any = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=_TEMPLATE
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", vocab_size=len(tokenizer), eos_token_id=0, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    texts = [f"nap user {number:03}</s>assistant {_CALL}</s>tool 5</s>assistant 5</s>" for number in range(_PROMPTS)]
    tokens, optimizer = torch.tensor(tokenizer(texts)["input_ids"]), torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


async def measure(scratch: Path) -> tuple[float, float]:
    from megarl.cli.view import open_view
    from megarl.config.loading import load_recipe
    from megarl.rollout.requests import Request
    from megarl.trainer.loops.experience import open_experience
    from megarl.trainer.preflight.prepare import prepare

    rows = (json.dumps({"prompt": f"{number:03}", "answer": 5}) + "\n" for number in range(_PROMPTS))
    (scratch / "rows.jsonl").write_text("".join(rows))
    overrides = {
        "model.path": scratch / "model",
        "data": f"{{train: {scratch}/rows.jsonl, val: null}}",
        "rollout": f"{{engine: sglang, samples_per_prompt: {_SAMPLES}, max_response_tokens: 32, temperature: 0.1}}",
        "agent": f"{{tools: '{Path(__file__).absolute()}:nap', max_turns: 2}}",
        "run": f"{{steps: 2, prompts_per_step: {_PROMPTS}, dir: {scratch}/run}}",
    }
    recipe = load_recipe("quickstart", [*(f"{k}={v}" for k, v in overrides.items()), *sys.argv[1:]])
    with open_view() as view:
        job = prepare(recipe, view.notice)
        heading = f"{_PROMPTS * _SAMPLES} episodes on {job.engine.name}"
        async with open_experience(job, view, heading) as (_, session, experience):
            await session.update_weights()
            _, batch = [batch async for batch in experience.batches()]  # the first includes the scorers' start-up
            if any(
                (t.reward, t.episode_metrics["tool_calls"], t.episode_metrics["tool_errors"]) != (1, 1, 0)
                for t in batch.items
            ):
                sys.exit("not every episode called the tool and then answered")
            begun = time.perf_counter()
            for turn in range(2):
                starts = [np.flatnonzero(np.diff(t.sampled, prepend=False))[2 * turn] for t in batch.items]
                contexts = [
                    np.append(t.prompt.tokens, t.response[:at]) for t, at in zip(batch.items, starts, strict=True)
                ]
                requests = [Request(tokens, job.actor.sampling, i, i // _SAMPLES) for i, tokens in enumerate(contexts)]
                await asyncio.gather(*map(session.workers.router.generate, requests))
            return batch.metrics["timing_s/gen"], time.perf_counter() - begun


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        save_model(Path(scratch) / "model")
        episodes_s, engine_s = asyncio.run(measure(Path(scratch)))
    print(
        f"episodes {episodes_s:.1f} s, the engine alone {engine_s:.1f} s: {episodes_s - engine_s:.1f} s more, ", end=""
    )
    print(f"{episodes_s / engine_s:.2f} x")


if __name__ == "__main__":
    main()
