"""What a name says besides how far training had come: whose file it is, and what it is for.

`base_step100_loss0.3.pt` has its progress (100), a measure that changes with each save (0.3), words
that any run may use (`step`), and a *label* that is the run's or the model's own (`base`).
"""

import glob
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

_EXTENSION = re.compile(r"(\.(pth|weights|tar))?\.[a-z][a-z0-9]*\Z", re.I)
_NUMBER = re.compile(r"([a-z]*)([-_=.]?)(\d{1,18}(?:\.\d+)?(?:e[-+]?\d+)?|nan\b|inf\b)", re.I)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+")
_STEP = re.compile(r".*(steps?|iter(ation)?s?|updates?)|it|ba|s")
_EPOCH = re.compile(r".*epochs?|ep?")
_UNIT = re.compile(r"k?[-_]?(step|iter|update|epoch)s(?![a-z])", re.I)
_SHARE = re.compile(r".*(rank|shard)|of|[tpd]p|part")
_SETTING = re.compile(r"lr|wd|bs|seed|fold|trial|run|exp|dropout|alpha|beta|gamma|temp|dim")
_MEASURE = re.compile(
    r".*(loss|acc|accuracy|score|reward|metric|error)"
    r"|val|top|f|auc|ppl|bleu|[wc]er|m?iou|m?ap|dice|psnr|ssim|fid|r?mse|mae|v|tokens|samples"
)
_OF_ANY_RUN = re.compile(
    r"(global|check|ckpt|chkpt|point|model|weight|state|dict|net|snap|shot|save|saved|step|epoch"
    r"|iter|iteration|update|train|training|val|valid|validation|eval|test|last|latest|best|final"
    r"|s)+|k|ep?|at|of|end|full|top|periodic|regular|interval|auto(save)?|hpc|interrupt(ed)?"
    r"|preempt(ed|ion)?|emergency|exception|on|crash|sig(term|usr)|timeout|backup|bak|copy|keep"
    r"|milestone|permanent|recovery|resumed?|prev(ious)?|current|init(ial)?|avg|averaged?|swa"
)
_STATE = re.compile(
    r"(check(point)?|ckpt|chkpt|model|weight|param|snapshot|optim(izer)?|state|agent|policy|actor"
    r"|learner|network|[a-z]*net|step|iter(ation)?|epoch|last|latest|best|final|saved?)s?"
)
_DATA = re.compile(
    r"stat(s|istics)|mean|std|norm(s|ali[sz](er|ation))?|scaler|vocab(ulary)?|token(s|i[sz]e[rd])"
    r"|data(sets?)?|cached?|features?|labels?|ind(ex|ices)|splits?|args|config|h(yper)?params|meta"
)
_SPLIT = re.compile(r"train|val|valid|test")
_RESULT = re.compile(
    r"pred(s|ictions?)?|samples?|scores?|metrics?|results?|history|logs?|losses|logits|activations"
)
_OPTIMIZER = re.compile(r"opt(im(i[sz]er)?)?s?|adamw?")


class Label(NamedTuple):
    """A save's name, read beside the other names of its series."""

    words: tuple[str, ...]  # with the settings, as in ("gpt", "lr0.1")
    progress: tuple[int, ...]  # its epoch and its step, as far as it has them
    is_epoch: bool  # its progress begins with an epoch
    glob: str  # for the saves of the series that have these words


class _Number(NamedTuple):
    word: str  # the one before it, in lower case
    text: str
    start: int
    end: int
    is_attached: bool  # as in `resnet50`


def words_of(leaf: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(_EXTENSION.sub("", leaf))]


def _has(leaf: str, *patterns: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(word) for word in words_of(leaf) for pattern in patterns)


def says_state(leaf: str) -> bool:
    """Whether it has a word for what a trainer saves, as `agent.pkl` has."""
    return _has(leaf, _STATE)


def says_optimizer(leaf: str) -> bool:
    return _has(leaf, _OPTIMIZER)


def says_result(leaf: str) -> bool:
    """Whether it is named as what a run writes for people, and never reads back."""
    return _has(leaf, _RESULT)


def says_data(leaf: str) -> bool:
    """Whether it is named as data, statistics, a tokenizer or results."""
    return _has(leaf, _DATA, _RESULT) or (_has(leaf, _SPLIT) and not says_state(leaf))


def says_share(leaf: str) -> bool:
    """Whether it is named as one rank's or one shard's part of a save."""
    return any(_SHARE.fullmatch(number.word) for number in _read(leaf)[1])


def of_series(leaves: Collection[str]) -> dict[str, Label]:
    """Read the names of one series. A number that several saves share is a setting."""
    counts = defaultdict(set)
    for leaf in leaves:
        counters, others = _read(leaf)
        for at, number in enumerate(others):
            counts[at, number.text].add(tuple(counter.text for counter in counters))
    shared = {key for key, seen in counts.items() if len(seen) > 1}
    return {leaf: _label(leaf, shared) for leaf in leaves}


def _label(leaf: str, shared: Collection[tuple[int, str]]) -> Label:
    counters, others = _read(leaf)
    settings, changing = [], list(counters)
    for at, number in enumerate(others):
        is_in_prefix = number.is_attached and bool(counters) and number.end <= counters[0].start
        is_setting = _SETTING.fullmatch(number.word) or is_in_prefix or (at, number.text) in shared
        if is_setting and not (_MEASURE.fullmatch(number.word) or _SHARE.fullmatch(number.word)):
            settings.append(number)
        else:
            changing.append(number)
    measures = {number.word for number in changing if number not in counters}
    words = [w for w in words_of(leaf) if not (w in measures or _OF_ANY_RUN.fullmatch(w))]
    return Label(
        (*words, *(number.word + number.text for number in settings)),
        tuple(int(counter.text) for counter in counters),
        bool(counters and _EPOCH.fullmatch(counters[0].word)),
        "*".join(map(glob.escape, _around(leaf, changing))),
    )


def _around(leaf: str, numbers: Collection[_Number]) -> Iterator[str]:
    at = 0
    for number in sorted(numbers, key=lambda number: number.start):
        yield leaf[at : number.start]
        at = number.end
    yield leaf[at:]


@lru_cache(4096)
def _read(leaf: str) -> tuple[list[_Number], list[_Number]]:
    """Split a name's numbers into those that count its progress, and the others."""
    numbers = [
        _Number(match[1].lower(), match[3], *match.span(3), bool(match[1] and not match[2]))
        for match in _NUMBER.finditer(_EXTENSION.sub("", leaf))
    ]
    whole = [number for number in numbers if number.text.isdecimal()]
    epochs = [number for number in whole if _EPOCH.fullmatch(number.word)]
    steps = [n for n in whole if _STEP.fullmatch(n.word) or _UNIT.match(leaf, n.end)]
    other_kinds = (_SETTING, _MEASURE, _SHARE)
    bare = [n for n in whole if not any(kind.fullmatch(n.word) for kind in other_kinds)]
    counters = list(dict.fromkeys(epochs[-1:] + steps[-1:])) or bare[-1:]
    return counters, [number for number in numbers if number not in counters]
