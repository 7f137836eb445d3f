"""`--hub-upstream` against a stand-in hub, and files past the stock client's limit."""

import asyncio
import hashlib
import http.client
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
from aiohttp.test_utils import make_mocked_request
from daemons import Daemon
from saves import save, weights

from ckptd import CkptdError
from ckptd.server import hub_relay

hub = pytest.importorskip("huggingface_hub")

COMMIT, TOKEN, LIMIT = "c" * 40, "s3cret", 5000
FILES = {"config.json": b"{}", "model.safetensors": bytes(range(256)) * 100}
SHA = hashlib.sha256(FILES["model.safetensors"]).hexdigest()
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
# Runs the command that follows it, with a limit that a small file exceeds.
WITH_LOW_LIMIT = (
    "import runpy, sys; from ckptd.server import hub_protocol; "
    f"hub_protocol.CLIENT_LIMIT_BYTES = {LIMIT}; "
    "del sys.argv[1:4]; runpy.run_module('ckptd', run_name='__main__')"
)


class StandIn(BaseHTTPRequestHandler):
    """Like the public Hub, it pages its lists, offers Xet, and redirects to storage."""

    def do_GET(self):
        self.server.seen.append((self.path, str(self.headers)))
        status, headers, body = self.answer(self.path.partition("?")[0])
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "Set-Cookie": "a=b"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def do_POST(self):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        found = [{"type": "file", "oid": "0" * 40, "size": 2, "path": path} for path in asked]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(found).encode())

    def answer(self, path):
        here, data = f"http://{self.headers['Host']}", FILES["model.safetensors"]
        entry, commit = {"type": "file", "oid": "0" * 40}, {"X-Repo-Commit": COMMIT}
        if path in ("/api/models/acme/base", "/api/models/acme/base/revision/main"):
            return 200, {}, json.dumps({"id": "acme/base", "sha": COMMIT}).encode()
        if path.startswith("/api/models/acme/base/tree/"):
            page = [entry | {"path": "config.json", "size": 2}]
            return 200, {"Link": f'<{here}/page-2>; rel="next"'}, json.dumps(page).encode()
        if path == "/api/models/acme/base/auth-check":
            return 200, {}, b"OK"
        if path == "/page-2":
            lfs = {"oid": SHA, "size": len(data), "pointerSize": 1}
            entry |= {"path": "model.safetensors", "size": len(data), "lfs": lfs}
            return 200, {}, json.dumps([entry | {"xetHash": "e" * 64}]).encode()
        if path.endswith("/config.json"):
            return 307, commit | {"Location": "/cache/config"}, b""
        if path == "/cache/config":
            return 200, {"ETag": '"config"'}, FILES["config.json"]
        if path.endswith("/model.safetensors"):
            linked = {"X-Linked-Etag": f'"{SHA}"', "X-Linked-Size": len(data), "X-Xet-Hash": "e"}
            return 302, commit | linked | {"Location": f"{here}/storage?signed=a%2Fb"}, b""
        if self.path == "/storage?signed=a%2Fb" and self.command == "GET":
            if self.headers["Range"] == "bytes=-7":
                return 206, {"Content-Range": "bytes 25593-25599/25600"}, data[-7:]
            return 200, {"ETag": '"of-the-storage"'}, data
        if path.endswith("/circle"):
            return 302, {"Location": path}, b""
        if path.endswith("/cut"):
            return 200, {"Content-Length": 100}, b"a part"
        return 404, {"X-Error-Code": "RepoNotFound"}, b""

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def upstream():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def daemon(upstream, tmp_path_factory):
    top = tmp_path_factory.mktemp("relay")
    (top / "token").write_text(TOKEN)
    flags = ["--hub-upstream", f"http://127.0.0.1:{upstream.server_port}/"]
    flags += ["--token-file", top / "token"]
    prefix = [sys.executable, "-c", WITH_LOW_LIMIT]
    with Daemon(top, *flags, prefix=prefix, client={"token_file": top / "token"}) as daemon:
        yield daemon


