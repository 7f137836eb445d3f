"""The rule for which shares belong together, with no daemon."""

import random
from dataclasses import replace

import pytest

from ckptd.cluster.holdings import Holding, ShareSighting
from ckptd.layouts.checkpoint import Checkpoint, File
from ckptd.node_local import evidence, joining
from ckptd.series.order import Rank
from ckptd.store import share
from ckptd.store.record import Record
from ckptd.types.report import Report, Status
from ckptd.types.stamp import Stamp

NAME, PATIENCE, EPOCH = "runs/a/step-100", 300, 1_700_000_000


def ns(seconds):
    return int((EPOCH + seconds) * 1e9)


class Node:
    """A disk, with a clock that is `offset` ahead, which the node knows but for `error`."""

    def __init__(self, name, offset=0, error=0):
        self.name, self.offset, self.error = name, offset, error
        self.files, self.record = {}, None

    def write(self, file, at, content=None, size=100):
        self.files[file] = Stamp(1, size, ns(at + self.offset), 0), content or at
        return self

    def judge(self):
        files = [File(path, path, stamp) for path, (stamp, _) in self.files.items()]
        checkpoint = Checkpoint.of_directory(NAME, NAME, files, [])
        version = str({path: content for path, (_, content) in self.files.items()})
        report = Report(status=Status.PARTIAL, name=NAME, version=version)
        rank = Rank(checkpoint.stamp.mtime_ns, (100,), checkpoint.stamp.mtime_ns, NAME)
        record = Record(report, rank, checkpoint.stamp, "", True)
        share.describe(record, checkpoint, self.record, self.name)
        self.record = Record.decode(record.encode())
        return self

    def by(self, job, attempt, began):
        self.record.report = replace(self.record.report, job=job, attempt=attempt)
        self.record.attempt_began_ns = ns(began + self.offset)
        self.record = Record.decode(self.record.encode())
        return self

    def says(self, seen=10**6, record=None, **times):
        local = {f"{key}_ns": ns(at + self.offset) for key, at in (times | {"seen": seen}).items()}
        sighting = ShareSighting(int((self.offset + self.error) * 1e9), **local)
        return evidence.share_of(Holding(self.name, record or self.record, 1, 1, sighting))


def saved(name, *times, **clock):
    node = Node(name, **clock)
    for at in times:
        node.write(f"rank_{ord(name) - ord('a')}.pt", at).judge()
    return node


def rule(*shares):
    return joining.rule(shares, PATIENCE * 10**9)


def joined(*shares):
    ruling = rule(*shares)
    return "".join(sorted(each.node for each in ruling.together)) if ruling.may_join else None


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([0], [0.5], "ab"),
        ([0], [310], "ab"),  # a little after it was given up on
        ([0], [3600], "b"),
        ([0, 4], [0], "a"),  # b has yet to save again
        ([0, 4], [0, 12], "ab"),
        ([0, 4], [4], "ab"),  # b's first never came to be
        ([0, 400], [0, 710], "b"),  # each of two saves to the name reached one node
        ([0, 100, 200], [0, 200], "ab"),
    ],
)
@pytest.mark.parametrize("offset", [0, -3600, 4])
def test_shares_are_joined_by_when_they_were_written(a, b, expected, offset):
    assert joined(saved("a", *a, offset=offset).says(), saved("b", *b).says()) == expected


def test_after_a_pause_the_early_share_must_be_seen_in_place_as_long_again():
    a, b = saved("a", 0), saved("b", 20)
    assert joined(a.says(seen=39), b.says()) is None
    assert joined(a.says(seen=40), b.says()) == "ab"
    assert joined(a.says(seen=0), saved("b", 0.9).says(seen=0)) == "ab"


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (("7", 2, 15), "b"),
        (("8", 1, 15), "b"),
        (("7", 1, 15), "ab"),  # its node was slow to start
        (("7", 5, 2), "ab"),  # its node has counted more attempts
        (("8", 1, 2), "ab"),  # the nodes were given no --job
    ],
)
@pytest.mark.parametrize("offset", [0, -3600, 60])
def test_shares_of_two_attempts_are_never_joined(second, expected, offset):
    a, b = saved("a", 10).by("7", 1, 0), saved("b", 20, offset=offset).by(*second)
    assert joined(a.says(), b.says()) == expected


def test_one_nodes_files_of_two_attempts_are_no_share():
    node = Node("a").write("rank_0.pt", 10).write("rank_1.pt", 20).judge()
    assert joined(node.by("7", 2, 15).says()) is None
    assert joined(node.by("7", 2, 10.5).says()) == "a"  # times are in whole seconds here


def test_a_slow_rank_is_of_the_save_if_it_began_in_time():
    assert joined(saved("a", 0).says(), saved("b", 3600).says(began=1)) == "ab"


