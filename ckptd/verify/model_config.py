"""Whether the weights of a `save_pretrained` directory agree with the files beside them.

Loaders fill in what they cannot find with random numbers, and only warn. The names and shapes are
judged by the tables in `model_rules`, unless the load test brings transformers as a better judge.
"""

import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ckptd.formats.description import Tensor
from ckptd.layouts.kinds import pretrained
from ckptd.layouts.save import Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity
from ckptd.verify import adapter_rules, model_rules, quantization, roles, samples, token_rules
from ckptd.verify.model_rules import Fault, Note, Shapes

_ROUNDING = 2**-7  # of bfloat16, since a head and its embedding may be saved in different types
_OWN_QUANTIZATION = re.compile(r"\w*quant\w*\.json")  # as AutoGPTQ and ModelOpt write


class Judgement(NamedTuple):
    """What a model's own library says of its weights."""

    faults: list[Fault]
    ties_head: bool


class Model(NamedTuple):
    """What a library needs to know of a saved model."""

    config: dict[str, Any]
    shapes: Shapes  # leaving out the quantized matrices
    is_quantized: bool
    is_training: bool  # it has an optimizer, so the trainer's own code may be its loader


Library = Callable[[Model], Judgement | None]


def mismatches(save: Save, library: Library | None = None) -> Iterator[Finding]:
    """The `config_mismatch` findings of an opened save. It reads only samples of a tied head."""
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
        described = [member.description for member in part.members if member.description]
        weights = {t.name.rpartition("/")[2]: t for d in described for t in d.tensors if not t.part}
        if not (config and weights) or any(tensor.is_placeholder for tensor in weights.values()):
            continue
        shapes = {key: tensor.whole_shape or tensor.shape for key, tensor in weights.items()}
        if is_adapter:
            faults = list(adapter_rules.faults(config, shapes))
        else:
            is_mlx = described[0].metadata.get("format") == "mlx"  # which has layouts of its own
            faults = list(_faults(save, folder, config, weights, None if is_mlx else library))
        files = {
            name: save.json(file) or {}
            for name in token_rules.FILES
            if (file := posixpath.join(folder, name)) in save.members
        }
        for fault in (*faults, *token_rules.faults(config, files, shapes)):
            key, message = fault
            yield finding(
                "config_mismatch",
                f"{path}: {message}",
                severity=Severity.NOTE if isinstance(fault, Note) else None,
                file=path,
                tensor=weights[key].name if key in weights else key or None,
            )


def _faults(
    save: Save,
    folder: str,
    config: dict[str, Any],
    weights: dict[str, Tensor],
    library: Library | None,
) -> Iterator[Fault]:
    is_transformers = type(config.get("model_type")) is str
    # A model that brings its own code may name and shape its weights as it likes.
    if "auto_map" in config or not (is_transformers or "_diffusers_version" in config):
        return
    shapes = {key: tensor.whole_shape or tensor.shape for key, tensor in weights.items()}
    dtypes = {key: tensor.dtype for key, tensor in weights.items()}
    if fault := model_rules.wrapped(shapes):
        yield fault
        return
    beside = [leaf for where, leaf in map(posixpath.split, save.members) if where == folder]
    has_own_file = any(map(_OWN_QUANTIZATION.fullmatch, beside))
    if quantization.is_stated(config) or not has_own_file:
        yield from quantization.faults(config, shapes, dtypes)
    if not is_transformers:
        return
    if "modules.json" in beside:  # sentence-transformers loads a language model without its head
        config = config | {
            "architectures": [model_rules.class_name(config).replace("ForCausalLM", "Model")]
        }
    plain = quantization.plain(shapes, dtypes)
    is_quantized = len(plain) < len(shapes) or has_own_file or quantization.is_stated(config)
    judgement = None
    if library:
        is_training = roles.has_model_and_optimizer(save.tensors)
        judgement = library(Model(config, plain, is_quantized, is_training))
    yield from judgement.faults if judgement else ()
    if not judgement or (is_quantized and all(isinstance(f, Note) for f in judgement.faults)):
        yield from model_rules.faults(config, shapes, plain)
    # T5's kin say that they tie their head, whether they do or not.
    is_tied = judgement.ties_head if judgement else model_rules.ties_head(config)
    if is_tied and not config.get("is_encoder_decoder"):
        yield from _tied_head(save, weights)


def _tied_head(save: Save, weights: dict[str, Tensor]) -> Iterator[Fault]:
    """Report a head that the config ties to the embedding, and that has values of its own."""
    head = next(filter(model_rules.HEAD.fullmatch, weights), None)
    if head is None or not samples.can_take(own := weights[head]):
        return
    tables = [
        key
        for key in filter(model_rules.EMBEDDING.fullmatch, weights)
        if weights[key].shape == own.shape and samples.can_take(weights[key])
    ]

    def is_copy(table: Tensor) -> bool:
        tolerance = 0 if table.dtype == own.dtype else _ROUNDING
        pair = samples.take(save, own), samples.take(save, table)
        return np.allclose(*pair, rtol=tolerance, atol=tolerance / 1e4, equal_nan=True)

    if tables and not any(is_copy(weights[key]) for key in tables):
        message = (
            f"The config ties {head} to {tables[0]}, but their values differ. A loader that "
            "believes it drops the head. Set tie_word_embeddings to false."
        )
        yield head, message
