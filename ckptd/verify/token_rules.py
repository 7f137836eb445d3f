"""Whether a tokenizer's special tokens have rows in the embedding, and its end stops generation."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptd.verify.model_rules import Fault, Note, Shapes, vocabularies

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
)
_ROLES = ("eos_token", "bos_token", "pad_token")
_TABLE = re.compile(
    r"(?<![^.])(embed_tokens|embed_in|wte|(word|tok)_embeddings|shared)(\.base_layer)?\.weight$"
)

Json = dict[str, Any]


def faults(config: Json, files: Mapping[str, Json], shapes: Shapes) -> Iterator[Fault]:
    """`files` has those of `FILES` that lie beside the config."""
    settings = files.get("tokenizer_config.json", {})
    ids = _added_tokens(files.get("tokenizer.json", {}), settings)
    if not ids or "auto_map" in config:
        return
    named = files.get("special_tokens_map.json", {}) | settings
    special = {role: text for role in _ROLES if (text := _text(named.get(role))) in ids}
    if tables := [key for key in shapes if len(shapes[key]) == 2 and _TABLE.search(key)]:
        table = max(tables, key=shapes.__getitem__)
        # The text's table may have another name, beside one for sound or images.
        rows = max([shapes[table][0], *vocabularies(config)])
        for text in (*special.values(), *ids):
            if ids[text] >= rows:
                message = (
                    f"The tokenizer gives {text} the id {ids[text]:,}, but {table} has only "
                    f"{shapes[table][0]:,} rows. Call resize_token_embeddings after adding tokens."
                )
                yield (table, message) if text in special.values() else Note(table, message)
                break
    stops = files.get("generation_config.json", config).get("eos_token_id")
    stops = [stops] if type(stops) is int else stops
    generates = "generation_config.json" in files or "ForCausalLM" in str(
        config.get("architectures")
    )
    end = special.get("eos_token")
    if end and generates and type(stops) is list and ids[end] not in stops:
        message = (
            f"The tokenizer ends a text with {end} ({ids[end]:,}), but generation stops only at "
            f"{stops}. If the model was trained to end so, add that id to eos_token_id."
        )
        yield Note("", message)


def _added_tokens(tokenizer: Json, settings: Json) -> dict[str, int]:
    """Return the id of each added token. Special tokens are always among them."""
    by_id, listed = settings.get("added_tokens_decoder"), tokenizer.get("added_tokens")
    pairs: list[tuple[Any, Any]] = []
    if type(by_id) is dict:
        pairs += [(token, int(n)) for n, token in by_id.items() if re.fullmatch("[0-9]{1,9}", n)]
    if type(listed) is list:
        pairs += [(token, token.get("id")) for token in listed if type(token) is dict]
    return {text: n for token, n in pairs if (text := _text(token)) and type(n) is int}


def _text(token: Any) -> str:
    text = token.get("content") if type(token) is dict else token
    return text if type(text) is str else ""
