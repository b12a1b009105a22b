import contextlib
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from megarl.config.parallel import EngineParallel
from megarl.errors import InputError
from megarl.rollout.backends import ENGINES
from megarl.rollout.engine import Site
from megarl.rollout.sglang import settings
from megarl.rollout.sglang.settings import engine_arguments, select_device

import rigs

NGRAM = {"speculative_algorithm": "NGRAM"}


@pytest.fixture
def spec(model_folder):
    return rigs.engine_spec(rigs.learner_spec(model_folder("llama")))


@pytest.mark.parametrize(
    ("engine", "change", "message"),
    [
        ("transformers", {"args": {"page_size": 1}}, "page_size is unknown to the transformers engine"),
        ("transformers", {"args": {"max_running_requests": 0}}, "positive whole number"),
        pytest.param("sglang", {"args": {"quantization": "fp8"}}, "set rollout.quantization", marks=pytest.mark.sglang),
        pytest.param("sglang", {"args": {"tp_size": 2}}, "set rollout.tp", marks=pytest.mark.sglang),
        pytest.param("sglang", {"args": {"speculative_algorithm": "EAGLE"}}, "draft", marks=pytest.mark.sglang),
        pytest.param(
            "sglang", {"parallel": EngineParallel(4, 1, 2, dp_head=True)}, "multiple of 64", marks=pytest.mark.sglang
        ),
        pytest.param("sglang", {"device": "cuda"}, "needs model.dtype=bfloat16", marks=pytest.mark.sglang),
    ],
)
def test_settings_that_an_engine_would_ignore_or_be_broken_by_are_refused(spec, engine, change, message):
    with pytest.raises(InputError, match=message):
        ENGINES[engine].check(replace(spec, **change))


def test_sglang_gets_the_recipe_and_on_a_gpu_the_memory_saver(spec):
    arguments = engine_arguments(
        replace(spec, device="cuda", parallel=EngineParallel(4), memory_fraction=0.55, args={"sleep_on_idle": False}),
        Site(None, "file://", ""),
    )
    expected = {"tp_size": 4, "mem_fraction_static": 0.55, "enable_memory_saver": True, "sleep_on_idle": False}
    assert arguments.items() >= expected.items()
    assert "attention_backend" not in arguments


@pytest.mark.sglang
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"device": "cpu"}, "on a CPU, SGLang verifies drafts greedily"),
        ({"args": NGRAM | {"speculative_accept_threshold_acc": 0.5}}, "no longer follow the policy"),
    ],
)
def test_n_gram_speculation_is_allowed_on_a_gpu_unless_it_would_change_the_samples(
    spec, tmp_path, monkeypatch, change, reason
):
    monkeypatch.setattr(settings, "select_device", lambda _: select_device("cpu"))  # what this machine can import
    on_a_gpu = replace(spec, device="cuda", dtype="bfloat16", args=NGRAM)
    ENGINES["sglang"].check(on_a_gpu)
    arguments = engine_arguments(on_a_gpu, Site(tmp_path, "file://", ""))
    assert (arguments["speculative_algorithm"], arguments["max_running_requests"]) == ("NGRAM", 256)
    with pytest.raises(InputError, match=reason):
        ENGINES["sglang"].check(replace(on_a_gpu, **change))


@pytest.mark.parametrize(("capability", "backend"), [((8, 0), None), ((9, 0), "auto"), ((10, 0), "triton")])
def test_fp8_takes_kernels_that_leave_the_weights_as_they_arrive(spec, monkeypatch, capability, backend):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "an A100")
    with contextlib.nullcontext() if backend else pytest.raises(InputError, match="FP8 arithmetic, and not an A100"):
        arguments = engine_arguments(replace(spec, device="cuda", fp8=True), Site(None, "file://", ""))
        assert (arguments["quantization"], arguments["fp8_gemm_runner_backend"]) == ("fp8", backend)


def test_sglang_reads_a_config_with_the_language_model_alone_in_the_runs_type(model_folder, tmp_path):
    spec = rigs.engine_spec(rigs.learner_spec(model_folder("qwen3.5-vl"), dtype="bfloat16"))
    folder = Path(engine_arguments(spec, Site(tmp_path, "file://", ""))["model_path"])
    expected = {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "dtype": "bfloat16"}
    assert json.loads((folder / "config.json").read_text()).items() >= expected.items()


def test_on_a_gpu_the_engines_processes_find_what_pip_installed(tmp_path, monkeypatch):
    (tmp_path / "nvidia").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setattr(os, "environ", {"PATH": "/nowhere", "LD_LIBRARY_PATH": "/mine", "XDG_CACHE_HOME": "/cache"})
    for _ in range(2):
        select_device("cuda")
    libraries = os.environ["LD_LIBRARY_PATH"].split(":")
    assert libraries[0] == "/mine" and libraries.count(f"{tmp_path}/nvidia/cu13/lib") == 1
    assert shutil.which(os.path.basename(sys.executable), path=os.environ["PATH"]) == sys.executable


def test_a_stop_string_is_seen_as_soon_as_its_last_token_comes():
    from megarl.rollout.stop_strings import TokenWatcher

    text, watcher = (
        "so é END é".encode(),
        TokenWatcher(["é END"], lambda part: bytes(part.tolist()).decode(errors="replace")),
    )
    first = next(count for count in range(len(text)) if watcher.has_stopped(list(text[:count])))
    assert text[:first].decode() == "so é END"
