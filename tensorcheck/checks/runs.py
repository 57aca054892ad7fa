"""The rule on how a tensor moves from one checkpoint to the next."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorcheck.checks.breach import Breach, warning
from tensorcheck.checks.policy import Policy
from tensorcheck.core import words
from tensorcheck.core.selection import Selected

_NORM_LEADS = 10  # The norm is named if it grew this many times more than absmax.


class Size(NamedTuple):
    absmax: float = 0
    l2: float = 0


class Jump(NamedTuple):
    each: Selected
    before: Size  # The highest so far.
    now: Size
    where: str = ""

    @property
    def ratio(self) -> float:
        return max(self.now.absmax / self.before.absmax, self.now.l2 / self.before.l2)

    @property
    def in_norm(self) -> bool:
        return self.now.l2 * self.before.absmax > _NORM_LEADS * self.now.absmax * self.before.l2


def jump(found: Jump, policy: Policy) -> Iterator[Breach]:
    what, before, now = "absmax", found.before.absmax, found.now.absmax
    if found.in_norm:
        what, before, now = "the norm", found.before.l2, found.now.l2
    message = f"{what} jumped from {words.number(before, 2)} to {words.number(now, 2)}"
    yield warning(found.each, f"{message}, {found.where}" if found.where else message)
