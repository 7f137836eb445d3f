"""A diffusers pipeline: a subdirectory for each component, and `model_index.json` written last."""

import re

from ckptd.layouts.folder import Folder
from ckptd.layouts.kinds import pretrained
from ckptd.layouts.save import Save

_INDEX = "model_index.json"
_CORE = re.compile(r"unet|transformer|vae|vqvae|prior")
_HELPER = re.compile(r"scheduler|tokenizer(_\d)?")
_COMPONENT = re.compile(
    rf"{_CORE.pattern}|{_HELPER.pattern}|(text|image)_encoder(_\d)?|feature_extractor|safety_checker"
)
_WEIGHTLESS = re.compile(r".*(tokenizer|scheduler|processor|extractor|guider).*")
_OTHER_WEIGHTS = re.compile(r".*\.(onnx|msgpack|gguf|h5|xml|flashpack|safetensors|bin|ckpt|pth?)")


def claims(folder: Folder) -> bool:
    below = folder.subdirectories
    begun = any(map(_CORE.fullmatch, below)) and any(map(_HELPER.fullmatch, below))
    return _INDEX in folder.files or (begun and "optimizer.bin" not in folder.files)


def owns(folder: Folder, name: str) -> bool:
    if name not in folder.subdirectories:
        return False
    return bool(_COMPONENT.fullmatch(name)) or f'"{name}"'.encode(errors="replace") in folder.head(
        _INDEX
    )


def check(save: Save, folder: Folder) -> None:
    if not save.require(folder.prefix + _INDEX, "diffusers writes it last"):
        return
    for name, entry in (save.json(folder.prefix + _INDEX) or {}).items():
        if name.startswith("_") or not (
            type(entry) is list and len(entry) == 2 and all(type(s) is str for s in entry)
        ):
            continue
        below = f"{folder.prefix}{name}/"
        files = [path.removeprefix(below) for path in save.members if path.startswith(below)]
        if not files:
            save.require(below, f"{_INDEX} lists it as a {entry[1]}")
        elif any(map(pretrained.WEIGHTS.fullmatch, files)):
            save.require(below + "config.json", "a component cannot be built without it")
        elif "config.json" in files and not (
            _WEIGHTLESS.fullmatch(name) or any(map(_OTHER_WEIGHTS.fullmatch, files))
        ):
            stem = "model" if entry[0] == "transformers" else "diffusion_pytorch_model"
            save.require(f"{below}{stem}.safetensors", "the component has no weights")