def test_a_shard_that_grows_has_replaced_nothing():
    b = saved("b", 0).write("rank_1.pt", 20, size=200).judge()
    assert joined(saved("a", 0).says(), b.says()) == "ab"


def test_a_deleted_share_is_joined_only_to_those_that_were_begun_by_then():
    a, b = saved("a", 0), saved("b", 20)
    assert joined(a.says(deleted=10), b.says()) == "b"
    assert joined(a.says(deleted=30), b.says()) == "ab"


def test_a_restart_that_writes_the_same_bytes_makes_a_share_new():
    a = Node("a").write("rank_0.pt", 0, "same").judge()
    first = a.record.shares
    a.write("rank_0.pt", 3600, "same").judge()
    assert joined(a.says(), saved("b", 3600).says()) == "ab" and a.record.shares != first


def test_one_node_with_ranks_of_two_saves_is_not_joined_but_a_copied_file_does_no_harm():
    a = Node("a").write("rank_0.pt", 0).write("rank_2.pt", 0).write("vae.pt", -(10**6)).judge()
    assert joined(a.says(), saved("b", 0).says()) == "ab"
    assert joined(a.write("rank_0.pt", 60).judge().says(), saved("b", 0, 60).says()) is None


def test_the_finding_has_the_ranks_their_nodes_and_the_times():
    ruling = rule(saved("a", 0, offset=500).says(), saved("b", 3600).says())
    found = evidence.mixed_save(ruling, {"a": "one:7420", "b": "two:7420"})
    assert (found.code, found.severity, found.file) == ("mixed_save", "invalid", "rank_0.pt")
    assert "rank_0.pt on one:7420 at 2023-11-14 22:13:20 UTC" in found.message
    assert "rank_1.pt on two:7420 at 2023-11-14 23:13:20 UTC" in found.message


def test_a_share_that_a_new_node_has_saved_again_is_no_leftover():
    moved = Node("c").write("rank_0.pt", 3600).judge()
    ruling = rule(saved("a", 0).says(), saved("b", 3600).says(), moved.says())
    assert ruling.stale and not evidence.leftovers(ruling)


def restarted_job(dice):
    """Each node, and each of its states: since when, until when, and its record and attempts.

    An attempt dies after any of its ranks have saved. It comes either after more than the patience,
    or so soon that only the waiting can tell: then every rank saves, as in the last attempt.
    """
    spread = dice.choice([0.1, 2, 30])
    nodes = [
        Node(name, dice.choice([0, dice.uniform(-4000, 4000)]), dice.uniform(-0.1, 0.1))
        for name in "abcd"[: dice.randint(2, 4)]
    ]
    ranks = [node for node in nodes for _ in range(dice.randint(1, 2))]
    states, at, attempts = {node: [] for node in nodes}, 0, dice.randint(1, 4)
    for attempt in range(1, attempts + 1):
        is_quick = dice.random() < 0.5
        at += dice.uniform(3 * spread + 2, 200) if is_quick else dice.uniform(400, 5000)
        is_whole = attempt == attempts or (is_quick and attempt > 1)
        writers = [rank for rank in range(len(ranks)) if is_whole or dice.random() < 0.6]
        times = sorted((at + dice.uniform(0, spread), rank) for rank in writers)
        for moment, rank in times:
            node = ranks[rank].write(f"rank_{rank}.pt", moment, attempt)
            if states[node]:
                states[node][-1][1] = min(states[node][-1][1], moment)
            is_final = attempt == attempts and moment == max(
                m for m, r in times if ranks[r] is node
            )
            if is_final or dice.random() < 0.7:  # else the daemon missed this state
                contents = {file: content for file, (_, content) in node.files.items()}
                states[node].append([moment, 10**6, node.judge().record, contents])
    return states, len(ranks)


@pytest.mark.parametrize("seed", range(8))
def test_no_restarts_delays_or_skews_make_a_mix_and_the_last_attempt_is_joined(seed):
    dice, joins = random.Random(seed), 0
    for _ in range(60):
        states, world_size = restarted_job(dice)
        for _ in range(30):  # each node's word is as late as may be, and was true when it was said
            heard = {node: dice.choice(each) for node, each in states.items()}
            ruling = rule(
                *(
                    node.says(dice.choice([since, until - 0.001]), record)
                    for node, (since, until, record, _) in heard.items()
                )
            )
            together = {each.node for each in ruling.together}
            files = [a for n, s in heard.items() if n.name in together for a in s[3].values()]
            if ruling.may_join and len(files) == world_size:
                joins += 1
                assert len(set(files)) == 1, ruling
        assert joined(*(node.says() for node in states)) == "".join(n.name for n in states)
    assert joins > 100
