"""The files that go with a model's weights: its config, tokenizer and processor."""

import json
import posixpath
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptd.models import shards
from ckptd.types.errors import CkptdError, reason
from ckptd.types.tokenizer_files import TOKENIZER, VOCABULARY

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

_OTHER = re.compile(r"(generation_|\w*processor_|quantize_|hf_quant_|adapter_)?config\.json")
_CODE = re.compile(r"\w+\.py")  # copied where a config names it, and never run

Read = Callable[[list[str]], list[bytes]]


@dataclass
class Companions:
    """The contents of a model's other files, by their names in the new directory."""

    files: dict[str, bytes]
    is_own: bool  # the config came with the save
    base_names: list[str]  # the keys of the base's weights, if it has any

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files

    @property
    def has_tokenizer(self) -> bool:
        return any(map(VOCABULARY.fullmatch, self.files))


def gather(paths: Collection[str], read: Read, select: str | None, base: str | None) -> Companions:
    """Collect a model's other files from the save, and from the base for any that it lacks.

    A tokenizer is taken whole from one place or the other.
    """
    own = _from_save(paths, read, select)
    files, names = dict(own), list[str]()
    if base is not None:
        theirs, names = from_base(base)
        kinds = {
            str(parsed(each, CONFIG).get("model_type")) for each in (own, theirs) if CONFIG in each
        }
        names = names if len(kinds) == 1 else []  # another model may lend its tokenizer
        has_tokenizer = any(map(VOCABULARY.fullmatch, own))
        for name, data in theirs.items():
            if not (has_tokenizer and TOKENIZER.fullmatch(name)):
                files.setdefault(name, data)
    if ADAPTER_CONFIG in own:
        files.pop(CONFIG, None)  # it would make loaders look for the whole model here
    elif CONFIG not in files:
        where = "The save has no" if base is None else f"Neither the save nor {base} has a"
        raise CkptdError(
            f"{where} {CONFIG} of transformers. Give --base DIR, the directory of the model that "
            "training began with."
        )
    return Companions(files, bool(own.keys() & {CONFIG, ADAPTER_CONFIG}), names)


def _from_save(paths: Collection[str], read: Read, select: str | None) -> dict[str, bytes]:
    """Read them from the folder nearest to the selection, as verl's `actor/huggingface/`."""
    steps = (select or "").strip("/").split("/")

    def distance(folder: str) -> tuple[int, int, str]:
        shared = posixpath.commonpath(["/" + folder, "/" + "/".join(steps)])
        return -len(shared), folder.count("/") + bool(folder), folder

    def take(folder: str) -> dict[str, bytes]:
        names = [path.removeprefix(folder) for path in paths if path.startswith(folder)]
        return _wanted(names, lambda wanted: read([folder + name for name in wanted]))

    def folders(is_sign: Callable[[str], object]) -> list[str]:
        signs = ((path, posixpath.basename(path)) for path in paths)
        return sorted({p.removesuffix(leaf) for p, leaf in signs if is_sign(leaf)}, key=distance)

    files: dict[str, bytes] = {}
    for folder in folders(lambda leaf: leaf in (CONFIG, ADAPTER_CONFIG)):
        if (found := take(folder)).keys() & {CONFIG, ADAPTER_CONFIG}:
            files = found
            break
    if not any(map(VOCABULARY.fullmatch, files)):
        for folder in folders(VOCABULARY.fullmatch)[:1]:
            files |= {n: data for n, data in take(folder).items() if TOKENIZER.fullmatch(n)}
    return files


def from_base(base: str) -> tuple[dict[str, bytes], list[str]]:
    top = Path(base)
    try:
        found = (*top.iterdir(), *top.glob("additional_chat_templates/*"))
        names = [str(path.relative_to(top)) for path in found if path.is_file()]
        files = _wanted(names, lambda wanted: [(top / name).read_bytes() for name in wanted])
        files.pop(ADAPTER_CONFIG, None)
        return files, shards.keys_in(top)
    except (OSError, ValueError) as error:
        raise CkptdError(f"Cannot read --base {base}: {reason(error)}.") from None


def _wanted(names: list[str], read: Read) -> dict[str, bytes]:
    chosen = sorted(n for n in names if TOKENIZER.fullmatch(n) or _OTHER.fullmatch(n))
    files = dict(zip(chosen, read(chosen), strict=True))
    if CONFIG in files and not {"model_type", "architectures"} & parsed(files, CONFIG).keys():
        del files[CONFIG]  # a trainer's own settings
    if any(b'"auto_map"' in data for name, data in files.items() if name.endswith(CONFIG)):
        code = sorted(filter(_CODE.fullmatch, names))
        files.update(zip(code, read(code), strict=True))
    return files


def parsed(files: dict[str, bytes], name: str) -> dict[str, Any]:
    try:
        value = json.loads(files[name])
    except (ValueError, RecursionError) as error:
        raise CkptdError(f"{name} is not JSON: {reason(error)}.") from None
    return value if isinstance(value, dict) else {}


def with_dtype(config: dict[str, Any], dtype: str, *, is_top: bool = True) -> dict[str, Any]:
    """Return the config with its dtype changed.

    transformers 4 calls it `torch_dtype`, and a part such as `text_config` may have its own.
    """
    keys = [key for key in ("dtype", "torch_dtype") if config.get(key)]
    if is_top and not keys:
        keys = ["dtype"]
    parts = {
        key: with_dtype(part, dtype, is_top=False)
        for key, part in config.items()
        if key.endswith("config") and isinstance(part, dict) and key != "quantization_config"
    }
    return config | parts | dict.fromkeys(keys, dtype)
