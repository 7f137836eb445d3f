"""A save is as private with ckptd as without: other users, foreign names, and passwords in URLs."""

import contextlib
import os
import socket
import stat
import struct
import subprocess
import tempfile
from pathlib import Path

import grpc
import pytest
from daemons import Daemon, cli
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from loaders import assert_same
from saves import save, weights

import ckptd
from ckptd.store import location, privacy, set_aside
from ckptd.store.disk import Disk
from ckptd.system import users
from ckptd.system.object_store import ObjectSource, ObjectStore
from ckptd.types.text import printable
from ckptd.v1 import wire

STRANGER, TEAM = 54321, 54322
UNSHARED = [("grpc.use_local_subchannel_pool", 1)]  # or two users may share one connection
ROUTES = ("/", "/api/models/runs/a", "/runs/a/resolve/main/a.pt", wire.BULK_ROUTE)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@contextlib.contextmanager
def as_stranger():
    """The whole process changes its user, so all that the block needs must have been imported."""
    os.setresuid(STRANGER, STRANGER, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    flags = ["--external-url", "https://proxy.example/"]
    with Daemon(tmp_path_factory.mktemp("private"), *flags) as daemon:
        daemon.client.wait(save(weights(), daemon.runs / "a/a.pt"))
        assert_same(daemon.client.load("runs/a"), weights())
        assert [daemon.request(route)[0].status for route in ROUTES[:3]] == [200] * 3
        yield daemon


@needs_root
def test_with_no_token_another_user_gets_only_metrics_and_probes(daemon):
    with as_stranger(), ckptd.Client(daemon.grpc) as client:
        for call in (client.load, client.reject, client.forget, lambda r: next(client.watch(r))):
            with pytest.raises(ckptd.Denied, match=r"refuses user 54321.*chmod.*--token-file"):
                call("runs/a")
        for route in ROUTES:
            response, _ = daemon.request(route)
            assert response.status == 403 and "54321" in response.headers["X-Error-Message"]
        assert [daemon.get(route)[0] for route in ("/metrics", "/healthz", "/readyz")] == [200] * 3
        with grpc.insecure_channel(daemon.grpc, UNSHARED) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
    with grpc.insecure_channel(daemon.grpc, UNSHARED) as channel:
        asked = [reflection_pb2.ServerReflectionRequest(list_services="")]
        (answer,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter(asked)
        )
    assert answer.list_services_response.service


@needs_root
def test_the_mode_of_the_store_lets_a_group_read_or_give_orders(daemon):
    os.chown(daemon.store, -1, TEAM)
    daemon.store.chmod(0o750)
    with as_stranger():
        assert daemon.get("/")[0] == 403
    member = subprocess.Popen("cat", stdin=subprocess.PIPE, user=STRANGER, extra_groups=[TEAM])
    try:
        with member, ckptd.Client(daemon.grpc) as client:
            with as_stranger():
                assert_same(client.load("runs/a"), weights())  # though it cannot reach the mirror
                with pytest.raises(ckptd.Denied, match="may not write"):
                    client.tag("runs/a", "t")
            daemon.store.chmod(0o770)
            with as_stranger():
                assert client.tag("runs/a", "t").tags == ["t"]
    finally:
        daemon.store.chmod(0o700)


@needs_root
def test_insecure_and_the_admin_token_serve_any_user(serve, tmp_path):
    (token := tmp_path / "token").write_text("admin")
    with serve("--insecure") as daemon, as_stranger():
        assert daemon.client.ls() == []
        assert daemon.request("/", {"Host": "rebound.example"})[0].status == 403
    daemon = serve("--admin-token-file", token, "--grpc", "[::1]:0")
    with ckptd.Client(daemon.grpc, token_file=token) as admin, as_stranger():
        assert admin.ls() == []
        with pytest.raises(ckptd.Denied, match="54321"):
            daemon.client.ls()


def test_an_acl_lets_in_only_those_that_it_names(tmp_path):
    entries = [(1, 7, 0), (2, 5, STRANGER), (4, 0, 0), (16, 5, 0), (32, 0, 0)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(tmp_path, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this file system has no ACLs")
    assert [users.rights(user, tmp_path) for user in (STRANGER, STRANGER + 9)] == [5, 0]


@pytest.mark.parametrize("holder", [users.holder_of, users.holder_in_proc])
@pytest.mark.parametrize("dialled", ["127.0.0.1", "::ffff:127.0.0.1", "::1"])
def test_a_connection_has_a_user_only_while_it_is_held(holder, dialled):
    host = dialled.removeprefix("::ffff:")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        server = listener.getsockname()[:2]
        client = socket.create_connection((dialled, server[1]))
        accepted, peer = listener.accept()
        with accepted:
            with client:
                assert holder(peer[:2], server) == os.geteuid()
            assert holder(peer[:2], server) is None  # the kernel calls what is left root's
        assert holder(server, (host, 1)) is None


def test_with_no_token_a_foreign_host_name_is_refused(daemon):
    for host in ("rebound.example:7421", "localhost.example", "127.0.0.1.example", "[", ":1"):
        answers = [daemon.request(route, {"Host": host}) for route in ROUTES]
        assert all(r.status == 403 and b"--external-url" in body for r, body in answers)
    ours = ("localhost:8000", "LOCALHOST.", "[::1]:9", "a.localhost", "proxy.example")
    for host in (*ours, socket.gethostname()):
        assert daemon.request("/", {"Host": host})[0].status == 200
    assert daemon.request("/metrics", {"Host": "alias"})[0].status == 200


@pytest.mark.parametrize(
    ("before", "after"), [(None, 0o700), (0o755, 0o700), (0o750, 0o750), (0o2770, 0o2770)]
)
def test_a_store_is_closed_unless_its_mode_singles_out_a_group(tmp_path, before, after):
    store = tmp_path / "store"
    if before:
        store.mkdir()
        store.chmod(before)
    for _ in range(2):
        Disk(store).close()
        assert mode_of(store) == after


@pytest.mark.parametrize("mode", [0o755, 0o770])
def test_the_store_of_an_earlier_release_is_closed(tmp_path, mode):
    Disk(store := tmp_path / "store").close()
    (store / "private").unlink()
    store.chmod(mode)
    Disk(store).close()
    assert mode_of(store) == 0o700


def test_a_directory_with_other_files_keeps_its_mode_and_the_store_in_it_is_closed(
    serve, runs, tmp_path
):
    (notes := tmp_path / "store/notes.txt").parent.mkdir()
    notes.touch()
    daemon = serve()
    daemon.client.wait(save(weights(), runs / "a.pt"))
    daemon.client.tag("runs/a.pt", "t")
    (old := tmp_path / "out/step-1.pt").parent.mkdir()
    old.touch()
    assert mode_of(set_aside.set_aside(daemon.store, old, "cut.").path.parents[1]) == 0o700
    assert (mode_of(daemon.store), mode_of(notes)) == (0o755, 0o644)
    assert {p.name for p in daemon.store.iterdir() if mode_of(p) & 0o77} <= {
        notes.name,
        "set-aside",
    }


def test_a_new_directory_for_uploads_is_private(tmp_path):
    ObjectStore(f"file://{tmp_path}/far").put("a/b", b"weights")
    assert mode_of(tmp_path / "far") == 0o700


@needs_root
def test_a_run_whose_rejections_are_out_of_sight_is_refused():
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        location.job_store(out := str(Path(top, "out")), False)
        with as_stranger():
            assert location.stores_of(out) == []
            with pytest.raises(ckptd.CkptdError, match=r"private to user root.*chmod.*--store"):
                location.stores_in_search(out, None)


def test_a_restored_save_is_no_less_private_than_it_was(tmp_path):
    privacy.make_private(store := tmp_path / "store")
    for path, mode in {
        "copy/a": 0o444,
        "copy/b": 0o444,
        "copy/c": 0o444,
        "step/a": 0o600,
        "step/b": 0o644,
    }.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch(mode)
    privacy.hand_over(copy := tmp_path / "copy", tmp_path / "step", store)
    assert [mode_of(copy / name) for name in ("", "a", "b", "c")] == [0o755, 0o600, 0o644, 0o600]


@pytest.mark.parametrize(
    "text",
    [
        "GET http://user:{}@host:9000/bucket?list-type=2 failed",
        "'s3://key:{}@bucket/runs/gpt@prod'",
        "/cwd/s3:/key:{}@bucket",
        "https://:{}@[::1]/",
    ],
)
@pytest.mark.parametrize("password", ["s3cret", "a/b+c=", "p@ss:w#rd?", "1234", "12/34", "1/"])
def test_a_password_in_a_url_is_masked(text, password):
    assert printable(text.format(password)) == text.format("***")


def test_so_is_a_token_but_nothing_that_only_looks_like_one():
    for text in ("http://u:{}@host:9000/a", "https://a.b:{}@s3.example.com", "s3://u:{}@bucket"):
        for password in ("12/ab", "12/a?b", "12?ab"):
            assert printable(text.format(password)) == text.format("***")
    for text in ("not 'http://u:{}@host:9000'.", "https://u:{}@s3.example.com/a is no URL"):
        assert printable(text.format("correct horse battery")) == text.format("***")
    for text in ("https://{}@host/", "not 'u:{}@proxy:3128'.", "https://a/b?sv=1&sig={}&se=2"):
        assert printable(text.format("s3cret")) == text.format("***")
    assert printable("https://s3@cret@host/") == "https://***@host/"
    assert "s3cret" not in printable("http://localhost:7421/u:s3cret@example.com")
    for text in (
        "http://host:7421/save?name=runs/a@prod",
        "http://host:7421/save?name=runs/a@prod.eu",
        "http://minio:9000/ckpt?list-type=2&prefix=runs/a@prod.eu",
        "Cannot use s3://bucket: it refuses me@example.com",
        "http://host:7421 refuses me@example.com",
        "http://[::1]:7421/runs/a@prod",
        "http://localhost:7421/runs/gpt@prod.eu and http://10.0.0.7:80/runs/gpt@prod.eu/a.json",
        "http://host:7421/runs/12@v1.2 and http://host:7421/runs/acc@top.pt",
        "s3://bucket/12:30/step-1.pt@3e71c4",
        "runs/epoch=3-val:acc@1:0.93.ckpt and val:0.5@step:100.pt",
        "runs/12:30@prod by me@host (127.0.0.1)",
    ):
        assert printable(text) == text


def test_no_refusal_shows_a_password(runs, tmp_path):
    url, serve = "http://user:s3cret@127.0.0.1:1", ["serve", runs, "--store", tmp_path / "store"]
    for arguments in (
        *([*serve, flag, url] for flag in ("--etcd", "--remote", "--grpc", "--keep-last")),
        ["ls", "--server", url.removeprefix("http://") + "x"],
        ["check", "s3://user:s3cret@bucket/a.pt"],
    ):
        done = cli(*arguments)
        assert done.returncode == 2 and "s3cret" not in done.stdout + done.stderr, arguments


def test_an_endpoints_password_is_in_no_error(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        monkeypatch.setenv(
            "AWS_ENDPOINT_URL", f"http://u:s3cret@127.0.0.1:{unused.getsockname()[1]}"
        )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    (source := ObjectSource("s3://bucket"))._options["retry_config"]["max_retries"] = 0
    for call in (source.get, source.just_below):
        with pytest.raises((ckptd.CkptdError, OSError)) as raised:
            call("a")
        assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:1",
        "http://127.0.0.1:1\r",
        "http://127.0.0.1:99999",
        "http://localhost:1/s3cret@127.0.0.1",
        "http://u:s3cret ^@127.0.0.1:1",
    ],
)
def test_an_endpoint_that_is_no_url_is_refused_and_not_shown(monkeypatch, url):
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, url if "URL" in name else "dummy")
    with pytest.raises(ckptd.CkptdError, match=r"^AWS_ENDPOINT_URL is not a URL") as raised:
        ObjectSource("s3://bucket").get("a")
    assert "s3cret" not in str(raised.value)


def test_ps_shows_no_password_of_a_job(tmp_path):
    flags = ["--webhook", "http://127.0.0.1:1/s3cret", "--exclude", "ftp://u:s3cret@host"]
    show = "for p in $PPID $(cat /proc/$PPID/task/*/children); do cat /proc/$p/cmdline; done"
    done = cli("run", tmp_path / "out", *flags, "--", "sh", "-c", show)
    assert "ckptd.cli.child" in done.stdout and "s3cret" not in done.stdout + done.stderr
    assert mode_of(tmp_path / "out.ckptd") == 0o700
