"""The sending side of a plan: trainer ranks swap pieces until each inbox holds what its device needs."""

from collections.abc import Mapping, Sequence

import torch.distributed as dist
from torch import Tensor

from megarl.weights.buckets import Bucket, pack
from megarl.weights.plan import Round


class Exchange:
    """One device's two buckets, and its part in every round. All ranks of `group` run each round together."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        rounds: Sequence[Round],
        group: dist.ProcessGroup | None,
        shared: bool = False,
        like: Tensor | None = None,
    ) -> None:
        """`like` has the weights' type and device, for a rank that holds none."""
        self._parameters, self._rounds, self._group = parameters, rounds, group
        like = next(iter(parameters.values())) if like is None else like
        self._outbox = like.new_empty(max(step.outbox_used for step in rounds))
        self.inbox = Bucket.allocate(max(step.inbox_used for step in rounds), like.dtype, like.device, shared)

    def run(self, index: int) -> int:
        """Fill the inbox for one round, and return the bytes that this device sent."""
        step, inbox = self._rounds[index], self.inbox.data
        pack(self._parameters, step.pack, self._outbox)
        sends = [dist.P2POp(dist.isend, self._outbox[a:b], peer, self._group) for peer, a, b in step.sends]
        receives = [dist.P2POp(dist.irecv, inbox[a:b], peer, self._group) for peer, a, b in step.receives]
        pending = dist.batch_isend_irecv(sends + receives) if sends or receives else []
        pack(self._parameters, step.keep, inbox)
        for work in pending:
            work.wait()
        return sum(send.tensor.nbytes for send in sends)
