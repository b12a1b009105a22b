"""Each conversation format through a real engine and a real trainer."""

import numpy as np
import pytest

from megarl.rollout.transformers.engine import TransformersEngine
from megarl.trainer.logs.rollouts import load_rollouts

import chats
import tiny
from rigs import column, train

pytestmark = pytest.mark.slow

# A random model makes no calls, so a user answers it. tests/agents has the tools' outputs.
LOOP = """
async def three_turns(chat):
    await chat.generate()
    chat.add("user", "Sure?")
    await chat.generate()
    chat.add("user", "Then say it.")
    await chat.generate()
"""


@pytest.mark.parametrize("family", ["qwen2.5", "qwen3", "llama3", "gpt-oss"])
async def test_the_trainer_scores_the_very_tokens_that_the_engine_sampled(recipe, tmp_path, monkeypatch, family):
    async def recording(self, request):
        answer = await generate(self, request)
        turns.append((*request.prompt, None, *answer.tokens))
        return answer

    generate, turns = TransformersEngine.generate, []
    monkeypatch.setattr(TransformersEngine, "generate", recording)
    model = tiny.save_model("qwen3", tmp_path / "model", vocab_size=270, eos_token_id=0, max_position_embeddings=1024)
    chats.save_tokenizer(family, model)
    (tmp_path / "loop.py").write_text(LOOP)
    agent = f"agent={{loop: '{tmp_path}/loop.py:three_turns', tools: calculator, max_turns: 3, max_turn_tokens: 8}}"
    limits = "data.max_prompt_tokens=200", "rollout.max_response_tokens=200", "run={steps: 1, save_rollouts: true}"
    await train(recipe(f"model.path={model}", agent, *limits, "algorithm.entropy_coef=0.001"))

    trained = []  # each run of sampled tokens, after all that comes before it
    for t in load_rollouts(tmp_path / "run/rollouts/step_1.parquet"):
        edges = np.flatnonzero(np.diff(t.sampled, prepend=False, append=False)).reshape(3, 2)
        trained += [(*t.prompt.tokens, *t.response[:start], None, *t.response[start:stop]) for start, stop in edges]
    assert set(trained) == set(turns) and len(trained) == len(turns) == 48
    assert column(tmp_path / "run", "actor/trained_tokens") == [sum(len(turn) - turn.index(None) - 1 for turn in turns)]
    assert max(column(tmp_path / "run", "training/rollout_log_probs_diff_max")) < 1e-4
