import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.cluster.devices import rank_order
from megarl.config.loading import build_recipe, load_recipe
from megarl.config.parallel import EngineParallel, ParallelConfig
from megarl.config.placement import parallel_of, place
from megarl.errors import InputError
from megarl.weights.layouts.engines import sglang_layout
from megarl.weights.layouts.megatron import megatron_layouts
from megarl.weights.sync.spec import place_replicas

import tiny

LARGE = "cluster={nodes: 64, devices_per_node: 8}"


def recipe(*overrides):
    return load_recipe("quickstart", overrides)


def test_64_nodes_of_8_by_hand():
    placement = place(
        recipe(
            LARGE,
            "cluster.placement=split",
            "algorithm={name: ppo, kl_coef: 0.1}",
            "actor.parallel={tp: 8, pp: 4}",
            "rollout={tp: 16, devices: 256}",
            "critic={devices: 52, parallel: {tp: 4, pp: 1}}",
            "reference={devices: 10, parallel: {tp: 2, pp: 1}}",
            "reward={model: x, devices: 2, parallel: {tp: 1, pp: 2}}",
        )
    )
    assert placement.pools == {
        "rollout": range(256),
        "actor": range(256, 448),
        "critic": range(448, 500),
        "reference": range(500, 510),
        "reward": range(510, 512),
    }
    assert placement.nodes("reference") == [62] * 4 + [63] * 6


def test_sizes_that_a_model_does_not_give_are_the_actors():
    overrides = (
        "algorithm={name: ppo, kl_coef: 1}",
        "critic={devices: 8, parallel: {pp: 2}}",
        "reward={model: x, devices: 8}",
    )
    built = recipe(LARGE, "actor.parallel.tp=4", "reference={devices: 8, parallel: {pp: 2}}", *overrides)
    sizes = [parallel_of(built, role) for role in ("critic", "reference", "reward")]
    assert [(size.tp, size.pp) for size in sizes] == [(4, 2), (4, 2), (4, 1)]


def test_by_default_all_share_and_split_gives_the_engines_half():
    assert place(recipe(LARGE)).of("rollout") == place(recipe(LARGE)).of("critic") == range(512)
    assert place(recipe(LARGE, "cluster.placement=split")).pools == {"actor": range(256), "rollout": range(256, 512)}


@given(st.tuples(*[st.tuples(st.sampled_from([1, 2, 4, 8, 16]), st.integers(1, 9))] * 3))
def test_pools_fill_the_cluster_and_no_tensor_group_takes_more_nodes_than_it_must(sizes):
    (rollout, critic, reference) = ({"devices": tp * count, "parallel": {"tp": tp}} for tp, count in sizes)
    left = 512 - sum(tp * count for tp, count in sizes)
    built = build_recipe(
        {
            "model": {"path": "x"},
            "data": {"train": "x"},
            "algorithm": {"name": "ppo", "kl_coef": 0.1},
            "cluster": {"nodes": 64, "devices_per_node": 8, "placement": "split"},
            "actor": {"parallel": {"tp": min(left & -left, 8)}},
            "rollout": {"devices": rollout["devices"], **rollout["parallel"]},
            "critic": critic,
            "reference": reference,
        }
    )
    placement = place(built)
    assert sorted(device for pool in placement.pools.values() for device in pool) == list(range(512))
    for role in placement.pools:
        nodes, tp = placement.nodes(role), parallel_of(built, role).tp
        assert {len(set(nodes[first : first + tp])) for first in range(0, len(nodes), tp)} == {max(tp // 8, 1)}


@pytest.mark.parametrize("tp", [4, 16])
def test_replicas_on_64_nodes_take_whole_runs_of_ranks_on_each_node(tp):
    model = tiny.architecture(4, 256, 32, 8, 8, 512, 1024)
    ranks = [sglang_layout(model, EngineParallel(tp), rank) for rank in range(tp)]
    sources = megatron_layouts(model, 512, ParallelConfig(tp=8, pp=4))
    replicas = place_replicas(sources, ranks, model.types("bfloat16"), [device // 8 for device in range(512)])
    assert sorted(device for replica in replicas for device in replica) == list(range(512))
    for replica in replicas:
        assert [device // 8 - replica[0] // 8 for device in replica] == [rank // 8 for rank in range(tp)]


def test_ranks_follow_the_nodes_addresses_and_gpus_as_numbers():
    expected = [(f"10.0.0.{node + 1}", 63 - node, str(gpu + 6)) for node in range(64) for gpu in range(8)]
    shuffled = random.Random(0).sample(expected, len(expected))
    assert [shuffled[index] for index in rank_order(shuffled)] == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("cluster.placement=split", "rollout.devices=1 would leave the actor none of the 1 device"),
        ("rollout.devices=1", "no effect unless cluster.placement=split"),
        (
            "cluster={placement: split, devices_per_node: 8};rollout={devices: 3, tp: 2}",
            "the 3 device.* of rollout.devices",
        ),
        ("cluster={placement: split, devices_per_node: 6};actor.parallel.tp=2", "the 3 device.* left to the actor"),
        ("cluster={nodes: 2, devices_per_node: 6};actor.parallel.tp=4", "devices 4 to 7 in one group"),
        ("cluster.devices_per_node=2;algorithm.kl_coef=1;reference.parallel.tp=2", "set reference.devices"),
        ("cluster.devices_per_node=2;reference.devices=1", "no effect at algorithm.kl_coef=0"),
        ("cluster.devices_per_node=2;reward.devices=1", "no effect without model"),
        ("run.max_staleness=1", "needs cluster.placement=split"),
        ("rollout.extra_prompts=1;run.max_staleness=0", "raise run.max_staleness to 1"),
        ("rollout.extra_prompts=1;algorithm.correction=none", "extra_prompts=1 needs algorithm.correction"),
        ("rollout.extra_prompts=1;run.fixed_order=true", "remove run.fixed_order"),
        (f"{LARGE};cluster.placement=split;run.max_staleness=1;algorithm.correction=none", "truncate or mask"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        recipe(*overrides.split(";"))


@pytest.mark.parametrize(
    ("layers", "keys", "expected"),
    [
        (6, {"pp": 4}, [1, 2, 2, 1]),
        (61, {"pp": 8}, [7, 8, 8, 8, 8, 8, 7, 7]),
        (7, {"pp": 2, "vpp": 2}, [2, 2, 2, 1]),
        (30, {"pp": 3, "last_layers": 3}, [13, 14, 3]),
        (5, {"pp": 2, "first_layers": 1, "last_layers": 4}, [1, 4]),
    ],
)
def test_layers_are_spread_with_the_fewest_beside_the_head_and_the_embedding(layers, keys, expected):
    assert ParallelConfig(**keys).chunks(layers) == expected
