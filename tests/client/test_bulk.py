"""The client's side of a bulk read, against a server that sends in odd pieces, stops or hangs."""

import contextlib
import http.server
import random
import threading

import certificates
import pytest

from ckptd.client import bulk
from ckptd.system import secrets

DATA = random.Random(0).randbytes(3 << 20)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return certificates.issue(tmp_path_factory.mktemp("keys"))


@pytest.fixture(params=["plain", "tls"])
def answer(request, keys):
    """Gives the response of a server that promises `DATA`, and sends only so much of it."""
    is_tls, done = request.param == "tls", threading.Event()

    @contextlib.contextmanager
    def answer(sent_bytes=None, hangs=True, host="127.0.0.1", ca="ca.pem"):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.rfile.read(int(self.headers["Content-Length"])) == b"ranges"
                self.send_response_only(200)
                self.send_header("Content-Length", len(DATA))
                self.end_headers()
                rest, sizes = memoryview(DATA)[:sent_bytes], random.Random(1)
                while rest:
                    rest = rest[self.connection.send(rest[: sizes.randint(1, 70_000)]) :]
                done.wait(None if hangs else 0)

        with http.server.HTTPServer((host, 0), Handler) as server:
            if is_tls:
                context = secrets.tls_context(keys / "server.pem", keys / "server.key", None)
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.handle_request, daemon=True).start()
            tls = secrets.tls_context(None, None, keys / ca, for_client=True) if is_tls else None
            with bulk.post(host, server.server_port, tls, b"ranges", {}) as response:
                yield response

    yield answer
    done.set()


def test_reads_of_any_size_end_without_waiting_for_more(answer):
    got, sizes = bytearray(), random.Random(2)
    with answer() as response:
        while (left := len(DATA) - len(got)) > 0:
            buffer = bytearray(min(left, sizes.choice([1, 5000, 16_385, 300_000, 1 << 20])))
            assert response.readinto(buffer) == len(buffer)
            got += buffer
    assert got == DATA


def test_an_answer_that_is_cut_short_is_never_taken_for_whole(answer):
    count = 0
    with answer(1_000_001, hangs=False) as response, contextlib.suppress(ConnectionError):
        count = response.readinto(bytearray(len(DATA)))
    assert count <= 1_000_001


def test_a_stalled_answer_is_given_up(answer, monkeypatch):
    monkeypatch.setattr(bulk, "_STALL_SECONDS", 1)
    with pytest.raises(OSError), answer(0) as response:
        response.readinto(bytearray(len(DATA)))


@pytest.mark.parametrize("answer", ["tls"], indirect=True)
@pytest.mark.parametrize("wrong", [{"host": "127.0.0.2"}, {"ca": "stranger.pem"}])
def test_the_certificate_must_be_trusted_and_for_this_host(answer, wrong):
    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"), answer(**wrong):
        pass
