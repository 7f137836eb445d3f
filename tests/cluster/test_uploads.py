"""The order of uploads, against a directory whose uploads of one run can be held up."""

import asyncio
import errno
import json
import threading
import time
from functools import partial

import pytest
from members import Member, eventually

from ckptd.cluster.bucket import Bucket
from ckptd.store.disk import Disk
from ckptd.store.marks import Mark
from ckptd.system.object_store import RemoteError
from ckptd.types.errors import CkptdError


def test_nothing_waits_behind_a_slow_upload_and_superseded_saves_are_skipped(tmp_path, monkeypatch):
    started, may_end, upload = [], threading.Event(), Bucket.upload

    def held_up(bucket, record, mirror):
        started.append(record.name)
        if "slow" in record.name:
            assert may_end.wait(60)
        return upload(bucket, record, mirror)

    def there(folder):
        paths = (tmp_path / "bucket/.ckptd" / folder).glob("*.json")
        return [json.loads(path.read_text()) for path in paths]

    async def main():
        member = Member(tmp_path, None, 0, remote=f"file://{tmp_path}/bucket")
        uploads, catalog = member.cluster.uploads, member.ledger.catalog
        try:
            await member.save("runs/slow/step-1")
            await eventually(lambda: started)
            began = time.time()
            for step in range(2, 8):
                await member.save(f"runs/slow/step-{step}")
            await eventually(lambda: len(catalog.mirror_bytes) == 3)  # --keep-last + 2
            assert time.time() - began <= uploads.lag_seconds()
            quick = await member.save("runs/quick/step-1")
            await member.ledger.set_mark(Mark(1, quick.name, quick.save, "prod"))
            await eventually(lambda: there("manifests") and there("marks"))
        finally:
            may_end.set()
        await eventually(lambda: not uploads.due)
        assert [name for name in started if "slow" in name] == [
            f"runs/slow/step-{step}" for step in (1, 7, 6)
        ]
        assert uploads.lag_seconds() == 0
        await member.stop()

    monkeypatch.setattr(Bucket, "upload", held_up)
    asyncio.run(main())


def test_a_bucket_that_refuses_uploads_is_in_trouble_until_it_takes_them(tmp_path):
    def refuse(*_):
        raise RemoteError("Access denied.")

    async def main(patch):
        member = Member(tmp_path, None, 0, remote=(url := f"file://{tmp_path}/bucket"))
        await member.save("runs/a/step-1")
        await eventually(member.cluster.troubles)
        assert member.cluster.troubles()[0][:2] == (url, "Access denied")
        patch.undo()
        await eventually(lambda: not (member.cluster.uploads.due or member.cluster.troubles()))
        await member.stop()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bucket, "upload", refuse)
        asyncio.run(main(patch))


def test_a_forgotten_upload_may_leave_the_bucket(tmp_path):
    async def main():
        member = Member(tmp_path, None, 0, remote=f"file://{tmp_path}/bucket")
        uploads, record = member.cluster.uploads, await member.save("runs/a/step-1")
        await eventually(lambda: not uploads.due)
        await uploads._read_index()
        member.ledger.forgotten.add(record.home, record.name, [record.version])
        member.ledger.catalog.remove(record)
        member.cluster.series_changed(record.series)
        uploads.bucket.remove(record)
        await uploads._read_index()
        await member.stop()

    asyncio.run(main())


def test_a_store_that_cannot_take_a_mark_still_heeds_it_and_uploads(tmp_path):
    def put(disk, folder, *more, put=Disk.put):
        if folder == "marks":
            raise OSError(errno.ENOSPC, "No space left on device")
        put(disk, folder, *more)

    async def main():
        Bucket(url := f"file://{tmp_path}/bucket").put_mark(mark := Mark(1, "runs/b", "1", "prod"))
        member = Member(tmp_path, None, 0, remote=url)
        member.ledger.disk.put = partial(put, member.ledger.disk)
        record = await member.save("runs/a/step-1")
        await eventually(lambda: len(member.cluster.holdings.of(record.version)) == 2, 10)
        assert member.ledger.catalog.marks[mark.key] == mark
        await member.stop()

    asyncio.run(main())


def test_only_the_marks_that_were_replaced_long_ago_are_swept(tmp_path):
    bucket = Bucket(f"file://{tmp_path}")
    moved = [Mark(step, f"runs/a/step-{step}", "1", "prod") for step in (1, 2, 3)]
    just_moved = [Mark(at_ns, "runs/a/step-1", "1", "best") for at_ns in (1, time.time_ns())]
    for mark in moved + just_moved:
        bucket.put_mark(mark)
    bucket.sweep(bucket.index({}))
    assert set(bucket.index({}).values()) == {moved[-1], *just_moved}


def test_a_node_that_has_never_read_the_bucket_cannot_say_that_it_is_empty(tmp_path):
    async def main():
        (blocker := tmp_path / "file").touch()
        member = Member(tmp_path, None, 0, remote=f"file://{blocker}/bucket")
        await eventually(member.cluster.troubles)
        with pytest.raises(CkptdError, match="has yet to read file://"):
            member.cluster.require_informed()
        blocker.unlink()
        member.cluster.uploads.wake()
        await eventually(lambda: not member.cluster.troubles())
        member.cluster.require_informed()
        await member.stop()

    asyncio.run(main())
