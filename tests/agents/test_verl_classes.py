from dataclasses import replace

import pytest

from megarl.agents.tools.toolbox import describe_tools
from megarl.config.agent import AgentConfig, SandboxConfig
from megarl.config.reward import RewardConfig
from megarl.config.verl.translation import translate
from megarl.errors import InputError
from megarl.rewards.pool import RewardPool

import verl_user
from chats import Theatre, call, outputs

END = "<|im_end|>"


@pytest.fixture
def agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verl_user.save(tmp_path)
    return translate(verl_user.MULTI_TURN).recipe["agent"]


async def test_verls_tool_interaction_and_reward_function_get_what_they_would_there(agent, tmp_path):
    turns = [call("price", {"item": "cake"}), call("price", {"item": "tea"}), "4", "5"]
    row = {
        "tools_kwargs": {"price": {"create_kwargs": {"tax": 1}}},
        "interaction_kwargs": {"name": "customer", "ground_truth": "5"},
    }
    async with Theatre("qwen2.5", tmp_path, **agent).running() as stage:
        _, episode = [await stage.play([turn + END for turn in turns], **row) for _ in range(2)]
    parameters = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
    assert stage.schemas == [
        {"type": "function", "function": {"name": "price", "description": "cost", "parameters": parameters}}
    ]
    # The counts show that every instance was released, also after an error.
    assert outputs(episode) == ["Error: KeyError: 'cake'", "5 EUR, 1 open"]
    assert outputs(episode, "user")[1:] == ["again 1"] * 2
    assert episode.finish == "stop" and episode.episode_metrics["price"] == 5

    pool = RewardPool(RewardConfig(function="reward.py:compute_score", episode_info=True, workers=1), SandboxConfig())
    async with pool.running():
        score = await pool.score(episode.prompt, "a", episode)
    assert (score.value, score.metrics) == (1, {"num_turns": 9, "turn_scores": 0.5, "tool_rewards": 0.25})


async def test_a_prefilled_first_turn_keeps_each_reward_with_its_turn(agent, tmp_path):
    row = {"interaction_kwargs": {"name": "customer", "ground_truth": "5"}}
    async with Theatre("qwen2.5", tmp_path, **agent).running() as stage:
        episode = await stage.play([call("price", {"item": "tea"}) + END, f"5{END}"], **row)
    # The transcript has no message for a prefill, which is the start of the first turn's.
    prompt = replace(
        episode.prompt, messages=[*episode.prompt.messages, {"role": "assistant", "content": "<tool_call>"}]
    )
    pool = RewardPool(RewardConfig(function="reward.py:compute_score", episode_info=True, workers=1), SandboxConfig())
    async with pool.running():
        score = await pool.score(prompt, "a", episode.with_fields(prompt=prompt))
    assert (score.metrics["tool_rewards"], score.metrics["turn_scores"]) == (0.25, 1)


def test_a_tool_that_cannot_be_found_or_built_is_named(agent, tmp_path):
    with pytest.raises(InputError, match=r"PriceTool cannot be built: .*needs a `tool_schema`"):
        describe_tools(AgentConfig(tools=[agent["tools"][0]["use"]]), SandboxConfig())
    (tmp_path / "shop/classes.py").unlink()
    with pytest.raises(InputError, match=r"no module for shop\.classes\.PriceTool"):
        translate(verl_user.MULTI_TURN)
