"""What a checkpoint's name says: its run, its series, and how far training had come.

`parse` reads the last part of a name once. Ask it, rather than match steps, epochs or aliases
elsewhere. Add no pattern for the sake of one trainer: `--checkpoint` and `--require` are the
general means.
"""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple


class Certainty(IntEnum):
    """How sure it is, by its name alone, that a directory holds one step of a run."""

    NONE = 0
    POSSIBLE = 1  # `round_5` or a date, which may also be a job's. What it holds must decide
    NUMBER = 2  # `500`
    WORDED = 3  # `resnet_epoch_50`
    SURE = 4  # `step_50`


class Leaf(NamedTuple):
    """What the last part of a name says."""

    step: int | None  # as in `step-100.pt` and `ckpt_100.pt`, but not `resnet50.pt`
    epoch: int | None
    states_progress: bool  # it says in words that its number is a step or an epoch
    is_alias: bool  # such as `last.pt` or `model_best`, which saves of some series take in turn
    certainty: Certainty

    @property
    def may_be_step(self) -> bool:
        return self.certainty >= Certainty.POSSIBLE

    @property
    def is_step_directory(self) -> bool:
        return self.certainty >= Certainty.NUMBER

    @property
    def is_numbered(self) -> bool:
        """Whether it has a number that may count the saves of a series."""
        return self.step is not None or self.states_progress or self.may_be_step


DATE = re.compile(r"20\d\d[-_.]?\d\d[-_.]?\d\d([-_T ]\d[-_:.\d]*Z?)?", re.ASCII)
SAVES = "checkpoints|ckpts|saves|snapshots"  # what a folder of several saves is called

_FLAGS = re.IGNORECASE | re.ASCII
_COUNTED = r"(checkpoint|ckpt|steps?|iter(ation)?|epoch)[-_=]?\d+k?"
_SURE = re.compile(rf"(global_)?{_COUNTED}", _FLAGS)
_FILLER = r"(model|checkpoints?|ckpts?|weights|net|saved)"

# The first pattern that matches the whole of a name gives its certainty.
_CERTAINTIES = [
    (Certainty.SURE, _SURE),
    (Certainty.WORDED, re.compile(rf"(.*[-_.])?{_COUNTED}([-_.].*)?", _FLAGS)),
    (Certainty.NUMBER, re.compile(r"\d+", _FLAGS)),
    (
        Certainty.POSSIBLE,
        re.compile(
            r"(checkpoints?|ckpts?|chkpt|snap(shot)?|save|update|round|episode|ep|it|steps?|epoch)"
            r"[-_=.]?\d+k?(-ba\d+)?|model[-_]?\d{2,}k?|\d+k|\d+k?[-_]?(steps?|iters?|updates?)"
            rf"|(?-i:((save|snap(shot)?|backup|model)[-_]?)?{DATE.pattern})",
            _FLAGS,
        ),
    ),
]
_STEP = re.compile(r"(?:steps?|iter(?:ation)?s?|updates?)[-_=.]?(\d{1,18})(k\b)?", _FLAGS)
_BARE_STEP = re.compile(
    r"(?:.*(?:checkpoint|ckpt|model|snapshot)[-_=.]?)?(\d{1,18})(\.\D|\Z)", _FLAGS
)
_EPOCH = re.compile(r"(?:(epochs?)|(?<![a-z])ep?)[-_=.]?(\d{1,18})", _FLAGS)
_ALIAS = re.compile(
    rf"({_FILLER}[-_.]?)*(last|latest|best|final)([-_.]?{_FILLER})*(-v\d+)?(\.[a-z.]+)?", re.I
)
_SAVES_WORD = re.compile(
    r"step|iter|epoch|ckpt|checkpoint|model|snapshot|weights|optim|rank|last|latest|best", re.I
)
_NUMBER = re.compile(
    r"(?P<fixed>(rank|shard|seed|fold)[-_=.]?\d+|\d+-of-\d+|\.t7\Z)"
    r"|((?<==)-)?\d+(\.\d+(?!-of-))?((?<=\d)e[-+]\d+)?|(?<=[-=_])(nan|inf)(?![a-z])",
    _FLAGS,
)


@lru_cache(4096)  # each listing asks about the same directories again
def parse(leaf: str) -> Leaf:
    """Read the name of a file or directory, without the directories above it."""
    step: int | None
    if worded := _STEP.search(leaf):
        step = int(worded[1]) * (1000 if worded[2] else 1)
    else:
        step = int(bare[1]) if (bare := _BARE_STEP.match(leaf)) else None
    epochs = _EPOCH.findall(leaf)
    fitting = (certainty for certainty, pattern in _CERTAINTIES if pattern.fullmatch(leaf))
    return Leaf(
        step=step,
        epoch=int(epochs[0][1]) if epochs else None,
        states_progress=bool(worded) or any(word for word, _ in epochs),
        is_alias=_ALIAS.fullmatch(leaf) is not None,
        certainty=next(fitting, Certainty.NONE),
    )


def may_be_step(leaf: str) -> bool:
    return parse(leaf).may_be_step


def begins_as_step(leaf: str) -> bool:
    """As `step_50` and `epoch=3-loss=0.2` do. `sft-epoch3` may as well be a run's name."""
    return parse(leaf).may_be_step and _SURE.match(leaf) is not None


def is_alias(leaf: str) -> bool:
    return parse(leaf).is_alias


def step_of(name: str) -> int | None:
    return parse(name.rpartition("/")[2]).step


def progress(name: str) -> tuple[int, ...]:
    """Return how far training had come, by the name alone: epoch, step, then each other number."""
    said = parse(leaf := name.rpartition("/")[2])
    numbers = (int(match[0]) for match in _NUMBER.finditer(leaf) if match[0].isdecimal())
    epoch, step = (-1 if count is None else count for count in (said.epoch, said.step))
    return epoch, step, *numbers


def is_like_a_save(leaf: str) -> bool:
    """Whether it has a word that saves' names have.

    This is no part of `parse`, since it is asked of each sample of a data set.
    """
    return _SAVES_WORD.search(leaf) is not None


def step_directory_of(name: str, series: str) -> str:
    """Return what stands for a checkpoint in its series: its step directory, or else itself."""
    return "/".join(name.split("/")[: series.count("/") + 1])


def run_of(name: str) -> str:
    return name.rpartition("/")[0]


def leaf_of(name: str) -> str:
    """Return what its file or directory is called."""
    return name.removesuffix("/.").rpartition("/")[2]


def home_of(name: str, is_directory: bool) -> str:
    """Return the directory whose listing shows a checkpoint."""
    return name.removesuffix("/.") if is_directory else run_of(name)


def series_of(name: str, pattern: str = "") -> str:
    """Return the name with `*` for each number that changes between saves. It is also a glob."""
    run, slash, leaf = name.rpartition("/")
    leaf = pattern or _NUMBER.sub(lambda match: match["fixed"] or "*", _escape(leaf))
    return _escape(run) + slash + leaf


def _escape(text: str) -> str:
    return re.sub(r"([*?[])", r"[\1]", text)


def numbers_in(leaf: str) -> set[int]:
    return {int(digits) for digits in re.findall(r"\d{1,18}", leaf, re.A)}
