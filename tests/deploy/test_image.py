"""deploy/Dockerfile, built by buildah and run in a sandbox. It needs root, and no registry."""

import json
import os
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest
import torch
from saves import save
from tiny_models import logits, prefixed, published, tiny

pytestmark = [pytest.mark.image, pytest.mark.timeout(3600)]

TOP = Path(__file__).parents[2]
BASE = "docker.io/library/python:3.11-slim"
USER = "4321"  # not the image's own, and with no name

# The job saves through a Guard. Then a follower's daemon serves that save as a model.
TRAINER = """
import ckptd, shutil
path = "/data/out/step-1.pt"
print(ckptd.Guard().save(lambda: shutil.copy("/data/save.pt", path), path).status)
"""
SCRIPT = """
set -e
mkdir /data/out
ckptd run /data/out -- python -c "$0"
ckptd serve runs=/data/out &
until ckptd ls > /dev/null 2>&1; do kill -0 $!; sleep 1; done
ckptd wait /data/out/step-1.pt >&2
ckptd fetch runs /data/model --to pretrained --base /data/base >&2
kill $!
wait $!
"""


def make_base(buildah, root):
    """Give the name of Python's image to a Debian 12, which has the same Python."""
    packages = "--include=python3,python3-venv,ca-certificates"
    command = ["debootstrap", "--variant=minbase", packages, "bookworm", root]
    subprocess.run(["unshare", "--mount", *command], check=True)  # a kill leaves no mount behind
    (root / "usr/bin/python").symlink_to("python3")
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/host-ca.crt")
    (root / "etc/pip.conf").write_text("[global]\ncert=/etc/host-ca.crt\nfind-links=/wheels\n")
    container = buildah("from", "scratch")
    buildah("add", container, root, "/")
    buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
    buildah("commit", "--rm", container, BASE)


@pytest.fixture
def image(tmp_path):
    """The image's files and its configuration."""
    for program in ("buildah", "debootstrap", "bwrap"):
        assert shutil.which(program), "run .ci/install-tools --image"

    def buildah(*arguments, stdout=subprocess.PIPE):
        storage = [f"--root={tmp_path}/images", f"--runroot={tmp_path}/run"]
        command = ["buildah", *storage, "--storage-driver=overlay", *arguments]
        variables = os.environ | {"BUILDAH_ISOLATION": "chroot"}
        done = subprocess.run(command, env=variables, stdout=stdout, text=True, check=True)
        return (done.stdout or "").strip()

    try:
        make_base(buildah, tmp_path / "root")
        flags = ["--pull-never", f"--build-arg=TORCH_INDEX={os.environ['TORCH_INDEX']}"]
        if os.path.isdir(wheels := os.environ.get("PIP_FIND_LINKS", "")):
            flags.append(f"--volume={os.path.abspath(wheels)}:/wheels:ro")
        buildah("bud", *flags, f"--file={TOP}/deploy/Dockerfile", "--tag=ckptd", TOP, stdout=None)
        config = json.loads(buildah("inspect", "--type=image", "localhost/ckptd"))["OCIv1"]
        container = buildah("from", "--pull-never", "localhost/ckptd")
        yield Path(buildah("mount", container)), config["config"]
    finally:
        buildah("rm", "--all")
        buildah("rmi", "--all", "--force")


def test_the_image_runs_a_job_and_gives_its_save_as_a_pretrained_model(image, tmp_path):
    (root, config), data, model = image, tmp_path / "data", tiny(seed=1)
    assert config["Entrypoint"] == ["ckptd"] and config["User"] == "1000:1000"
    published(tiny(), data / "base")
    save({"model": prefixed("module.", model), "step": 1}, data / "save.pt")
    subprocess.run(["chown", "-R", USER, data], check=True)
    (root / "data").mkdir()
    sandbox = ["bwrap", "--ro-bind", root, "/", "--bind", data, "/data", "--clearenv"]
    sandbox += """--unshare-net --unshare-pid --die-with-parent --proc /proc --dev /dev --chdir /
        --tmpfs /tmp --chmod 1777 /tmp --tmpfs /store --chmod 1777 /store
        --cap-add CAP_SETUID --cap-add CAP_SETGID""".split()  # noqa: SIM905
    user = ["/usr/bin/setpriv", "--reuid", USER, "--regid", USER, "--clear-groups"]
    command = [*sandbox, *user, "/usr/bin/env", *config["Env"], "sh", "-c", SCRIPT, TRAINER]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=900, check=True)
    assert done.stdout == "valid\n"
    assert torch.equal(logits(type(model).from_pretrained(data / "model")), logits(model))
