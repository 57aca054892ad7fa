"""These tests need the `peers` extra, and here a skip is a failure."""

import os
import re
import threading
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

os.environ["KERAS_BACKEND"] = "jax"
os.environ["OMP_NUM_THREADS"] = "1"  # With two test processes, spinning threads make tiny ops crawl.


@pytest.fixture
def web(tmp_path):
    """A server of the test's folder on loopback. Its `fault` may answer a request instead."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            path = Path(self.translate_path(self.path))
            wanted = [int(number) for number in re.findall(r"\d+", self.headers["Range"] or "")]
            server.requests.append(wanted)
            if server.fault(self, wanted):
                return None
            if not wanted or not path.is_file():
                return super().do_GET()
            data = path.read_bytes()
            if wanted[0] >= len(data):
                return self.send_error(416)
            return self.send_range(data, wanted[0], min(wanted[1] + 1, len(data)))

        def send_range(self, data, start, stop, sent=None):
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
            self.send_header("Content-Length", stop - start)
            self.send_header("ETag", zlib.crc32(data))
            self.end_headers()
            self.wfile.write(data[start:stop][:sent])
            return True

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path))
    server.url, server.requests, server.fault = f"http://127.0.0.1:{server.server_port}", [], lambda *_: False
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report
