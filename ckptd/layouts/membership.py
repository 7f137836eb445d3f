"""Which entries of a directory belong to the checkpoint that it is.

A directory that is named as a step belongs to its save, with all but its logs. Any other may be a
run's output directory too, so only its layout's files and the usual configs and tokenizers do.
"""

import re

from ckptd.formats import foreign
from ckptd.layouts import candidates, kinds, names
from ckptd.layouts.folder import Folder

_LOG = re.compile(
    r".*\.(log|out|err|jsonl|csv|lock|pid|pyc)(\.\d+)?|events\.out\..*|(.*[-_.])?(logs?|stdout|stderr|results?|metrics|predictions)([-_.].*)?\.(txt|json)"
    r"|runs|logs?|wandb|mlruns|tensorboard|tb|__pycache__",
    re.IGNORECASE,
)
_UNFINISHED = re.compile(r"\.tmp\w{6}|.*\.(tmp|part|partial|incomplete)")
_MARKER = re.compile(
    r"\.([a-z]+[-_])*(metadata|done|completed?|success|finished|ready|commit(ted)?|checkpoint|ok)"
    r"([-_][a-z]+)?(\.(json|txt|ya?ml))?",
    re.IGNORECASE,
)
_SUPPORTING = re.compile(
    r".*\.(json|txt|model|py|jinja|ya?ml|toml|md|tiktoken|vocab|bpe|spm|codes|pkl)|(?!(train|val|test|data)\w*(?<!_args)\.).*\.bin|latest|LICENSE"
)
_RAW_WEIGHTS = re.compile(r".*\.(bin|distcp)")


def is_unfinished(name: str) -> bool:
    is_temporary = candidates.is_temporary(name) and not name.startswith(".")
    return is_temporary or _UNFINISHED.fullmatch(name) is not None


def is_clutter(name: str) -> bool:
    """A log, or a dot file that is no marker."""
    if name.startswith("."):
        return not (_MARKER.fullmatch(name) or is_unfinished(name))
    return _LOG.fullmatch(name) is not None


def looks_like_weights(name: str) -> bool:
    return foreign.is_checkpoint_name(name) or _RAW_WEIGHTS.fullmatch(name) is not None


def own_entries(folder: Folder, *, was_one: bool) -> set[str] | None:
    """None unless the directory is a checkpoint.

    One that `was_one` stays one while it is being deleted, or its files would each count as a save.
    """
    claimants = [kind for kind in kinds.KINDS if kind.claims(folder)]
    if not (claimants or was_one):
        return None

    def is_layouts(name: str) -> bool:
        return any(kind.owns(folder, name) for kind in claimants or kinds.KINDS)

    own = {name for name in folder.files | folder.subdirectories if is_layouts(name)}
    if not (claimants or own or (folder.is_step and any(map(looks_like_weights, folder.files)))):
        return None
    if folder.is_step:
        steps = {name for name in folder.subdirectories if names.parse(name).is_step_directory}
        return own | folder.files | (folder.subdirectories - steps)
    return own | {
        name
        for name in folder.files
        if _SUPPORTING.fullmatch(name) or is_unfinished(name) or _MARKER.fullmatch(name)
    }
