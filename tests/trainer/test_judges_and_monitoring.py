"""Whole runs with a judge, watched by a real Prometheus."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.parse
import urllib.request

import pytest
import torch
import transformers
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from megarl.errors import InputError

import reference
from promises import promised
from rigs import Notices, column, read_jsonl, train

pytestmark = pytest.mark.slow

PARSE = "def parse(reply):\n    return sum(map(ord, reply)) / 1000\n"


@pytest.fixture
def prometheus(program, tmp_path):
    """Gives a function that returns the series of a query, once there are enough."""
    job = {
        "job_name": "megarl",
        "file_sd_configs": [{"files": [f"{tmp_path}/targets/*.json"], "refresh_interval": "1s"}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    (tmp_path / "targets").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(text, enough=1):
        deadline, found = time.monotonic() + 60, []
        while len(found) < enough and time.monotonic() < deadline:
            time.sleep(0.2)
            url = f"http://{address}/api/v1/query?query={urllib.parse.quote(text)}"
            with contextlib.suppress(OSError), urllib.request.urlopen(url) as reply:
                found = json.load(reply)["data"]["result"]
        return {
            (series["metric"]["role"], series["metric"].get("replica")): float(series["value"][1]) for series in found
        }

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    with subprocess.Popen([program("prometheus"), *flags, "--log.level=error"], cwd=tmp_path) as server:
        yield query
        server.kill()


@pytest.fixture
def cluster(request, devices):
    """Not in the test's body, whose running event loop could not start Ray's async fixture."""
    if devices > 1:
        request.getfixturevalue("on_the_shared_ray")


@pytest.mark.parametrize(
    ("engine", "devices", "judge_tp"),
    [
        ("transformers", 2, 1),
        pytest.param("sglang", 2, 2, marks=[pytest.mark.sglang, pytest.mark.full]),
        pytest.param("sglang", 1, 1, marks=[pytest.mark.sglang, pytest.mark.full]),
    ],
)
async def test_a_served_judge_scores_as_its_model_would_and_prometheus_sees_it_asleep(
    recipe, tmp_path, model_folder, prometheus, cluster, engine, devices, judge_tp
):
    class Watcher(Notices):
        def step(self, step, total, metrics):
            if step == total:  # the driver's event loop stands still meanwhile
                seen["reward"] = prometheus("megarl_critic_score_mean and megarl_step == 2")
                seen["version"] = prometheus("megarl_engine_weight_version == 2", devices)
                seen["awake"] = prometheus("megarl_engine_awake", devices + devices // judge_tp)
                seen["tokens"] = prometheus('megarl_engine_generated_tokens_total{role="engine"}', devices)
                seen["missing"] = [name for name in promised("prometheus") if not prometheus(name)]
                if engine == "sglang":
                    seen["sglang"] = prometheus("sglang:max_total_num_tokens", devices)

    (tmp_path / "parse.py").write_text(PARSE)
    judge = {"model": str(model_folder("qwen2")), "prompt": "{question}?{answer}", "max_tokens": 4, "weight": 2}
    judge |= {"parse": f"{tmp_path}/parse.py:parse", "tp": judge_tp}
    overrides = f"reward.judge={json.dumps(judge)}", f"rollout.engine={engine}", f"cluster.devices_per_node={devices}"
    watched, seen = f"run={{prometheus: true, prometheus_targets: {tmp_path}/targets/run.json}}", {}
    await train(recipe(*overrides, watched, "actor.offload=true"), Watcher())

    model, tokenizer = reference.load(judge["model"]), transformers.AutoTokenizer.from_pretrained(judge["model"])
    for row in (row for step in (1, 2) for row in read_jsonl(tmp_path / f"run/samples/train_{step}.jsonl")):
        question = row["prompt"].removeprefix("<s>u:").removesuffix("\na:")
        tokens = tokenizer.encode(f"<s>u:{question}?{row['response']}\na:", add_special_tokens=False)
        reply = model.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=4)[0, len(tokens) :].tolist()
        verdict = (
            sum(map(ord, tokenizer.decode([t for t in reply if t < len(tokenizer)], skip_special_tokens=True))) / 1000
        )
        assert row["reward"] == pytest.approx(sum(c.isdigit() for c in row["response"]) / 6 + 2 * verdict)
    assert max(column(tmp_path / "run", "training/rollout_log_probs_diff_max")) < 1e-4

    engines = [("engine", str(replica)) for replica in range(devices)]
    assert seen["reward"] == {("driver", None): column(tmp_path / "run", "critic/score/mean")[-1]}
    assert seen["awake"] == dict.fromkeys(engines, 1) | {("judge", str(i)): 0 for i in range(devices // judge_tp)}
    assert sum(seen["tokens"].values()) == 16 * sum(column(tmp_path / "run", "response_length/mean"))
    assert sorted(seen["version"]) == sorted(seen.get("sglang", engines)) == engines
    assert seen["missing"] == [] and json.loads((tmp_path / "targets/run.json").read_text()) == []


async def test_a_remote_judge_is_tried_first_and_then_adds_to_the_reward(recipe, tmp_path):
    async def complete(request):
        if (await request.json())["model"] != "known":
            return web.json_response({"error": {"message": "no such model"}}, status=404)
        return web.json_response({"choices": [{"message": {"content": "Score: 4"}}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with Server(app, host="127.0.0.1") as server:
        judge = f"reward.judge={{url: '{server.make_url('/v1')}', model: known, weight: 0.5}}"
        with pytest.raises(InputError, match=r"trial answer.*no such model"):
            await train(recipe(judge, "reward.judge.model=other"))
        await train(recipe(judge))
    totals, rules = (column(tmp_path / "run", name) for name in ("critic/score/mean", "reward/rule/mean"))
    assert totals == pytest.approx([rule + 0.2 for rule in rules]) and len(totals) == 2
    assert column(tmp_path / "run", "reward/judge/mean") == pytest.approx([0.4, 0.4])


async def test_a_users_file_is_not_replaced_by_the_targets(recipe, tmp_path):
    (mine := tmp_path / "mine.json").write_text('[{"targets": ["db:9100"]}]')
    with pytest.raises(InputError, match="holds something else"):
        await train(recipe("run.prometheus=true", f"run.prometheus_targets={mine}"))
    assert "db:9100" in mine.read_text()
