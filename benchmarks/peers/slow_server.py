"""Serves a folder on loopback, by ranges, and answers each request 30 ms late."""

import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.03)
        path = Path(sys.argv[1], Path(self.path).name)
        size = path.stat().st_size
        wanted = re.findall(r"\d+", self.headers["Range"] or "")
        start, stop = (int(wanted[0]), min(int(wanted[1]) + 1, size)) if wanted else (0, size)
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", stop - start)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("ETag", path.stat().st_mtime_ns)
        self.end_headers()
        with path.open("rb") as file:
            self.connection.sendfile(file, start, stop - start)


ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
