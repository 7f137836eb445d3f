"""TLS, tokens, and what stays out of reach."""

import base64
import http.client
import os
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import certificates
import grpc
import psutil
import pytest
import torch
from clusters import holds, judged, step_at
from daemons import Daemon, cli, until
from grpc_health.v1 import health_pb2, health_pb2_grpc
from loaders import assert_same
from saves import save, weights
from servers import Relay

import ckptd
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import ckptd_pb2_grpc, wire


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return certificates.issue(tmp_path_factory.mktemp("keys"))


def tls(keys):
    return ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]


@pytest.fixture(scope="module")
def locked(keys, tmp_path_factory):
    tokens = ["--token-file", keys / "reader", "--admin-token-file", keys / "admin"]
    client = {"tls_ca": keys / "ca.pem", "token_file": keys / "reader"}
    top = tmp_path_factory.mktemp("locked")
    with Daemon(top, *tls(keys), *tokens, client=client, fresh=True) as daemon:
        daemon.client.wait(save(weights(), daemon.runs / "a/a.pt"))
        yield daemon


def https(daemon, keys, route, authorization="", certificate=None, method="GET"):
    context = ssl.create_default_context(cafile=keys / "ca.pem")
    if certificate:
        context.load_cert_chain(keys / f"{certificate}.pem", keys / f"{certificate}.key")
    with closing(http.client.HTTPSConnection(daemon.http, context=context)) as connection:
        connection.request(method, route, headers={"Authorization": authorization})
        return (response := connection.getresponse()).status, response.read()


def test_each_token_allows_its_own_calls(locked, keys):
    def client(token):
        return ckptd.Client(locked.grpc, tls_ca=keys / "ca.pem", token_file=token and keys / token)

    assert_same(locked.client.load("runs/a"), weights())
    for token in (None, "wrong"):
        for call in (client(token).ls, lambda token=token: next(client(token).watch("runs/a"))):
            with pytest.raises(ckptd.Denied, match="missing or wrong"):
                call()
    reader = client("reader")
    for call in (lambda: reader.tag("runs/a", "t"), lambda: reader.reject("runs/a"), reader.scrub):
        with pytest.raises(ckptd.Denied, match="admin token"):
            call()
    assert client("admin").tag("runs/a", "t").tags == client("admin").ls()[0].tags == ["t"]
    flags = ["--server", locked.grpc, "--tls-ca", keys / "ca.pem", "--token-file"]
    assert [cli("ls", *flags, keys / token).returncode for token in ("reader", "wrong")] == [0, 2]


@pytest.mark.parametrize("route", ["/", "/metrics", "/api/models/runs", "/runs/resolve/a/a.pt"])
def test_http_needs_the_token_too(locked, keys, route):
    login = "Basic " + base64.b64encode(b"anyone:s3cret-reader").decode()
    offers = ["", "Bearer s3cret-wrong", "Basic \xff", "Bearer s3cret-reader", login]
    assert [https(locked, keys, route, offer)[0] for offer in offers] == [401, 401, 401, 200, 200]


def test_probes_need_no_token(locked, keys):
    assert https(locked, keys, "/healthz")[0] == https(locked, keys, "/readyz")[0] == 200
    credentials = grpc.ssl_channel_credentials((keys / "ca.pem").read_bytes())
    with grpc.secure_channel(locked.grpc, credentials) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == answer.SERVING


def test_no_secret_is_shown(locked, keys):
    pages = [https(locked, keys, route, "Bearer s3cret-admin")[1] for route in ("/", "/metrics")]
    processes = [psutil.Process(locked.process.pid), *locked.workers()]
    assert "s3cret" not in str([pages, locked.log(), [p.cmdline() for p in processes]])
    assert "s3cret" not in cli("ls", "--token-file", "s3cret-given-by-mistake").stderr


def test_a_client_without_the_right_ca_gets_one_clear_sentence(locked, keys):
    for ca, why in [(None, "both sides use TLS"), (keys / "stranger.pem", "certificate")]:
        with pytest.raises(ckptd.Unavailable, match=why):
            ckptd.Client(locked.grpc, tls_ca=ca).ls()


def test_mutual_tls(serve, runs, keys):
    def client(name):
        pair = {"client_cert": keys / f"{name}.pem", "client_key": keys / f"{name}.key"}
        return ckptd.Client(daemon.grpc, tls_ca=keys / "ca.pem", **(pair if name else {}))

    daemon = serve(*tls(keys), "--tls-client-ca", keys / "ca.pem")
    assert client("client").ls() == []
    for name in ("stranger", None):
        with pytest.raises(ckptd.Unavailable):
            client(name).ls()
    assert https(daemon, keys, "/metrics", certificate="client")[0] == 200
    assert (https(daemon, keys, "/metrics")[0], https(daemon, keys, "/healthz")[0]) == (403, 200)


