"""One FSDP2 rank: its shards of a transformers model, and the passes over them."""

import functools
import operator
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from megarl.data.packing import Pack, context_share
from megarl.learners.attention import PackedInputs
from megarl.learners.fsdp.network import Network, Shortcuts, layers_of
from megarl.learners.fsdp.shared_images import SharedImages
from megarl.learners.fsdp.shortcuts import find_shortcuts
from megarl.learners.fsdp.unused import reduce_unused_parameters
from megarl.learners.fsdp.vision import SplicingNetwork, WholeNetwork
from megarl.learners.head import LOG_PROBS, Readout
from megarl.learners.learner import Learner, LearnerSpec, PackLoss
from megarl.learners.lora import Adapter, Holders, LowRank
from megarl.learners.optimizer import LocalAdam, ParameterShards
from megarl.learners.world import World
from megarl.models.layout import check_shapes
from megarl.operators.delta_net_layers import take_sequences_from
from megarl.weights.hf_model import give_memory, skeleton
from megarl.weights.hf_tower import WholeModel
from megarl.weights.layouts.trainers import fsdp_layout, fsdp_shards
from megarl.weights.sync.buckets import as_matrix


class FSDPLearner(Learner):
    """One FSDP2 rank.

    Trained shards are in fp32, and are their own master copy. They are gathered in the run's type.
    """

    def __init__(self, spec: LearnerSpec, world: World) -> None:
        super().__init__(spec, world.device)
        model, shards = spec.architecture, fsdp_shards(spec.config, world.size)
        self._shortcuts = Shortcuts() if model.layers_are_exact else find_shortcuts(spec.model.path)
        self._shortcuts = replace(self._shortcuts, packing=False) if model.runs_whole else self._shortcuts
        self._network: Any = _network(spec, self._shortcuts, self.device)
        self._model, self._replicas = self._network.model, world.size // shards
        # A trained tower is sharded with the outermost unit, since the ranks run it for different numbers of images.
        frozen_tower = self._model._modules.pop("vision") if model.tower and not model.tower.trained else None
        self._shard(self._replicas, shards)
        self._sharded: dict[str, Any] = dict(self._model.named_parameters())
        if frozen_tower is not None:
            give_memory(frozen_tower, lambda like: torch.zeros(like.shape, dtype=like.dtype, device=self.device))
            self._model.vision = frozen_tower.to(self.device).requires_grad_(False)
        self.outputs([[]])  # FSDP may move its shards in its first pass

        layout, constants = fsdp_layout(model, world.rank % shards, shards), model.constants()
        live = {name: tensor.to_local() for name, tensor in self._sharded.items()}
        live |= {name: operator.attrgetter(name)(self._model).detach() for name in constants}
        parameters = {name: as_matrix(tensor) for name, tensor in live.items()}
        check_shapes(layout.shapes, {name: tensor.shape for name, tensor in parameters.items()}, "transformers")
        copies = set(parameters) if world.rank >= shards else constants if world.rank else set()
        self.parameter_shards = ParameterShards(layout, parameters, copies, constants)
        self._load(self.parameter_shards)
        if spec.config.lora:
            self._adapt()
        elif not spec.frozen:
            self.optimizer = LocalAdam(
                self.parameter_shards, self._gradient, spec.config, lambda _: world.size // shards, self.device
            )

    def packs_sequences(self) -> bool:
        return self._shortcuts.packing

    def has_plain_head(self) -> bool:
        return self._shortcuts.chunked_head

    def _shard(self, replicas: int, shards: int) -> None:
        """Give the model memory and shard it, a layer at a time, so that no more than one layer is ever whole."""
        spec, dtype = self.spec, getattr(torch, self.spec.dtype)
        sizes = {"replicate": replicas, "shard": shards} if replicas > 1 else {"shard": shards}
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        kept = torch.float32 if spec.trains_weights else dtype
        uses = Counter(weight for _, weight in self._network.named_parameters(remove_duplicate=False))
        layers = [
            layer
            for layer in layers_of(self._model.base_model)
            if all(uses[weight] == 1 for weight in layer.parameters())
        ]
        self._network.requires_grad_(spec.trains_weights)
        for layer in layers if spec.config.recompute == "full" else ():
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
        for unit in (*layers, self._network):
            give_memory(unit, lambda like: torch.zeros(like.shape, dtype=kept, device=self.device))
            sharded = fully_shard(unit, mesh=mesh, mp_policy=policy)
            sharded.set_gradient_divide_factor(1.0)  # losses arrive weighted
            sharded.set_force_sum_reduction_for_comms(True)
            reduce_unused_parameters(sharded)

    def _adapt(self) -> None:
        spec, whole = self.spec, fsdp_layout(self.spec.architecture, 0, 1)
        assert dist.group.WORLD is not None
        holders = Holders(dist.group.WORLD, dist.group.WORLD)
        self.adapter = Adapter(spec.architecture, whole, whole, spec.config, spec.seed, self.device, holders)
        self.optimizer = self.adapter.optimizer
        for name, term in self.adapter.terms.items():
            self._model.get_submodule(name.removesuffix(".weight")).register_forward_hook(functools.partial(_add, term))

    def _gradient(self, name: str) -> Tensor | None:
        grad = self._sharded[name].grad
        return None if grad is None else as_matrix(grad.to_local())

    def _zero_grad(self) -> None:
        super()._zero_grad()
        for parameter in self._sharded.values():
            parameter.grad = None

    def _defers_reduction(self) -> bool:
        return self._replicas > 1  # among the shards of one replica, every backward pass reduces

    def _head_rows(self) -> range:
        return range(self.spec.architecture.vocab)  # a pass gathers all of them

    def _run(
        self, packs: list[Pack], loss: PackLoss, backward: bool, reduce: bool = False, readout: Readout = LOG_PROBS
    ) -> None:
        self._network.expect(packs)
        for index, packed in enumerate(packs):
            is_last = reduce and index == len(packs) - 1
            self._network.set_requires_all_reduce(is_last or self._replicas == 1)  # replicas add up once, at the end
            value = loss(packed, self._network(PackedInputs.of(context_share(packed, 0, 1), self.device), readout))
            if backward:
                value.backward()
        for unit in self._network.modules():
            if isinstance(unit, FSDPModule):
                unit.reshard()  # without a backward pass, the outermost stays whole


def _network(spec: LearnerSpec, shortcuts: Shortcuts, device: torch.device) -> Network:
    """Build the model without memory. In a run with images it has its tower as `vision`."""
    model, folder, dtype = spec.architecture, spec.model.path, getattr(torch, spec.dtype)
    options = shortcuts, spec.sampling.temperature, model.hidden if model.scalar_head else None
    if model.runs_whole:
        assert spec.images is not None and model.tower is not None
        whole = WholeNetwork(WholeModel.of(folder, model, dtype), *options)
        name = None if model.tower.trained else (spec.model.tower_source, spec.images)
        whole.images, whole.shared = spec.images, SharedImages(whole.model.vision, name, device)
        return whole
    language_model = skeleton(folder, dtype, config_changes=dict(model.config_changes))
    if model.layers_are_exact:
        language_model.get_input_embeddings().padding_idx = None  # as under Megatron, that row is trained too
        take_sequences_from("sequences", language_model)
    if model.tower is None:
        return Network(language_model, *options)
    network = SplicingNetwork(language_model, *options)
    language_model.vision = WholeModel.of(folder, model, dtype).vision
    network.encoder = spec.image_encoder(language_model.vision)
    return network


def _add(term: LowRank, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + term.up(term.down(inputs[0].to(output.dtype))) if term.enabled else output
