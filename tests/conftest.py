import asyncio
import functools
import gc
import importlib.util
import json
import os
import platform
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import commands

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# Worker processes import the probes by name, and run `startup/sitecustomize.py`.
_SUPPORT = Path(__file__).parent / "support"
os.environ["PYTHONPATH"] = os.pathsep.join([str(_SUPPORT), str(_SUPPORT / "startup"), os.environ.get("PYTHONPATH", "")])
if jobs := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):  # spinning threads would starve each other
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // jobs, 1)))
# `nohup make test &` ignores these two, and so would the commands that tests signal. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _collection_does_not_import_megatron():
    """Imported before its CPU adapter, Megatron would compile kernels in this process, as it does in no user's run."""
    assert "megatron.core" not in sys.modules, "a test file imports Megatron at its top; import it after a first run"


@pytest.fixture(autouse=True)
def _commands_do_not_outlive_their_test():
    """A test that fails would otherwise leave its run going, beside all later tests."""
    yield
    while commands.STARTED:
        commands.STARTED.pop().kill()


@pytest.fixture(autouse=True)
def _event_loop_policy_is_restored(policy=asyncio.get_event_loop_policy()):  # noqa: B008
    """Importing SGLang's engine installs uvloop's policy, under which a later test could not start a subprocess."""
    yield
    asyncio.set_event_loop_policy(policy)


@pytest.fixture(scope="module", autouse=True)
def _imports_are_not_searched_for_garbage():
    """Every run ends with a full collection, which would spend a second on the objects of torch and transformers."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        needed = item.get_closest_marker("gpu").kwargs.get("count", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} GPU(s)")
        if needed > 1 and importlib.util.find_spec("ray") is None:
            pytest.skip("several devices need Ray, which is not installed")
    for engine in filter(item.get_closest_marker, ("sglang", "vllm")):
        if item.get_closest_marker("gpu") and importlib.util.find_spec(engine) is None:
            pytest.skip(f"{engine} is not installed")
        if not item.get_closest_marker("gpu") and platform.machine() != "x86_64":
            pytest.skip(f"{engine} has been run on x86-64 CPUs only")


@pytest.fixture(scope="session")
async def ray_cluster():
    """Eight device processes on a real Ray. They keep their imports from test to test."""
    from megarl.cluster.launch import open_cluster
    from megarl.config.cluster import ClusterConfig

    async with open_cluster(ClusterConfig(devices_per_node=8, timeout_s=400), "cpu") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of one of the tiny models in `tiny`, `published` or `vision`, or of `deepseek-fp8`."""
    import published

    import tiny

    root = tmp_path_factory.mktemp("models")

    @functools.cache
    def folder(name):
        if name == "deepseek-fp8":
            tiny.save_as_deepseek_ships(folder("deepseek"), root / name)
        elif name.startswith("see-"):
            import vision

            vision.save(name, root / name)
        elif name in published.NAMES:
            published.save(name, root / name, folder)
        else:
            tiny.save_model(name, root / name)
        return root / name

    return folder


@pytest.fixture
def recipe(model_folder, tmp_path):
    from megarl.config.loading import load_recipe

    from rigs import write_jsonl

    shutil.copy(Path(__file__).parent / "support/user_rewards.py", tmp_path / "rewards.py")
    rows = [{"prompt": f"{i} + {i * i}", "data_source": "ab"[i % 2], "extra_info": {"row": i}} for i in range(7)]
    base = {
        "model": {"path": str(model_folder("qwen3"))},
        "data": {"train": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "max_prompt_tokens": 32},
        "rollout": {"engine": "transformers", "samples_per_prompt": 4, "max_response_tokens": 6},
        "actor": {"optimizer": {"lr": 1e-2}},
        "reward": {"function": "rewards.py:digits", "workers": 1},
        "cluster": {"device": "cpu"},
        "run": {"dir": str(tmp_path / "run"), "steps": 2, "prompts_per_step": 4},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(base))
    return lambda *overrides, command="train": load_recipe(str(tmp_path / "recipe.yaml"), overrides, command)


@pytest.fixture
def tiny_run(model_folder, tmp_path):
    (tmp_path / "length.py").write_text("def reward(solution_str, **_):\n    return sum(map(ord, solution_str)) % 7\n")
    return [
        *("train", "quickstart", f"model.path={model_folder('qwen2')}", "reward.function=length.py:reward"),
        *("run.dir=a run", "run.steps=3", "actor.optimizer.lr=1e-3", "rollout.temperature=0.7", "cluster.device=cpu"),
    ]


@pytest.fixture(scope="session")
def gsm8k():
    folder = os.environ.get("MEGARL_GSM8K_DIR")
    if not folder:
        pytest.skip("set MEGARL_GSM8K_DIR to a folder with train.parquet, test.parquet and original-test-200.jsonl")
    return Path(folder)


@pytest.fixture(scope="session")
def program():
    """Gives the path of a program that `.ci/run` installs."""

    def find(name):
        if shutil.which(name) is None:
            (pytest.fail if os.environ.get("MEGARL_NO_SKIP") else pytest.skip)(f"{name} is not installed")
        return shutil.which(name)

    return find


@pytest.fixture
def o200k():
    """Gives the file of OpenAI's o200k vocabulary, which its libraries would otherwise download."""
    if not os.environ.get("TIKTOKEN_ENCODINGS_BASE"):
        (pytest.fail if os.environ.get("MEGARL_NO_SKIP") else pytest.skip)(
            "set TIKTOKEN_ENCODINGS_BASE to a folder with o200k_base.tiktoken"
        )
    return Path(os.environ["TIKTOKEN_ENCODINGS_BASE"], "o200k_base.tiktoken")


@pytest.fixture
def figure(request):
    """Records a measured value, which is printed after the results."""
    return lambda name, value: request.node.user_properties.append(
        (name, value if isinstance(value, int) else f"{value:.1e}")
    )


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", []):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{name} {value}  {report.head_line}")


@pytest.fixture
def previewed(tmp_path):
    """`megarl preview --json` of some rows, with a real chat template. Text stands for a CSV file."""
    from megarl.config.loading import load_recipe
    from megarl.trainer.preview import preview

    import real_templates
    import tiny
    from rigs import write_jsonl

    def run(rows, *overrides, sft=False, answer=None, template="qwen3_instruct_2507", special=()):
        source = real_templates.source(template) if template in real_templates.NAMES else template
        real_templates.save_tokenizer(source, tmp_path / "model", special)
        config = tiny.SIZES | tiny.MODELS["qwen3"] | {"vocab_size": 512, "max_position_embeddings": 4096}
        (tmp_path / "model/config.json").write_text(json.dumps(config | {"architectures": ["Qwen3ForCausalLM"]}))
        if isinstance(rows, str):
            (file := tmp_path / "rows.csv").write_text(rows)
        else:
            file = write_jsonl(tmp_path / "rows.jsonl", rows)
        keys = {"model": {"path": tmp_path / "model"}, "data": {"train": file}, "run": {"dir": tmp_path, "steps": 1}}
        recipe = load_recipe(keys | ({} if sft else {"reward": {"workers": 1}}), overrides, "sft" if sft else "plan")
        return preview(recipe, sft, 100, answer, read_all=False)

    return run


@pytest.fixture
def own_temporary_folder(monkeypatch):
    """TMPDIR for the commands that a test starts. It is short, or Ray and SGLang would use /tmp for their sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield folder
