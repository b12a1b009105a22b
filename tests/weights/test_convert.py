"""Conversion in this process. tests/learners/test_state_files.py holds the format against Megatron itself."""

import errno
import json
import math
import os
import pickle
import shutil

import numpy as np
import published
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from megarl.errors import DamagedError, InputError, RunError
from megarl.models.layout import flat_boxes, slices
from megarl.weights.files import convert
from megarl.weights.files.convert import to_hugging_face, to_megatron

import reference
import tiny
from rigs import Meter, open_model, stored_tensors


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(convert, "CHUNK_BYTES", 5000)


@pytest.fixture
def converted(model_folder, tmp_path):
    to_megatron(open_model(model_folder("qwen2")), tmp_path / "megatron", Meter())
    return tmp_path / "megatron"


def retyped(source, folder, kind):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    tensors = {name: t for file in source.glob("*.safetensors") for name, t in load_file(file).items()}
    tensors["model.norm.weight"][:3] = torch.tensor([math.nan, -0.0, math.inf])
    save_file({name: tensor.to(kind(name)) for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def round_trip(source, tmp_path, **options):
    meters = Meter(), Meter()
    to_megatron(open_model(source), tmp_path / "megatron", meters[0], verify=True)
    to_hugging_face(open_model(tmp_path / "megatron"), tmp_path / "hf", meters[1], verify=True, **options)
    original = stored_tensors(source)
    assert stored_tensors(tmp_path / "hf") == original
    size = sum(len(tensor["data"]) for tensor in original.values())
    assert [(sum(done), total) for meter in meters for done, total in meter.values()] == [(size, size)] * 4
    for file in source.iterdir():
        if not file.name.startswith("model"):
            assert (tmp_path / "hf" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_round_trip_keeps_every_name_type_and_bit(model_folder, tmp_path, name):
    round_trip(model_folder(name), tmp_path, file_bytes=100_000)
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) > 3
    ours, theirs = reference.load(tmp_path / "hf"), reference.load(model_folder(name))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [*sorted(published.MULTIMODAL.keys() - published.GENERIC), "glm-moe-mtp"])
def test_a_published_layout_comes_back_whole_and_bit_for_bit(model_folder, tmp_path, name):
    to_megatron(source := open_model(model_folder(name)), tmp_path / "megatron", Meter(), verify=True)
    to_hugging_face(open_model(tmp_path / "megatron"), tmp_path / "hf", Meter(), verify=True, file_bytes=100_000)
    assert source.carried and stored_tensors(tmp_path / "hf") == stored_tensors(source.path)
    for file in source.path.glob("*config.json"):
        assert (tmp_path / "hf" / file.name).read_bytes() == file.read_bytes()
    reports = [reference.load(folder, output_loading_info=True)[1] for folder in (source.path, tmp_path / "hf")]
    assert reports[1] == reports[0] and not reports[1]["missing_keys"]


def there_and_back(source, tmp_path):
    to_megatron(open_model(source), tmp_path / "megatron", Meter(), verify=True)
    to_hugging_face(open_model(tmp_path / "megatron"), tmp_path / "hf", Meter(), verify=True)
    return reference.load(tmp_path / "hf", output_loading_info=True)


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "kimi-k2"])
def test_what_transformers_needs_a_dequantiser_or_other_code_for_comes_back_plain(model_folder, tmp_path, name):
    model, report = there_and_back(model_folder(name), tmp_path)
    torch.testing.assert_close(model.state_dict(), reference.load(model_folder(name)).state_dict(), rtol=0, atol=0)
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert not any(report.values()) and not config.keys() & {"quantization_config", "auto_map"}
    assert config["model_type"] in ("gpt_oss", "deepseek_v3")


def test_fp8_is_converted_to_bf16_with_its_prediction_layer(model_folder, tmp_path):
    meant = tiny.save_as_deepseek_ships(model_folder("deepseek"), tmp_path / "source")
    model, _ = there_and_back(tmp_path / "source", tmp_path)
    expected = {name: t.bfloat16().float() if "_proj" in name else t for name, t in meant.items()}
    torch.testing.assert_close(reference.weights(model), expected, rtol=0, atol=0)
    before, after = stored_tensors(tmp_path / "source"), stored_tensors(tmp_path / "hf")
    assert after.keys() == {name for name in before if not name.endswith("_scale_inv")} > meant.keys()


