"""Which tensors are the model's and which the optimizer's, as far as their names tell."""

import re
from collections.abc import Sequence

from ckptd.formats.description import Tensor
from ckptd.layouts import labels

_MOMENT = re.compile(
    r"(^|[/.])((max_)?exp_avg(_sq(_row|_col)?|_var)?|exp_inf|momentum_buffer|square_avg|acc_delta)$"
)
_OPTIMIZER = re.compile(r"(^|/)([^/.]*[-_])?(opt|optim|optimizer)s?([-_][^/.]*)?/", re.IGNORECASE)
_MODEL_KEY = re.compile(
    r"[^/]*(model|state_dict|module|net|ema|generator|weights)[^/]*/", re.IGNORECASE
)
_WEIGHT = re.compile(r"(weight|bias|running_mean|running_var)[^/.]*$")
_RANDOM = re.compile(r"(^|[/_.])(rng|random)[_/]|(^|[/_.])rng$", re.IGNORECASE)
_WEIGHT_LEAF = re.compile(
    r"(\w*proj_)?weights?(\d+|_\w+)?|kernel|\w*(embed(ding)?s?|proj(ection)?)|lora_\w+"
    r"|_?flat_param\w*|[wW]\d*|W_\w+|original\d?"
)
_BIAS_LEAF = re.compile(r"(in_proj_)?bias(_\w+)?")
# Numbers that have a weight's shape, or even its name, but a range of their own.
_SCALES = re.compile(r"[._](scales?(_inv|_2)?|zero_point|amax\w*)$")
_NOT_LEARNED = re.compile(
    rf"mask[^/.]*$|{_SCALES.pattern}|observer|activation_post_process"
    r"|grad(s|ients?)?(?![a-z])|fisher|importance|momentum|variance|replay"
)
_STATISTIC = re.compile(
    r"(\w+_)?(mean|mu|std|stddev|sigma|var|variance|min|max|median|count|q\d+)s?(_\w+)?", re.I
)
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|shadow|averaged?)(?![a-z])[^./]*[./]", re.I)
_OWN_PACE = re.compile(r"(?<![a-z])(best|target|old|frozen)(?![a-z])", re.I)
_RUNNING = re.compile(r"running_(mean|var)|num_batches_tracked")
_METRIC = re.compile(
    r"(?<![a-z])(metrics?|m?iou|acc(uracy|uracies)?|m?ap|precision|recall|f1|dice|au(ro)?c|"
    r"confusion|confmat|history|loss(es)?|scores?|results?|rewards?|returns)(?![a-z])",
    re.I,
)
_FEWEST_ELEMENTS = 32  # under a name that says little
_MOST_FIGURES = 1 << 15  # more than any data set has classes


def is_moment(tensor: Tensor) -> bool:
    return "_" in tensor.name and _MOMENT.search(tensor.name) is not None


def is_optimizers(tensor: Tensor) -> bool:
    if tensor.in_optimizer or is_moment(tensor):
        return True
    name = tensor.name  # Megatron's `model_optim_rng` holds all three
    return "/" in name and bool(_OPTIMIZER.search(name.replace("model_optim_rng", "")))


def is_random_state(tensor: Tensor) -> bool:
    return _RANDOM.search(tensor.name.replace("model_optim_rng", "")) is not None


def _leaf(tensor: Tensor) -> str:
    return tensor.name.rpartition("/")[2].rpartition(".")[2]


def is_weight(tensor: Tensor) -> bool:
    leaf = _leaf(tensor)
    fewest = 2 if leaf == "weight" else _FEWEST_ELEMENTS
    is_named = _WEIGHT_LEAF.fullmatch(leaf) and not _NOT_LEARNED.search(tensor.name)
    return bool(is_named) and tensor.elements >= fewest


def is_learned(tensor: Tensor) -> bool:
    """Whether it is named as a weight or a bias, though a mask too may be called a bias."""
    return is_weight(tensor) or (tensor.elements > 1 and bool(_BIAS_LEAF.fullmatch(_leaf(tensor))))


