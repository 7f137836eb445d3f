"""A relay in front of the S3 server, which records each request and can refuse it."""

import http.client
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

_CODES = {400: "RequestTimeout", 403: "AccessDenied"}  # the client tries neither again


class Call(NamedTuple):
    kind: str  # "scan" for a flat listing, "list" for a directory's, or else the method
    key: str
    size_bytes: int = 0  # of a range


class Gateway(ThreadingHTTPServer):
    """`before` sees each call first, and may return a status with which to refuse it."""

    request_queue_size = 128

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.environment = s3.address, s3.through(f"127.0.0.1:{self.server_port}")
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def reset(self):
        self.calls, self.before = [], lambda call: None

    def count(self, kind):
        return sum(call.kind == kind for call in self.calls)


class _Relay(BaseHTTPRequestHandler):
    def _call(self):
        url = urlsplit(self.path)
        if "list-type" in (query := parse_qs(url.query)):
            return Call("list" if "delimiter" in query else "scan", query.get("prefix", [""])[0])
        first, _, last = (
            self.headers.get("Range", "bytes=1-0").removeprefix("bytes=").partition("-")
        )
        return Call(self.command, unquote(url.path).split("/", 2)[-1], int(last) - int(first) + 1)

    def _relay(self):
        self.server.calls.append(call := self._call())
        if status := self.server.before(call):
            body = f"<Error><Code>{_CODES[status]}</Code><Id>{len(self.server.calls)}</Id></Error>"
            body, headers = body.encode(), []
        else:
            with closing(http.client.HTTPConnection(self.server.upstream)) as connection:
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                connection.request(self.command, self.path, sent or None, dict(self.headers))
                answer = connection.getresponse()
                status, headers, body = answer.status, answer.getheaders(), answer.read()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay


class Together:
    """A `before` that holds some of the reads of one size until they are all under way."""

    def __init__(self, gateway, size_bytes, numbers):
        self.gateway, self.size_bytes, self.numbers = gateway, size_bytes, numbers
        self.have_met = False
        self.barrier = threading.Barrier(len(numbers), timeout=30)

    def __call__(self, call):
        alike = [each for each in self.gateway.calls if each.size_bytes == self.size_bytes]
        if any(call is each for each in alike[self.numbers.start : self.numbers.stop]):
            with suppress(threading.BrokenBarrierError):
                self.barrier.wait()
                self.have_met = True


class Prefix:
    """A new prefix, which a test writes to directly, as a trainer would."""

    def __init__(self, s3):
        self.url = s3.new_url()
        self.store = s3.store(self.url)

    def put(self, key, path):
        """A file, or all that is in a directory."""
        files = [file for file in sorted(path.rglob("*")) if file.is_file()]
        for file in files or [path]:
            self.store.put("/".join([key, *file.relative_to(path).parts]), file.read_bytes())
        return f"{self.url}/{key}"
