"""What a checkpoint's name says: its run, its series and its step."""

import re

_NUMBER = re.compile(
    r"(?P<fixed>(rank|shard|seed|fold)[-_=.]?\d+|\d+-of-\d+|\.t7\Z)"
    r"|((?<==)-)?\d+(\.\d+(?!-of-))?((?<=\d)e[-+]\d+)?|(?<=[-=_])(nan|inf)(?![a-z])",
    re.IGNORECASE | re.ASCII,
)
_STEP = re.compile(r"(?:steps?|iter(?:ation)?s?|updates?)[-_=.]?(\d{1,18})(k\b)?", re.I | re.A)
_BARE_STEP = re.compile(
    r"(?:.*(?:checkpoint|ckpt|model|snapshot)[-_=.]?)?(\d{1,18})(\.\D|\Z)", re.I | re.A
)
_STEP_DIRECTORY = re.compile(
    r"(.*[-_.])?(checkpoint|ckpt|steps?|iter(ation)?|epoch)[-_=]?\d+k?([-_.].*)?|\d+", re.I | re.A
)
_DATED = re.compile(
    r"((save|snap(shot)?|backup|model)[-_]?)?20\d\d[-_.]?\d\d[-_.]?\d\d([-_T ]\d[-_:.\d]*Z?)?", re.A
)
_PURE_STEP = re.compile(
    r"(global_?)?(checkpoint|ckpt|steps?|iter(ation)?|epoch)[-_=]?\d+k?", re.I | re.A
)
_OTHER_STEP = re.compile(
    r"(checkpoints?|ckpts?|chkpt|snap(shot)?|save|update|round|episode|ep|it|steps?|epoch)"
    r"[-_=.]?\d+k?(-ba\d+)?|model[-_]?\d{2,}k?|\d+k|\d+k?[-_]?(steps?|iters?|updates?)",
    re.I | re.A,
)
_FILLER = r"(model|checkpoints?|ckpts?|weights|net|saved)"
_ALIAS = re.compile(
    rf"({_FILLER}[-_.]?)*(last|latest|best|final)([-_.]?{_FILLER})*(-v\d+)?(\.[a-z.]+)?", re.I
)
_SAVES_WORD = re.compile(
    r"step|iter|epoch|ckpt|checkpoint|model|snapshot|weights|optim|rank|last|latest|best", re.I
)
_EPOCH = re.compile(r"(?:epochs?|(?<![a-z])ep?)[-_=.]?(\d{1,18})", re.I | re.A)


def is_step_directory(leaf: str) -> bool:
    return _STEP_DIRECTORY.fullmatch(leaf) is not None


def may_be_step(leaf: str) -> bool:
    """Some of these names may also be a job's, so what the directory holds must decide."""
    return is_step_directory(leaf) or bool(_DATED.fullmatch(leaf) or _OTHER_STEP.fullmatch(leaf))


def is_surely_a_step(leaf: str) -> bool:
    """As `step_50` is, but not `resnet_epoch_50`."""
    return _PURE_STEP.fullmatch(leaf) is not None


def is_alias(leaf: str) -> bool:
    """A name such as `last.pt` or `model_best`, which saves of some series take in turn."""
    return _ALIAS.fullmatch(leaf) is not None


def is_like_a_save(leaf: str) -> bool:
    return _SAVES_WORD.search(leaf) is not None


def step_directory_of(name: str, series: str) -> str:
    """What stands for a checkpoint in its series: the step directory that it lies in, or itself."""
    return "/".join(name.split("/")[: series.count("/") + 1])


def run_of(name: str) -> str:
    return name.rpartition("/")[0]


def leaf_of(name: str) -> str:
    """What its file or directory is called."""
    return name.removesuffix("/.").rpartition("/")[2]


def home_of(name: str, is_directory: bool) -> str:
    """The directory whose listing shows a checkpoint."""
    return name.removesuffix("/.") if is_directory else run_of(name)


def series_of(name: str, pattern: str = "") -> str:
    """The name with `*` for each number that changes from save to save; it doubles as a glob."""
    run, slash, leaf = name.rpartition("/")
    leaf = pattern or _NUMBER.sub(lambda match: match["fixed"] or "*", _escape(leaf))
    return _escape(run) + slash + leaf


def _escape(text: str) -> str:
    return re.sub(r"([*?[])", r"[\1]", text)


def step_of(name: str) -> int | None:
    """The step that a name states, as `step-100.pt` and `ckpt_100.pt` do, but not `resnet50.pt`."""
    leaf = name.rpartition("/")[2]
    if match := _STEP.search(leaf):
        return int(match[1]) * (1000 if match[2] else 1)
    match = _BARE_STEP.match(leaf)
    return int(match[1]) if match else None


def progress(name: str) -> tuple[int, ...]:
    """How far training had come, by the name alone: epoch, step, then each other number."""
    leaf = name.rpartition("/")[2]
    epoch, step = _EPOCH.search(leaf), step_of(leaf)
    numbers = [int(m[0]) for m in _NUMBER.finditer(leaf) if m[0].isdecimal()]
    return int(epoch[1]) if epoch else -1, -1 if step is None else step, *numbers


def states_progress(leaf: str) -> bool:
    """Whether it says in words that its number is a step or an epoch."""
    return bool(_STEP.search(leaf) or re.search(r"epochs?[-_=.]?\d", leaf, re.I))


def numbers_in(leaf: str) -> set[int]:
    return {int(digits) for digits in re.findall(r"\d{1,18}", leaf, re.A)}