def is_of_a_layer(tensor: Tensor) -> bool:
    """Whether a single number may be a parameter, such as a temperature, and so is no counter."""
    is_counter = _leaf(tensor).lower().endswith(("step", "steps", "epoch", "iter", "updates"))
    return "." in tensor.name and "float" in tensor.dtype and not is_counter


def is_trained(tensor: Tensor) -> bool:
    """Whether gradients may change it, whatever it is called. They change no running statistic."""
    is_other = is_optimizers(tensor) or tensor.is_scratch or is_an_average(tensor.name)
    return not is_other and is_trained_name(tensor.name)


def is_trained_name(name: str) -> bool:
    return _RUNNING.search(name) is None


def is_an_average(name: str) -> bool:
    """Whether it lies in an average of the model, such as an EMA."""
    return _AVERAGE.search(name) is not None


def is_seldom_updated(name: str) -> bool:
    return _OWN_PACE.search(name) is not None


def keeps_its_own_pace(name: str) -> bool:
    """Whether it is named as a model that is seldom or never updated."""
    return is_seldom_updated(name) or labels.says_input(f"{name}/")


def is_a_figure(tensor: Tensor, is_in_doubt: bool) -> bool:
    """Whether it was only measured. One that is in doubt must have a metric's name."""
    if is_learned(tensor) or is_optimizers(tensor):
        return False
    is_a_list = len(tensor.shape) == 1 and tensor.elements <= _MOST_FIGURES
    is_a_statistic = _STATISTIC.fullmatch(_leaf(tensor))  # such as of an agent's observations
    return bool(_METRIC.search(tensor.name)) or (is_a_list and not (is_in_doubt or is_a_statistic))


def is_a_parameter(tensor: Tensor) -> bool:
    """Whether a model that lacks it has lost something. Masks and indices can be made again."""
    is_an_aid = _NOT_LEARNED.search(tensor.name) and not _SCALES.search(tensor.name)
    return not (is_an_aid or tensor.dtype in ("bool", "int64"))


def branch_of(name: str) -> str:
    """The top-level key that a tensor lies under, if any."""
    return name.partition("/")[0] if "/" in name else ""


def is_matrix(tensor: Tensor) -> bool:
    """Whether it is a weight matrix. FSDP's flat parameters count, being mostly matrices."""
    is_wide = len(tensor.shape) > 1 and tensor.elements >= _FEWEST_ELEMENTS
    return is_weight(tensor) and (is_wide or "flat_param" in tensor.name)


def numbers_of_a_model(tensors: Sequence[Tensor]) -> set[Tensor]:
    """Return the model's tensors, without masks and the like.

    The set is empty if nothing is named like a weight.
    """
    names = model_names(tensors)
    found = {
        t for t in tensors if t.name in names and t.elements > 1 and not _NOT_LEARNED.search(t.name)
    }
    return found if any(map(is_weight, found)) else set()


def has_model_and_optimizer(tensors: Sequence[Tensor]) -> bool:
    return any(map(is_optimizers, tensors)) and not all(
        is_optimizers(tensor) or is_random_state(tensor) for tensor in tensors
    )


def has_weights(tensors: Sequence[Tensor]) -> bool | None:
    """Whether some are a model's. False if all are statistics or an optimizer's; else None."""
    if any(is_learned(t) and not is_optimizers(t) for t in tensors):
        return True
    others = (t for t in tensors if not (is_optimizers(t) or is_random_state(t)))
    return False if all(_STATISTIC.fullmatch(_leaf(t)) for t in others) else None


def model_names(tensors: Sequence[Tensor]) -> set[str]:
    """Return the names of the model's tensors.

    They are those in a top-level branch that has a model's name or holds weights; failing that, all
    but the optimizer's, random states and work buffers.
    """
    names = {
        t.name for t in tensors if not (t.is_scratch or is_optimizers(t) or is_random_state(t))
    }
    models = {branch_of(name) for name in names if _MODEL_KEY.match(name) or _WEIGHT.search(name)}
    return {name for name in names if branch_of(name) in models} if models else names
