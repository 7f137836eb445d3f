"""The status page's arithmetic, with no browser and no daemon."""

import asyncio
import math
import socket
import time
from collections import Counter, defaultdict
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from aiohttp.test_utils import make_mocked_request
from hypothesis import given
from hypothesis import strategies as st

from ckptd.daemon.page_source import Originals
from ckptd.series.order import Rank
from ckptd.server.page import heat, plots, saves, tensors, views, words
from ckptd.server.page.addresses import Addresses
from ckptd.server.page.commands import Commands
from ckptd.server.page.paging import Page, Query, searchable
from ckptd.server.page.saves import Save
from ckptd.store import mirrors
from ckptd.types.errors import CkptdError
from ckptd.types.history import Figures, HistoryRow, Layer
from ckptd.types.manifest import Manifest, TensorEntry
from ckptd.types.report import Report, Status


def shown(index, step=None, value=1.0, status=Status.VALID, name=None, **more):
    name = name or f"runs/a/{index}.pt"
    report = Report(status=status, name=name, step=step, bytes=index, version="ab" * 20)
    row = HistoryRow.of(report, "", Figures(weight_rms=value, update_ratio=value), {})
    return Save(Rank(index, (), 0, name), str(index), "runs/a", "", report, row, False, **more)


def test_a_run_that_is_larger_than_the_cache_is_kept_alone(monkeypatch):
    async def of_run(run, most_rows):
        asked.append(run)
        return []

    monkeypatch.setattr(saves, "_KEPT_SAVES", 10)
    monkeypatch.setattr(saves, "_merged", lambda catalog, run, entries: map(shown, range(len(run))))
    catalog = SimpleNamespace(mirror_bytes={}, by_run=defaultdict(list), alarms=lambda run: [])
    catalog.saves_in = catalog.alarms
    runs = saves.RunSaves(SimpleNamespace(catalog=catalog, history=SimpleNamespace(of_run=of_run)))
    asked, large = [], "c" * 20
    for run in ("a", "b", "a", large, large, "a"):
        assert len(asyncio.run(runs.whole(run)).listed) == len(run)
    assert asked == ["a", "b", large, "a"]


figures = st.none() | st.just(0.0) | st.floats(0, 1.7e308)


@given(st.lists(st.tuples(st.none() | st.integers(), figures), min_size=1, max_size=8))
def test_any_figures_are_plotted_within_the_frame(rows):
    series = [shown(index, *row) for index, row in enumerate(rows)]
    axis = plots.axis(series)
    for plot in (plots.plot(measure, axis) for measure in plots.MEASURES):
        places = [at for point in plot.points for at in (point.x, point.y)]
        assert all(0 <= at <= 100 for at in (*places, *(t.at for t in plot.ticks + axis.ticks)))
    signed = [
        save._replace(scores={"s": (-1) ** n * (rows[n][1] or 0)}) for n, save in enumerate(series)
    ]
    plot = plots.plot(plots.of_score("s"), plots.axis(signed))
    assert all(0 < at < 100 for at in [p.y for p in plot.points] + [t.at for t in plot.ticks])
    layers = [[Layer("w", value, value, 0, value)] for _, value in rows]
    drawn = heat.heat_map(series, layers, "rms")
    assert len(drawn.broken) + "".join(drawn.cells.values()).count("M") == len(rows)


def test_a_long_run_is_thinned_but_keeps_its_spike_its_tag_and_where_it_went_bad():
    series = [shown(n, n, 50 if n == 123 else 1, tags=("prod",) * (n == 777)) for n in range(4001)]
    series += [shown(n, n, None, Status.SUSPECT) for n in range(4001, 5000)]
    steps = {column.save.report.step for column in plots.axis(series).columns}
    assert len(steps) < 200 and {0, 123, 777, 4000, 4001, 4999} <= steps
    end = heat.window_end(series, series[4001], 0)
    assert end - heat.WIDTH < 4000 < 4001 < end


def test_the_line_breaks_at_a_rollback_and_at_a_missing_figure():
    rows = [(1, 1), (2, 2), (3, 3), (2, 2), (3, 2), (4, None), (5, 2)]
    axis = plots.axis([shown(index, *row) for index, row in enumerate(rows)])
    assert [word[0] for word in plots.plot(plots.MEASURES[0], axis).line.split()[::2]] == [
        *"MLLMLM"
    ]


def test_each_byte_of_a_storage_counts_once(tmp_path):
    def entry(name, offset, shape, strides, device="cpu"):
        return TensorEntry(name, "", "uint8", shape, strides, device, 0, offset, False, (), ())

    entries = [entry("view", 10, (20,), (1,)), entry("flat", 0, (100,), (1,))]
    entries += [entry("q", 100, (4, 2), (4, 1)), entry("k", 102, (4, 2), (4, 1))]
    entries += [entry("q again", 100, (4, 2), (4, 1)), entry("expanded", 200, (1000, 3), (0, 1))]
    entries += [entry("nowhere", None, (50,), (1,), "meta")]
    (tmp_path / mirrors.FILES).mkdir()
    mirrors.seal(tmp_path, Manifest(tensors=entries), math.floor)
    contents = tensors.of_mirror(tmp_path)
    assert contents.bytes_by_device == Counter(cpu=100 + 16 + 3)
    shared = {whole.name: whole.shares_with for whole in contents.tensors if whole.shares_with}
    assert shared == {"view": "flat", "q again": "q"}


