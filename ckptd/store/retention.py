"""Which mirrors and records of a series are worth keeping. Nothing here deletes anything."""

from ckptd.store.catalog import Catalog
from ckptd.store.record import Record, Source
from ckptd.types.report import ALARMS, Status

_GONE_ALARMS = 10  # bad saves that stay listed after their files have gone


def wanted_mirrors(catalog: Catalog, series: str, keep_last: int) -> set[str]:
    """The newest valid mirrors, and the newest suspect one, so that it can be examined.

    Only mirrors that exist count, so neither bad saves nor a full store push out the last good one.
    """
    mirrored = [
        r
        for r in catalog.by_series[series]
        if catalog.is_mirrored(r) and r.source is not Source.ABSORBED
    ]
    saves: dict[
        str, Record
    ] = {}  # a save that has been renamed counts once, under its present name
    for record in mirrored:
        if record.stamp.identity not in saves or record.source is Source.PRESENT:
            saves[record.stamp.identity] = record
    valid = [record for record in saves.values() if record.report.status is Status.VALID]
    suspect = [record for record in saves.values() if record.report.status is Status.SUSPECT]
    return {record.version for record in valid[:keep_last] + suspect[:1]}


def spent_records(catalog: Catalog, series: str) -> list[Record]:
    """Records with neither a source nor a mirror, other than the last few alarms."""
    records = catalog.by_series[series]
    gone = [r for r in records if r.source is not Source.PRESENT and not catalog.is_mirrored(r)]
    kept = [
        record
        for record in gone
        if record.report.status in ALARMS and record.source is not Source.ABSORBED
    ][:_GONE_ALARMS]
    return [record for record in gone if record not in kept]
