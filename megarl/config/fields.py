"""The kinds of value that recipe keys take."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

OWN_DEVICES = "Devices of its own, on which `{}.parallel` applies. null: it takes turns on the actor's."

OWN_OFFLOAD = "Whether its weights leave the device between turns, or `auto`. null: as the actor's do."


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def only(allowed: object, reason: str) -> AfterValidator:
    """For a key that has one workable value, so that no other is accepted and then ignored."""

    def check(value: object) -> object:
        if value != allowed:
            raise ValueError(f"{reason}; use {'null' if allowed is None else allowed}")
        return value

    return AfterValidator(check)


_Number = BeforeValidator(_not_a_flag)
Listed = BeforeValidator(lambda value: [value] if isinstance(value, int) else value)
Count = Annotated[int, Field(ge=1), _Number]
CountOrZero = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
NonNegative = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, lt=1), _Number]
Text = Annotated[str, Field(min_length=1)]
Files = Annotated[list[Text], Field(min_length=1), BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
UpToOne = Annotated[float, Field(ge=0, le=1), _Number]
Offloaded = Literal["weights", "gradients", "optimizer"]
FrozenOffload = bool | Literal["auto"]
Offload = FrozenOffload | list[Offloaded]
AboveOne = Annotated[float, Field(gt=1), _Number]
