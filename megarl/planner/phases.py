"""What a device holds in each phase of a step, in the order that the HybridEngine keeps."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from megarl.config.parallel import EngineParallel
from megarl.config.placement import learner_config, place, place_actor
from megarl.config.roles import ACTOR, role_named
from megarl.config.schema import Recipe
from megarl.models.dtypes import ITEMSIZES
from megarl.planner import reserves
from megarl.planner.hardware import GIB, Device
from megarl.planner.memory import Rank, StateBytes, Work, cache_per_token, decoding_bytes, engine_weights, rank_of
from megarl.planner.models import Models
from megarl.planner.shortcuts import savings_of
from megarl.weights.layouts.cuts import round_up
from megarl.weights.sync.spec import INBOXES

PARTS = ("weights", "gradients", "optimizer", "activations", "kv_cache", "buckets")  # the run's own tensors
_HOST_BYTES_PER_GPU = 6 * GIB  # for the libraries of its processes
_RUNNING_REQUESTS = 64  # by default, in the transformers engine and on a CPU
_CACHE_GROWTH_TOKENS = 64  # the transformers engine lengthens its cache by so many at a time
_BYTES_PER_TOKEN = 25  # of a trajectory on the driver


@dataclass(frozen=True)
class Phase:
    """The memory of one phase of a step, on the device that needs the most in its pool."""

    name: str
    pool: str
    parts: Counter[str]  # bytes by the names in `PARTS` and `reserves.RESERVES`

    @property
    def tensors(self) -> int:
        """The bytes that counting the run's tensors on the device would find."""
        return sum(self.parts[name] for name in PARTS)

    @property
    def total(self) -> int:
        return self.parts.total()


