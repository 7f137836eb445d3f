"""Credentials and retries, against a server on loopback that records what it is sent."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ckptd.system import aws_profile
from ckptd.system.object_store import ObjectStore
from ckptd.types.errors import CkptdError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.signatures.append(self.headers["Authorization"])
        self.send_response(503 if len(self.server.signatures) <= self.server.refusals else 200)
        self.send_header("Content-Length", "2")
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Thu, 01 Jan 1970 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(b"ok")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Nothing in the environment leads anywhere else."""
    for name in [name for name in os.environ if name.startswith("AWS_") or "proxy" in name.lower()]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.signatures, server.refusals = [], 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        (tmp_path / ".aws").mkdir()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_few_503s_are_outlasted_and_keys_in_variables_come_first(server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "variable")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    server.refusals = 6
    assert ObjectStore("s3://ckpt").get("a") == b"ok"
    assert len(server.signatures) == 7 and "Credential=variable/" in server.signatures[-1]


def test_a_profile_gives_credentials_a_region_and_an_endpoint(server, monkeypatch, tmp_path):
    keys = {"Version": 1, "AccessKeyId": "process", "SecretAccessKey": "test"}
    (tmp_path / "keys.py").write_text(f"print({json.dumps(keys)!r})")
    (tmp_path / ".aws/credentials").write_text(
        "[default]\naws_access_key_id = file\naws_secret_access_key = test\n"
    )
    (tmp_path / ".aws/config").write_text(
        f"[profile team]\nregion = eu-north-1\nendpoint_url = {server.url}\n"
        f"credential_process = {sys.executable} {tmp_path / 'keys.py'}\n"
    )
    assert ObjectStore("s3://ckpt").get("a") == b"ok" and "=file/" in server.signatures[-1]
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert aws_profile.store_options()["endpoint"] == server.url  # before anything is sent
    assert ObjectStore("s3://ckpt").get("a") == b"ok"
    assert "=process/" in server.signatures[-1] and "/eu-north-1/" in server.signatures[-1]


@pytest.mark.parametrize(("profile", "words"), [("absent", "absent"), ("sso", "SSO Token")])
def test_a_profile_that_cannot_be_used_is_named(server, monkeypatch, tmp_path, profile, words):
    (tmp_path / ".aws/config").write_text(
        f"[profile sso]\nsso_start_url = {server.url}\nsso_region = us-east-1\n"
        "sso_account_id = 1\nsso_role_name = trainer\n"
    )
    monkeypatch.setenv("AWS_PROFILE", profile)
    with pytest.raises(CkptdError, match=f"AWS profile.*{words}"):
        ObjectStore("s3://ckpt").get("a")
    assert not server.signatures
