"""Looks into folders, on disk or remote."""

import os
from collections.abc import Callable, Iterator

from tensorcheck.core.errors import ReadError
from tensorcheck.core.locations import Url


def is_folder(path: str) -> bool:
    if not isinstance(path, Url):
        return os.path.isdir(path)
    from tensorcheck.storage.remote import objects

    return objects.is_folder(path)


def exists(path: str) -> bool:
    """Whether a file is there. A remote one is taken to be, since opening it will tell."""
    return isinstance(path, Url) or os.path.exists(path)


def files_under(root: str, stop_at: Callable[[list[str]], bool] = lambda names: False) -> Iterator[str]:
    """Every file's path within `root`. Hidden folders are tools' own, and are passed over.

    On disk, symbolic links are followed, of which the Hugging Face cache is made, and a folder whose names
    satisfy `stop_at` gives only its own files.
    """
    if isinstance(root, Url):
        from tensorcheck.storage.remote import objects

        return (name for name in objects.list_files(root) if "/." not in f"/{os.path.dirname(name)}")
    return _walk(root, "", (), stop_at)


def _walk(root: str, inner: str, ancestors: tuple[str, ...], stop_at: Callable[[list[str]], bool]) -> Iterator[str]:
    if (real := os.path.realpath(folder := os.path.join(root, inner))) in ancestors:
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise ReadError(f"cannot list {folder}: {error.strerror}") from error
    stop = stop_at([entry.name for entry in entries])
    for entry in entries:
        if not os.path.isdir(entry.path):
            yield inner + entry.name
        elif not entry.name.startswith(".") and not stop:
            yield from _walk(root, f"{inner}{entry.name}/", (*ancestors, real), stop_at)
