"""Outputs are written beside their destinations, synced, and renamed only when all of them are whole."""

import contextlib
import os
import shutil
import signal
import stat
import threading
from collections.abc import Iterator


def _beside(path: str) -> str:
    """A hidden name, which a scan of the folder passes over if kill -9 leaves it behind."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:50]}.{os.urandom(4).hex()}.tensorcheck-partial")


def _sync(path: str) -> None:
    descriptor = os.open(path or ".", os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C among the renames would leave some outputs old and some new. By then the work is done."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class Staging:
    def __init__(self) -> None:
        self.staged: dict[str, str] = {}  # From each destination to where it is being written.
        self._folder: tuple[str, str] | None = None
        self._made: list[str] = []

    def claim_folder(self, folder: str) -> None:
        """A new folder is built under another name, so that it appears whole."""
        if not os.path.lexists(folder := folder.rstrip("/") or "/"):
            self._folder = folder, _beside(folder)
            self._make_folders(self._folder[1])

    def _make_folders(self, folder: str) -> None:
        if folder and not os.path.isdir(folder):
            self._make_folders(os.path.dirname(folder))
            self._made.append(folder)
            os.mkdir(folder)

    def new_file(self, destination: str) -> str:
        inside = self._folder and os.path.join(self._folder[1], os.path.relpath(destination, self._folder[0]))
        self.staged[destination] = path = inside or _beside(destination)
        self._make_folders(os.path.dirname(path))
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if _is_plain_file(destination) else 0o666))
        return path

    def commit(self) -> list[str]:
        for destination, path in self.staged.items():
            _sync(path)
            if _is_plain_file(destination):
                old = os.stat(destination)
                with contextlib.suppress(OSError):
                    os.chown(path, old.st_uid, old.st_gid)
                os.chmod(path, stat.S_IMODE(old.st_mode))
        renames = [self._folder] if self._folder else list(self.staged.items())
        for folder in self._made:
            _sync(folder)
        with _uninterrupted():
            for destination, path in renames:
                os.replace(path, destination)
            written, self.staged, self._folder, self._made = list(self.staged), {}, None, []
            for folder in {os.path.dirname(destination) for destination, _ in renames}:
                with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
                    _sync(folder)
        return written

    def discard(self) -> None:
        with _uninterrupted():
            if self._folder:
                shutil.rmtree(self._folder[1], ignore_errors=True)
            for remove, paths in ((os.remove, list(self.staged.values())), (os.rmdir, self._made[::-1])):
                for path in paths:
                    with contextlib.suppress(OSError):
                        remove(path)


def _is_plain_file(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)
