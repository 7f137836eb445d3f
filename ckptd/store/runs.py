"""The state of a run, from its records."""

from itertools import takewhile

from ckptd.store.catalog import Catalog
from ckptd.store.record import Record
from ckptd.types.report import ALARMS
from ckptd.types.run import Run


def summary(catalog: Catalog, name: str, records: list[Record]) -> Run:
    """Sum up some of a run's records, which come newest first."""
    saves = [record for record in records if not record.is_selection] or records
    last_good = next((record for record in saves if record.is_good), None)
    streaks = {
        record
        for alarm in catalog.alarms(name)
        for record in (alarm, *takewhile(lambda r: not r.is_good, catalog.saves(alarm.series)))
    }
    bad = (r for r in saves if r in streaks and r.report.status in ALARMS and not r.is_rejected)
    return Run(
        name=name,
        saves=len(saves),
        newest=catalog.report(saves[0]),
        last_good=catalog.report(last_good) if last_good else None,
        bad=list(map(catalog.report, bad)),
    )


def unmirrored(catalog: Catalog, run: str) -> list[str]:
    """List the series of a run that have good saves, but a mirror of none.

    If that is true of them all, the list has only the run's name.
    """
    good = [record for record in catalog.saves_in(run) if record.is_good]
    safe = {record.series for record in good if catalog.is_mirrored(record)}
    return [run] if good and not safe else sorted({record.series for record in good} - safe)
