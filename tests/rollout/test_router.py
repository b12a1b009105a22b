import asyncio

import numpy as np

from megarl.cluster.launch import open_cluster
from megarl.cluster.workers import WorkerGroup
from megarl.config.schema import ClusterConfig
from megarl.rollout.requests import Answer, Request, Stretch
from megarl.rollout.router import Router
from megarl.trajectory import Sampling


class Replica:
    """Replies with its number, once the request's seed, an event, is set."""

    def __init__(self, number):
        self.number = number

    async def generate(self, requests):
        for request in requests:
            await request.seed.wait()
        return [self.number] * len(requests)


async def test_a_new_group_goes_to_the_least_loaded_and_a_conversation_stays_where_it_is():
    at_once, later = asyncio.Event(), asyncio.Event()
    at_once.set()

    def ask(group, count=1, reply=at_once):
        return asyncio.gather(*(router.generate(Request(None, None, reply, group)) for _ in range(count)))

    async with open_cluster(ClusterConfig(), "cpu") as cluster:
        router = Router(await WorkerGroup.create("replica", cluster.processes * 2, Replica, [(0,), (1,)]), False)
        assert await asyncio.gather(ask(0, 4), ask(1, 2), ask(2, 1), ask(3, 2)) == [[0] * 4, [1] * 2, [1], [1] * 2]
        with router.conversation(7):
            assert await ask(7) == [0]
            slow = ask(8, 5, later)
            assert await ask(9) == [1]  # replica 0 is busy now
            assert await ask(7) == [0]
        assert await ask(7) == [1]
        later.set()
        assert await slow == [0] * 5


def test_an_answer_that_goes_on_has_a_new_seed_and_what_is_left_of_its_limit():
    answer = Answer(Request(np.array([5], np.int32), Sampling(1.0, 4, (2,)), seed=7, group=0))
    answer.add(Stretch([8, 9], [-1.0, -2.0], None), version=3)
    rest = answer.rest()
    assert (rest.prompt.tolist(), rest.sampling.max_tokens, rest.seed != 7) == ([5, 8, 9], 2, True)
    answer.add(Stretch([2], [-3.0], None), version=4)  # aborted as it stopped
    assert (answer.completion().versions.tolist(), answer.finish) == ([3, 3, 4], "stop")
