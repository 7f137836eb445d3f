"""A real vLLM, and stand-ins for vLLM and SGLang, all on loopback.

tests/client/test_vllm.py holds the real vLLM and its stand-in to the same behaviour. The stand-in
for SGLang follows its source, and has not been compared with a running one.
"""

import contextlib
import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

from daemons import until
from language_models import HEAD, call
from safetensors.torch import load_file
from services import free_ports


@contextlib.contextmanager
def real_vllm(python, model, scratch, *flags, port=None):
    """Yields its URL. `python` is that of an environment which has vLLM."""
    port, environment = port or free_ports(1)[0], dict(os.environ)
    environment.pop("PYTHONPATH", None)
    environment |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CACHE_ROOT": str(scratch / "vllm")}
    environment |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    environment |= {"OMP_NUM_THREADS": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    for library in Path(python).parents[1].glob("lib/libiomp5.so"):  # CPU builds ask for it
        environment["LD_PRELOAD"] = str(library)
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"]
    command += ["--skip-tokenizer-init", "--enforce-eager", *flags]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, env=environment, process_group=0, cwd=scratch) as process:
        try:
            until(lambda: process.poll() is not None or call(f"{url}/health")[0] == 200, 900)
            assert process.poll() is None
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _tensors(directory):
    files = Path(directory).glob("*.safetensors")
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        route, _, query = self.path.partition("?")
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or b"{}")
        action = getattr(self.server, "on" + route.replace("/", "_"), None)
        if self.server.is_dead:
            return  # its process has ended
        if refusal := self.server.refusal(route, self.headers["Authorization"]):
            status, reply = refusal, {}
        else:
            status, reply = action(**fields, **dict(parse_qsl(query))) if action else (404, {})
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class _StandIn(ThreadingHTTPServer):
    """`on_a_b` answers `/a/b`. `while_loading` is called with each path, in mid-reload."""

    def __init__(self, model, root=None, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.root, self._model = root or str(model), model  # a root may be a Hub id
        self.tensors, self.label, self.loads = _tensors(model), "default", []
        self.is_dead = self.is_paused = self.is_partial = self.is_asleep = False
        self.while_loading = lambda path: None
        self.can_read = lambda path: True
        self._core = threading.Condition()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def refusal(self, route, authorization):
        return None

    def _read(self, path):
        """The tensors there, and whether they fit."""
        self.loads.append(path)
        self.while_loading(path)
        new = _tensors(self._model if path == self.root else path) if self.can_read(path) else {}
        return new, all(t.shape == self.tensors.get(name, t).shape for name, t in new.items())

    def on_v1_completions(self, **_):
        with self._core:
            self._core.wait_for(lambda: not self.is_paused)
            if self.is_partial or self.is_asleep:
                self.is_dead = True
                return 500, {}
            return 200, {"choices": [{"token_ids": [int(self.tensors[HEAD].sum(1).argmax())]}]}


class Vllm(_StandIn):
    """After a tensor of the wrong shape, one more reload fails, and the next leaves the head.

    A sleep is a pause too, and a reload or a request during it is fatal.
    """

    _spoilt_for = 0

    def on_sleep(self):
        with self._core:
            self.is_asleep = self.is_paused = True
        return 200, {}

    def on_wake_up(self):
        self.is_asleep = False
        return self.on_resume()

    def on_is_sleeping(self):
        with self._core:
            return 200, {"is_sleeping": self.is_asleep or self.is_paused}

    def on_metrics(self):
        labels = 'engine="0",model_name="a",sleep_state="awake"'
        return 200, f"vllm:engine_sleep_state{{{labels}}} {float(not self.is_asleep)}\n"

    def on_v1_models(self):
        return 200, {"data": [{"root": self.root}]}

    def on_weight_info(self):
        with self._core:
            return 200, {"weight_version": self.label}

    def on_update_weight_version(self, new_version):
        self.label = new_version
        return 200, {}

    def on_is_paused(self):
        with self._core:
            return 200, {"is_paused": self.is_paused}

    def on_pause(self, mode="abort", clear_cache="true"):
        assert (mode, clear_cache) == ("keep", "true"), "no other pause is stood in for"
        with self._core:
            self.is_paused = True
        return 200, {}

    def on_resume(self):
        with self._core:
            self.is_paused = False
            self._core.notify_all()
        return 200, {}

    def on_collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        with self._core:
            self.is_partial, self.is_dead = True, self.is_asleep
            new, fits = self._read(kwargs["weights_path"])
            self._spoilt_for = self._spoilt_for - 1 if fits else 3
            if not new or self._spoilt_for > 1:
                return 500, {"error": "the worker failed"}
            if self._spoilt_for == 1:
                del new[HEAD]
            self.tensors, self.is_partial = self.tensors | new, False
        return 200, {"results": [None]}


class LoraVllm(Vllm):
    """It keeps an adapter's path, and dies if a request finds nothing there. A key guards /v1."""

    def __init__(self, model, port=0, api_key=None):
        self.adapters, self.api_key = {}, api_key
        super().__init__(model, port=port)

    def refusal(self, route, authorization):
        is_guarded = self.api_key and route.startswith("/v1")
        return 401 if is_guarded and authorization != f"Bearer {self.api_key}" else None

    def on_v1_models(self):
        cards = [{"id": n, "root": path, "parent": self.root} for n, path in self.adapters.items()]
        return 200, {"data": [{"id": self.root, "root": self.root, "parent": None}, *cards]}

    def on_v1_load_lora_adapter(self, lora_name, lora_path, load_inplace=False):
        if lora_name == self.root or (lora_name in self.adapters and not load_inplace):
            return 400, {}
        self.loads.append(lora_path)
        if not (config := Path(lora_path, "adapter_config.json")).exists():
            return 404, {"error": {"message": f"No adapter found for {lora_path}"}}
        if json.loads(config.read_text())["r"] > 16:
            return 500, {"error": {"message": "LoRA rank is greater than max_lora_rank 16."}}
        self.adapters[lora_name] = lora_path
        return 200, f"Success: LoRA adapter '{lora_name}' added successfully."

    def on_v1_completions(self, model=None, **_):
        if model is None:
            return super().on_v1_completions()
        if model not in self.adapters:
            return 404, {}
        if not (factors := _tensors(self.adapters[model])):
            self.is_dead = True
            return 500, {}
        (up,) = (tensor for name, tensor in factors.items() if "lora_B" in name)
        return 200, {"choices": [{"token_ids": [int((self.tensors[HEAD] @ up).sum(1).argmax())]}]}


class Sglang(_StandIn):
    """Each update renames the model, and needs an admin key. Other routes take only the API key.

    A path is resolved against `cwd`. One that is not there is a Hub id, of the first model.
    """

    def __init__(self, model, *, name=None, cwd="/nowhere", admin_key="admin", api_key=None):
        self.loaded, self.name, self._cwd = str(model), name or str(model), cwd
        self.admin_key, self.api_key = admin_key, api_key
        super().__init__(model)

    def refusal(self, route, authorization):
        is_update = route == "/update_weights_from_disk"
        if not (key := self.admin_key if is_update else self.api_key):
            return 403 if is_update else None
        return None if authorization == f"Bearer {key}" else 401

    def on_model_info(self):
        return 200, {"model_path": self.loaded, "weight_version": self.label}

    def on_v1_models(self):
        return 200, {"data": [{"id": self.name, "root": self.name}]}

    def on_v1_responses(self, model):
        return (200 if model == self.name else 404), {}

    def on_update_weights_from_disk(self, model_path, weight_version=None):
        with self._core:
            path = os.path.join(self._cwd, model_path)
            is_here = os.path.isabs(model_path) or os.path.isdir(path)
            new, fits = self._read(os.path.realpath(path if is_here else self.root))
            self.is_dead = not fits
            if not (new and fits):
                return 400, {"success": False}
            self.tensors, self.loaded, self.name = self.tensors | new, model_path, model_path
            self.label = weight_version or self.label
        return 200, {"success": True}
