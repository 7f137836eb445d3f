"""A real etcd and a real S3 server, on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import uuid

import obstore
import pytest
from daemons import until


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


class Server:
    process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            if self.process:
                self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)  # an empty etcd takes 120 MiB

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Etcd(Server):
    def __init__(self, directory, host="127.0.0.1", keys=None, quota_bytes=0):
        self.quota_bytes = quota_bytes  # 0 for etcd's own
        self.directory, self.keys, (port, self.peer_port) = directory, keys, free_ports(2)
        self.address = f"{host}:{port}"
        self.url, self.flags = f"http{'s' * bool(keys)}://{self.address}", ["--etcd", self.address]

    def start(self):
        command = [program("etcd"), "--data-dir", self.directory, "--listen-client-urls", self.url]
        command += ["--advertise-client-urls", self.url]
        command += ["--listen-peer-urls", f"http://127.0.0.1:{self.peer_port}"]
        command += ["--quota-backend-bytes", str(self.quota_bytes)]
        command += ["--heartbeat-interval", "40", "--election-timeout", "200"]  # it starts sooner
        if self.keys:
            command += [
                "--cert-file",
                self.keys / "server.pem",
                "--key-file",
                self.keys / "server.key",
            ]
            command += ["--trusted-ca-file", self.keys / "ca.pem"]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        until(lambda: self.control("endpoint", "health").returncode == 0)

    def control(self, *arguments):
        command = [program("etcdctl"), "--endpoints", self.url, "--dial-timeout", "200ms"]
        if self.keys:
            command += ["--cacert", self.keys / "ca.pem", "--cert", self.keys / "client.pem"]
            command += ["--key", self.keys / "client.key"]
        return subprocess.run([*command, *arguments], capture_output=True, text=True)


class S3(Server):
    def __init__(self, directory):
        self.directory = directory

    def start(self):
        ports = iter(free_ports(8))
        command = [program("weed"), "server", f"-dir={self.directory}", "-s3", "-s3.port.iceberg=0"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-volume.max=100", "-master.volumeSizeLimitMB=64", "-master.peers=none"]
        command += ["-volume.minFreeSpace=100MiB"]  # its own 1% is gigabytes of a large disk
        for part in ("master", "volume", "filer", "s3"):
            command += [f"-{part}.port={(port := next(ports))}", f"-{part}.port.grpc={next(ports)}"]
        self.address = f"127.0.0.1:{port}"
        self.environment = self.through(self.address)
        self.process = subprocess.Popen(
            command, env=self.environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        make = [
            program("curl"),
            "-sf",
            "--noproxy",
            "*",
            "-X",
            "PUT",
            f"http://{self.address}/ckpt",
        ]
        make += ["--aws-sigv4", "aws:amz:us-east-1:s3", "-u", "test:test"]
        until(lambda: subprocess.run(make, capture_output=True).returncode == 0, 120)
        for n in range(3):  # its first puts stall while it grows volumes
            self.store("warm").put(str(n), b"x" * 4096)

    def through(self, address):
        """The variables that lead a client to this server, and to no other."""
        kept = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith("AWS_") and "proxy" not in k.lower()
        }
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        return kept | keys | {"AWS_REGION": "us-east-1", "AWS_ENDPOINT_URL": f"http://{address}"}

    def store(self, prefix):
        return obstore.store.S3Store(
            "ckpt",
            prefix=prefix.removeprefix("s3://ckpt/"),
            endpoint=f"http://{self.address}",
            access_key_id="test",
            secret_access_key="test",
            region="us-east-1",
            client_options={"allow_http": True},
        )

    def new_url(self):
        return f"s3://ckpt/{uuid.uuid4().hex}"
