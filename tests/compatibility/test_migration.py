"""The migration to store format 2 ends in the same store, wherever it is killed."""

import itertools
import json
import os
import shutil
import signal

import pytest
from released import files_in

from ckptd.store import disk, migrate
from ckptd.types.errors import CkptdError


def upgrade(store):
    opened = disk.Disk(store)
    try:
        migrate.migrate(opened, catalog := opened.load().catalog)
    finally:
        opened.close()
    return catalog


def killed_at(store, count):
    """Migrate in a child that is killed at that many renames. False if it finished first."""
    if (child := os.fork()) == 0:
        renames = itertools.count()

        def dying(real):
            def rename(*paths):
                if next(renames) == count:
                    os.kill(os.getpid(), signal.SIGKILL)
                real(*paths)

            return rename

        try:
            os.rename, os.replace, os.fsync = dying(os.rename), dying(os.replace), lambda _: None
            upgrade(store)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.fixture
def store(release, tmp_path):
    return shutil.copytree(release / "store", tmp_path / "store")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_may_be_killed_at_any_point(release, store, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    upgrade(store)
    expected, verdicts = files_in(store), len(list(store.glob("verdicts/*")))
    assert expected["format"] == b"2\n"
    assert {p: d for p, d in files_in(release / "store").items() if p.startswith("mirrors")} == {
        p: d for p, d in expected.items() if p.startswith("mirrors")
    }
    # All verdicts are written alike, so a few of those renames stand for the rest.
    for count in itertools.chain([0, 1, 2, verdicts // 2], itertools.count(verdicts)):
        again = shutil.copytree(release / "store", tmp_path / str(count))
        was_killed = killed_at(again, count)
        assert len(list(disk.read_catalog(again).catalog.by_name)) > 10  # with no lock
        upgrade(again)
        assert files_in(again) == expected, count
        if not was_killed:
            break
    assert count > verdicts + 1


def test_each_record_is_completed(store):
    catalog = upgrade(store)
    records = [record for name in catalog.by_name for record in catalog.by_name[name]]
    assert all(record.content for record in records if catalog.is_mirrored(record))
    assert all(catalog.step_of(record) for record in records if record.is_selection)
    for path in store.glob("verdicts/*"):
        assert {"series", "of_step", "is_kept"} <= json.loads(path.read_text()).keys()


def test_a_store_that_refuses_the_writes_is_still_read_whole(store, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(disk.Disk, "put", full)
    catalog = upgrade(store)
    assert all(catalog.by_version[version][0].content for version in catalog.mirror_bytes)
    assert "left for the next start" in caplog.text and disk.format_of(store) == "1-2"


def test_a_later_format_is_refused(store):
    (store / "format").write_text("3\n")
    with pytest.raises(CkptdError, match=r"has format '3'.*Upgrade ckptd"):
        upgrade(store)
