"""What a ref means: a name, a directory above names, or a glob, with an optional `@HEX`."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from ckptd.layouts import names
from ckptd.store.catalog import Catalog, newest_first
from ckptd.store.record import Record, Source
from ckptd.types.errors import AmbiguousRef, NoMatch
from ckptd.types.report import SERVABLE, Status
from ckptd.types.text import listing, plural

_PINNED = re.compile(r"(.*)@([0-9a-fA-F]{1,40})", re.DOTALL)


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


def matching(catalog: Catalog, ref: str) -> tuple[list[Record], bool]:
    """Every record that the ref covers, newest first, and whether it pins a version."""

    def covered(ref: str) -> list[Record]:
        return catalog.by_name[ref] or newest_first(
            record for name in select(ref, catalog.by_name) for record in catalog.by_name[name]
        )

    records = covered(ref)
    if not records and (pin := _PINNED.fullmatch(ref)):
        return [r for r in covered(pin[1]) if r.version.startswith(pin[2].lower())], True
    return records, False


def choices(catalog: Catalog, ref: str) -> list[Record]:
    """The records that may be served for a ref, best first. There is at least one."""
    if not ref:
        raise NoMatch("The ref is empty. Give a name, a directory above names, or a glob.")
    records, pinned = matching(catalog, ref)
    allowed = SERVABLE if pinned else {Status.VALID}
    good = [
        record
        for record in records
        if record.report.status in allowed and record.source is not Source.ABSORBED
    ]
    if not good:
        raise NoMatch(_why_none(catalog, ref, records))
    if pinned:
        if len(versions := sorted({record.version for record in good})) > 1:
            raise AmbiguousRef(f"{ref} matches several versions: {listing(versions)}.")
        return good
    heads = {record.series: record for record in reversed(good)}
    if len({(names.run_of(r.name), r.tensor_names_digest) for r in heads.values()}) == 1:
        return good
    if ref in heads:  # as a glob, a series can match its neighbours too
        return [record for record in good if record.series == ref]
    raise AmbiguousRef(f"{ref} covers several series. Choose one: {listing(sorted(heads), 20)}")


def _why_none(catalog: Catalog, ref: str, records: list[Record]) -> str:
    if not records:
        runs = sorted(catalog.by_run)
        known = (
            f"There are checkpoints in {listing(runs)}." if runs else "None has been judged yet."
        )
        return f"No checkpoint matches {ref}. {known}"
    newest = records[0]
    cause = "".join(f" ({item.code})" for item in newest.report.findings[:1])
    text = f"{ref} has no valid version: of {plural(len(records), 'save')}, the newest is "
    text += f"{newest.name}, which is {newest.report.status}{cause}."
    if newest.report.status is Status.SUSPECT:
        text += f" To get it anyway, ask for {newest.name}@{newest.version[:12]}"
    return text
