"""The Helm chart, and a stand-in for the kubelet that runs what it renders.

A container is a bubblewrap sandbox with this host's programs, and with process ids, a host name
and volumes of its own. Pods share this host's loopback, so each has an address there, which takes
the place of 0.0.0.0. Nothing else in a container's command or variables is changed.
"""

import base64
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest
import yaml
from daemons import until
from services import program

TOP = Path(__file__).parents[2]
CHART = TOP / "deploy/helm/ckptd"
NAMESPACE = "team"


def helm(*arguments, values=None, kubeconfig=os.devnull):
    command = [program("helm"), *map(str, arguments), f"--namespace={NAMESPACE}"]
    command += [] if values is None else ["--values=-"]
    with tempfile.TemporaryDirectory() as home:
        variables = {"HOME": home, "KUBECONFIG": str(kubeconfig)}
        return subprocess.run(
            command, input=json.dumps(values), env=variables, capture_output=True, text=True
        )


def render(release, **values):
    """The release's objects, by kind. The Services, of which there may be two, by name."""
    result = helm("template", release, CHART, values=values)
    assert result.returncode == 0, result.stderr
    return {
        each["metadata"]["name"] if each["kind"] == "Service" else each["kind"]: each
        for each in filter(None, yaml.safe_load_all(result.stdout))
    }


class Container:
    def __init__(self, command, variables, log):
        self._log = log
        with log.open("w") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self.process = psutil.Popen(command, env=variables, **options)

    def log(self):
        return self._log.read_text()

    def says(self, text):
        until(lambda: text in self.log() or self.process.poll() is not None, 150)
        assert text in self.log()

    def signal(self, number):
        """To its process 1, whose end is that of all the others."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for first in self.process.children():
                first.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait(30)

    def status(self):
        return self.process.wait(150)


class Cluster(contextlib.ExitStack):
    """Holds the claims and the host names. `outside` is at /outside in each container."""

    def __init__(self, top):
        super().__init__()
        if subprocess.run([program("bwrap"), "--bind", "/", "/", "true"]).returncode:
            pytest.skip("no sandbox can be made")
        self.top, self.outside, self.hosts = top, top / "outside", top / "hosts"
        self.outside.mkdir()
        self.hosts.write_text("127.0.0.1 localhost\n")
        self._network, self._addresses = f"127.{random.randrange(1, 255)}.{os.getpid() % 256}", {}

    def address_of(self, *names):
        if names not in self._addresses:
            self._addresses[names] = f"{self._network}.{len(self._addresses) + 1}"
            with self.hosts.open("a") as hosts:
                print(self._addresses[names], *names, file=hosts)
        return self._addresses[names]


class Pod:
    """A new Pod of a release's Job, StatefulSet or Deployment, with new scratch volumes."""

    def __init__(self, cluster, release, kind, index=0):
        self._cluster, self._release, owner = cluster, release, release[kind]
        self._spec = owner["spec"]["template"]["spec"]
        self._top = Path(tempfile.mkdtemp(dir=cluster.top))
        self._host = f"{owner['metadata']['name']}-{index}"
        subdomain = self._spec.get("subdomain", owner["spec"].get("serviceName"))
        names = [f"{self._host}.{subdomain}.{NAMESPACE}.svc.cluster.local"] * bool(subdomain)
        self._address = cluster.address_of(*names, self._host)
        uid = owner["metadata"].setdefault("uid", str(uuid.uuid4()))
        self._fields = {
            "metadata.labels['batch.kubernetes.io/controller-uid']": uid,
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
        }

    def volume(self, name):
        volume = next((each for each in self._spec["volumes"] if each["name"] == name), {})
        claim = volume.get("persistentVolumeClaim")
        path = self._cluster.top / "claims" / claim["claimName"] if claim else self._top / name
        if not path.exists():
            path.mkdir(parents=True)
            if wanted := volume.get("secret"):
                secret = self._release["Secret"]
                assert wanted["secretName"] == secret["metadata"]["name"]
                for item in wanted.get("items") or [{"key": k, "path": k} for k in secret["data"]]:
                    (path / item["path"]).write_bytes(base64.b64decode(secret["data"][item["key"]]))
        return path

    def start(self, name, command=None):
        """Start a container, or run a command with its variables and volumes, as `exec` does."""
        every = self._spec.get("initContainers", []) + self._spec["containers"]
        (container,), variables = [each for each in every if each["name"] == name], {}

        def expanded(text):
            return re.sub(r"\$\((\w+)\)", lambda found: variables.get(found[1], found[0]), text)

        for item in container["env"]:
            field = item.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            value = self._fields[field] if field else expanded(item["value"])
            variables[item["name"]] = value.replace("0.0.0.0:", f"{self._address}:")
        words = command or container.get("command", ["ckptd"]) + container.get("args", [])
        command = [*self._sandbox(container), *map(expanded, words)]
        image = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "PYTHONPATH": str(TOP)}
        image |= {"HOME": "/tmp", "USER": "ckptd", "OMP_NUM_THREADS": "1"}
        started = Container(command, image | variables, self._top / f"{uuid.uuid4()}.log")
        self._cluster.callback(lambda: print(f"{self._host} {name}:\n{started.log()}"))
        self._cluster.callback(started.kill)
        return started

    def _sandbox(self, container):
        words = [program("bwrap"), "--unshare-pid", "--as-pid-1", "--die-with-parent"]
        words += ["--unshare-uts", "--hostname", self._host, "--chdir", "/"]
        words += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
        for mount in container["volumeMounts"]:
            bind = "--ro-bind" if mount.get("readOnly") else "--bind"
            words += [bind, self.volume(mount["name"]), mount["mountPath"]]
        for path in ("/usr", "/bin", "/lib", "/lib64", "/sys", sys.base_prefix, sys.prefix, TOP):
            words += ["--ro-bind-try", path, path]
        words += ["--ro-bind", self._cluster.hosts, "/etc/hosts"]
        words += ["--bind", self._cluster.outside, "/outside"]
        is_fixed = container["securityContext"].get("readOnlyRootFilesystem")
        return [*map(str, words), *["--remount-ro", "/"] * bool(is_fixed)]
