"""What a ref means: a name, a directory above names, or a glob; then a pin.

A pin is `@HEX`, `@TAG`, `@max:SCORE` or `@min:SCORE`.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from ckptd.store.catalog import Catalog, newest_first
from ckptd.store.marks import TAG
from ckptd.store.record import Record
from ckptd.types.errors import AmbiguousRef, NoMatch
from ckptd.types.report import SERVABLE, Status
from ckptd.types.text import listing, plural

_HEX = re.compile(r"[0-9a-fA-F]{1,40}\Z")
_BEST = re.compile(r"@(max|min):.")


def split(ref: str) -> tuple[str, str]:
    """Cut a ref before its pin, which may be empty. A score may be called `val/pass@1`."""
    at = found.start() if (found := _BEST.search(ref)) else ref.rfind("@")
    return (ref, "") if at < 0 else (ref[:at], ref[at + 1 :])


def is_by_score(pin: str) -> bool:
    return _BEST.match(f"@{pin}") is not None


def ranked_by(records: Iterable[Record], score: str, *, is_highest: bool) -> list[Record]:
    """Those that have a score, best first.

    Of equals the oldest leads, since a later save may only repeat the last evaluation.
    """
    scored = (record for record in records if score in record.all_scores)
    return sorted(scored, key=lambda r: (r.all_scores[score] * (-1 if is_highest else 1), r.rank))


def best(records: Iterable[Record], pin: str) -> list[Record]:
    """The one good save that a pin such as `max:accuracy` gives, if there is any."""
    return ranking(records, pin)[:1]


def ranking(records: Iterable[Record], pin: str) -> list[Record]:
    """The good saves that such a pin chooses among, best first."""
    # A piece has the rank of its whole, and would hide it.
    saves = (record for record in records if record.report.status is not Status.PARTIAL)
    newest = {(r.name, r.rank.moment_ns): r for r in reversed(newest_first(saves))}
    good = (record for record in newest.values() if record.is_good and not record.is_selection)
    return ranked_by(good, pin[4:], is_highest=pin.startswith("max"))


def select(ref: str, known: Iterable[str]) -> list[str]:
    """The names that a ref without `@HEX` covers. The empty ref covers all."""
    ref, known = ref.removeprefix("./").rstrip("/"), list(known)
    if ref in known:
        return [ref]
    if ref.removesuffix("/.") in known:  # it holds no other checkpoint
        return [ref.removesuffix("/.")]
    if below := [name for name in known if not ref or name.startswith(f"{ref}/")]:
        return below
    globs = ref.split("/")
    by_part = [
        n
        for n in known
        if n.count("/") >= ref.count("/") and all(map(fnmatchcase, n.split("/"), globs))
    ]
    return by_part or [name for name in known if fnmatchcase(name, ref)]


def matching(catalog: Catalog, ref: str) -> tuple[list[Record], str]:
    """Every record that the ref covers, newest or last tagged first, and its pin."""

    def covered(ref: str) -> list[Record]:
        return catalog.by_name[ref] or newest_first(
            record for name in select(ref, catalog.by_name) for record in catalog.by_name[name]
        )

    records, (base, pin) = covered(ref), split(ref)
    if records or not pin:
        return records, ""
    if is_by_score(pin):
        return best(filter(catalog.can_be_had, covered(base)), pin), pin
    if _HEX.match(pin):
        return [r for r in covered(base) if r.version.startswith(pin.lower())], pin
    tagged = (record for record in covered(base) if pin in record.tags)
    return sorted(tagged, key=lambda record: record.tags[pin], reverse=True), pin


def without_version(ref: str) -> str:
    base, pin = split(ref)
    return base if _HEX.match(pin) else ref


def may_go_back(catalog: Catalog, ref: str) -> bool:
    """Whether a ref can move to an older save, as one with a tag or a score can."""
    pin = matching(catalog, ref)[1]
    return is_by_score(pin) or TAG.match(pin) is not None


def choices(catalog: Catalog, ref: str) -> list[Record]:
    """The records that may be served for a ref, best first. There is at least one."""
    if not ref:
        raise NoMatch("The ref is empty. Give a name, a directory above names, or a glob.")
    records, pin = matching(catalog, ref)
    allowed = SERVABLE if _HEX.match(pin) else {Status.VALID}
    usable = [r for r in records if r.report.status in allowed and not r.is_rejected]
    good = [record for record in usable if not record.is_selection]
    if not good:
        asked = (r for r in usable if pin or reaches_into(ref, r))
        good = [r for r in asked if _may_be_served_alone(catalog, r, bool(pin) or r.name == ref)]
    if not good:
        raise NoMatch(_why_none(catalog, ref, records))
    return _of_one_kind(ref, good, pin)


def to_resume(catalog: Catalog, ref: str) -> list[Record]:
    """The verdicts that a job may choose among. A pin or a file of a step means what it serves."""
    records, pin = matching(catalog, ref)
    saves = [record for record in records if not record.is_selection]
    if saves and not pin:
        return saves
    try:
        return choices(catalog, ref)[:1]
    except NoMatch:
        return list(dict.fromkeys(catalog.step_of(record) or record for record in records))


def reaches_into(ref: str, selection: Record) -> bool:
    """Whether a ref that covers a selection does so without covering its step directory."""
    return selection.step_directory == selection.name or not select(ref, [selection.step_directory])


def _may_be_served_alone(catalog: Catalog, selection: Record, is_named: bool) -> bool:
    """A glob passes over the files of a bad step, and nothing gives those of a rejected one."""
    whole = catalog.step_of(selection)
    return whole is None or whole.is_good or (is_named and not whole.is_rejected)


def to_reject(catalog: Catalog, ref: str, *, undo: bool) -> Record:
    """What the ref serves. A name or a version means that save, though it be bad."""
    records, pin = matching(catalog, ref)
    if all(record.is_selection for record in records):
        records = [catalog.step_of(record) or record for record in records]
    else:
        records = [record for record in records if not record.is_selection]
    fitting = [record for record in records if record.is_rejected == undo]
    if not pin and not undo and not catalog.by_name[ref]:
        fitting = [record for record in fitting if record.is_good] or fitting
    if pin:  # saying it twice is no error
        fitting = fitting or records
    if not (ref and fitting):
        state = "rejected" if undo else "not yet rejected"
        raise NoMatch(f"No save that is {state} matches '{ref}'.")
    return _of_one_kind(ref, fitting, pin)[0]


def to_accept(catalog: Catalog, ref: str, *, undo: bool) -> Record:
    """The newest suspect save that a ref covers, or the newest accepted one."""
    records, pin = matching(catalog, ref)
    records = [catalog.step_of(record) or record for record in records] if ref else []
    fitting = [r for r in records if (r.as_judged if undo else r.report.status is Status.SUSPECT)]
    if not (fitting or undo):  # saying it twice is no error
        fitting = [record for record in records[:1] if record.as_judged]
    if fitting:
        return _of_one_kind(ref, newest_first(fitting), pin)[0]
    if undo or not records:
        raise NoMatch(f"No {'accepted' if undo else 'suspect'} save matches '{ref}'.")
    newest = records[0]
    raise NoMatch(f"{newest.name} is {newest.report.status}. Only a suspect save can be accepted.")


def require_one_version(ref: str, records: list[Record], pin: str) -> None:
    if _HEX.match(pin) and len(versions := sorted({record.version for record in records})) > 1:
        raise AmbiguousRef(f"{ref} matches several versions: {listing(versions)}.")


def _of_one_kind(ref: str, records: list[Record], pin: str) -> list[Record]:
    require_one_version(ref, records, pin)
    if _HEX.match(pin):
        return records
    if pin:  # a tag moves from run to run
        records = [record for record in records if record.run == records[0].run]
    heads = {record.series: record for record in reversed(records)}
    fellows = {r.name: r for r in records if r.step_directory == records[0].step_directory}
    if len(set(map(kind_of, fellows.values()))) > 1:
        raise AmbiguousRef(f"{ref} covers several files. Choose one: {listing(sorted(fellows))}")
    if len({kind_of(record) for record in heads.values()}) == 1:
        return records
    if ref in heads:  # as a glob, a series can match its neighbours too
        return [record for record in records if record.series == ref]
    raise AmbiguousRef(f"{ref} covers several series. Choose one: {listing(sorted(heads), 20)}")


def kind_of(record: Record) -> tuple[str, str]:
    """Saves of one kind can stand in for each other, as `last.pt` and `step-9.pt` do."""
    return record.run, record.tensor_names_digest


def _why_none(catalog: Catalog, ref: str, records: list[Record]) -> str:
    base, pin = split(ref)
    if is_by_score(pin) and (saves := matching(catalog, base)[0]):
        if all(record.is_selection for record in saves):
            return f"{base} is a part of a save, and only whole saves have scores. Use --select."
        known = listing(sorted({name for record in saves for name in record.all_scores}), 20)
        others = f"The scores there are {known}." if known else "No save there has any score yet."
        return f"No valid save of {base} has the score {pin[4:]}. {others}"
    if not records:
        runs = sorted(catalog.by_run)
        known = (
            f"There are checkpoints in {listing(runs)}." if runs else "None has been judged yet."
        )
        return f"No checkpoint matches {ref}. {known}"
    newest = records[0]
    cause = "".join(f" ({item.code})" for item in newest.report.findings[:1])
    text = f"{ref} has no valid version: of {plural(len(records), 'save')}, the newest is "
    if newest.is_rejected:
        return f"{text}{newest.name}, which was rejected."
    text += f"{newest.name}, which is {newest.report.status}{cause}."
    if newest.report.status is Status.SUSPECT:
        text += " If it is fine, `ckptd accept` it. To get it anyway, ask for "
        text += f"{newest.name}@{newest.version[:12]}"
    return text
