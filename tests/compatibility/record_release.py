"""Runs a release from git history, and keeps what it stores in releases/VERSION-COMMIT."""

import base64
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import example_runs
from daemons import until
from released import DUMPED_ADDRESS, DUMPED_TOP, HERE, Code, files_in
from services import Etcd

# Marks and the log name who gave an order, and the record is to name no real host.
_ANONYMOUS = """
import getpass, socket
getpass.getuser, socket.gethostname = lambda: "user", lambda: "host"
"""


def record(code, top, target):
    flags = [*example_runs.flags(top, code.is_first_release), "--remote", f"file://{top}/remote"]
    example_runs.write_before_the_store(top / "runs")
    with Etcd(top / "etcd") as etcd:
        with code.daemon(top, *etcd.flags, *flags) as daemon:
            saves = example_runs.write(code, daemon)
            marks = len(list((top / "store/marks").iterdir()))
            until(lambda: len(list((top / "remote/.ckptd/marks").glob("*.json"))) >= marks)
            keys = {k: v.replace(daemon.grpc, DUMPED_ADDRESS) for k, v in _dump(etcd).items()}
        flags = [*etcd.flags, "--etcd-prefix", "/nodes", "--node-local"]
        with code.daemon(top / "a", *flags) as a, code.daemon(top / "b", *flags) as b:
            example_runs.write_shares([a, b])
    example_runs.run_job(code, top)
    (job,) = (*top.glob("state/ckptd-jobs/*"), *top.glob("out.ckptd"))
    parts = {"store": top / "store", "remote": top / "remote", "job": job}
    for store in (job, top / "store", top / "a/store", top / "b/store"):
        (store / ".gitignore").unlink(missing_ok=True)  # or git would leave the record out
    for name, path in (parts | {f"nodes/{node}": top / node / "store" for node in "ab"}).items():
        shutil.copytree(path, target / name)
    for name, content in {"etcd.json": keys, "saves.json": saves}.items():
        (target / name).write_text(json.dumps(content, indent=1) + "\n")
    for path in (target / "etcd.json", target / "job/job.log", *target.glob("**/watched/*")):
        text = path.read_text().replace(str(top), DUMPED_TOP)
        path.write_text(text.replace(f"ckptd-jobs/{job.name}", "ckptd-jobs/out-HASH"))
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
        (code.tree / "sitecustomize.py").write_text(_ANONYMOUS)
        exec(_ANONYMOUS)
        version = code.cli("--version").split()[-1]
        if (target := HERE / "releases" / f"{version}-{commit[:7]}").exists():
            sys.exit(f"{target} exists, and the record of a release is never changed.")
        (scratch / "data").mkdir()
        record(code, scratch / "data", scratch / "record")
        (scratch / "record/commit").write_text(f"{commit}\n")
        shutil.copytree(scratch / "record", target)
    print(f"Wrote {target}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"Usage: {sys.argv[0]} COMMIT")
    main(sys.argv[1])