def test_large_reads_go_over_https_under_the_same_rules(serve, runs, keys, tmp_path):
    def client(server=None, **files):
        files = {"client_cert": ours / "client.pem", "client_key": ours / "client.key"} | files
        files |= {"tls_ca": ours / "ca.pem", "token_file": ours / "reader"}
        return ckptd.Client(server or daemon.grpc, local=False, **files)

    def grpc_reads(client):
        with mock.patch.object(wire, "unframe", wraps=wire.unframe) as unframe:
            assert_same(client.load("runs/a"), state)
        return unframe.call_count

    for directory in (theirs := tmp_path / "daemon", ours := tmp_path / "client"):
        mount(directory, keys)
    flags = ["--tls-client-ca", theirs / "ca.pem", "--token-file", theirs / "reader"]
    daemon, state = serve(*tls(theirs), *flags), {"weight": torch.randn(32, 1 << 18)}
    (lasting := client()).wait(save(state, runs / "a/a.pt"))
    assert grpc_reads(lasting) == 0
    assert https(daemon, keys, wire.BULK_ROUTE, "Bearer s3cret-reader", method="POST")[0] == 403
    assert https(daemon, keys, wire.BULK_ROUTE, "Bearer no", "client", method="POST")[0] == 401

    with Relay(daemon.grpc) as proxy:
        assert grpc_reads(client(proxy.address)) == 32
    source, sink = os.pipe()
    with open(source, "rb"):
        os.write(sink, (keys / "client.key").read_bytes())
        os.close(sink)
        assert grpc_reads(client(client_key=f"/dev/fd/{source}")) == 32
    with Relay(daemon.http, flip_at=3 << 20) as relay:
        (connection,) = (unlucky := client())._connections.in_turn()
        connection.offer_bulk, connection.bulk_port = (
            lambda *_: None,
            int(relay.address.split(":")[1]),
        )
        assert grpc_reads(unlucky) > 0 and relay.flip_at is None

    (new := tmp_path / "new").mkdir()
    (certificates.issue(new) / "reader").write_text("s3cret-second\n")
    for directory in (theirs, ours):
        mount(directory, new)
    until(lambda: sum("Read the renewed" in line["message"] for line in daemon.log()) == 2)
    assert grpc_reads(lasting) == 0


