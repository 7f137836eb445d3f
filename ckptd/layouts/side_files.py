"""The files that loaders read beside a model's weights: configs, tokenizers and remote code.

A run's output directory holds anything, credentials included, so these are known by their names,
or because a file that loaders read names them.
"""

import re

from ckptd.layouts.folder import Folder
from ckptd.types.tokenizer_files import TOKENIZER

TRAINING_ARGS = "training_args.bin"

_CONFIG = re.compile(
    r"((\w*(generation|processor|tokenizer)|adapter|(hf_)?quant(ize|ization)?|sentence_\w+|router"
    r"|scheduler|guider|modular|open_clip|gliner|head|(fsdp|deepspeed|ds))_)?config(\.[\d.]+)?\.json"
    r"|(config_sentence_transformers|config_setfit|modules|(modular_)?model_index|params|metadata"
    r"|trainer_state|speaker_embeddings_path)\.json"
)
_CODE = re.compile(
    r"((modell?ing|configuration|tokenization|(\w+_)?processing|feature_extraction)_\w+"
    r"|pipeline|zero_to_fp32)\.py"
)
_OTHER = re.compile(
    r".*\.model|latest|spk_dict\.pt|model_head\.pkl|(LICENSE|NOTICE)(\.txt|\.md)?"
    r"|(training_args|optimizer|scheduler|sampler|dl_state_dict|pytorch_model_fsdp)(_\d+)*\.bin"
    r"|(random_states|custom_checkpoint)_\d+\.pkl"
)
_FOLDER = re.compile(r"\w+_tokenizer|language_model|speaker_embeddings|custom_generate")
_HAS_A_MODEL_CARD = {"adapter_config.json", "modules.json"}

_CREDENTIAL = re.compile(
    r"(.*[-_.])?(secrets?|credentials?|passwords?|service[-_]?account|(api|private|access)[-_]?key"
    r"|(hf|hub|api|auth|access|wandb)[-_]?token)([-_.].*)?|token(\.(txt|json))?"
    r"|id_(rsa|ed25519|ecdsa)|.*\.pem",
    re.IGNORECASE,
)
_NAMES_CODE = re.compile(rb'"(auto_map|custom_pipelines)"')
_CLASS = re.compile(rb'"(?:[\w./-]+--)?([\w-]+)\.(?!py")\w+"|\[\s*"(\w+)",\s*"[A-Z]\w*"')
_IMPORT = re.compile(
    rb"^\s*(?:from|import)\s+\.(\w+)|^\s*from\s+\.\s+import\s+(\([^)]*|.*)", re.MULTILINE
)
_QUOTED = re.compile(rb"""["'](?:\./)?([\w.-]+)["'/]""")
NAMES_WEIGHTS = re.compile(rb'"transformers_weights"\s*:\s*"([\w.-]+)"')
_NAMES_FILES = re.compile(r"(\w*(processor|tokenizer|router)_config|modules)\.json")


def is_known(name: str) -> bool:
    """Whether loaders read a file of this name."""
    return any(pattern.fullmatch(name) for pattern in (TOKENIZER, _CONFIG, _CODE, _OTHER))


def is_credential(name: str) -> bool:
    return _CREDENTIAL.fullmatch(name) is not None


def read_by_loaders(folder: Folder, others: set[str]) -> set[str]:
    """Return those of a directory's `others` that are read with its weights."""
    found = {name for name in others & folder.files if is_known(name)}
    found |= set(filter(_FOLDER.fullmatch, others & folder.subdirectories))
    if folder.files & _HAS_A_MODEL_CARD:
        found |= others & {"README.md"}
    pending = [name for name in found if _CONFIG.fullmatch(name) or _CODE.fullmatch(name)]
    while pending and (rest := others - found):
        named = _named_in(name := pending.pop(), folder.head(name)) & rest
        found |= named
        pending += [each for each in named if each.endswith(".py")]
    return found


def _named_in(name: str, text: bytes) -> set[str]:
    """The files and folders that a config or a module may have its loader read.

    A trainer's own `config.json` names its data and its keys, so only one with code is believed.
    """
    words: list[bytes] = []
    if name.endswith(".py"):
        imported = b" ".join(b"".join(match) for match in _IMPORT.findall(text))
        modules = re.findall(rb"\w+", imported)
        words = modules + [word for word in _QUOTED.findall(text) if b"." in word]
    else:
        has_code = _NAMES_CODE.search(text) or name.endswith(("modules.json", "model_index.json"))
        modules = [b"".join(match) for match in _CLASS.findall(text)] if has_code else []
        words = NAMES_WEIGHTS.findall(text)
        if has_code or _NAMES_FILES.fullmatch(name):
            is_a_list = name in ("modules.json", "router_config.json")  # of folders
            words = [word for word in _QUOTED.findall(text) if is_a_list or b"." in word]
    return {word.decode() for word in words} | {f"{module.decode()}.py" for module in modules}