def test_a_slice_that_several_ranks_saved_counts_once():
    slices = [("slice at [2]", 2), ("", 0), ("slice at [0]", 0)]
    entries = [
        TensorEntry("w", part, "uint8", (2,), (1,), "cpu", rank, 0, False, (4,), (origin,))
        for rank, (part, origin) in enumerate(slices)
    ]
    (whole,) = tensors.joined([], entries).tensors
    assert (whole.shape, whole.size_bytes, whole.own_bytes) == ([4], 4, 4)


def test_of_many_slices_all_are_counted_and_few_are_kept():
    def entry(name, rank):
        part = f"slice at [{rank}]" * (rank != 700)
        return TensorEntry(name, part, "uint8", (1,), (1,), "cpu", rank, 0, False, (1000,), (rank,))

    entries = (entry(name, rank) for rank in range(1000) for name in ("embed", "tied"))
    embed, tied = tensors.joined([], entries).tensors
    assert (embed.count, embed.size_bytes, embed.own_bytes) == (1000, 1000, 1000)
    assert (tied.size_bytes, tied.own_bytes, tied.shares_with) == (1000, 0, "embed")
    assert len(embed.entries) <= 33 and not embed.first.part
    assert {kept.file // 100 for kept in embed.entries} == set(range(10))


def test_a_save_that_was_not_found_in_time_is_looked_for_again():
    async def find(record):
        looks.append(record)

    async def view_twice():
        originals = Originals(SimpleNamespace(find=find), None)
        return [(await originals.of(record)).is_being_read for _ in range(2)]

    looks, record = [], SimpleNamespace(stamp=SimpleNamespace(identity="1 2 3"))
    assert asyncio.run(view_twice()) == [False, False] and looks == [record, record]


def test_a_save_may_be_older_than_the_one_before():
    assert list(map(words.seconds, (-3600, -0.25))) == ["-3,600.0 s", "-250 ms"]


def test_pages_reach_every_item_and_keep_the_search():
    def page(link):
        return Page(range(501), 50, Query(make_mocked_request("GET", f"/{link}"), "./"))

    first = page("?run=a%FF&q=x")
    assert first.link(10) == "./?run=a%FF&q=x&page=10"
    assert [n for each in range(11) for n in page(first.link(each)).items] == list(range(501))


def test_a_search_tells_amounts_from_names_and_steps():
    def finds(words):
        return Query(make_mocked_request("GET", f"/?q={quote(words)}"), "./").finds(row)

    names, said = ["llama-7b-35", "step-1.pt", "lag5ms"], ["step 12", "source", "at 3.5 MiB,"]
    row = searchable(names, said, ["350 B", "1,200.0 s"], [time.time() - 5.5 * 3600])
    found = ["7b", "5ms", "350 b", "1200.0 s", "1,200.0 s 12", "5 h", "5  H ago", "3.5MiB"]
    missed = ["350", "1200", "50 B", "350b", "35 s", "12 s", "5 d", "5h", "5 MiB", "ago"]
    assert list(filter(finds, found + missed)) == found
    ages = [words.age(10.9, 10 + seconds) for seconds in (-5, 119.9, 120, 7199, 7200, 172_800)]
    assert ages == ["0 s", "119 s", "2 min", "119 min", "2 h", "2 d"]


@pytest.mark.parametrize(
    ("grpc", "headers", "server"),
    [
        ("0.0.0.0:1", {"Host": "trainer:2"}, "trainer:1"),
        ("0.0.0.0:1", {"Host": "proxy"}, f"{socket.gethostname()}:1"),
        ("0.0.0.0:1", {"Host": "proxy:2", "X-Forwarded-For": "x"}, f"{socket.gethostname()}:1"),
        ("127.0.0.1:1", {"Host": "trainer:2"}, "127.0.0.1:1"),
    ],
)
def test_a_command_names_the_daemon_and_never_a_proxy(grpc, headers, server):
    addresses = Addresses(grpc, "0.0.0.0:2", None, None, {})
    assert addresses.server(make_mocked_request("GET", "/", headers)) == server


def test_commands_follow_the_daemons_secrets():
    save = shown(1, name="-x/a b.pt", is_mirrored=True, has_verdict=True)
    files = {"token_file": "/t", "tls_cert": "/c", "tls_key": "/k", "tls_client_ca": "/ca"}
    _, fetch, reject = Commands("h:1", files).of(save, None, None)
    assert fetch.text == (
        'ckptd fetch --server h:1 --token-file "${CKPTD_TOKEN_FILE:-/t}" '
        '--tls-ca "${CKPTD_TLS_CA:-/c}" --client-cert "${CKPTD_CLIENT_CERT:-/c}" '
        """--client-key "${CKPTD_CLIENT_KEY:-/k}" -- '-x/a b.pt@abababababab' """
        "'./fetched.tmp/a b.pt'"
    )
    assert not reject.text and "--admin-token-file" in reject.purpose


@pytest.mark.parametrize(
    "url", ["proxy/x", "ftp://h/", "http://me:s3cret@h/", "http://h/?a", "http://h/{x}", "http://["]
)
def test_a_bad_external_url_is_refused_without_being_shown(url):
    with pytest.raises(CkptdError, match="--external-url") as refusal:
        views.prefix_of(url)
    assert "s3cret" not in str(refusal.value)
