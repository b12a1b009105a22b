"""Images in episodes: from tools of each kind, and from the real `openai` and `anthropic` clients."""

import base64
import io
import sys

import anthropic
import openai
import pytest

from megarl.sample import Sample

import vision
from chats import Theatre, call, outputs

pytestmark = pytest.mark.slow

TOOLS = """
from PIL import Image
from megarl.agents import Reply
from megarl.verl import BaseTool, ToolResponse

def square(side: int):
    "Draw a square."
    return Image.new("RGB", (side, side), "red")

def long_report():
    "Write much."
    return ["a" * 300, Image.new("RGB", (70, 30)), "b" * 300]

def opener(path: str):
    "Name a file."
    return Reply("here", images=[path])

class Zoom(BaseTool):
    async def execute(self, instance, arguments, **_):
        return ToolResponse(text="zoomed", image=[Image.new("L", (50, 40))]), 0.0, {}

async def lend(chat):
    async with chat.endpoint() as address:
        await chat.prompt.extra_info["play"](address)
"""
SERVER = """
import io
from PIL import Image as Picture
from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("pictures")

@server.tool()
def screenshot() -> Image:
    Picture.new("RGB", (80, 20)).save(file := io.BytesIO(), "PNG")
    return Image(data=file.getvalue(), format="png")

server.run()
"""
ZOOM = {
    "type": "function",
    "function": {"name": "zoom", "description": "", "parameters": {"type": "object", "properties": {}}},
}


@pytest.fixture
def theatre(model_folder, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    images = vision.Seeing(model_folder("see-qwen3"), tmp_path / "store").images
    return lambda **agent: Theatre(None, images.folder, images=images, parser="hermes", **agent)


async def test_each_kind_of_tool_can_show_a_picture_and_none_can_name_a_file(theatre, tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    vision.picture(0).save(tmp_path / "secret.png")
    tools = [f"{tmp_path}/tools.py:{name}" for name in ("square", "long_report", "opener")]
    tools += [
        {"use": f"{tmp_path}/tools.py:Zoom", "tool_schema": ZOOM},
        {"mcp": [sys.executable, f"{tmp_path}/server.py"]},
    ]
    arguments = {"square": {"side": 33}, "long_report": {}, "zoom": {}, "screenshot": {}}
    arguments["opener"] = {"path": "secret.png"}
    turns = [*(call(name, given) + "</s>" for name, given in arguments.items()), "done</s>"]
    async with theatre(tools=tools, max_tool_output_chars=200).running() as stage:
        trajectory = await stage.play(list(map(stage.tokenizer.encode, turns)))
    assert trajectory.failure == "" and not (trajectory.response[trajectory.sampled] < 0).any()
    assert [(key.width, key.height) for key in trajectory.images] == [(33, 33), (70, 30), (50, 40), (80, 20)]
    assert "only a data file may name an image by its path" in outputs(trajectory)[-1]
    assert f"<|vision_start|>{trajectory.images[2].mark}<|vision_end|>zoomed" in stage.text(trajectory.response)


def encoded(seed):
    vision.picture(seed).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def openai_part(seed):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(seed)}"}}


def responses_part(seed):
    return {"type": "input_image", "image_url": f"data:image/png;base64,{encoded(seed)}", "detail": "auto"}


def anthropic_part(seed):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(seed)}}


async def played(stage, play):
    async def with_clients(address):
        url, key = address
        async with (
            openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0) as gpt,
            anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), api_key=key, max_retries=0) as claude,
        ):
            await play(
                {
                    openai_part: lambda messages: gpt.chat.completions.create(model="m", messages=messages),
                    responses_part: lambda messages: gpt.responses.create(model="m", input=messages),
                    anthropic_part: lambda messages: claude.messages.create(model="m", max_tokens=9, messages=messages),
                }
            )

    trajectory = await stage.play(lambda _: "red</s>", play=with_clients)
    assert trajectory.failure == ""
    return trajectory


@pytest.mark.parametrize("part", [openai_part, responses_part, anthropic_part])
async def test_a_clients_images_continue_one_history_and_another_image_begins_a_new_one(theatre, tmp_path, part):
    async def play(ask):
        for seeds in ([0], [0, 1], [2, 1]):
            turns = [[{"role": "user", "content": [part(s)]}, {"role": "assistant", "content": "red"}] for s in seeds]
            await ask[part]([message for turn in turns for message in turn][:-1])

    async with theatre(loop=f"{tmp_path}/tools.py:lend").running() as stage:
        trajectory = await played(stage, play)
    first, second, third, again = trajectory.images
    assert len({first, second, third}) == 3 and again == second
    assert [segment.trained_tokens for segment in Sample.of(trajectory).segments()] == [8, 4]


async def test_the_endpoint_opens_no_path_fetches_no_url_and_names_other_media(theatre, tmp_path):
    vision.picture(0).save(tmp_path / "secret.png")
    refused = {
        f"{tmp_path}/secret.png": "only a data file may name an image by its path",
        f"file://{tmp_path}/secret.png": "only a data file may name an image by its path",
        "https://example.invalid/a.png": "data.image_hosts",
        "data:image/png;base64,AAAA": "damaged",
        "data:video/mp4;base64,AAAA": "video is not supported",
    }

    async def play(ask):
        parts = [({"type": "image_url", "image_url": {"url": url}}, message) for url, message in refused.items()]
        for part, message in (*parts, ({"type": "input_audio"}, "audio is not supported")):
            with pytest.raises(openai.BadRequestError, match=message):
                await ask[openai_part]([{"role": "user", "content": [part]}])
        await ask[openai_part]([{"role": "user", "content": "none"}])

    async with theatre(loop=f"{tmp_path}/tools.py:lend").running() as stage:
        assert (await played(stage, play)).images == []
