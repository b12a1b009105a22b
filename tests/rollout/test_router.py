import asyncio
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from megarl.cluster.launch import open_cluster
from megarl.cluster.mailbox import Mailbox
from megarl.cluster.workers import WorkerGroup
from megarl.config.cluster import ClusterConfig
from megarl.errors import WorkerLostError
from megarl.rollout.engine import Engine
from megarl.rollout.requests import Answer, PartialCompletion, Request
from megarl.rollout.router import EnginesLostError, Roster, Router
from megarl.trajectory import Sampling


class Replica:
    """Replies with its number, once the request's seed, an event, is set. A prompt lists the replicas that it kills."""

    submit, abort, collect, _put = Engine.submit, Engine.abort, Engine.collect, Engine._put

    def __init__(self, number):
        self.number, self.running, self.most = number, 0, 0
        self._mailboxes = defaultdict(lambda: Mailbox(self.generate))

    async def generate(self, request):
        if self.number in (request.prompt or ()):
            raise WorkerLostError("it died")
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            await request.seed.wait()
        finally:
            self.running -= 1
        return Answer(replace(request, sampling=Sampling(1.0, 1, ())), [self.number], [0.0], [0], finish="stop")

    def counts(self):
        return self.running, self.most


async def answerer(router, request):
    """The number of the replica that answers."""
    return (await router.generate(request)).tokens[0]


async def test_a_new_group_goes_to_the_least_loaded_and_a_conversation_stays_where_it_is():
    at_once, later = asyncio.Event(), asyncio.Event()
    at_once.set()

    def ask(group, count=1, reply=at_once):
        return asyncio.gather(*(answerer(router, Request(None, None, reply, group)) for _ in range(count)))

    async with open_cluster(ClusterConfig(), "cpu") as cluster:
        replicas = await WorkerGroup.create("replica", cluster.processes * 2, Replica, [(0,), (1,)])
        router = Router(Roster(dict(enumerate(replicas.workers))), None)
        assert await asyncio.gather(ask(0, 4), ask(1, 2), ask(2, 1), ask(3, 2)) == [[0] * 4, [1] * 2, [1], [1] * 2]
        with router.conversation(7):
            assert await ask(7) == [0]
            slow = ask(8, 5, later)
            assert await ask(9) == [1]  # replica 0 is busy now
            assert await ask(7) == [0]
        assert await ask(7) == [1]
        later.set()
        assert await slow == [0] * 5


@pytest.fixture
async def replicas():
    async with open_cluster(ClusterConfig(), "cpu") as cluster:
        group = await WorkerGroup.create("replica", cluster.processes * 6, Replica, [(i,) for i in range(6)])
        yield dict(enumerate(group.workers))


def answered_at_once(group, kills=()):
    event = asyncio.Event()
    event.set()
    return Request(kills, None, event, group)


async def test_a_replica_that_is_done_takes_the_queued_groups_of_a_slow_one(replicas):
    router, later = Router(Roster({0: replicas[0], 1: replicas[1]}), max_in_flight=2), asyncio.Event()
    slow = asyncio.gather(*(answerer(router, Request(None, None, later, 0)) for _ in range(2)))
    quick = [answerer(router, answered_at_once(group)) for group in range(1, 9) for _ in range(2)]
    assert await asyncio.gather(*quick) == [1] * 16
    later.set()
    assert await slow == [0, 0]


async def test_no_replica_gets_more_than_its_cap_and_a_cancelled_request_makes_room(replicas):
    router, never = Router(Roster({0: replicas[0]}), max_in_flight=3), asyncio.Event()
    stuck = [asyncio.ensure_future(answerer(router, Request(None, None, never, group))) for group in range(4)]
    last = asyncio.ensure_future(answerer(router, answered_at_once(4)))
    assert not (await asyncio.wait([last], timeout=0.05))[0]
    stuck[0].cancel()  # in the engine
    stuck[3].cancel()  # in the queue
    assert await last == 0
    assert await replicas[0].call(Replica.counts) == (2, 3)
    never.set()
    assert await asyncio.gather(*stuck[1:3]) == [0, 0]


async def test_a_conversation_leaves_its_full_replica_for_an_idle_one(replicas):
    router, later = Router(Roster({0: replicas[0], 1: replicas[1]}), max_in_flight=2), asyncio.Event()
    with router.conversation(7):
        assert await answerer(router, answered_at_once(7)) == 0
        slow = asyncio.gather(*(answerer(router, Request(None, None, later, 8)) for _ in range(2)))
        await asyncio.sleep(0.01)
        assert await answerer(router, answered_at_once(7)) == 1
    later.set()
    assert await slow == [0, 0]


async def test_all_requests_of_a_lost_replica_wait_for_the_next_one(replicas):
    losses, later = asyncio.Queue(), asyncio.Event()
    router = Router(Roster({0: replicas[0]}), None, lambda *loss: losses.put_nowait(loss))
    answers = asyncio.gather(
        answerer(router, Request(None, None, later, 0)), answerer(router, answered_at_once(1, [0]))
    )
    assert await losses.get() == (replicas[0].key, "replica 0 failed in generate: it died")
    later.set()
    router.route_to(Roster({0: replicas[3]}))
    assert await answers == [3, 3] and losses.empty()


async def test_requests_that_wait_for_a_replica_get_the_reason_why_none_will_come():
    router = Router(Roster({}), None, pytest.fail)
    waiting = asyncio.ensure_future(answerer(router, answered_at_once(0)))
    assert not (await asyncio.wait([waiting], timeout=0.01))[0]
    router.route_to(Roster({}, EnginesLostError("it does not start")))
    with pytest.raises(WorkerLostError, match="it does not start"):
        await waiting


async def test_a_request_that_kills_every_replica_is_given_up_before_it_has_killed_them_all(replicas):
    router = Router(Roster(replicas), None, lambda *_: None)
    with pytest.raises(WorkerLostError, match="4 replicas in a row were lost while they had one request"):
        await answerer(router, answered_at_once(0, kills=range(6)))
    assert await answerer(router, answered_at_once(1)) == 4


async def test_the_request_of_a_lost_replica_that_cannot_be_replaced_fails(replicas):
    with pytest.raises(WorkerLostError, match="replica 0 failed in generate: it died"):
        await answerer(Router(Roster(replicas), None), answered_at_once(0, kills=[0]))


def test_an_answer_that_goes_on_has_a_new_seed_and_what_is_left_of_its_limit():
    answer = Answer(Request(np.array([5], np.int32), Sampling(1.0, 4, (2,)), seed=7, group=0))
    answer.add(PartialCompletion([8, 9], [-1.0, -2.0], None), version=3)
    rest = answer.rest()
    assert (rest.prompt.tolist(), rest.sampling.max_tokens, rest.seed != 7) == ([5, 8, 9], 2, True)
    answer.add(PartialCompletion([2], [-3.0], None), version=4)  # aborted as it stopped
    assert (answer.completion().versions.tolist(), answer.finish) == ([3, 3, 4], "stop")
