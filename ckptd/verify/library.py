"""Runs in the load worker: transformers as the judge of its own architectures.

The model is built on the meta device, and the library's own loader gives it meta tensors with the
saved names and shapes. So its renamings, prefixes, ties and lists of keys to ignore all apply, and
no weight is read. Only classes that come with transformers are used, and the Hub is offline.

The first model costs a few seconds and 200 MiB, and DeepSeek-V3's 45,000 weights 7 s more. Of the
1,131 base, language-model and classifier classes of transformers 5.27, the default configs of 1,052
were tried at full size. None got a finding, here or from `model_rules`.
"""

import importlib.util
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
from blake3 import blake3
from cachetools import LRUCache, cached

from ckptd.layouts.opening import open_save
from ckptd.layouts.survey import Surveyor
from ckptd.types.findings import finding
from ckptd.types.report import Finding
from ckptd.types.text import listing, plural, shorten
from ckptd.verify import model_config, model_rules
from ckptd.verify.model_config import Judgement, Model
from ckptd.verify.model_rules import Fault, Note

_OLDEST = (5, 0)  # the first release with this loader
# Keys that name code, as a kernel on the Hub is, or that would bring in a quantizer's library.
_NOT_PASSED = re.compile(r"auto_map|.*_implementation.*|(quantization|fusion)_config")
# What a class leaves out if its constructor is told to, or uses only in pretraining.
# A classifier needs its pooler.
_OPTIONAL = re.compile(r"(?<![^.])(pooler\.|mask_token$|masked_spec_embed$)")


def mismatches(mirror: str, name: str) -> list[Finding]:
    """Return a mirror's `config_mismatch` findings, and a note if its model could not be built."""
    notes = []

    def judge(model: Model) -> Judgement | None:
        answer = _attempt(model)
        if not isinstance(answer, str):
            return answer
        notes.append(finding("load_skipped", f"transformers could not judge the model: {answer}"))
        return None

    checkpoint = Surveyor().at(mirror, copy_of=name or "mirror")
    assert checkpoint
    with open_save(checkpoint) as save:
        return [*model_config.mismatches(save, judge), *notes[:1]]


# Each save of a run has the same answer.
@cached(LRUCache(16), key=lambda model: blake3(json.dumps(model).encode()).digest())
def _attempt(model: Model) -> Judgement | str | None:
    try:
        return judge(model)
    except Exception as error:  # a config may be odd in any way, or need another library
        return shorten(f"{type(error).__name__}: {' '.join(str(error).split())}", 300)


def judge(saved: Model) -> Judgement | None:
    """Return None if transformers is absent, is older than the save, or has no such class."""
    kind = _class_for(saved.config)
    # A config may state any depth, and each layer would be built.
    if kind is None or max(model_rules.depths(saved.config), default=0) > 100 * len(saved.shapes):
        return None
    model = _built(kind, saved.config)
    live, head = model.state_dict(keep_vars=True), model.get_output_embeddings()
    ties = model.all_tied_weights_keys
    own = getattr(head, "weight", None)
    ties_head = any(live.get(key) is own for pair in ties.items() for key in pair)
    loaded = _load(model, saved)
    # Any one name of a tied weight brings it.
    given = {id(tensor) for key, tensor in live.items() if key not in loaded.missing_keys}
    loaded.missing_keys = {key for key in loaded.missing_keys if id(live[key]) not in given}
    model._adjust_missing_and_unexpected_keys(loaded)
    return Judgement(list(_faults(model, live, loaded, saved)), ties_head)


def _class_for(config: dict[str, Any]) -> Any:
    """The import takes seconds, so a config that names no class does without."""
    if not (model_rules.class_name(config) and importlib.util.find_spec("transformers")):
        return None
    import transformers

    needed = max(_OLDEST, _release(config.get("transformers_version")))
    if _release(transformers.__version__) < needed:
        return None
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        return None
    kind: Any = getattr(transformers, model_rules.class_name(config), None)
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    return kind if is_model and kind.config_class.model_type == config["model_type"] else None


def _release(version: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]{1,4}", str(version))[:2]))


def _built(kind: Any, config: dict[str, Any]) -> Any:
    def inert(table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if not _NOT_PASSED.fullmatch(key)}

    from transformers import initialization

    config = json.loads(json.dumps(config), object_hook=inert)
    parsed = kind.config_class.from_dict(kind.config_class._decode_special_floats(config))
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        return kind._from_config(parsed, attn_implementation="eager", dtype=torch.float32)


def _load(model: Any, saved: Model) -> Any:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    state = {key: torch.empty(shape, device="meta") for key, shape in saved.shapes.items()}
    rules = get_model_conversion_mapping(model)
    how = LoadStateDictConfig(device_map={"": "meta"}, weight_mapping=rules)
    return convert_and_load_state_dict_in_model(model, state, how)[0]


def _faults(model: Any, live: dict[str, Any], loaded: Any, saved: Model) -> Iterator[Fault]:
    name, strays = type(model).__name__, sorted(loaded.unexpected_keys)
    # A buffer has its right value from the start, but for a norm's statistics.
    missing = [
        key
        for key, tensor in live.items()
        if key in loaded.missing_keys
        and (isinstance(tensor, torch.nn.Parameter) or ".running_" in key)
        and not (_OPTIONAL.search(key) and "Classification" not in name)
    ]
    trunk = f"{model.base_model_prefix}."
    # An encoder is often published alone, beside the config of its pretraining.
    if name.endswith("ForMaskedLM") and not any(key.startswith(trunk) for key in saved.shapes):
        missing = [key for key in missing if key.startswith(trunk)]
    wrong = sorted(loaded.mismatched_keys)
    if saved.is_quantized:  # its matrices are as its quantizer makes them, with keys of their own
        missing = [key for key in missing if live[key].ndim == 1 and not key.endswith("bias")]
        wrong = [each for each in wrong if len(each[1]) == len(each[2]) == 1]
        strays = []
    for key, found, due in wrong:
        yield key, f"In this config's {name}, {key} has shape {list(due)}, not {list(found)}."

    # A trainer that has pruned, wrapped or replaced a module resumes from what it has there.
    is_own = saved.is_training and len(strays) < len(saved.shapes)
    changed = {key[: dot.start()] for key in strays if is_own for dot in re.finditer(r"\.", key)}
    if missing:
        lost = [key for key in missing if key.rpartition(".")[0] not in changed]
        others = f" It has no place for {listing(strays, 2)}." if strays else ""
        message = (
            f"Of this config's {name}, {plural(len(lost or missing), 'weight')} cannot be loaded, "
            f"and would be random: {listing(lost or missing, 3)}.{others}"
        )
        yield (lost[0], message) if lost else Note(missing[0], message)
    elif strays:
        spare = model_rules.drafting_layers(saved.config)
        dropped = [key for key in strays if _is_configured_out(model, key, spare)]
        message = f"This config's {name} has no place for {listing(dropped or strays, 3)}."
        yield (dropped[0], message) if dropped else Note(strays[0], message)


def _is_configured_out(model: Any, key: str, spare_layers: int) -> bool:
    """Whether another config would have a place for a key: a further layer, or a bias."""
    module = model
    if key.partition(".")[0] not in model._modules:
        module = model.base_model
    for step in key.split("."):
        if isinstance(module, torch.nn.ModuleList) and step.isdecimal():
            if int(step) >= len(module):
                return int(step) >= len(module) + spare_layers
        elif isinstance(module, torch.nn.Linear):
            return step == "bias"
        if (module := module._modules.get(step)) is None:
            break
    return False
