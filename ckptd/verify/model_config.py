"""Whether the weights of a `save_pretrained` directory agree with the config beside them.

Loaders fill in what they cannot find with random numbers, and only warn. No model is built here:
the rules rest on the names that most architectures share, and say nothing where they meet others.
"""

import posixpath
from collections.abc import Iterator

from ckptd.formats.description import Tensor
from ckptd.layouts.kinds import pretrained
from ckptd.layouts.save import Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding
from ckptd.verify import adapter_rules, model_rules


def mismatches(save: Save) -> Iterator[Finding]:
    """The `config_mismatch` findings of an opened save. It reads no tensor's bytes."""
    if not save.checkpoint.is_directory or save.absent:
        return
    for part in save.parts.values():
        if not part.members:
            continue
        folder, leaf = posixpath.split(part.members[0].path)
        match = pretrained.WEIGHTS.fullmatch(leaf)
        is_adapter = match is not None and match["stem"] == "adapter_model"
        path = posixpath.join(folder, "adapter_config.json" if is_adapter else "config.json")
        config = save.json(path) if match and path in save.members else None
        tensors = [t for m in part.members if m.description for t in m.description.tensors]
        weights: dict[str, Tensor] = {t.name.rpartition("/")[2]: t for t in tensors if not t.part}
        if config and weights and not any(tensor.is_placeholder for tensor in weights.values()):
            shapes = {key: tensor.whole_shape or tensor.shape for key, tensor in weights.items()}
            if is_adapter:
                faults = adapter_rules.faults(config, shapes)
            else:
                dtypes = {key: tensor.dtype for key, tensor in weights.items()}
                faults = model_rules.faults(config, shapes, dtypes)
            for key, message in faults:
                name = weights[key].name if key in weights else key
                yield finding("config_mismatch", message, file=path, tensor=name)
