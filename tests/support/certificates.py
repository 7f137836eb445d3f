"""A CA, and certificates from it, made by openssl."""

import shutil
import subprocess

import pytest


def issue(top, host="127.0.0.1"):
    """A .pem and a .key for each. etcd's gateway refuses a client certificate with a name."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    for name in ("ca", "stranger", "server", "client", "nameless"):
        subject = "/O=ckptd" if name in ("server", "nameless") else f"/CN={name}"
        command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", subject]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        if name not in ("ca", "stranger"):
            command += ["-CA", "ca.pem", "-CAkey", "ca.key"]
            command += ["-addext", f"subjectAltName=IP:{host}"]
            command += ["-addext", "basicConstraints=CA:FALSE"]
        else:
            command += ["-addext", "keyUsage=keyCertSign,digitalSignature"]
        subprocess.run(command, cwd=top, check=True, capture_output=True)
    for name in ("reader", "admin", "wrong"):
        (top / name).write_text(f"s3cret-{name}\n")
    return top
