"""What a name says besides how far training had come: whose file it is, and what it is for.

`base_step100_loss0.3.pt` has its progress (100), a measure that changes with each save (0.3), words
that any run may use (`step`), and a *label* that is the run's or the model's own (`base`).
"""

import glob
import re
from collections import Counter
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
    r"|pretrained|stage|phase|round|batch|mon|tue|wed|thu|fri|sat|sun"
    r"|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
)
_STATE = re.compile(
    r"(check(point)?|ckpt|chkpt|model|weight|param|snapshot|optim(izer)?|state|agent|policy|actor"
    r"|learner|network|(u|res|conv|control)?net|step|iter(ation)?|epoch|last|latest|best|final"
    r"|saved?)s?"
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
_HASH = re.compile(
    r"(?<![a-z0-9])(?=[0-9]*[a-f])(?=[a-f]*\d)(?![a-f]+\d+\b)[0-9a-f]{6,}(?![a-z0-9])"
)
_KEY_AND_VALUE = re.compile(r"([a-z][a-z_]*)=-?\d+\.\d+", re.I)  # as Lightning gives a metric
_INPUT = re.compile(
    r"pre_?trained|teacher|base_?model|(^|/)(base|init|ref(erence)?)(/|\.|_model)", re.I
)


class Label(NamedTuple):
    """What a save's name says."""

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


def says_input(path: str) -> bool:
    """Whether it is named as a model that a run reads and does not train, such as a teacher."""
    return _INPUT.search(path) is not None


def says_share(leaf: str) -> bool:
    """Whether it is named as one rank's or one shard's part of a save."""
    return any(_SHARE.fullmatch(number.word) for number in _read(leaf)[1])


def fractions_that_repeat(leaves: Collection[str]) -> set[str]:
    """The words before fractions that are settings, as the `p` of `p0.1` and `p0.3` may be.

    Each value of a setting comes in several saves of a series. A metric only ties at times.
    """
    seen = Counter((n.word, n.text) for leaf in leaves for n in _read(leaf)[1] if "." in n.text)
    return {word for word, _ in seen} - {word for (word, _), count in seen.items() if count == 1}


def label_of(leaf: str, repeating: Collection[str] = ()) -> Label:
    """Read a save's name. A number is a setting only if the word before it says so."""
    counters, others = _read(leaf)
    settings, changing = [], list(counters)
    for number in others:
        is_in_prefix = number.is_attached and bool(counters) and number.end <= counters[0].start
        is_named = is_in_prefix and not _OF_ANY_RUN.fullmatch(number.word)  # as `resnet50` is
        is_setting = _SETTING.fullmatch(number.word) or is_named or number.word in repeating
        if is_setting and not (_MEASURE.fullmatch(number.word) or _SHARE.fullmatch(number.word)):
            settings.append(number)
        else:
            changing.append(number)
    measures = {number.word for number in changing if number not in counters}
    bare = _KEY_AND_VALUE.sub("", _without_hashes(leaf))
    words = [w for w in words_of(bare) if not (w in measures or _OF_ANY_RUN.fullmatch(w))]
    return Label(
        (*words, *(number.word + number.text for number in settings)),
        tuple(int(counter.text) for counter in counters),
        bool(counters and _EPOCH.fullmatch(counters[0].word)),
        "*".join(map(glob.escape, _around(leaf, changing))),
    )


def _without_hashes(leaf: str) -> str:
    """Blank out ids such as `a3f9c2`, and leave all else in its place."""
    return _HASH.sub(lambda match: "_" * len(match[0]), leaf)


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
        for match in _NUMBER.finditer(_without_hashes(_EXTENSION.sub("", leaf)))
    ]
    whole = [number for number in numbers if number.text.isdecimal()]
    epochs = [number for number in whole if _EPOCH.fullmatch(number.word)]
    steps = [n for n in whole if _STEP.fullmatch(n.word) or _UNIT.match(leaf, n.end)]
    other_kinds = (_SETTING, _MEASURE, _SHARE)
    bare = [n for n in whole if not any(kind.fullmatch(n.word) for kind in other_kinds)]
    counters = list(dict.fromkeys(epochs[-1:] + steps[-1:])) or bare[-1:]
    return counters, [number for number in numbers if number not in counters]
