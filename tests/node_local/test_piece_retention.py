"""A piece is worth what its whole is, on a node that has only a stand-in for that."""

import pytest

from ckptd.series.order import Rank
from ckptd.store import pieces, retention
from ckptd.store.catalog import Catalog, Interest
from ckptd.store.marks import Mark
from ckptd.store.record import Fate, Record
from ckptd.store.retention import Best, Policy, Rule, Worth
from ckptd.types.report import Report, Status
from ckptd.types.stamp import Stamp

POLICY = Policy(Rule(keep_last=2, keep_every=10))


def record(step, status, **more):
    name, version = f"runs/a/step-{step}", f"{step:02}{status}".ljust(40, "0")
    report = Report(status=status, name=name, version=version, step=step)
    return Record(report, Rank(step, (step,), step, name), Stamp(step, 1, 1, 1), "", True, **more)


def hold(catalog, mirrored):
    catalog.add(mirrored)
    catalog.mirror_bytes[mirrored.version] = 1
    return mirrored.version


def spread(catalog, step, **more):
    """This node's own piece, and a replica of another's."""
    ids = [f"a/{step}", f"b/{step}"]
    whole = record(step, Status.VALID, source=Fate.ELSEWHERE, shares=ids, pieces=[1, 1], **more)
    catalog.add(whole)
    return whole, {hold(catalog, pieces.record_of(piece, whole)) for piece in pieces.of(whole)}


def test_pieces_stay_for_recent_tagged_and_milestone_saves_and_their_stand_ins_with_them():
    catalog = Catalog()
    saves = {step: spread(catalog, step) for step in (7, 8, 10, 11, 12, 13)}
    tagged = saves[8][0]
    catalog.take_mark(Mark(1, tagged.name, tagged.version, "keep"))
    worths = {8: Worth.VITAL, 10: Worth.MILESTONE, 12: Worth.RECENT, 13: Worth.VITAL}
    assert retention.wanted(catalog, tagged.series, POLICY) == {
        version: worth for step, worth in worths.items() for version in saves[step][1]
    }
    assert not retention.spent_records(catalog, tagged.series)
    for version in saves[7][1]:
        del catalog.mirror_bytes[version]
    assert {r.report.step for r in retention.spent_records(catalog, tagged.series)} == {7, None}


@pytest.mark.parametrize("is_followed", [False, True])
@pytest.mark.parametrize(
    ("lacking", "kept"), [((), {1}), ((1,), {1, 2}), ((2,), {1}), ((1, 2, 3, 4), {1, 2, 3})]
)
def test_a_save_that_is_not_whole_stays_but_takes_no_place_as_the_best(is_followed, lacking, kept):
    catalog = Catalog()
    saves = {step: spread(catalog, step, scores={"loss": step}) for step in (1, 2, 3)}
    last, newest = spread(catalog, 4)
    catalog.interests.update([Interest("runs/a@min:loss")] if is_followed else [])
    policy = Policy(Rule(keep_last=1, keep_best=None if is_followed else Best(1, "loss")))
    wanted = retention.wanted(catalog, last.series, policy, lambda r: r.report.step not in lacking)
    assert wanted.keys() == newest.union(*(saves[step][1] for step in kept))


def test_a_full_store_keeps_the_shares_that_the_next_good_save_needs():
    catalog = Catalog()
    spread(catalog, 2)
    held = {}
    for step in (1, 3, 4):  # the job died in the last, so the one before may be all that is whole
        share = record(step, Status.PARTIAL, shares=[f"a/{step}"])
        piece = pieces.record_of(pieces.Piece(f"a/{step}", str(step) * 40, 1), share)
        held[step] = {hold(catalog, share), hold(catalog, piece)}
    assert set(retention.dispensable(catalog, POLICY)) == held[1]


def test_a_share_is_awaited_though_a_slow_node_saw_the_save_before_it_later():
    catalog = Catalog()
    hold(catalog, record(1, Status.PARTIAL, shares=["a/1"], is_assembled=True))
    awaited = hold(catalog, record(2, Status.PARTIAL, shares=["a/2"]))
    whole = record(1, Status.VALID, source=Fate.SPREAD, shares=["a/1", "b/1"], is_foreign=True)
    whole.rank = whole.rank._replace(moment_ns=3)
    hold(catalog, whole)
    assert retention.wanted(catalog, whole.series, POLICY)[awaited] is Worth.VITAL
