"""Clients that know nothing of ckptd: the Hub's, curl and grpcurl."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import hub_environment, until
from directories import contents, sharded, write_json
from saves import diverged, flip, save, weights


def tool(name):
    path = shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return path or pytest.skip(f"{name} is not installed")


def test_snapshot_download_and_hf_download(run, tmp_path):
    pytest.importorskip("huggingface_hub")
    for step in (1, 2):
        write_json(sharded(run / f"step-{step}", step) / "more/a b.json", {"step": step})
    first, second = (run.client.wait(run / f"step-{step}").version for step in (1, 2))
    run.client.tag(f"{run.name}@{first}", "prod")
    leaf, environment = run.path.name, hub_environment(run.daemon, tmp_path)
    script = (
        "import sys, huggingface_hub as hub\n"
        "for revision in sys.argv[1:]:\n"
        "    try: print(hub.snapshot_download('runs', revision=revision))\n"
        "    except hub.errors.RevisionNotFoundError: print('none')"
    )
    revisions = [leaf, f"{leaf}/step-1", first, f"{leaf}@prod", "nothing"]
    output = subprocess.check_output([sys.executable, "-c", script, *revisions], env=environment)
    paths = [Path(line) for line in output.decode().splitlines()]
    assert [path.name for path in paths] == [second, first, first, first, "none"]

    command = [tool("hf"), "download", "runs", "--revision", leaf, "--local-dir", tmp_path / "got"]
    subprocess.run(command, env=environment, check=True)
    for file in contents(source := run / "step-2"):
        expected = (source / file).read_bytes()
        assert (paths[0] / file).read_bytes() == (tmp_path / "got" / file).read_bytes() == expected


def test_revisions_refs_commits_and_digests(run, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    for step in (1, 2, 3):
        write_json(sharded(run / f"step-{step}", step) / "more/a.json", {"step": step})
    first, second, third = (run.client.wait(run / f"step-{n}").version for n in (1, 2, 3))
    for tag in ("prod", "step-2"):
        run.client.tag(f"{run.name}@{first}", tag)
    run.client.reject(f"{run.name}@{third}")
    api = hub.HfApi(f"http://{run.daemon.http}", token=False)

    meanings = {"main": second, "prod": first, "refs/tags/step-2": first, first[:7]: first}
    for revision, version in (meanings | {"step-2": second}).items():
        assert api.model_info(run.name, revision=revision).sha == version
    for revision in ("staging", first[:3], "step-3", third[:12]):
        with pytest.raises(hub.errors.RevisionNotFoundError):
            api.model_info(run.name, revision=revision)
    tree = {each.path: each for each in api.list_repo_tree(run.name, revision="prod")}
    file = next(path for path in tree if path.endswith(".safetensors"))
    asked = ["more", "absent", file, "mor"]
    assert api.get_paths_info(run.name, asked, revision="refs/tags/prod") == [
        tree["more"],
        tree[file],
    ]
    (found,) = api.get_paths_info(run.name, "more/a.json", expand=True)
    assert found.size == (run / "step-2/more/a.json").stat().st_size
    with pytest.raises(hub.errors.RevisionNotFoundError):
        api.get_paths_info(run.name, "more", revision="staging")
    api.auth_check(run.name)
    with pytest.raises(hub.errors.RepositoryNotFoundError):
        api.auth_check("runs/absent")
    with pytest.raises(hub.errors.HfHubHTTPError, match="Nothing can be uploaded"):
        api.auth_check(run.name, write=True)
    refs = api.list_repo_refs(run.name, include_pull_requests=True)
    listed = {ref.name: ref.target_commit for ref in refs.branches + refs.tags}
    assert listed == {"main": second, "prod": first, "step-2": first}
    for revision, history in [(None, [second, first]), ("prod", [first])]:
        assert [c.commit_id for c in api.list_repo_commits(run.name, revision=revision)] == history

    for file in api.model_info(run.name, files_metadata=True).siblings:
        data = (run / "step-2" / file.rfilename).read_bytes()
        if file.rfilename.endswith(".safetensors"):
            assert file.lfs.sha256 == hashlib.sha256(data).hexdigest()
        else:
            assert file.blob_id == hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
    folders = [e.path for e in api.list_repo_tree(run.name) if isinstance(e, hub.RepoFolder)]
    assert folders == ["more"]

    def hf(*arguments):
        environment = hub_environment(run.daemon, tmp_path)
        return subprocess.run([tool("hf"), *arguments, run.name], env=environment).returncode

    assert hf("download") == hf("cache", "verify") == 0
    flip(max(tmp_path.glob("hub/**/blobs/*"), key=os.path.getsize), 100)
    assert hf("cache", "verify") == 1


def test_the_commits_of_a_file_in_a_step_directory_include_the_earlier_steps(run):
    paths = [save(weights(step), run / f"step_{step}/model.pt") for step in (10, 20, 30)]
    versions = [run.client.wait(path).version for path in paths]
    _, body = run.daemon.request(f"/api/models/{run.name}/commits/step_20/model.pt")
    assert [commit["id"] for commit in json.loads(body)] == [versions[1], versions[0]]


def test_a_sha256_is_worked_out_once_on_demand_and_only_of_sound_bytes(run):
    def etag(**headers):
        response, _ = run.daemon.request(f"/{run.name}/resolve/main/a.pt", headers)
        return response.status, response.headers["ETag"]

    report = run.client.wait(path := save(weights(rows=20_000) | {run.name: 1}, run / "a.pt"))
    expected = f'"{hashlib.sha256(path.read_bytes()).hexdigest()}"'
    kept = run.daemon.store / "mirrors" / report.version / "digests/0"
    _, interim = etag(Range="bytes=0-9")
    assert interim != expected and not kept.exists()

    run.daemon.rot(report, 3_500_000)
    assert etag()[0] == 200 and until(lambda: etag() == (200, expected))
    written_at = kept.stat().st_mtime_ns
    assert etag(Range="bytes=0-9") == (206, expected)
    for tag in (interim, expected):
        assert etag(**{"Range": "bytes=0-9", "If-Range": tag}) == (206, tag)
    assert kept.stat().st_mtime_ns == written_at


def test_curl_resumes_and_never_gets_a_rotten_byte(run, tmp_path):
    report = run.client.wait(path := save(weights(rows=9000) | {run.name: 1}, run / "a.pt"))
    run.client.wait(save(diverged(), run / "a-2.pt"))
    data, got = path.read_bytes(), tmp_path / "got"
    url = f"http://{run.daemon.http}/runs/resolve/{run.path.name}/a.pt"
    curl = [tool("curl"), "--fail", "--silent", "--noproxy", "*", "-C", "-", "-o", got, url]
    got.write_bytes(data[:1_234_567])
    run.daemon.rot(report, 3_500_000)
    assert subprocess.run(curl).returncode == 0 and got.read_bytes() == data

    got.unlink()
    subprocess.run([*curl, "--head"], check=True)  # or hashing would find the rot before any byte
    got.unlink()
    path.unlink()
    run.daemon.rot(report, 3_500_000)
    assert subprocess.run(curl).returncode != 0 and data.startswith(got.read_bytes())


def test_ranges_and_errors(run):
    report = run.client.wait(path := save(weights(), run / "a.pt"))
    route, data = f"/runs/resolve/{report.version}/a.pt", path.read_bytes()
    for headers, status, expected in [
        ({"Range": "bytes=5-9"}, 206, data[5:10]),
        ({"Range": "bytes=-7"}, 206, data[-7:]),
        ({"Range": "bytes=5-9", "If-Range": '"another"'}, 200, data),
        ({"Range": "bytes=1-2,5-6"}, 200, data),
    ]:
        response, body = run.daemon.request(route, headers)
        assert (response.status, body) == (status, expected)
    assert run.daemon.request(route, {"Range": f"bytes={len(data)}-"})[0].status == 416
    for wrong, code in [
        (f"{route}%0d%0aX:%ff", "EntryNotFound"),
        ("/runs/resolve/nothing/a.pt", "RevisionNotFound"),
        ("/api/models/other", "RepoNotFound"),
    ]:
        assert run.daemon.request(wrong)[0].headers["X-Error-Code"] == code


def test_grpcurl(run):
    def call(method, request):
        command = [tool("grpcurl"), "-plaintext", "-d", json.dumps(request), run.daemon.grpc]
        output = subprocess.check_output([*command, f"ckptd.v1.Checkpoints/{method}"])
        return json.JSONDecoder().raw_decode(output.decode())[0]

    run.client.wait(path := save(weights(), run / "a.pt"))
    report = call("List", {"ref": run.name})["report"]
    assert report["status"] == "STATUS_VALID"
    answer = call("Read", {"version": report["version"], "ranges": [{"size_bytes": 300}]})
    assert base64.b64decode(answer["data"]) == path.read_bytes()[:300]
