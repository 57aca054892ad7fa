"""What trace is asked to do, by the command or from Python."""

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tensorcheck.core.dtypes import DType, parse_dtype
from tensorcheck.core.errors import UsageError
from tensorcheck.policy.flags import JudgingFlags, Path


@dataclass(frozen=True)
class Request(JudgingFlags):
    fits: str | Iterable[Any] = ()  # Types, or their names.
    keep_going: bool = False
    _: KW_ONLY
    steps: range | None = None
    fill_empty: bool = False
    dump: Path | None = None
    force: bool = False
    first_step: int = 0
    pdb: bool = False
    guard: bool = False
    capture: Path | None = None

    def check(self) -> None:
        """Raises UsageError for flags that do not go together."""
        if self.capture is not None and not self.guard:
            raise UsageError("--capture needs --guard")
        if self.guard and (self.fits or self.steps or self.fill_empty or self.dump is not None):
            raise UsageError("--fits, --dump, --steps and --fill-empty need every op to be traced. Leave out --guard")

    @property
    def dumped_steps(self) -> range:
        return self.steps or range(self.first_step, self.first_step + 1)


def rank() -> int | None:
    """As torchrun sets it."""
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() else None


def fit_types(given: str | Iterable[Any]) -> tuple[DType, ...]:
    names = given.split(",") if isinstance(given, str) else [str(dtype).removeprefix("torch.") for dtype in given]
    dtypes = tuple(dict.fromkeys(map(parse_dtype, names)))
    for dtype in dtypes:
        if dtype.kind != "float":
            raise UsageError(f"{dtype} is not a float type")
    return dtypes


def for_this_rank(path: str, *, is_shared: bool = False) -> str:
    """It `is_shared` if one rank writes for all on its machine."""
    world = os.environ.get("WORLD_SIZE", "1")
    has_one_writer = world == "1" or (is_shared and world == os.environ.get("LOCAL_WORLD_SIZE"))
    if "{rank}" not in path and not has_one_writer and not path.startswith("/dev/"):
        raise UsageError(f"every rank would write {path}. Put {{rank}} in its name")
    return path.replace("{rank}", str(rank() or 0))
