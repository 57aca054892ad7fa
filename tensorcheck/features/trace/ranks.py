"""Under torchrun, each rank has a `trace` command. Those of one machine share their journals, and one reports."""

import hashlib
import os
import stat
import tempfile
import time

from tensorcheck.core.errors import UsageError
from tensorcheck.features.trace.journal import Journal, Journals

_PATIENCE_SECONDS = 5  # How long a rank that has failed waits for the journals of the others.


def local_ranks() -> int:
    text = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(text) if text.isdecimal() else 1


def shared_folder() -> str | None:
    """None outside of torchrun. The ranks of one attempt have the same launcher and the same settings from it."""
    if local_ranks() < 2:
        return None
    names = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")
    launch = os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))
    key = hashlib.sha256(repr([os.getppid(), launch, *map(os.environ.get, names)]).encode()).hexdigest()[:16]
    folder = os.path.join(tempfile.gettempdir(), f"tensorcheck-{key}")
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise UsageError(f"{folder} is not a private folder of this user, so the ranks cannot share it")
    return folder


def is_the_one_to_report(journals: Journals, ending: str) -> bool:
    """The first rank that fails, since torchrun then ends all others. If none does, the last rank."""
    journals.save(f"ended-{os.getpid()}", ending)
    has_failed = bool(ending) or any(each.was_stopped or each.was_explained for each in journals.read())
    deadline = time.monotonic() + _PATIENCE_SECONDS * has_failed
    while len(_files(journals, "ended")) < local_ranks():
        if time.monotonic() >= deadline and not (has_failed and any(map(_is_busy, journals.read()))):
            break
        time.sleep(0.05)
    if not has_failed and len(_files(journals, "ended")) < local_ranks():
        return False
    try:
        os.close(os.open(journals.folder / "reporter", os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def _is_busy(journal: Journal) -> bool:
    """Whether it is still writing its part of a capture."""
    try:
        os.kill(journal.process, 0)
    except OSError:
        return False
    return journal.is_capturing


def endings(journals: Journals) -> list[str]:
    return list(filter(None, map(journals.load, _files(journals, "ended"))))


def is_the_last_to_leave(journals: Journals) -> bool:
    journals.save(f"left-{os.getpid()}", None)
    return len(_files(journals, "left")) >= local_ranks()


def _files(journals: Journals, prefix: str) -> list[str]:
    return [path.name for path in journals.folder.glob(f"{prefix}-*") if not path.suffix]
