"""What a checkpoint's name says: its run, its series and its step."""

import re

DATA_SET_FILES = 1000  # a longer series is a data set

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
_EPOCH = re.compile(r"(?:epochs?|(?<![a-z])ep?)[-_=.]?(\d{1,18})", re.I | re.A)


def is_step_directory(leaf: str) -> bool:
    return _STEP_DIRECTORY.fullmatch(leaf) is not None


def run_of(name: str) -> str:
    return name.rpartition("/")[0]


def leaf_of(name: str) -> str:
    """What its file or directory is called."""
    return name.removesuffix("/.").rpartition("/")[2]


def home_of(name: str, is_directory: bool) -> str:
    """The directory whose listing shows a checkpoint."""
    return name.removesuffix("/.") if is_directory else run_of(name)


def series_of(name: str) -> str:
    """The name with `*` for each number that changes from save to save; it doubles as a glob."""
    run, slash, leaf = name.rpartition("/")
    leaf = _NUMBER.sub(lambda match: match["fixed"] or "*", _escape(leaf))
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


def data_set_note(series: str, files: int) -> str:
    return f"Skipping {series}: its {files:,} files look like a data set. --include overrules this."
