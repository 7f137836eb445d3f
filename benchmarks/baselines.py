"""What people do without ckptd. Run as a script, it serves a file in several ways."""

import contextlib
import http.client
import http.server
import json
import os
import re
import shutil
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from blake3 import blake3
from google.protobuf.wrappers_pb2 import BytesValue

MIB = 1 << 20


def tensors_in(value):
    if isinstance(value, dict):
        return [tensor for item in value.values() for tensor in tensors_in(item)]
    return [value] if hasattr(value, "dtype") else []


def usual_script(files):
    import safetensors.torch
    import torch

    for path in files:
        state = {}
        if path.suffix == ".safetensors":
            state = safetensors.torch.load_file(path)
        elif path.suffix == ".pt":
            with zipfile.ZipFile(path) as archive:
                assert archive.testzip() is None
            state = torch.load(path, map_location="cpu")
        assert all(torch.isfinite(tensor).all() for tensor in tensors_in(state))


def cat(files):
    subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)


def copy_and_sync(source, target):
    subprocess.run(["cp", source, target], check=True)
    with open(target, "rb") as file:
        os.fsync(file.fileno())


def hash_file(path):
    whole, buffer = blake3(), memoryview(bytearray(MIB))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            whole.update(buffer[:count])
    return whole.digest()


class Servers(contextlib.ExitStack):
    """The clients of this script, which runs in a process of its own as a daemon does."""

    def __init__(self, path, cert_and_key=()):
        super().__init__()
        self.path, self.cert_and_key = path, cert_and_key
        command = [sys.executable, __file__, path, *cert_and_key]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.ports = json.loads(self.enter_context(process).stdout.readline())
        self.channel = self.enter_context(grpc.insecure_channel(f"127.0.0.1:{self.ports['grpc']}"))

    def url(self, name):
        """Of a file beside the one that is served."""
        return f"http://127.0.0.1:{self.ports['http']}/{name}"

    def by_socket(self, target):
        buffer = memoryview(bytearray(MIB))
        with socket.create_connection(("127.0.0.1", self.ports["raw"])) as connection:
            blocks = iter(lambda: buffer[: connection.recv_into(buffer)], b"")
            _write(target, blocks)

    def by_tls(self, connections):
        """The file in new memory, of which each connection fills an equal share."""
        context = ssl.create_default_context(cafile=self.cert_and_key[0])
        whole = np.empty(os.path.getsize(self.path), np.uint8)
        share = -(-len(whole) // connections)

        def receive(start):
            rest = memoryview(whole)[start : start + share]
            opened = socket.create_connection(("127.0.0.1", self.ports["tls"]))
            with context.wrap_socket(opened, server_hostname="127.0.0.1") as connection:
                connection.sendall(struct.pack("QQ", start, start + len(rest)))
                while rest:
                    if not (count := connection.recv_into(rest)):
                        raise ConnectionError
                    rest = rest[count:]

        with ThreadPoolExecutor(connections) as pool:
            list(pool.map(receive, range(0, len(whole), share)))
        return whole

    def by_protobuf(self, target):
        call = self.channel.unary_stream("/plain/Read", None, BytesValue.FromString)
        _write(target, (message.value for message in call(b"")))

    def by_http(self, target):
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.ports["http"])
        ) as server:
            server.request("GET", "/")
            with open(target, "wb") as file:
                shutil.copyfileobj(server.getresponse(), file, MIB)


def _write(target, blocks):
    with open(target, "wb", buffering=0) as file:
        for block in blocks:
            file.write(block)


def serve(path, *cert_and_key):
    class Raw(socketserver.StreamRequestHandler):
        def handle(self):
            with open(path, "rb") as file:
                self.connection.sendfile(file)

    class Tls(socketserver.BaseRequestHandler):
        def handle(self):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*cert_and_key)
            with context.wrap_socket(self.request, True) as connection, open(path, "rb") as file:
                start, end = struct.unpack("QQ", connection.recv(16))
                for at in range(start, end, MIB):
                    connection.sendall(os.pread(file.fileno(), min(MIB, end - at), at))

    class Http(http.server.BaseHTTPRequestHandler):
        """With ranges, which tensorizer needs to read on several connections."""

        protocol_version = "HTTP/1.1"

        def do_GET(self):
            name = os.path.basename(self.path) or os.path.basename(path)
            with open(os.path.join(os.path.dirname(path), name), "rb") as file:
                size = os.fstat(file.fileno()).st_size
                asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
                first, last = (int(asked[1]), int(asked[2] or size)) if asked else (0, size)
                last = min(last, size - 1)
                self.send_response(206 if asked else 200)
                self.send_header("Accept-Ranges", "bytes")
                self.send_header("Content-Length", last + 1 - first)
                self.send_header("Connection", "close")
                if asked:
                    self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
                self.end_headers()
                with contextlib.suppress(ConnectionError):  # a reader hangs up after its share
                    self.connection.sendfile(file, first, last + 1 - first)

        def log_message(self, *_):
            pass

    def read(request, context):
        with open(path, "rb", buffering=0) as file:
            yield from (BytesValue(value=block) for block in iter(lambda: file.read(MIB), b""))

    handler = grpc.unary_stream_rpc_method_handler(read, None, BytesValue.SerializeToString)
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("plain", {"Read": handler})]
    )
    ports = {"grpc": server.add_insecure_port("127.0.0.1:0")}
    server.start()
    for name, kind in (("raw", Raw), ("tls", Tls), ("http", Http)):
        listener = socketserver.ThreadingTCPServer(("127.0.0.1", 0), kind)
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        ports[name] = listener.server_address[1]
    print(json.dumps(ports), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    serve(*sys.argv[1:])
