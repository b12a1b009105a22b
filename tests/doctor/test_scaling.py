"""A recipe's layout and model, scaled down."""

import pytest

from megarl.config.loading import RECIPES, load_recipe
from megarl.config.placement import pool_sizes
from megarl.doctor.miniature import shrunk_config
from megarl.doctor.scaling import DeviceCounts, scaled_down
from megarl.doctor.trial import cuts_of
from megarl.models.families import read_architecture
from megarl.models.language_model import language_config
from megarl.planner.validation import check_models
from megarl.weights.files.json_files import read_json

LAYOUTS = {
    "llama3_70b": ["actor.parallel={tp: 8, pp: 4, vpp: 2, cp: 1}"],
    "deepseek_v3_671b": ["actor.parallel={tp: 2, pp: 16, cp: 1, ep: 32}", "rollout={tp: 32, ep: 32, dp: 4}"],
}
AT_HAND = [DeviceCounts(*sizes) for sizes in [(1, 1), (1, 2), (1, 3), (1, 6), (1, 8), (2, 8), (3, 8), (8, 4), (64, 8)]]


@pytest.mark.parametrize("name", sorted(file.stem for file in RECIPES.glob("*.yaml")))
def test_each_shipped_recipe_has_a_miniature_with_its_head_sizes_that_fits_any_devices(name):
    recipe = load_recipe(name)
    config = language_config(read_json(RECIPES / "models.json")[recipe.model.path])
    real = read_architecture(config)
    for at_hand in AT_HAND:
        scaled = scaled_down(recipe, at_hand, "train")
        miniature = read_architecture(shrunk_config(config, real, cuts_of(scaled)))
        check_models(scaled, {"actor": miniature})
        assert scaled.cluster.nodes <= at_hand.nodes and scaled.cluster.devices_per_node <= at_hand.per_node
        assert 2 * scaled.cluster.devices > min(recipe.cluster.devices, at_hand.nodes * at_hand.per_node) // 2
        small, large = miniature.layers[0].attention, real.layers[0].attention
        assert small.head_dim == large.head_dim
        assert small.products_per_pair() / small.heads == large.products_per_pair() / large.heads  # so do values
        assert small.key_width() / small.query_width == large.key_width() / large.query_width
        assert miniature.experts_per_token == real.experts_per_token
        assert miniature.parameter_count() < (100e6 if at_hand.nodes == 1 else 1e9)


@pytest.mark.parametrize(
    ("name", "at_hand", "actor", "engine"),
    [
        ("llama3_70b", (8, 8), {"tp": 8, "pp": 4, "vpp": 2}, (8, 1, 1)),
        ("llama3_70b", (1, 4), {"tp": 2, "pp": 2, "vpp": 2}, (4, 1, 1)),
        ("llama3_70b", (1, 1), {}, (1, 1, 1)),
        ("deepseek_v3_671b", (1, 8), {"tp": 2, "pp": 2, "ep": 4}, (8, 8, 4)),
        ("deepseek_v3_671b", (2, 8), {"tp": 2, "pp": 4, "ep": 4}, (16, 16, 4)),
    ],
)
def test_each_kind_of_parallelism_is_kept_while_the_devices_allow(name, at_hand, actor, engine):
    scaled = scaled_down(load_recipe(name, LAYOUTS[name]), DeviceCounts(*at_hand), "train")
    assert (scaled.cluster.nodes, scaled.cluster.devices_per_node) == at_hand
    assert (scaled.actor.parallel.model_dump(exclude_defaults=True), scaled.rollout.parallel[:3]) == (actor, engine)


@pytest.mark.parametrize(
    ("devices", "pools"),
    [
        (8, {"actor": 2, "critic": 2, "reference": 2, "rollout": 2}),
        (4, {"actor": 1, "critic": 1, "reference": 1, "rollout": 1}),
        (2, {"actor": 1, "rollout": 1}),
        (1, {"actor": 1}),
    ],
)
def test_roles_keep_devices_of_their_own_while_there_are_enough(devices, pools):
    keys = ["algorithm={name: ppo, kl_coef: 0.1}", "cluster={nodes: 4, devices_per_node: 8, placement: split}"]
    keys += [
        "actor.parallel.tp=4",
        "critic={devices: 8, parallel: {pp: 2}}",
        "reference.devices=4",
        "rollout.devices=4",
    ]
    assert pool_sizes(scaled_down(load_recipe("quickstart", keys), DeviceCounts(1, devices), "train")) == pools
