"""Which saves evaluators have yet to see, and which ones they need kept. Pure."""

from itertools import zip_longest

from ckptd.store import refs
from ckptd.store.catalog import Catalog, Interest
from ckptd.store.record import Fate, Record
from ckptd.types.report import Status


def is_a_claim(interest: Interest) -> bool:
    """Whether it is in just one version, as that of an evaluator at work is."""
    return refs.without_version(interest.ref) != interest.ref


def covered(catalog: Catalog, interest: Interest, series: str | None = None) -> list[Record]:
    """The good saves that an interest is in, oldest first; of one series, if that is given."""
    if series is None:
        records = refs.matching(catalog, interest.ref)[0]
    else:  # retention asks for each series in turn, so this looks at no other unless it must
        records = catalog.by_series[series]
        names = {record.name for record in records}
        if chosen := set(refs.select(interest.ref, names)):
            records = [record for record in records if record.name in chosen]
        elif refs.select(refs.split(interest.ref)[0], names):
            records = [r for r in refs.matching(catalog, interest.ref)[0] if r.series == series]
        else:
            return []
    records = [record for record in records if record.report.status is not Status.PARTIAL]
    present = {record.stamp.identity for record in records if record.source is Fate.PRESENT}
    saves = {  # one that was added to counts once, and so does one that was renamed
        (record.name, record.rank.moment_ns): record
        for record in sorted(records, key=lambda record: record.rank)
        if not (record.is_selection or (record.is_gone and record.stamp.identity in present))
    }
    return [r for r in saves.values() if r.is_good and interest.takes(r.report.step)]


def awaiting(catalog: Catalog, interest: Interest, series: str | None = None) -> list[Record]:
    """The saves that an evaluator has yet to see, oldest first. None await a follower."""
    saves = covered(catalog, interest, series) if interest.evaluator else []
    return [record for record in saves if interest.evaluator not in record.evaluators]


def ways_back(catalog: Catalog, interest: Interest, series: str) -> list[Record]:
    """The saves that a job would go back to, if one that has no score yet fell short."""
    saves = covered(catalog, interest, series) if interest.has_expectations else []
    return [
        record
        for record, following in zip_longest(saves, saves[1:])
        if interest.evaluator in record.evaluators
        and not (following and interest.evaluator in following.evaluators)
    ]
