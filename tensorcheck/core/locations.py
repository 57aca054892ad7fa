"""Paths and URLs. A URL may carry credentials, which must never reach a report."""

import os
import re

_URL = re.compile(r"[a-zA-Z][\w+.-]*://")
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]*=[^\s'\"]*")


class Url(str):
    """Reads as the URL without its password and query. `address` has them."""

    address: str

    def __new__(cls, address: str) -> "Url":
        signed = address.lower().startswith("http")
        url = super().__new__(cls, without_login(address.partition("?")[0] if signed else address))
        url.address = address
        return url

    @property
    def is_web(self) -> bool:
        return self.lower().startswith(("http://", "https://"))

    def child(self, name: str) -> "Url":
        """The query, which may sign a whole prefix, goes along."""
        if not self.is_web:
            return Url(f"{self.address.rstrip('/')}/{name}")
        from urllib.parse import quote

        base, mark, query = self.address.partition("?")
        return Url(f"{base.rstrip('/')}/{quote(name, '/=%')}{mark}{query}")

    def __reduce__(self) -> tuple[type["Url"], tuple[str]]:
        return Url, (self.address,)


def without_login(address: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", address, count=1)


def location(text: str) -> str:
    return Url(text) if not isinstance(text, Url) and _URL.match(text) else text


def join(folder: str, name: str) -> str:
    return folder.child(name) if isinstance(folder, Url) else os.path.join(folder, name)


def is_web(path: str) -> bool:
    return isinstance(path, Url) and path.is_web


def unquoted(root: str, name: str) -> str:
    """A name from within `root`, as it would be on disk."""
    if not is_web(root):
        return name
    from urllib.parse import unquote

    return unquote(name)


def parent(path: str) -> str:
    if not isinstance(path, Url):
        return os.path.dirname(path)
    base, mark, query = path.address.partition("?") if path.is_web else (path.address, "", "")
    return Url(f"{base.rpartition('/')[0]}{mark}{query}")


def identity(path: str) -> str:
    """Equal for all names of one file."""
    return path.address if isinstance(path, Url) else os.path.realpath(path)


def without_secrets(message: str) -> str:
    """For the words of other libraries, which may quote a URL whole."""
    return _SECRETS.sub("", message) if "://" in message or "Signature" in message else message