def test_verifying_notices_a_changed_tensor_of_the_vision_tower(model_folder, tmp_path):
    to_megatron(source := open_model(model_folder("gemma3-vl")), tmp_path, Meter())
    (file,) = tmp_path.glob("carried-*")
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(RunError, match=r"verification failed: vision_tower\."):
        convert.compare(source, open_model(tmp_path), Meter())
    file.unlink()
    with pytest.raises(InputError, match=file.name):
        open_model(tmp_path)


def test_a_classifier_converts_too(tmp_path):
    round_trip(tiny.save_model("qwen3", tmp_path / "source", classifier=True), tmp_path)


@pytest.mark.parametrize("matrices", [torch.bfloat16, torch.float16])
def test_mixed_types_and_odd_values_are_kept(model_folder, tmp_path, matrices):
    source = retyped(model_folder("qwen2"), tmp_path / "source", lambda n: torch.float32 if "norm" in n else matrices)
    round_trip(source, tmp_path)


@pytest.mark.parametrize(
    ("kind", "message"), [(torch.float16, "keeps them in one tensor"), (torch.int8, "as I8, which its config")]
)
def test_types_that_cannot_be_kept_are_refused(model_folder, tmp_path, kind, message):
    source = retyped(model_folder("qwen2"), tmp_path / "source", lambda n: kind if "1.mlp.up" in n else torch.float32)
    with pytest.raises(InputError, match=message):
        to_megatron(open_model(source), tmp_path / "out", Meter())
    assert not (tmp_path / "out").exists()


def test_verifying_notices_one_wrong_bit_and_leaves_no_output(converted, tmp_path, monkeypatch):
    write = convert.SafetensorsFiles.write

    def faulty(self, place, first_row, rows):
        if place.stored == "model.layers.2.self_attn.v_proj.bias":
            rows.view(torch.int32)[0] ^= 1
        write(self, place, first_row, rows)

    monkeypatch.setattr(convert.SafetensorsFiles, "write", faulty)
    with pytest.raises(RunError, match=r"verification failed: model\.layers\.2\.self_attn\.v_proj\.bias"):
        to_hugging_face(open_model(converted), tmp_path / "hf", Meter(), verify=True)
    assert not (tmp_path / "hf").exists()


@pytest.mark.parametrize("name", ["__0_1.distcp", ".metadata"])
@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, file.stat().st_size - 9)])
def test_a_missing_or_short_file_is_named(converted, name, harm):
    harm(converted / name)
    with pytest.raises(InputError, match=name):
        open_model(converted)


def test_no_flipped_bit_changes_a_weight_unnoticed(converted, model_folder, tmp_path):
    file, noticed = converted / "__0_0.distcp", 0
    whole = file.read_bytes()
    for position in np.random.default_rng(0).integers(13_000, size=25):
        file.write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        try:
            to_hugging_face(open_model(converted), tmp_path / str(position), Meter())
        except DamagedError as error:
            noticed += "__0_0.distcp is damaged" in str(error)
        else:  # it was in an archive's padding
            assert stored_tensors(tmp_path / str(position)) == stored_tensors(model_folder("qwen2"))
    assert noticed > 15


def test_an_index_cannot_run_code(converted, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (converted / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(DamagedError, match="cannot read"):
        open_model(converted)
    assert not (tmp_path / "made").exists()


def test_a_config_that_does_not_match_the_weights_is_refused(converted):
    config = json.loads((converted / "config.json").read_text())
    (converted / "config.json").write_text(json.dumps(config | {"intermediate_size": 70}))
    with pytest.raises(
        InputError, match=r"linear_fc1\.weight as \(4, 144, 48\), and its config\.json implies \(4, 140"
    ):
        open_model(converted)


def test_only_a_new_or_empty_folder_is_written_and_a_full_disk_leaves_it_so(converted, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (output := tmp_path / "output").mkdir()
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(os, "fsync", full)
        to_hugging_face(open_model(converted), output, Meter())
    assert list(output.iterdir()) == []
    to_hugging_face(open_model(converted), output, Meter())
    with pytest.raises(InputError, match="not an empty folder"):
        to_hugging_face(open_model(converted), output, Meter())


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_a_flat_range_is_exactly_its_boxes(shape, data):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, numbers.size)] * 2)))
    found = [n for box in flat_boxes(tuple(shape), start, stop) for n in numbers[slices(box)].ravel()]
    assert found == list(range(start, stop))
