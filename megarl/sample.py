"""`Sample`, the one record that a learner reads, whether it comes from a rollout, a dataset or a user's own loop."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megarl.errors import InputError
from megarl.trajectory import AllowedSets, Floats, Ints, Routes, SampleCall, TeacherStates, Trajectory

Column = Floats | float  # a number for each trained token, or one number for all of them
BUILT_IN_COLUMNS = (
    *("engine_log_probs", "old_log_probs", "reference_log_probs", "teacher_log_probs"),
    *("values", "advantages", "returns"),
)
FIELDS = ("prompt", "response", "mask", "weight", "bundle")  # which no column may be called


@dataclass(frozen=True, eq=False, init=False)
class Sample:
    """A prompt and a response as token ids, with a loss mask and the per-token numbers that a loss needs.

    >>> sample = Sample([1, 5], [7, 8, 9], mask=[1, 0, 1], advantages=[0.5, -0.5])
    >>> sample.trained_tokens
    2

    Raises InputError for an empty prompt, and for a mask or column of the wrong length.
    """

    prompt: Ints
    response: Ints
    mask: NDArray[np.bool_]  # [response]: True for the tokens that are trained
    columns: Mapping[str, Column]
    weight: float | None  # multiplies each trained token's loss. None leaves the averaging to `Session.optim_step`
    bundle: Hashable | None  # samples with the same bundle id go into one micro-batch

    # Set only by `Sample.of`.
    restarts: tuple[int, ...] = ()  # positions in `response` where a rewritten history begins
    routes: tuple[Routes, ...] = ()  # under routing replay, the engine's choice of experts for each segment
    version: int | None = None  # the oldest weight version that sampled any of its tokens
    sample_call: SampleCall | None = None
    allowed: AllowedSets | None = None  # under top-p or top-k, what each trained token's log-prob is normalised over
    teacher_states: TeacherStates | None = None

    def __init__(
        self,
        prompt: ArrayLike,
        response: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        weight: float | None = None,
        bundle: Hashable | None = None,
        **columns: ArrayLike,
    ) -> None:
        self._check_and_set(prompt, response, mask, weight, bundle, columns)
        # The caller may reuse its buffers.
        vars(self).update(prompt=self.prompt.copy(), response=self.response.copy(), mask=self.mask.copy())

    def _check_and_set(
        self,
        prompt: ArrayLike,
        response: ArrayLike,
        mask: ArrayLike | None,
        weight: float | None,
        bundle: Hashable | None,
        columns: Mapping[str, ArrayLike],
    ) -> None:
        """Check the constructor's arguments and store them. Arrays of the right type are kept, and not copied."""
        prompt, response = token_ids("a sample's prompt", prompt), token_ids("a sample's response", response)
        if not len(prompt):
            raise InputError("a sample's prompt needs at least one token, from which the response is predicted")
        if not isinstance(bundle, Hashable):
            raise InputError(f"a sample's bundle must be a number or a string, and not a {type(bundle).__name__}")
        mask = _checked_mask(mask, len(response))
        trained = int(np.count_nonzero(mask))
        checked = {name: _checked_column(name, values, trained) for name, values in columns.items()}
        vars(self).update(prompt=prompt, response=response, mask=mask, columns=checked, bundle=bundle)
        vars(self).update(weight=_checked_weight(weight))

    @classmethod
    def of(
        cls,
        trajectory: Trajectory,
        *,
        weight: float | None = None,
        bundle: Hashable | None = None,
        **columns: ArrayLike,
    ) -> "Sample":
        """Make a sample that trains the tokens which the policy sampled in `trajectory`.

        The trajectory's own per-token numbers, such as `engine_log_probs`, become columns too.
        """
        if not isinstance(trajectory, Trajectory):
            raise InputError(f"Sample.of takes one Trajectory, and was given a {type(trajectory).__name__}")
        # Nothing is copied, so a group's samples share one array for their prompt, which is sent to a rank only once.
        sample = object.__new__(cls)
        sample._check_and_set(
            trajectory.prompt.tokens, trajectory.response, trajectory.sampled, weight, bundle, columns
        )
        # These are not checked: a value that is not finite must reach the learner, which then skips the update.
        known = {name: values for name in BUILT_IN_COLUMNS if (values := getattr(trajectory, name)) is not None}
        version = int(trajectory.versions.min()) if len(trajectory.versions) else None
        vars(sample).update(columns={**known, **sample.columns}, version=version)
        vars(sample).update(restarts=trajectory.restarts, routes=trajectory.routes, sample_call=trajectory.sample_call)
        vars(sample).update(allowed=trajectory.allowed, teacher_states=trajectory.teacher_states)
        return sample

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the response together."""
        return len(self.prompt) + len(self.response)

    def with_columns(self, **columns: ArrayLike) -> "Sample":
        """Return a copy with these columns added or replaced."""
        checked = {name: _checked_column(name, values, self.trained_tokens) for name, values in columns.items()}
        return self.with_fields(columns={**self.columns, **checked})

    def with_fields(self, **changes: Any) -> "Sample":
        """Return a copy with these fields replaced and nothing checked. Internal."""
        copy = object.__new__(Sample)
        vars(copy).update(vars(self), **changes)
        return copy

    def segments(self) -> list["Sample"]:
        """Split an episode whose history was rewritten into the separate sequences that the model saw.

        A later segment that begins with the original prompt keeps that array as its prompt, which is then sent once.
        """
        if not self.restarts:
            return [self]
        segments, trained_before = [], 0
        for index, (start, stop) in enumerate(itertools.pairwise([0, *self.restarts, len(self.response)])):
            prompt, response, mask = self.prompt, self.response[start:stop], self.mask[start:stop]
            if index:
                opening = response[: mask.argmax()]
                prompt = prompt if np.array_equal(opening[: len(prompt)], prompt) else opening
                response, mask = response[len(prompt) :], mask[len(prompt) :]
            span = slice(trained_before, trained_before + int(mask.sum()))
            trained_before = span.stop
            columns = {
                name: values if isinstance(values, float) else values[span] for name, values in self.columns.items()
            }
            segment = self.with_fields(prompt=prompt, response=response, mask=mask, columns=columns, restarts=())
            vars(segment).update(routes=self.routes[index : index + 1], allowed=self.allowed and self.allowed[span])
            if states := self.teacher_states:
                vars(segment).update(teacher_states=states._replace(segments=states.segments[index : index + 1]))
            segments.append(segment)
        return segments


def with_token_mean(update: Iterable[Sample]) -> list[Sample]:
    """Weight an update's samples so that its loss is the mean over all trained tokens. Empty samples are left out."""
    trained = [sample for sample in update if sample.trained_tokens]
    tokens = sum(sample.trained_tokens for sample in trained)
    return [sample.with_fields(weight=1 / tokens) for sample in trained]


