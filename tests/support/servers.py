"""Stand-ins on loopback: a relay that counts and damages bytes, and an HTTP receiver."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Relay(contextlib.ExitStack):
    """A TCP relay to a daemon that damages one byte, or goes dead, after so many from it."""

    def __init__(self, target, *, flip_at=None, die_at=None):
        super().__init__()
        self.flip_at, self.die_at, self.passed = flip_at, die_at, 0
        self.on_progress = lambda: None
        host, port = target.split(":")
        self._target = host, int(port)
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                if (far := socket.socket()).connect_ex(self._target):
                    near.close()
                    far.close()
                    continue
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, from_daemon):
        with contextlib.suppress(OSError), source:
            while data := bytearray(source.recv(65536)):
                if from_daemon:
                    self.passed += len(data)
                    self.on_progress()
                    if self.die_at and self.passed > self.die_at:
                        break
                    if self.flip_at and self.passed > self.flip_at and len(data) > 1000:
                        data[500], self.flip_at = data[500] ^ 1, None
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Receiver(ThreadingHTTPServer):
    """Records each POST. `answer` gives the status and the JSON body for a route and a body."""

    def __init__(self, answer=lambda route, body: (200, {})):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, reply = receiver.answer(self.path, body)
                receiver.posts.append((self.path, body, status, self.headers))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            def log_message(self, *_):
                pass

        receiver, self.answer, self.posts = self, answer, []
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def accepted(self):
        return [body for _, body, status, _ in self.posts if status == 200]