class Budget:
    """The memory that a recipe needs on each device, phase by phase."""

    def __init__(self, recipe: Recipe, models: Models, device: Device, sft: bool = False) -> None:
        """With `sft` the run is `megarl sft`: the actor alone, on conversations as long as a micro-batch."""
        self.recipe, self.device, self.sft = recipe, device, sft
        self.models = {"actor": models["actor"]} if sft else models
        self.placement = place_actor(recipe) if sft else place(recipe)
        self.dtype, self.engine = recipe.model.dtype_on(device.kind), recipe.rollout.capabilities_on(device.kind)
        self.itemsize = ITEMSIZES[self.dtype]
        self.samples = recipe.run.prompts_per_step * (1 if sft else recipe.rollout.samples_per_prompt)
        self.updates = 1 if sft else recipe.run.updates_per_step  # that divide the samples
        generated = recipe.data.max_prompt_tokens + recipe.rollout.max_response_tokens
        self.longest = min(recipe.actor.max_tokens_per_microbatch if sft else generated, models["actor"].context)
        self._served_on_gpu = not sft and not self.engine.embedded and device.kind == "cuda"

    def copies(self, role: str) -> int:
        return len(self.placement.of(role)) // learner_config(self.recipe, role).parallel.copy_size

    def rank(self, role: str, stage: int) -> Rank:
        config = learner_config(self.recipe, role)
        return rank_of(self.models[role], config, len(self.placement.of(role)), stage, self.itemsize)

    def work(self, role: str) -> Work:
        """Return the role's micro-batches if every sample is as long as it may be."""
        config, trained = learner_config(self.recipe, role), role_named(role).trained
        savings = savings_of(self.recipe, role, self.models[role])
        rows = -(-self.samples // (self.updates if trained else 1) // self.copies(role)) * self.longest
        cap = config.max_tokens_per_microbatch if savings.packing else self.longest
        micro_batches = -(-rows // max(cap // self.longest * self.longest, 1))
        micro_batches = round_up(micro_batches, config.parallel.pp if config.parallel.vpp > 1 else 1)
        return Work(min(cap, rows), self.longest, micro_batches, config.recompute, trained, self.device.kind, savings)

    def engine_parts(self, role: str = "actor") -> Counter[str]:
        """Return an awake engine rank's bytes by part.

        On a GPU, SGLang's or vLLM's cache fills the rest of its share.
        """
        judge = self.recipe.reward.judge if role == "judge" else None
        fraction = (judge or self.recipe.rollout).memory_fraction
        model, parallel = self.models[role], self._engine_parallel(role)
        weights = engine_weights(model, self.engine, parallel, self.dtype)
        if not self._served_on_gpu:
            rows = self._decoded_together()
            prompts = -(-rows // self.recipe.rollout.samples_per_prompt) * self.recipe.data.max_prompt_tokens
            busy = decoding_bytes(model, rows, prompts, self.itemsize)
            return Counter(weights=weights, kv_cache=rows * self._cached_sample(role), activations=busy)
        share = int(fraction * self.device.memory)
        estimate_workspace = reserves.WORKSPACES[self.engine.name]
        workspace = estimate_workspace(self.device.memory, model, parallel, self.recipe.rollout.engine_args)
        if self.engine.workspace_in_fraction:
            share -= workspace
        return Counter(weights=weights, kv_cache=max(share - weights, 0), engine=workspace)

    def _decoded_together(self) -> int:
        """Return how many sequences one replica decodes at once, for an engine that sizes its cache by its batch."""
        rollout = self.recipe.rollout
        replicas = 1 if self.sft else max(len(self.placement.of("rollout")) // rollout.tp, 1)
        groups = -(-self.recipe.run.prompts_per_step // replicas)
        most = reserves.whole_number(rollout.engine_args, "max_running_requests") or _RUNNING_REQUESTS
        return min(groups * rollout.samples_per_prompt, most)

    def _cached_sample(self, role: str) -> int:
        """Return the bytes of KV cache and recurrent state for one of the longest samples."""
        tokens, response = self.longest, self.recipe.rollout.max_response_tokens
        if self.engine.embedded:
            tokens += round_up(response, _CACHE_GROWTH_TOKENS) - response
        model, parallel = self.models[role], self._engine_parallel(role)
        states = model.state_bytes(parallel.tp // parallel.dp, self.itemsize)
        return tokens * cache_per_token(model, self.engine, parallel, self.itemsize) + states

    def _engine_parallel(self, role: str) -> EngineParallel:
        judge = self.recipe.reward.judge
        return EngineParallel(judge.tp) if judge and role == "judge" else self.recipe.rollout.parallel

    def largest_fraction(self, beside_trainer: bool = False) -> float:
        """Return the largest `rollout.memory_fraction` that fits, rounded down to hundredths.

        With `beside_trainer`, what the trainer does not offload is counted too.
        """
        if not self._served_on_gpu:
            return self.recipe.rollout.memory_fraction
        engine = self.engine_parts()
        if beside_trainer:
            beside = next(phase.total for phase in self.phases if phase.name == "generate") - engine.total()
        else:
            beside = self._fixed("rollout" if self.placement.split else "actor").total()
        beside += 0 if self.engine.workspace_in_fraction else engine["engine"]
        return max(100 * (self.device.memory - beside) // self.device.memory, 0) / 100

    def sequences_in_cache(self) -> int:
        """Return how many of the longest sequences fit in one replica's KV cache."""
        if self.sft:
            return 0
        return self.engine_parts()["kv_cache"] // self._cached_sample("actor") * self.recipe.rollout.parallel.dp

    @functools.cached_property
    def phases(self) -> list[Phase]:
        worst: dict[tuple[str, str], Phase] = {}
        for pool in self.placement.pools:
            for stage in range(1 if pool == "rollout" else learner_config(self.recipe, pool).parallel.pp):
                for name, parts in self._phases(pool, stage):
                    phase = Phase(name, pool, parts)
                    worst[name, pool] = max(
                        worst.get((name, pool), phase), phase, key=lambda candidate: candidate.total
                    )
        return list(worst.values())

    def host_bytes(self) -> int:
        """Return the host memory of the node that needs the most: offloaded state, its processes, and the batch."""
        most, processes = 0, _HOST_BYTES_PER_GPU if self.device.kind == "cuda" else 0
        for pool in self.placement.pools.keys() - {"rollout"}:
            for stage in range(learner_config(self.recipe, pool).parallel.pp):
                most = max(most, sum(self._on_host(role, stage) for role in self._roles(pool)))
        steps = 1 if self.sft else self.recipe.prompts_under_way / self.recipe.run.prompts_per_step
        tokens = int(self.samples * self.longest * steps)
        batch = tokens * _BYTES_PER_TOKEN + self.route_bytes() * self.recipe.cluster.devices_per_node
        return (most + processes) * self.recipe.cluster.devices_per_node + batch

    def route_bytes(self) -> int:
        """Return the host bytes of replayed expert routes for each device: its engine's and its learner's."""
        if self.sft or not self.recipe.algorithm.routing_replay:
            return 0
        model = self.models["actor"]
        index_bytes = 2 if model.expert_count > 256 else 1
        per_token = index_bytes * model.sum_over_layers(lambda layer: layer.mlp.experts_per_token)
        shares = 1 / len(self.placement.of("rollout")) + 1 / self.copies("actor") / self.recipe.actor.parallel.tp
        return int(self.samples * self.longest * per_token * shares)

    def _roles(self, pool: str) -> list[str]:
        return [role for role in self.models if self.placement.of(role) == self.placement.of(pool)]

    def _state(self, role: str, stage: int) -> StateBytes:
        return self.rank(role, stage).state(role_named(role).trained)

    def _offloaded(self, role: str) -> frozenset[str]:
        alone = role in self.placement.pools and (role != "actor" or self.placement.split or self.sft)
        return learner_config(self.recipe, role).offloaded(self.device.kind, alone)

    def _on_host(self, role: str, stage: int) -> int:
        state, away = self._state(role, stage), self._offloaded(role)
        on_host = "optimizer" in away or learner_config(self.recipe, role).adam_on_host
        return (state.weights if "weights" in away else 0) + (state.optimizer if on_host else 0)

    def _fixed(self, pool: str) -> Counter[str]:
        """Return the bytes that a device of this pool holds in every phase."""
        generates, judges = self._generates(pool), "judge" in self._roles(pool)
        engines = int(generates) + int(judges)
        processes = 1 if self.engine.embedded else 1 + engines
        fixed = Counter(context=processes * reserves.CONTEXT_BYTES[self.device.kind])
        if self.device.kind == "cuda":
            fixed["communicators"] = self.communicators(pool) * reserves.COMMUNICATOR_BYTES
        if self._syncs(pool):
            part = min(int(self.recipe.cluster.bucket_mib * 2**20) // INBOXES, self.engine_parts()["weights"])
            outboxes = (pool == "actor") + judges if self.recipe.cluster.devices > 1 else 0
            fixed["buckets"] = (INBOXES * engines + outboxes) * part
        return fixed

    def communicators(self, pool: str) -> int:
        """Return how many NCCL communicators the processes on one of the pool's devices keep."""
        devices, groups = len(self.placement.of(pool)), set[str]()
        for role in self._roles(pool):
            config = learner_config(self.recipe, role)
            groups |= reserves.learner_groups(self.models[role], config, devices, role_named(role).trained)
            groups |= reserves.neighbour_links(config)
        served = ["actor"] if self._generates(pool) else []
        if self._syncs(pool) and self.placement.split:
            groups.add("sync between pools")
        elif self._syncs(pool) and devices > 1:
            groups.add("sync")
        if "judge" in self._roles(pool):
            served.append("judge")
            groups |= {"sync"} if devices > 1 else set()
        return len(groups) + reserves.ENGINE_COMMUNICATORS * sum(self._engine_parallel(role).tp > 1 for role in served)

    def _generates(self, pool: str) -> bool:
        return not self.sft and self.placement.of("rollout") == self.placement.of(pool)

    def _syncs(self, pool: str) -> bool:
        return not self.sft and pool in ("actor", "rollout")

    def _phases(self, pool: str, stage: int) -> Iterator[tuple[str, Counter[str]]]:
        roles = self._roles(pool)
        present = {role: Counter(self._state(role, stage)._asdict()) for role in roles}
        for role in roles:
            if learner_config(self.recipe, role).adam_on_host:
                del present[role]["optimizer"]
        idle = {
            role: Counter({k: v for k, v in present[role].items() if k not in self._offloaded(role)}) for role in roles
        }
        generates = self._generates(pool)
        engine = self.engine_parts() if generates else Counter()
        asleep, fixed = Counter(weights=engine["weights"]), self._fixed(pool)

        def holding(*active: str) -> Counter[str]:
            return sum((present[role] if role in active else idle[role] for role in roles), fixed)

        if generates:
            yield "generate", holding() + engine
        for role in sorted(roles, key=_turn):
            record = role_named(role)
            if record.served:
                yield role, holding(role) + asleep + self.engine_parts(role)
                continue
            busy = Counter(activations=self.rank(role, stage).activations(self.work(role)))
            busy["fragmentation"] = reserves.FRAGMENTATION_BYTES if self.device.kind == "cuda" else 0
            # The actor has the devices throughout the reference's and the critic's turns.
            yield role, (holding(role) + asleep if record.gives_rewards else holding(role, "actor")) + busy
        if generates and pool == "actor":
            yield "sync", holding() + asleep + Counter(weights=present["actor"]["weights"] - idle["actor"]["weights"])

    def problems(self, host_memory: int | None = None) -> list[str]:
        """Return a message for each thing that does not fit. On a CPU, a node's devices and host share one memory."""
        found, per_node, device = [], self.recipe.cluster.devices_per_node, self.device
        if device.kind == "cpu":
            peaks = {
                pool: max(phase.total for phase in self.phases if phase.pool == pool) for pool in self.placement.pools
            }
            needed = Counter[int]()
            for pool, peak in peaks.items():
                needed.update({node: peak * count for node, count in Counter(self.placement.nodes(pool)).items()})
            if (most := max(needed.values()) + self.host_bytes()) > (memory := host_memory or device.memory):
                found.append(f"a node's {per_node} CPU device(s) need {gib(most)} together, and it has {gib(memory)}")
            return found
        if not (self.sft or self.sequences_in_cache()):
            weights, fraction = self.engine_parts()["weights"], self.recipe.rollout.memory_fraction
            found.append(
                f"the engine's {gib(weights)} of weights leave no room for a sequence of {self.longest} tokens in "
                f"rollout.memory_fraction={fraction} of {gib(device.memory)}"
            )
        for phase in (phase for phase in self.phases if phase.total > device.memory):
            named = [("the engine's workspace" if n == "engine" else n, size) for n, size in phase.parts.most_common(2)]
            largest = " and ".join(f"{gib(size)} of {name}" for name, size in named)
            found.append(f"the {phase.name} phase needs {gib(phase.total)} of {gib(device.memory)}, with {largest}")
        if host_memory and self.host_bytes() > host_memory:
            found.append(f"a node needs {gib(self.host_bytes())} of host memory, and has {gib(host_memory)}")
        return found


def _turn(role: str) -> tuple[bool, ...]:
    """Sort roles by their turn in a step: those that give rewards, other frozen ones, the critic, and the actor."""
    record = role_named(role)
    return not record.gives_rewards, record.trained, record is ACTOR


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.1f} MiB"
