"""What people do without ckptd. Run as a script, it serves one file in three ways."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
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


class Servers(contextlib.ExitStack):
    """The clients of this script, which runs in a process of its own as a daemon does."""

    def __init__(self, path):
        super().__init__()
        command = [sys.executable, __file__, path]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.ports = json.loads(self.enter_context(process).stdout.readline())
        self.channel = self.enter_context(grpc.insecure_channel(f"127.0.0.1:{self.ports['grpc']}"))

    def by_socket(self, target, *, sync):
        buffer = memoryview(bytearray(MIB))
        with socket.create_connection(("127.0.0.1", self.ports["raw"])) as connection:
            blocks = iter(lambda: buffer[: connection.recv_into(buffer)], b"")
            _write(target, blocks, sync)

    def by_protobuf(self, target, *, sync):
        call = self.channel.unary_stream("/plain/Read", None, BytesValue.FromString)
        _write(target, (message.value for message in call(b"")), sync)

    def by_http(self, target):
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.ports["http"])
        ) as server:
            server.request("GET", "/")
            with open(target, "wb") as file:
                shutil.copyfileobj(server.getresponse(), file, MIB)


def _write(target, blocks, sync):
    with open(target, "wb", buffering=0) as file:
        for block in blocks:
            file.write(block)
        if sync:
            os.fsync(file.fileno())


def serve(path):
    class Raw(socketserver.StreamRequestHandler):
        def handle(self):
            with open(path, "rb") as file:
                self.connection.sendfile(file)

    class Http(Raw):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            self.wfile.write(
                b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % os.path.getsize(path)
            )
            super().handle()

    def read(request, context):
        with open(path, "rb", buffering=0) as file:
            yield from (BytesValue(value=block) for block in iter(lambda: file.read(MIB), b""))

    handler = grpc.unary_stream_rpc_method_handler(read, None, BytesValue.SerializeToString)
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("plain", {"Read": handler})]
    )
    ports = {"grpc": server.add_insecure_port("127.0.0.1:0")}
    server.start()
    for name, kind in (("raw", Raw), ("http", Http)):
        listener = socketserver.TCPServer(("127.0.0.1", 0), kind)
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        ports[name] = listener.server_address[1]
    print(json.dumps(ports), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    serve(sys.argv[1])
