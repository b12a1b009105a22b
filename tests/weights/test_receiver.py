import pytest
import torch

from megarl.errors import RunError
from megarl.weights.sync.buckets import Bucket
from megarl.weights.sync.plan import Slot
from megarl.weights.sync.receiver import Receiver, ReceiverSpec


@pytest.fixture
def inbox():
    return Bucket.allocate(24, torch.device("cpu"), shared=False)


def receive(model, inbox, shapes=None):
    """Three rows of two arrive; the fourth is padding."""
    link = ReceiverSpec(
        [inbox.handle(False)],
        shapes or {"weight": (4, 2)},
        {"weight": 6},
        [[Slot("weight", ((0, 3), (0, 2)), 0, "float32")]],
    )
    receiver = Receiver(model, link)
    inbox.data.view(torch.float32).copy_(torch.arange(1, 7))
    inbox.seal(5, 0)
    receiver.begin(5)
    receiver.load(0)
    return receiver


def test_weights_land_in_place_and_padding_is_cleared(inbox):
    model = torch.nn.Linear(2, 4, bias=False)
    address = model.weight.data.fill_(torch.nan).data_ptr()
    receive(model, inbox).finish()
    assert model.weight.tolist() == [[1, 2], [3, 4], [5, 6], [0, 0]]
    assert model.weight.data_ptr() == address


def test_a_parameter_that_moved_fails_the_update(inbox):
    model = torch.nn.Linear(2, 4, bias=False)
    receiver = receive(model, inbox)
    model.weight = torch.nn.Parameter(model.weight.detach().clone())
    with pytest.raises(RunError, match="the engine moved weight"):
        receiver.finish()


def test_a_parameter_that_would_round_what_is_sent_is_refused(inbox):
    with pytest.raises(RunError, match=r"has weight as torch\.bfloat16, and it is sent as float32"):
        receive(torch.nn.Linear(2, 4, bias=False, dtype=torch.bfloat16), inbox)


def test_a_round_loaded_twice_fails_the_update(inbox):
    receiver = receive(torch.nn.Linear(2, 4, bias=False), inbox)
    receiver.load(0)
    with pytest.raises(RunError, match="weight received 12 of its 6"):
        receiver.finish()


@pytest.mark.parametrize(
    ("bias", "shapes", "message"),
    [
        (True, {"weight": (4, 2)}, "parameter bias, which its layout does not cover"),
        (False, {"weight": (4, 2), "bias": (4,)}, "lacks the parameter bias"),
        (False, {"weight": (2, 4)}, r"has weight as \(4, 2\)"),
    ],
)
def test_a_layout_must_match_the_live_parameters(inbox, bias, shapes, message):
    with pytest.raises(RunError, match=message):
        receive(torch.nn.Linear(2, 4, bias=bias), inbox, shapes)
