"""Telling whoever uses a followed checkpoint that it has changed."""

import http.client
import json
import os
import signal
import subprocess
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ckptd.formats import registry
from ckptd.formats.description import OtherFormat, Refusal
from ckptd.formats.reader import FileReader
from ckptd.types.errors import CkptdError, reason
from ckptd.types.report import Report
from ckptd.types.text import listing, shorten

_SECONDS = 1800  # a large model takes minutes


class Update(NamedTuple):
    """A version that is now on this host."""

    report: Report
    path: Path  # of this version alone, unlike the link
    previous: Path | None  # the last version that everyone took


Reload = Callable[[Update], None]  # raises CkptdError


def command(text: str) -> Reload:
    """Names reach the shell as variables, never as a part of the command."""

    def run(update: Update) -> None:
        variables = {
            "CKPTD_PATH": str(update.path),
            "CKPTD_NAME": update.report.name or "",
            "CKPTD_VERSION": update.report.version or "",
        }
        environment = os.environ | variables
        with subprocess.Popen(
            text, shell=True, env=environment, stdin=subprocess.DEVNULL, process_group=0
        ) as process:
            try:
                process.wait(_SECONDS)
            except subprocess.TimeoutExpired:
                raise CkptdError(
                    f"The --exec command took over {_SECONDS // 60} minutes."
                ) from None
            finally:
                if process.returncode is None:  # it must not outlive `follow`
                    os.killpg(process.pid, signal.SIGKILL)
        if status := process.returncode:
            raise CkptdError(f"The --exec command ended with status {status}.")

    return run


def vllm(url: str) -> Reload:
    server = _Server("--vllm", url)

    def reload_from(path: Path) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
        server.post("/collective_rpc", body)

    def run(update: Update) -> None:
        # vLLM only logs the weights that a checkpoint lacks, and keeps its old ones.
        names = _weight_names(update.path)
        if not names:
            raise CkptdError(f"{update.report.name} is not a model directory, which vLLM needs.")
        if update.previous and (lost := _weight_names(update.previous) - names):
            raise CkptdError(
                f"vLLM is not reloaded: the new version lacks {listing(sorted(lost))}."
            )
        server.post("/pause?mode=wait", {})  # the default mode drops running requests
        try:
            reload_from(update.path)
        except CkptdError:
            if update.previous:  # it reloads in place, and so stays paused unless this works
                reload_from(update.previous)
                server.post("/resume", {})
            raise
        server.post("/resume", {})

    return run


def sglang(url: str, key: str | None) -> Reload:
    server = _Server("--sglang", url, key)

    def run(update: Update) -> None:
        body = {"model_path": str(update.path), "weight_version": update.report.version}
        answer = server.post("/update_weights_from_disk", body)
        if not (isinstance(answer, dict) and answer.get("success") is True):
            raise CkptdError(f"SGLang did not take the weights: {shorten(json.dumps(answer))}")

    return run


def _weight_names(directory: Path) -> set[str]:
    names: set[str] = set()
    for path in (*directory.glob("*.safetensors"), *directory.glob("pytorch_model*.bin")):
        try:
            with FileReader(path) as reader:
                names |= {tensor.name for tensor in registry.describe(reader, path.name).tensors}
        except (OSError, Refusal, OtherFormat):
            continue
    return names


class _Server:
    def __init__(self, flag: str, url: str, key: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise CkptdError(f"{flag} takes a URL, such as http://127.0.0.1:8000.")
        self._flag, self._url, self._key = flag, url.rstrip("/"), key
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, route: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(
            self._url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with self._opener.open(request, timeout=_SECONDS) as response:
                return json.loads(response.read() or b"null")
        except urllib.error.HTTPError as error:
            why = f"{error.code} {shorten(error.read(1000).decode(errors='replace'))}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            why = reason(getattr(error, "reason", None) or error)
        raise CkptdError(f"The {self._flag} server failed at {route}: {why}")
