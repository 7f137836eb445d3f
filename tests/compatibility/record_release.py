"""Runs a release from git history, and writes releases/VERSION from what it stores and offers."""

import base64
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import example_runs
import offer
from daemons import until
from released import DUMPED_ADDRESS, HERE, Code, files_in
from services import Etcd


def record(commit, code, top, target):
    (offered := target / "offered").mkdir(parents=True)
    (target / "commit").write_text(f"{commit}\n")
    code.module("offer", offered)
    flags = [*example_runs.flags(top), "--remote", f"file://{top}/remote"]
    flags += ["--max-store-size", "1GB"]
    with Etcd(top / "etcd") as etcd, code.daemon(top, *etcd.flags, *flags) as daemon:
        saves = example_runs.write(code, daemon)
        marks = len(list((top / "store/marks").iterdir()))
        until(lambda: len(list((top / "remote/.ckptd/marks").glob("*.json"))) == marks)
        keys = _dump(etcd)
        for part, lines in offer.SERVED.items():
            offer.write(offered / f"{part}.txt", lines(daemon, *daemon.client.ls("runs/b")))
    for part in ("store", "remote"):
        shutil.copytree(top / part, target / part)
    keys = {key: value.replace(daemon.grpc, DUMPED_ADDRESS) for key, value in keys.items()}
    for name, content in {"etcd.json": keys, "saves.json": saves}.items():
        (target / name).write_text(json.dumps(content, indent=1) + "\n")
    for path in (target / "etcd.json", *target.glob("store/watched/*")):
        path.write_text(path.read_text().replace(str(top), "/data"))
    for name, data in files_in(target).items():
        assert bytes(top.parent) not in data, f"{name} holds a path of this machine"


def _dump(etcd):
    pairs = json.loads(etcd.control("get", "--prefix", "/", "--write-out", "json").stdout)["kvs"]
    return {
        base64.b64decode(pair["key"]).decode(): base64.b64decode(pair["value"]).decode()
        for pair in pairs
    }


def main(revision):
    command = ["git", "-C", HERE, "rev-parse", "--verify", f"{revision}^{{commit}}"]
    commit = subprocess.check_output(command, text=True).strip()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        code = Code.from_history(commit, scratch / "code")
        target = HERE / "releases" / code.module("ckptd", "--version").split()[-1]
        if target.exists():
            sys.exit(f"{target} exists, and the record of a release is never changed.")
        (scratch / "data").mkdir()
        record(commit, code, scratch / "data", scratch / "record")
        shutil.copytree(scratch / "record", target)
    print(f"Wrote {target}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"Usage: {sys.argv[0]} COMMIT")
    main(sys.argv[1])