@pytest.fixture
def api(daemon, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE", LIMIT)
    return hub.HfApi(f"http://{daemon.http}", token=TOKEN)


def test_an_unknown_repo_is_relayed_without_the_token(daemon, api, upstream, tmp_path):
    api.snapshot_download("acme/base", cache_dir=tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*/snapshots/*/*")} == FILES
    route = "/acme/base/resolve/main/model.safetensors"
    response, body = daemon.request(route, AUTHORIZED | {"Range": "bytes=-7", "Cookie": TOKEN})
    assert (response.status, body) == (206, FILES["model.safetensors"][-7:])
    assert (response.headers["ETag"], response.headers["X-Repo-Commit"]) == (f'"{SHA}"', COMMIT)
    assert not {"Location", "Link", "Set-Cookie", "X-Xet-Hash"} & set(response.headers)
    with pytest.raises(hub.errors.RepositoryNotFoundError):
        api.model_info("acme/other")
    assert upstream.seen and TOKEN not in str(upstream.seen)


def test_the_daemons_proxy_is_used_but_not_its_logins(tmp_path, monkeypatch):
    async def ask():
        request = make_mocked_request("GET", "/api/models/acme/base")
        await hub_relay.Relay(url).answer(request, is_file=False)

    (tmp_path / "netrc").write_text("machine 127.0.0.2 login me password mine\n")
    with ThreadingHTTPServer(("127.0.0.2", 0), StandIn) as server:  # the hub and its proxy in one
        server.seen, url = [], f"http://127.0.0.2:{server.server_port}"
        for name, value in {"http_proxy": url, "no_proxy": "", "NETRC": tmp_path / "netrc"}.items():
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=server.handle_request, daemon=True).start()
        asyncio.run(ask())
    ((path, headers),) = server.seen
    assert path.startswith(url) and "Authorization:" not in headers.split()


def test_paths_and_access_are_relayed_for_those_with_the_token(api):
    assert [each.path for each in api.get_paths_info("acme/base", ["a b", "c"])] == ["a b", "c"]
    api.auth_check("acme/base")
    for call in (api.auth_check, lambda repo, **more: api.get_paths_info(repo, "c", **more)):
        with pytest.raises(hub.errors.HfHubHTTPError, match="401"):
            call("acme/base", token="wrong")


def test_what_is_not_relayed(daemon, upstream):
    upstream.seen.clear()
    assert daemon.request("/api/models/acme/base")[0].status == 401
    for route in ("/api/models/runs/not-yet", "/acme/base/resolve/main/%2E%2E/x", "/settings"):
        assert daemon.request(route, AUTHORIZED)[0].status == 404
    assert upstream.seen == []


def test_an_upstreams_failure_shows(daemon):
    response, body = daemon.request("/acme/base/resolve/main/circle", AUTHORIZED)
    assert response.status == 502 and b"redirected" in body
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        daemon.request("/acme/base/resolve/main/cut", AUTHORIZED)
    for url in ("hub.example", "ftp://hub.example", "https://me:s3cret@hub.example", "http://["):
        with pytest.raises(CkptdError, match="--hub-upstream takes"):
            hub_relay.require_url(url)


def test_a_file_past_the_clients_limit_downloads_or_is_refused_plainly(daemon, api, tmp_path):
    daemon.client.wait(path := save(weights(), daemon.runs / "a/a.pt"))
    assert path.stat().st_size > LIMIT
    api.hf_hub_download("runs/a", "a.pt", local_dir=tmp_path)
    assert (tmp_path / "a.pt").read_bytes() == path.read_bytes()
    url, as_older = f"{api.endpoint}/runs/a/resolve/main/a.pt", {"user-agent": "hf_hub/1.0.0"}
    with pytest.raises(hub.errors.EntryNotFoundError, match="ckptd fetch"):
        hub.get_hf_file_metadata(url, token=TOKEN, headers=as_older)
