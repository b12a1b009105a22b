"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "note", "problem"]
    subject: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.level:<8}{self.subject:<20}{self.text}" + (f"\n{'':<28}Fix: {self.fix}" if self.fix else "")
