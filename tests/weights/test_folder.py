import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megarl.config.parallel import ParallelConfig
from megarl.errors import InputError
from megarl.models.architecture import EMBEDDING, HEAD
from megarl.models.layout import slices
from megarl.weights.files import loading, reading
from megarl.weights.files.folder import find_architecture, open_folder
from megarl.weights.layouts.cuts import whole_layout
from megarl.weights.layouts.megatron import Coordinates, megatron_layout

import tiny


def rewritten(source, folder, change):
    """A copy of a model in one file, with `change` applied to its tensors."""
    tensors = {name: t for file in source.glob("*.safetensors") for name, t in load_file(file).items()}
    change(tensors)
    shutil.copy(source / "config.json", folder)
    save_file(tensors, folder / "model.safetensors")
    return tensors


def load(folder, layout=None):
    model = open_folder(str(folder), find_architecture(str(folder)))
    layout = layout or whole_layout(model.architecture)
    parameters = {name: torch.zeros(shape) for name, shape in layout.shapes.items()}
    loading.loader(model)(layout, parameters)
    return parameters


def test_a_rank_reads_its_own_slices_and_no_more(model_folder, monkeypatch):
    read, real_open = [], reading.safe_open

    class Counting:
        """Passes everything to safetensors, and offers no way to read a whole tensor."""

        def __init__(self, inner):
            self.inner = inner

        def __enter__(self):
            return Counting(self.inner.__enter__())

        def __exit__(self, *error):
            self.inner.__exit__(*error)

        def get_slice(self, name):
            return Counting(self.inner.get_slice(name))

        def get_shape(self):
            return self.inner.get_shape()

        def __getitem__(self, index):
            read.append(self.inner[index])
            return read[-1]

    monkeypatch.setattr(reading, "safe_open", lambda *args, **kwargs: Counting(real_open(*args, **kwargs)))
    folder = model_folder("qwen2")
    parameters = load(
        folder, megatron_layout(find_architecture(str(folder)), ParallelConfig(tp=2, pp=2), Coordinates(pp=1))
    )
    assert sum(part.numel() for part in read) == sum(p.numel() for p in parameters.values())
    assert sum(part.nbytes for part in read) < 0.26 * sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    "change",
    [lambda t: t.update({HEAD: t[EMBEDDING].clone()}), lambda t: t.update({HEAD: t.pop(EMBEDDING)})],
    ids=["both", "head only"],
)
def test_a_tied_pair_may_be_stored_under_either_name(model_folder, tmp_path, change):
    stored = rewritten(model_folder("qwen3"), tmp_path, change)
    assert torch.equal(load(tmp_path)[EMBEDDING], stored[HEAD])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), r"model.norm.weight as \(3,\)"),
        (lambda t: t.update({"score.weight": torch.ones(3)}), "score.weight, for which"),
        (lambda t: t.update({HEAD: t[EMBEDDING] + 1}), "stores different values"),
    ],
)
def test_files_that_contradict_the_config_are_refused(model_folder, tmp_path, change, message):
    rewritten(model_folder("qwen3"), tmp_path, change)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_damaged_shard_is_named(model_folder, tmp_path, damage):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10]) if damage == "cut" else shard.unlink()
    with pytest.raises(InputError, match=shard.name):
        load(folder)


def test_a_folder_that_is_no_model_is_refused(model_folder, tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        load(tmp_path / "absent")
    with pytest.raises(InputError, match=r"has no config\.json"):
        load(tmp_path)
    shutil.copy(model_folder("llama") / "config.json", tmp_path)
    with pytest.raises(InputError, match="reads no other weights"):
        load(tmp_path)


def test_stop_tokens_come_from_both_settings_files(model_folder, tmp_path):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert open_folder(str(folder), find_architecture(str(folder))).stop_tokens() == {2, 7, 9}
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": "</s>"}))
    with pytest.raises(InputError, match=r"generation_config\.json gives eos_token_id"):
        open_folder(str(folder), find_architecture(str(folder))).stop_tokens()


def test_block_fp8_is_dequantised_wherever_a_ranks_share_cuts_the_blocks(model_folder, tmp_path):
    meant = tiny.save_as_deepseek_ships(model_folder("deepseek"), folder := tmp_path / "model")
    model = find_architecture(str(folder))
    for layout in (whole_layout(model), megatron_layout(model, ParallelConfig(tp=2, ep=2), Coordinates(tp=1, ep=1))):
        found = load(folder, layout)
        for piece in layout.pieces:
            loaded = found[piece.parameter][slices(piece.locate(piece.box))]
            assert torch.equal(loaded, meant[piece.tensor][slices(piece.box)]), piece.tensor

    (tmp_path / "broken").mkdir()
    rewritten(folder, tmp_path / "broken", lambda t: t.pop("model.layers.0.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(InputError, match=r"lacks the tensor model\.layers\.0\.mlp\.up_proj\.weight_scale_inv"):
        load(tmp_path / "broken")