@pytest.mark.parametrize("ending", ["reads on", "hangs up", "talks on"])
def test_however_a_bulk_read_ends_the_daemon_keeps_no_socket(locked, keys, ending):
    def sockets():
        found = psutil.Process(locked.process.pid).net_connections()
        return [each for each in found if each.raddr and each.raddr.port == port]

    path = locked.runs / "large/a.pt"
    report = locked.client.wait(path if path.exists() else save(weights(rows=80_000), path))
    asked = pb.ReadRequest(version=report.version, unchecked=True)
    asked.ranges.add(size_bytes=report.bytes)
    context = ssl.create_default_context(cafile=keys / "ca.pem")
    with closing(http.client.HTTPSConnection(locked.http, context=context)) as connection:
        headers = {"Authorization": "Bearer s3cret-reader"}
        connection.request("POST", wire.BULK_ROUTE, asked.SerializeToString(), headers)
        port = connection.sock.getsockname()[1]
        if ending == "talks on":
            connection.send(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n" * 50)
        with connection.getresponse() as response:
            size_bytes = report.bytes if ending == "reads on" else 1 << 20
            assert response.read(size_bytes) == path.read_bytes()[:size_bytes]
    until(lambda: not sockets())
    assert not [line for line in locked.log() if line["level"].lower() == "error"]


def mount(directory, source):
    """As Kubernetes renews a secret: each file is a link through one link, which is swapped."""
    directory.mkdir(exist_ok=True)
    (directory / "..new").symlink_to(source)
    (directory / "..new").replace(directory / "..data")
    for file in source.iterdir():
        if not (directory / file.name).is_symlink():
            (directory / file.name).symlink_to(f"..data/{file.name}")


def test_renewed_secrets_take_effect_and_broken_ones_do_not(serve, runs, keys, tmp_path):
    def client(top):
        files = {"tls_ca": "ca.pem", "token_file": "reader"}
        files |= {"client_cert": "client.pem", "client_key": "client.key"}
        return ckptd.Client(daemon.grpc, **{k: top / name for k, name in files.items()})

    def status(top, token):
        return https(daemon, top, "/metrics", f"Bearer {token}", "client")[0]

    def said(words):
        return sum(words in line["message"] for line in daemon.log())

    (new := tmp_path / "new").mkdir()
    (certificates.issue(new) / "reader").write_text("s3cret-second\n")
    broken = shutil.copytree(new, tmp_path / "broken")
    (broken / "server.pem").write_bytes((new / "server.pem").read_bytes()[:300])
    (broken / "reader").write_text("")
    for directory in (theirs := tmp_path / "daemon", ours := tmp_path / "client"):
        mount(directory, keys)
    flags = ["--tls-client-ca", theirs / "ca.pem", "--token-file", theirs / "reader"]
    daemon = serve(*tls(theirs), *flags)
    lasting = client(ours)
    with pytest.raises(ckptd.Denied, match="`ckptd serve` with --admin-token-file"):
        lasting.tag("runs/a", "prod")

    mount(theirs, broken)
    until(lambda: said("earlier certificate stays") and said("earlier token stays"))
    assert client(keys).ls() == []
    assert (status(keys, "s3cret-reader"), status(keys, "")) == (200, 401)

    mount(ours, new)  # the client is ahead of the daemon
    assert lasting.ls() == []
    mount(theirs, new)
    until(lambda: said("renewed certificate") and said("renewed token"))
    assert lasting.ls() == client(new).ls() == []
    assert (status(new, "s3cret-second"), status(new, "s3cret-reader")) == (200, 401)
    with pytest.raises(ckptd.Unavailable, match="certificate"):
        client(keys).ls()
    assert said("stays in use") == 2 and not said("s3cret")


@pytest.mark.slow
def test_a_watch_outlasts_a_token_that_reaches_the_daemon_first(serve, runs, tmp_path, caplog):
    for name in ("theirs", "ours"):
        (tmp_path / name).write_text("first")
    flags, as_daemon = ["--token-file", tmp_path / "theirs"], {"token_file": tmp_path / "theirs"}
    daemon = serve(*flags, "--grace", 0, client=as_daemon)
    daemon.client.wait(save(weights(), runs / "a/step-1.pt"))
    with (
        ThreadPoolExecutor() as threads,
        ckptd.Client(daemon.grpc, token_file=tmp_path / "ours") as client,
    ):
        watch = client.watch("runs/a")
        assert next(watch).step == 1
        following = threads.submit(next, watch)
        daemon.stop()
        (tmp_path / "theirs").write_text("second")
        daemon = serve(*flags, grpc=daemon.grpc, client=as_daemon)
        daemon.client.wait(save(weights(1), runs / "a/step-2.pt"))
        until(lambda: "Waiting for the token" in caplog.text)
        (tmp_path / "ours").write_text("second")
        assert following.result(60).step == 2


def test_unsafe_or_broken_settings_are_refused(runs, keys):
    for flags, why in [
        (["--grpc", "0.0.0.0:0", *tls(keys)], "--token-file"),
        (["--http", "0.0.0.0:0", "--token-file", keys / "reader"], "--tls-cert"),
        (["--tls-cert", keys / "server.pem"], "both"),
        (["--tls-cert", keys / "server.pem", "--tls-key", keys / "client.key"], "not a PEM"),
        (["--token-file", keys / "server.key"], "one token"),
        (["--token-file", keys / "reader", "--admin-token-file", keys / "reader"], "must differ"),
    ]:
        result = cli("serve", runs, "--store", runs.parent / "store", *flags)
        assert result.returncode == 2 and why in result.stderr and result.stderr.count("\n") == 1


def test_no_ref_or_route_reaches_outside_the_store(run, tmp_path):
    report = run.client.wait(save(weights(), run / "a.pt"))
    (run / "link.pt").symlink_to(outside := save(weights(1), tmp_path / "outside.pt"))
    for ref in (str(outside), f"{run.name}/link.pt", f"{run.name}/../../../{outside}", "../format"):
        with pytest.raises(ckptd.NoMatch):
            run.client.fetch(ref, tmp_path / "got")
    for path in ("..%2Fmanifest.jsonl", "%2E%2E/%2E%2E/%2E%2E/format", f"%2F{outside}"):
        assert run.daemon.request(f"/runs/resolve/{report.version}/{path}")[0].status == 404


def test_requests_past_the_caps_are_refused(run):
    with grpc.insecure_channel(run.daemon.grpc) as channel:
        stub = ckptd_pb2_grpc.CheckpointsStub(channel)
        for call, code in [
            (stub.List(pb.ListRequest(ref="x" * (5 << 20))), "RESOURCE_EXHAUSTED"),
            (stub.List(pb.ListRequest(ref="x" * 9000)), "INVALID_ARGUMENT"),
            (stub.Read(pb.ReadRequest(ranges=[pb.Range()] * 70_000)), "INVALID_ARGUMENT"),
        ]:
            assert call.code().name == code


@pytest.mark.slow
def test_peers_show_each_other_their_renewed_secrets(node, etcd, keys, tmp_path):
    def start(name):
        flags = [*tls(top), "--tls-client-ca", top / "ca.pem", "--token-file", top / "reader"]
        client = {"tls_ca": top / "ca.pem", "token_file": top / "reader"}
        client |= {"client_cert": top / "client.pem", "client_key": top / "client.key"}
        return node(name, *flags, "--etcd", etcd.address, "--replicas", 2, client=client)

    def renewals(daemon):
        return sum("Read the renewed" in line["message"] for line in daemon.log())

    mount(top := tmp_path / "secret", keys)
    one, other = start("one"), start("other")
    first = judged(one, 1)
    until(lambda: holds(other, first))
    (new := tmp_path / "new").mkdir()
    (certificates.issue(new) / "reader").write_text("s3cret-second")
    mount(top, new)
    until(lambda: renewals(one) >= 2 and renewals(other) >= 2)
    second = judged(one, 2)
    until(lambda: holds(other, second) and step_at(other) == 2)