def token_ids(what: str, tokens: ArrayLike) -> Ints:
    """Convert a flat sequence of token ids to int32, or raise an InputError that names it as `what`."""
    array = _as_array(what, tokens)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise InputError(f"{what} must be a flat sequence of token ids; `session.encode(text)` gives them")
    if len(array) and array.dtype != np.int32 and not 0 <= array.min() <= array.max() < 2**31:
        advice = "; tokens that have images must stay int32" if array.min() < 0 else ""
        raise InputError(f"{what} has token ids from {array.min()} to {array.max()}, outside any vocabulary{advice}")
    return array.astype(np.int32, copy=False)


def _checked_mask(mask: ArrayLike | None, length: int) -> NDArray[np.bool_]:
    if mask is None:
        return np.ones(length, bool)
    array = _as_array("a sample's mask", mask)
    if array.shape != (length,):
        raise InputError(f"a sample's mask has shape {array.shape}, and its response has {length} token(s)")
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise InputError("a sample's mask may hold only 0 and 1; give per-token weights as a column")
    return array.astype(bool, copy=False)


def _checked_column(name: str, values: ArrayLike, trained: int) -> Column:
    if name in FIELDS:
        raise InputError(f"{name} is a field of a sample, and cannot be a column; give it in Sample(...)")
    array = _as_array(f"the column {name}", values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"the column {name} must hold numbers, and was given {values!r:.80}")
    if array.shape not in ((), (trained,)):
        raise InputError(
            f"the column {name} has shape {array.shape}, and its sample trains {trained} token(s); "
            "give one number for each trained token, or a single number for all"
        )
    with np.errstate(over="ignore"):
        column = array.astype(np.float32)
    if not np.isfinite(column).all():
        raise InputError(f"the column {name} holds a number that is not finite in float32")
    return column if column.ndim else float(column)


def _checked_weight(weight: Any) -> float | None:
    if weight is None:
        return None
    array = _as_array("a sample's weight", weight)
    if array.ndim or array.dtype.kind not in "biuf" or not np.isfinite(array):
        raise InputError(f"a sample's weight must be one finite number, and was given {weight!r:.80}")
    return float(array)


def _as_array(what: str, values: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:  # a ragged list, or a tensor on a GPU or in a graph
        raise InputError(f"{what} cannot be read as an array: {error}") from None
