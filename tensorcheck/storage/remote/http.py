"""Ranges over HTTP. fsspec's own reads hide the status and the ETag, which show an ignored range or a new object."""

import base64
import http.client
import netrc
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any

from tensorcheck.core.errors import ReadError, cause_of
from tensorcheck.core.locations import Url
from tensorcheck.storage.remote.store import CHANGED, DENIED, PAGE, RemoteStore, Transient, with_retries

TIMEOUT = 30  # Seconds of silence.
_NO_RANGES = "the server ignores Range requests, so the file would have to be downloaded whole. Download it first"
_SMALL = 1 << 20  # Up to this size, a server may send the whole object instead.


class _NotFound(ReadError):
    pass


class _NothingThere(ReadError):
    """The range is past the end: the object is empty, or has shrunk."""


@cache
def _opener() -> urllib.request.OpenerDirector:
    return urllib.request.build_opener()


def _login(address: str) -> str | None:
    """From the URL, or else from ~/.netrc."""
    parts = urllib.parse.urlsplit(address)
    if parts.username is not None:
        return urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
    with suppress(OSError, netrc.NetrcParseError):
        if found := netrc.netrc().authenticators(parts.hostname or ""):
            return f"{found[0]}:{found[2]}"
    return None


@contextmanager
def get(url: Url, headers: Mapping[str, str]) -> Iterator[Any]:
    address = urllib.parse.quote(re.sub(r"(?<=://)[^/]*@", "", url.address, count=1), "%/:=&?~#+!$,;'@()*[]")
    request = urllib.request.Request(address, headers={**headers, "User-Agent": "tensorcheck"})
    if login := _login(url.address):  # Not passed on to wherever a redirect leads.
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    try:
        with _opener().open(request, timeout=TIMEOUT) as response:
            yield response
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == 404:
            raise _NotFound("not found (HTTP 404)") from None
        if error.code == 416:
            raise _NothingThere(CHANGED) from None
        causes = {401: DENIED, 403: DENIED}
        kind = Transient if error.code >= 500 or error.code in (408, 429) else ReadError
        raise kind(f"{causes.get(error.code, 'the server failed')} (HTTP {error.code})") from None
    except (ValueError, http.client.InvalidURL):
        raise ReadError("the URL is not valid") from None
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise Transient(cause_of(reason) if isinstance(reason, BaseException) else str(reason)) from None


class HttpObject(RemoteStore):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self.size, self.version, self._head = with_retries(self._probe)
        self.remember(0, self._head)

    def _get(self, start: int, stop: int) -> AbstractContextManager[Any]:
        return get(self.url, {"Range": f"bytes={start}-{stop - 1}"})

    @staticmethod
    def _described(response: Any) -> tuple[int, int, tuple[str | None, ...]]:
        """The first offset of the body, and the object's size and version."""
        version = (response.headers["ETag"] or response.headers["Last-Modified"],)
        if response.status == 206 and (
            found := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers["Content-Range"] or "")
        ):
            return int(found[1]), int(found[2]), version
        if response.status == 200 and response.length is not None and response.length <= _SMALL:
            return 0, response.length, version
        if response.headers.get_content_type() == "text/html":
            raise ReadError("an HTML page, not the data. Check the address and your access")
        raise ReadError(_NO_RANGES)

    def _probe(self) -> tuple[int, object, bytes]:
        """A ranged GET, since a signed URL allows no HEAD."""
        with suppress(_NothingThere), self._get(0, PAGE) as response:
            start, size, version = self._described(response)
            head = bytearray(min(size, PAGE))
            if start:
                raise ReadError(_NO_RANGES)
            _fill(response, memoryview(head))
            return size, version, bytes(head)
        return 0, (None,), b""

    def request(self, offset: int, buffer: memoryview) -> None:
        with self._get(offset, offset + len(buffer)) as response:
            start, size, version = self._described(response)
            if (size, version) != (self.size, self.version):
                raise ReadError(CHANGED)
            if response.status == 200:
                _fill(response, memoryview(bytearray(offset)))
            elif start != offset:
                raise ReadError("the server sent another range than the one asked for")
            _fill(response, buffer)

    def check_unchanged(self) -> None:
        """Every response was held to the version, if the server gives one."""
        if self.version == (None,) and with_retries(self._probe) != (self.size, self.version, self._head):
            raise ReadError(CHANGED)


def sizes_of(urls: Sequence[Url]) -> list[int | None]:
    """None for an object that is not there. One byte of each is asked for, since a signed URL allows no HEAD."""
    from concurrent.futures import ThreadPoolExecutor

    def size_of(url: Url) -> int | None:
        try:
            with get(url, {"Range": "bytes=0-0"}) as response:
                return int((response.headers["Content-Range"] or "").rpartition("/")[2].strip("*") or _length(response))
        except _NothingThere:
            return 0
        except _NotFound:
            return None

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda url: with_retries(lambda: size_of(url)), urls))


def _length(response: Any) -> int:
    return len(response.read(1)) if response.length is None else int(response.length)


def _fill(response: Any, buffer: memoryview) -> None:
    while buffer:
        if not (done := response.readinto(buffer)):
            raise Transient("the server sent fewer bytes than were asked for")
        buffer = buffer[done:]
