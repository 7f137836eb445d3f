"""Which tensors are the model's and which the optimizer's, as far as their names tell."""

import re
from collections.abc import Sequence

from ckptd.formats.description import Tensor

_MOMENT = re.compile(
    r"(^|[/.])((max_)?exp_avg(_sq(_row|_col)?|_var)?|exp_inf|momentum_buffer|square_avg|acc_delta)$"
)
_OPTIMIZER = re.compile(r"(^|/)([^/.]*[-_])?(opt|optim|optimizer)s?([-_][^/.]*)?/", re.IGNORECASE)
_MODEL_KEY = re.compile(
    r"[^/]*(model|state_dict|module|net|ema|generator|weights)[^/]*/", re.IGNORECASE
)
_WEIGHT = re.compile(r"(weight|bias|running_mean|running_var)[^/.]*$")
_RANDOM = re.compile(r"(^|[/_.])(rng|random)[_/]|(^|[/_.])rng$", re.IGNORECASE)


def is_moment(tensor: Tensor) -> bool:
    return _MOMENT.search(tensor.name) is not None


def is_optimizers(tensor: Tensor) -> bool:
    name = tensor.name.replace("model_optim_rng", "")  # Megatron's file holds all three
    return tensor.in_optimizer or is_moment(tensor) or _OPTIMIZER.search(name) is not None


def is_random_state(tensor: Tensor) -> bool:
    return _RANDOM.search(tensor.name.replace("model_optim_rng", "")) is not None


def model_names(tensors: Sequence[Tensor]) -> set[str]:
    """Those in a top-level branch that has a model's name or holds weights; failing that, all."""
    names = {
        t.name for t in tensors if not (t.is_scratch or is_optimizers(t) or is_random_state(t))
    }

    def branch(name: str) -> str:
        return name.partition("/")[0] if "/" in name else ""

    models = {branch(name) for name in names if _MODEL_KEY.match(name) or _WEIGHT.search(name)}
    return {name for name in names if branch(name) in models} if models else names
