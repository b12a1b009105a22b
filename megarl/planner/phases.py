"""What a device holds in each phase of a step, in the order that the HybridEngine keeps."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from megarl.config.parallel import EngineParallel
from megarl.config.placement import learner_config, place
from megarl.config.schema import Recipe
from megarl.planner.hardware import GIB, Device
from megarl.planner.memory import Rank, State, Work, cache_per_token, engine_weights, rank_of
from megarl.planner.models import Models
from megarl.weights.layouts.cuts import round_up
from megarl.weights.sync.wiring import INBOXES

PARTS = ("weights", "gradients", "optimizer", "activations", "kv_cache", "buckets", "reserve")
_TRAINED = ("actor", "critic")
_PROCESS_BYTES = {"cuda": 3 * GIB, "cpu": GIB // 2}  # for libraries, communication buffers and fragmentation
_ENGINE_WORKSPACE = 3 * GIB  # an engine's activations and CUDA graphs, which lie outside its share
_CPU_REQUESTS = 64
_BYTES_PER_TOKEN = 25  # of a trajectory on the driver


@dataclass(frozen=True)
class Phase:
    """On the device of its pool that needs the most."""

    name: str
    pool: str
    parts: Counter[str]

    @property
    def total(self) -> int:
        return self.parts.total()


class Budget:
    def __init__(self, recipe: Recipe, models: Models, device: Device) -> None:
        self.recipe, self.models, self.device, self.placement = recipe, models, device, place(recipe)
        self.dtype, self.engine = recipe.model.dtype_on(device.kind), recipe.rollout.engine_on(device.kind)
        self.itemsize = 4 if self.dtype == "float32" else 2
        self.samples = recipe.run.prompts_per_step * recipe.rollout.samples_per_prompt
        self.longest = min(recipe.data.max_prompt_tokens + recipe.rollout.max_response_tokens, models["actor"].context)

    def copies(self, role: str) -> int:
        return len(self.placement.of(role)) // learner_config(self.recipe, role).parallel.copy_size

    def rank(self, role: str, stage: int) -> Rank:
        config = learner_config(self.recipe, role)
        return rank_of(self.models[role], config, len(self.placement.of(role)), stage, self.itemsize)

    def work(self, role: str) -> Work:
        """If every sample is as long as it may be."""
        config, updates = learner_config(self.recipe, role), self.recipe.run.updates_per_step
        rows = -(-self.samples // (updates if role in _TRAINED else 1) // self.copies(role)) * self.longest
        cap = config.max_tokens_per_microbatch
        micro_batches = -(-rows // max(cap // self.longest * self.longest, 1))
        micro_batches = round_up(micro_batches, config.parallel.pp if config.parallel.vpp > 1 else 1)
        return Work(min(cap, rows), self.longest, micro_batches, config.recompute, role in _TRAINED, self.device.kind)

    def engine_parts(self, role: str = "actor") -> Counter[str]:
        """While it is awake. On a GPU, a served engine's cache takes what the weights leave of its share."""
        judge = self.recipe.reward.judge if role == "judge" else None
        fraction = (judge or self.recipe.rollout).memory_fraction
        sizes = self.models[role], self.engine, EngineParallel(judge.tp) if judge else self.recipe.rollout.parallel
        weights, sequence = engine_weights(*sizes, self.itemsize), cache_per_token(*sizes, self.itemsize) * self.longest
        if self.engine != "transformers" and self.device.kind == "cuda":
            cache = max(int(fraction * self.device.memory) - weights, 0)
            return Counter(weights=weights, kv_cache=cache, activations=_ENGINE_WORKSPACE)
        return Counter(weights=weights, kv_cache=sequence * min(self.samples, _CPU_REQUESTS))

    def largest_fraction(self) -> float:
        """For `rollout.memory_fraction`, in hundredths, if the trainer leaves nothing on the device."""
        if self.engine == "transformers" or self.device.kind != "cuda":
            return self.recipe.rollout.memory_fraction
        beside = self._fixed("rollout" if self.placement.split else "actor").total() + _ENGINE_WORKSPACE
        return max(100 * (self.device.memory - beside) // self.device.memory, 0) / 100

    def sequences_in_cache(self) -> int:
        """Of the longest kind, in one replica."""
        parallel = self.recipe.rollout.parallel
        token = cache_per_token(self.models["actor"], self.engine, parallel, self.itemsize)
        return self.engine_parts()["kv_cache"] // (token * self.longest) * parallel.dp

    @functools.cached_property
    def phases(self) -> list[Phase]:
        worst: dict[tuple[str, str], Phase] = {}
        for pool in self.placement.pools:
            for stage in range(1 if pool == "rollout" else learner_config(self.recipe, pool).parallel.pp):
                for name, parts in self._phases(pool, stage):
                    phase = Phase(name, pool, parts)
                    worst[name, pool] = max(worst.get((name, pool), phase), phase, key=lambda own: own.total)
        return list(worst.values())

    def host_bytes(self) -> int:
        """On the node that needs the most: what is offloaded, the processes, and on the driver's, the batch."""
        most, processes = 0, _PROCESS_BYTES[self.device.kind] * (self.device.kind == "cuda") * 2
        for pool in self.placement.pools.keys() - {"rollout"}:
            for stage in range(learner_config(self.recipe, pool).parallel.pp):
                most = max(most, sum(self._on_host(role, stage) for role in self._roles(pool)))
        tokens = self.samples * self.longest * (1 + self.recipe.run.max_staleness)
        batch = tokens * _BYTES_PER_TOKEN + self.route_bytes() * self.recipe.cluster.devices_per_node
        return (most + processes) * self.recipe.cluster.devices_per_node + batch

    def route_bytes(self) -> int:
        """For each device: those that its engine made, and those that its learner fetched."""
        if not (self.recipe.algorithm.routing_replay and (experts := self.models["actor"].experts)):
            return 0
        per_token = len(self.models["actor"].expert_layers) * experts.chosen * (1 + (experts.count > 256))
        shares = 1 / len(self.placement.of("rollout")) + 1 / self.copies("actor") / self.recipe.actor.parallel.tp
        return int(self.samples * self.longest * per_token * shares)

    def _roles(self, pool: str) -> list[str]:
        return [role for role in self.models if self.placement.of(role) == self.placement.of(pool)]

    def _state(self, role: str, stage: int) -> State:
        return self.rank(role, stage).state(role in _TRAINED)

    def _offloaded(self, role: str) -> frozenset[str]:
        alone = role in self.placement.pools and (role != "actor" or self.placement.split)
        return learner_config(self.recipe, role).offloaded(self.device.kind, alone)

    def _on_host(self, role: str, stage: int) -> int:
        state, away = self._state(role, stage), self._offloaded(role)
        on_host = "optimizer" in away or learner_config(self.recipe, role).adam_on_host
        return state.weights * ("weights" in away) + state.optimizer * on_host

    def _fixed(self, pool: str) -> Counter[str]:
        """What a device holds in every phase."""
        generates, judges = self.placement.of("rollout") == self.placement.of(pool), "judge" in self._roles(pool)
        processes = 1 + (generates + judges) * (self.engine != "transformers")
        part = min(int(self.recipe.cluster.bucket_mib * 2**20) // INBOXES, self.engine_parts()["weights"])
        parts = (INBOXES * (generates + judges) + (pool == "actor") + judges) * (pool in ("actor", "rollout"))
        return Counter(reserve=processes * _PROCESS_BYTES[self.device.kind], buckets=parts * part)

    def _phases(self, pool: str, stage: int) -> Iterator[tuple[str, Counter[str]]]:
        roles = self._roles(pool)
        present = {role: Counter(self._state(role, stage)._asdict()) for role in roles}
        for role in (role for role in roles if learner_config(self.recipe, role).adam_on_host):
            del present[role]["optimizer"]
        parked = {
            role: Counter({k: v for k, v in present[role].items() if k not in self._offloaded(role)}) for role in roles
        }
        generates = self.placement.of("rollout") == self.placement.of(pool)
        engine = self.engine_parts() if generates else Counter()
        asleep, fixed = Counter(weights=engine["weights"]), self._fixed(pool)

        def holding(*active: str) -> Counter[str]:
            return sum((present[role] if role in active else parked[role] for role in roles), fixed)

        if generates:
            yield "generate", holding() + engine
        for role in sorted(roles, key=("reward", "judge", "reference", "critic", "actor").index):
            if role == "judge":
                yield role, holding(role) + asleep + self.engine_parts(role)
                continue
            busy = Counter(activations=self.rank(role, stage).activations(self.work(role)))
            # The actor has the devices throughout the reference's and the critic's turns.
            yield role, (holding(role) + asleep if role == "reward" else holding(role, "actor")) + busy
        if generates and pool == "actor":
            yield "sync", holding() + asleep + Counter(weights=present["actor"]["weights"] - parked["actor"]["weights"])

    def problems(self, host_memory: int | None = None) -> list[str]:
        """What does not fit. On a CPU, all of a node's devices and its host are one memory."""
        found, per_node, device = [], self.recipe.cluster.devices_per_node, self.device
        if device.kind == "cpu":
            peaks = {pool: max(own.total for own in self.phases if own.pool == pool) for pool in self.placement.pools}
            needed = Counter[int]()
            for pool, peak in peaks.items():
                needed.update({node: peak * count for node, count in Counter(self.placement.nodes(pool)).items()})
            if (most := max(needed.values()) + self.host_bytes()) > (memory := host_memory or device.memory):
                found.append(f"a node's {per_node} CPU device(s) need {gib(most)} together, and it has {gib(memory)}")
            return found
        if not self.sequences_in_cache():
            weights, fraction = self.engine_parts()["weights"], self.recipe.rollout.memory_fraction
            found.append(
                f"the engine's {gib(weights)} of weights leave no room for a sequence of {self.longest} tokens in "
                f"rollout.memory_fraction={fraction} of {gib(device.memory)}"
            )
        for phase in (phase for phase in self.phases if phase.total > device.memory):
            largest = " and ".join(f"{gib(size)} of {name}" for name, size in phase.parts.most_common(2))
            found.append(f"the {phase.name} phase needs {gib(phase.total)} of {gib(device.memory)}, with {largest}")
        if host_memory and self.host_bytes() > host_memory:
            found.append(f"a node needs {gib(self.host_bytes())} of host memory, and has {gib(host_memory)}")
        return found


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.1f} MiB"
