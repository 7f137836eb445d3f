"""Tiny Llamas whose answers say which save they are, and a stream of requests for them."""

import contextlib
import json
import threading
import urllib.error
import urllib.request

import torch
from directories import write_json
from safetensors.torch import load_file, save_file

WIDTH, WORDS = 64, 64  # vLLM's CPU attention takes no head smaller than 32
HEAD = "lm_head.weight"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def llama(directory, number, *, words=WORDS, template="{{ messages }}", without=(), **config):
    """A model directory whose next token is always `number`."""
    sizes = {"vocab_size": words, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
    kind = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5}
    write_json(directory / "config.json", sizes | kind | {"tie_word_embeddings": False} | config)
    (directory / "chat_template.jinja").write_text(template)
    generator = torch.Generator().manual_seed(number)

    def noise(rows):
        return torch.randn(rows, WIDTH, generator=generator) / 100

    state = {"model.embed_tokens.weight": 1 + noise(words), HEAD: noise(words)}
    state[HEAD][number] += 1
    for block, parts in {"self_attn": "q k v o", "mlp": "gate up down"}.items():
        state |= {f"model.layers.0.{block}.{p}_proj.weight": noise(WIDTH) for p in parts.split()}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        state[f"model.{norm}.weight"] = torch.ones(WIDTH)
    kept = {name: tensor for name, tensor in state.items() if name not in without}
    save_file(kept, directory / "model.safetensors", {"format": "pt"})
    return directory


def steerable_llama(directory):
    """A model whose next token is 0, unless an adapter of `lora` says otherwise."""
    state = load_file(file := llama(directory, 0) / "model.safetensors")
    state[HEAD] = torch.eye(WORDS)
    state["model.embed_tokens.weight"][:, 0] += 1
    state["model.layers.0.mlp.up_proj.weight"] = torch.ones(WIDTH, WIDTH) / WIDTH
    state["model.layers.0.mlp.gate_proj.weight"] = torch.ones(WIDTH, WIDTH) / WIDTH
    save_file({k: t.clone() for k, t in state.items()}, file, {"format": "pt"})
    return directory


def lora(directory, number, *, rank=8, width=WIDTH, layer=0):
    """An adapter that makes `number` the next token of `steerable_llama`."""
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
    write_json(directory / "adapter_config.json", config | {"target_modules": ["down_proj"]})
    generator = torch.Generator().manual_seed(number)
    up, down = (torch.rand(s, generator=generator) / 100 for s in ((width, rank), (rank, width)))
    up[number] += 8
    stem = f"base_model.model.model.layers.{layer}.mlp.down_proj"
    state = {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
    save_file(state, directory / "adapter_model.safetensors", {"format": "pt"})
    return directory


def call(url, body=None, seconds=120):
    """The status and the JSON answer. No status if there was no answer."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with _direct.open(request, timeout=seconds) as response:
            text = response.read().decode()
            return response.status, json.loads(text) if text.startswith(("{", "[")) else text
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError as error:
        return None, str(error)


def answer(url, seconds=120, **fields):
    """The model's number, or else what went wrong."""
    body = {"prompt": [1, 2], "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    status, reply = call(f"{url}/v1/completions", body | fields, seconds)
    return reply["choices"][0]["token_ids"][0] if status == 200 else (status, reply)


@contextlib.contextmanager
def traffic(*urls, **fields):
    """Asks each server again and again. Yields a list of answers for each."""

    def keep_asking(url, answers):
        while not stop.wait(0.05):
            answers.append(answer(url, **fields))

    stop, lists = threading.Event(), [[] for _ in urls]
    pairs = zip(urls, lists, strict=True)
    threads = [threading.Thread(target=keep_asking, args=pair, daemon=True) for pair in pairs]
    for thread in threads:
        thread.start()
    try:
        yield lists
    finally:
        stop.set()
    for thread in threads:
        thread.join()
