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
from megarl.planner.memory import Rank, StateBytes, Workload, cache_per_token, decoding_bytes, engine_weights, rank_of
from megarl.planner.models import Models
from megarl.planner.shortcuts import savings_of
from megarl.weights.layouts.cuts import round_up
from megarl.weights.sync.spec import INBOXES

PARTS = ("weights", "gradients", "optimizer", "activations", "kv_cache", "buckets")  # the run's own tensors
_HOST_BYTES_PER_GPU = 6 * GIB  # for the libraries of its processes
_RUNNING_REQUESTS = 64  # by default, in the transformers engine and on a CPU
_CACHE_GROWTH_TOKENS = 64  # the transformers engine lengthens its cache by so many at a time
_BYTES_PER_TOKEN = 25  # of a trajectory on the driver
_LARGEST_AUTO_FRACTION, _AUTO_MARGIN = 0.85, 0.02  # of a GPU. The margin is for what the reserves may have missed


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
        """With `sft` the run has no engine, as in SFT and DPO, and its samples are as long as a micro-batch."""
        self.recipe, self.device, self.sft = recipe, device, sft
        self.models = {role: models[role] for role in models if not sft or role == "actor" or recipe.dpo}
        self.placement = place_actor(recipe) if sft else place(recipe)
        self.dtype, self.engine = recipe.model.dtype_on(device.kind), recipe.rollout.capabilities_on(device.kind)
        self.itemsize = ITEMSIZES[self.dtype]
        self.samples = recipe.run.prompts_per_step * (1 if sft else recipe.rollout.samples_per_prompt)
        self.updates = 1 if sft else recipe.run.updates_per_step  # that divide the samples
        generated = recipe.data.max_prompt_tokens + recipe.rollout.max_response_tokens
        self.longest = min(recipe.actor.token_cap() if sft else generated, models["actor"].context)
        self.longest_generated = self.longest + max(
            recipe.rollout.val_response_tokens - recipe.rollout.max_response_tokens, 0
        )
        self.bucket_bytes = int(recipe.cluster.bucket_mib_on(device.kind) * 2**20)
        self.takes_a_share = not sft and not self.engine.embedded and device.kind == "cuda"  # of a GPU

    def copies(self, role: str) -> int:
        return len(self.placement.of(role)) // learner_config(self.recipe, role).parallel.copy_size

    def rank(self, role: str, stage: int) -> Rank:
        config = learner_config(self.recipe, role)
        return rank_of(self.models[role], config, len(self.placement.of(role)), stage, self.itemsize)

    def work(self, role: str) -> Workload:
        """Return the role's micro-batches if every sample is as long as it may be."""
        config, trained = learner_config(self.recipe, role), role_named(role).trained
        savings = savings_of(self.recipe, role, self.models[role])
        rows = -(-self.samples // (self.updates if trained else 1) // self.copies(role)) * self.longest
        cap = config.token_cap(self.longest) if savings.packing else self.longest
        micro_batches = -(-rows // max(cap // self.longest * self.longest, 1))
        micro_batches = round_up(micro_batches, config.parallel.pp if config.parallel.vpp > 1 else 1)
        tokens = min(cap, rows)
        return Workload(tokens, self.longest, micro_batches, config.recompute, trained, self.device.kind, savings)

    def engine_parts(self, role: str = "actor") -> Counter[str]:
        """Return an awake engine rank's bytes by part.

        On a GPU, SGLang's or vLLM's cache fills the rest of its share.
        """
        judge = self.recipe.reward.judge if role == "judge" else None
        model, weights = self.models[role], self._engine_weights(role)
        if not self.takes_a_share:
            rows = self._decoded_together()
            prompts = -(-rows // self.recipe.rollout.samples_per_prompt) * self.recipe.data.max_prompt_tokens
            busy = decoding_bytes(model, rows, prompts, self.itemsize)
            return Counter(weights=weights, kv_cache=rows * self._cached_sample(role), activations=busy)
        share = int((judge.memory_fraction if judge else self.memory_fraction) * self.device.memory)
        workspace = self._workspace(role)
        if self.engine.workspace_in_fraction:
            share -= workspace
        return Counter(weights=weights, kv_cache=max(share - weights, 0), engine=workspace)

    def _engine_weights(self, role: str) -> int:
        fp8 = role == "actor" and self.recipe.rollout.quantization == "fp8"
        return engine_weights(self.models[role], self.engine, self._engine_parallel(role), self.dtype, fp8)

    def _workspace(self, role: str) -> int:
        estimate, args = reserves.WORKSPACES[self.engine.name], self.recipe.rollout.engine_args
        return estimate(self.device.memory, self.models[role], self._engine_parallel(role), args)

    def _decoded_together(self) -> int:
        """Return how many sequences one replica decodes at once, for an engine that sizes its cache by its batch."""
        rollout = self.recipe.rollout
        replicas = 1 if self.sft else max(len(self.placement.of("rollout")) // rollout.tp, 1)
        groups = -(-self.recipe.run.prompts_per_step // replicas)
        most = reserves.whole_number(rollout.engine_args, "max_running_requests") or _RUNNING_REQUESTS
        return min(groups * rollout.samples_per_prompt, most)

    def _cached_sample(self, role: str, further_tokens: int = 0) -> int:
        """Return the bytes of KV cache and recurrent state for one of the longest samples."""
        tokens, response = self.longest + further_tokens, self.recipe.rollout.max_response_tokens
        if self.engine.embedded:
            tokens += round_up(response, _CACHE_GROWTH_TOKENS) - response
        model, parallel = self.models[role], self._engine_parallel(role)
        states = model.state_bytes(parallel.tp // parallel.dp, self.itemsize)
        return tokens * cache_per_token(model, self.engine, parallel, self.itemsize) + states

    def _engine_parallel(self, role: str) -> EngineParallel:
        judge = self.recipe.reward.judge
        return EngineParallel(judge.tp) if judge and role == "judge" else self.recipe.rollout.parallel

    @functools.cached_property
    def memory_fraction(self) -> float:
        """The share of a GPU that the engine takes: `rollout.memory_fraction`, with `auto` resolved."""
        if self.recipe.rollout.memory_fraction != "auto":
            return self.recipe.rollout.memory_fraction
        return round(
            max(min(self.largest_fraction(beside_trainer=True) - _AUTO_MARGIN, _LARGEST_AUTO_FRACTION), 0.01), 2
        )

    def largest_fraction(self, beside_trainer: bool = False) -> float:
        """Return the largest `rollout.memory_fraction` that fits, rounded down to hundredths.

        With `beside_trainer`, what the trainer does not offload is counted too.
        """
        if not self.takes_a_share:
            return 1.0
        beside = self._fixed("rollout" if self.placement.split else "actor").total()
        if beside_trainer and not self.placement.split:
            stages, roles = range(self.recipe.actor.parallel.pp), self._roles("actor")
            beside += max(sum(self._idle(role, stage).total() for role in roles) for stage in stages)
        beside += 0 if self.engine.workspace_in_fraction else self._workspace("actor")
        return max(100 * (self.device.memory - beside) // self.device.memory, 0) / 100

    def sequences_in_cache(self) -> int:
        """Return how many of the longest sequences fit in one replica's KV cache."""
        if self.sft:
            return 0
        rollout, cache = self.recipe.rollout, self.engine_parts()["kv_cache"]
        if self.takes_a_share and cache < self._cached_sample("actor", self.longest_generated - self.longest):
            return 0  # not even one of validation's fits
        return cache // self._cached_sample("actor") * rollout.parallel.dp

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
        batch += self._teacher_host_bytes()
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

    def _teacher_widths(self) -> list[int]:
        """Return the bytes of each teacher's hidden state, if the actor computes the teachers' logits from them."""
        teachers = [model for role, model in self.models.items() if role_named(role).section == "teacher"]
        return [model.hidden * self.itemsize for model in teachers if self.recipe.algorithm.distills_whole_vocabulary]

    def _teacher_host_bytes(self) -> int:
        """Return a node's share of a step's hidden states of teachers, and its ranks' copies of the teachers' heads."""
        if not (widths := self._teacher_widths()):
            return 0
        states = self.samples * self.recipe.rollout.max_response_tokens * max(widths)
        heads = sum(widths) * self.models["actor"].vocab // self.recipe.actor.parallel.tp
        return states // len(set(self.placement.nodes("teacher"))) + heads * self.recipe.cluster.devices_per_node

    def _roles(self, pool: str) -> list[str]:
        return [role for role in self.models if self.placement.of(role) == self.placement.of(pool)]

    def _state(self, role: str, stage: int) -> StateBytes:
        return self.rank(role, stage).state(role_named(role).trained)

    def _offloaded(self, role: str) -> frozenset[str]:
        pool = role_named(role).section
        if role == "actor":
            alone = self.placement.split or (self.sft and len(self._roles(pool)) == 1)
        else:
            alone = pool in self.placement.pools and len(self._roles(pool)) == 1
        return learner_config(self.recipe, role).offloaded(self.device.kind, alone)

    def _present(self, role: str, stage: int) -> Counter[str]:
        """Return the bytes that a model has on a device during its turn, without activations."""
        on_host = {"optimizer"} if learner_config(self.recipe, role).adam_on_host else set()
        return Counter({part: size for part, size in self._state(role, stage)._asdict().items() if part not in on_host})

    def _idle(self, role: str, stage: int) -> Counter[str]:
        """Return the bytes that a model keeps on a device between its turns."""
        away = self._offloaded(role)
        if away.issuperset(StateBytes._fields):  # which spares the search some time
            return Counter()
        return Counter({part: size for part, size in self._present(role, stage).items() if part not in away})

    def offloaded_bytes(self, role: str) -> int:
        """Return the bytes that a rank of the middle stage moves to the host after its turn."""
        stage = learner_config(self.recipe, role).parallel.pp // 2
        moved = self._present(role, stage) - self._idle(role, stage)
        return moved["weights"] + moved["optimizer"]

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
            if any(learner_config(self.recipe, role).deep_ep for role in self._roles(pool)):
                fixed["communicators"] += reserves.DEEP_EP_BYTES
        if self._syncs(pool):
            part = min(self.bucket_bytes // INBOXES, self._engine_weights("judge" if pool == "judge" else "actor"))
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
        if self._syncs(pool) and self.placement.split and pool != "judge":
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
        return not self.sft and pool in ("actor", "rollout", "judge")

    def _phases(self, pool: str, stage: int) -> Iterator[tuple[str, Counter[str]]]:
        roles = self._roles(pool)
        present = {role: self._present(role, stage) for role in roles}
        idle = {role: self._idle(role, stage) for role in roles}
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
            if role == "actor" and stage == (parallel := self.recipe.actor.parallel).pp - 1:
                rows = self.models[role].vocab // parallel.tp + self.work(role).tokens // parallel.cp
                busy["activations"] += rows * max(self._teacher_widths(), default=0)  # a teacher's head and states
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
            weights, fraction = self.engine_parts()["weights"], self.memory_fraction
            is_auto = self.recipe.rollout.memory_fraction == "auto"
            share = f"the {fraction:.0%} that is free for it" if is_auto else f"rollout.memory_fraction={fraction}"
            found.append(
                f"the engine's {gib(weights)} of weights leave no room for a sequence of "
                f"{self.longest_generated} tokens in {share} of {gib(device.memory)}"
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
