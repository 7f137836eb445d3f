"""Whatever befalls a series' files and its clock, the save that was made last is the newest."""

import os
import time
from dataclasses import replace

from daemons import until
from directories import age
from hypothesis import given, settings
from hypothesis import strategies as st
from saves import save, weights

from ckptd.judge import records
from ckptd.judge.pending import Clocks
from ckptd.judge.tracker import Tracker
from ckptd.layouts.checkpoint import Checkpoint, Listing
from ckptd.series.order import Rank
from ckptd.store.catalog import Catalog
from ckptd.store.record import Fate, Record
from ckptd.types.report import Report, Status
from ckptd.types.stamp import Stamp
from ckptd.verify.examine import Outcome
from ckptd.watch.timing import Patience

SECOND = 10**9


class World:
    """A directory and a clock in memory, and a daemon's bookkeeping of them."""

    def __init__(self):
        self.now, self.step, self.made = 10**9 * SECOND, 0, 0
        self.files = {}  # by name: a stamp, and which save it holds
        self.catalog, self.last = Catalog(), None
        self.restart()

    def restart(self):
        stored, self.catalog = self.catalog, Catalog()
        for name in stored.by_name:
            for record in stored.by_name[name]:
                self.catalog.add(Record.decode(record.encode()))
        self.tracker = Tracker(self.catalog, Patience(0, 0), self.set_fate, lambda run: None)
        self.is_first = True

    def set_fate(self, record, fate):
        record.source = fate

    def save(self, mtime_offset=0):
        self.step, self.made = self.step + 10, self.made + 1
        stamp = Stamp(self.made, 100, self.now + mtime_offset, self.now)
        self.files[f"r/step-{self.step}.pt"], self.last = (stamp, self.made), self.made

    def change(self, pick, **times):
        name = sorted(self.files)[pick % len(self.files)]
        stamp, holds = self.files[name]
        self.files[name] = stamp._replace(**dict.fromkeys(times, self.now)), holds
        return name

    def do(self, action, pick):
        self.now += 5 * SECOND
        if action == "save" or not self.files:
            self.save()
        elif action == "save with a time to come":
            self.save(86400 * SECOND)
        elif action == "roll back":
            self.step = max(0, self.step - 10 * (1 + pick % 3))
            self.save()
        elif action == "touch":
            self.change(pick, mtime_ns=True, ctime_ns=True)
        elif action == "chmod":
            self.change(pick, ctime_ns=True)
        elif action == "rename":
            name = self.change(pick, ctime_ns=True)
            self.files[f"r/step-{self.now // SECOND}.pt"] = self.files.pop(name)
        elif action == "copy back":
            stamp, _ = self.files[min(self.files, key=lambda name: self.files[name][1])]
            old = Stamp(-self.now, 100, min(stamp.made_ns, self.now) - 10**6 * SECOND, self.now)
            self.files.setdefault("r/step-0.pt", (old, -1))
        elif action == "clock steps back":
            self.now -= 3607 * SECOND
        elif action == "restart":
            self.restart()

    def settle(self):
        listing = Listing([Checkpoint(name, name, s) for name, (s, _) in self.files.items()])
        clocks = Clocks(0, self.now / SECOND, 0, self.is_first)
        self.tracker.update("r", listing, {}, clocks)
        self.is_first = False
        for pending in self.tracker.queue("r/step-*.pt"):
            holds = self.files[name := pending.checkpoint.name][1]
            report = Report(status=Status.VALID, version=f"{name} {holds}", step=holds)
            record, _ = records.record_after(self.catalog, pending, Outcome(report), "")
            if same := self.catalog.find(name, record.version):
                self.catalog.remove(same)
            self.catalog.add(replace(record))
            self.tracker.set_result(pending, record)
            self.tracker.release(pending)


ACTIONS = [
    *("save", "save with a time to come", "roll back", "touch", "chmod", "rename", "copy back"),
    *("clock steps back", "restart"),
]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 20)), min_size=1, max_size=25))
def test_the_save_made_last_is_the_newest(history):
    world = World()
    for action, pick in history:
        world.do(action, pick)
        world.settle()
        assert world.catalog.last_good("r/step-*.pt").report.step == world.last


def test_a_renamed_save_does_not_lend_its_place_to_one_that_came_as_fast_as_a_copy():
    world = World()
    for made in (1, 2, 3):
        world.now += 5 * SECOND
        if made == 3:
            stamp, holds = world.files.pop("r/step-2.pt")
            world.files["r/step-3.pt"] = stamp._replace(ctime_ns=world.now), holds
        world.files[f"r/step-{3 - made}.pt"] = Stamp(made, 10**9, world.now, world.now), made
        world.settle()
        assert world.catalog.last_good("r/step-*.pt").report.step == made


def test_a_touch_of_a_save_that_was_never_judged_is_told_from_a_roll_back(serve, runs):
    for step in (1, 2, 3):
        age(save({"step": step, **weights(step)}, runs / f"a/step-{step}.pt"), 100 - 10 * step)
    with serve() as daemon:
        daemon.run("a").becomes("step-3.pt", "valid")
        until(lambda: list(daemon.store.glob("preexisting/*")))
    os.utime(runs / "a/step-1.pt", (time.time(),) * 2)
    run = serve().run("a")
    run.becomes("step-1.pt", "valid")
    assert run.client.load(run.name, select="step") == 3
    run.client.wait(save({"step": 2, **weights(9)}, run / "step-2.pt"))
    assert run.client.load(run.name, select="step") == 2


def test_a_touch_of_a_save_that_has_lost_its_mirror_does_not_make_it_the_newest(run):
    for step in range(1, 6):
        run.client.wait(age(save(weights(step), run / f"step-{step}.pt"), 100 - 10 * step))
    until(lambda: "step-1.pt" not in run.mirrored())
    os.utime(run / "step-1.pt")
    until(lambda: "step-1.pt" in run.mirrored() or run.status("step-1.pt") == "writing")
    run.becomes("step-1.pt", "valid")
    assert run.ls()[0].name.endswith("step-5.pt")


def test_rotating_a_share_is_no_news_of_another_nodes_whole():
    """Each change of fate is announced, so every node would tell every other of each save."""

    def add(version, status, **more):
        report, rank = Report(status=status, version=version), Rank(1, (), 1, "r/step-1")
        world.catalog.add(record := Record(report, rank, Stamp(1, 1, 1, 1), "", True, **more))
        return record

    world = World()
    share = add("1", Status.PARTIAL)
    whole = add("2", Status.VALID, source=Fate.ELSEWHERE, is_foreign=True, pieces=[1, 1])
    world.tracker.update("r/step-1", Listing(), {}, Clocks(0, 0, 0))
    assert (share.source, whole.source) == (Fate.DELETED, Fate.ELSEWHERE)
