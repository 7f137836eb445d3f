"""Nothing that a release offered goes missing."""

import importlib
import pickle

import offer
import pytest
from directories import pretrained

import ckptd


def offered(release, part):
    lines = (release / "offered" / f"{part}.txt").read_text().splitlines()
    assert lines
    return lines


@pytest.fixture(scope="module")
def report(todays_node):
    return todays_node.client.wait(pretrained(todays_node.runs / "offers/checkpoint-5"))


@pytest.mark.parametrize("part", offer.IMPORTED)
def test_the_package_still_offers(release, part):
    if part in ("lightning", "transformers"):
        pytest.importorskip(part)
    assert offer.broken(offered(release, part), offer.IMPORTED[part]()) == []


@pytest.mark.parametrize("part", offer.SERVED)
def test_the_daemon_still_offers(release, todays_node, report, part):
    assert offer.broken(offered(release, part), offer.SERVED[part](todays_node, report)) == []


def test_a_users_pickle_still_loads(release):
    for module, name in map(str.split, offered(release, "pickled-names")):
        assert getattr(importlib.import_module(module), name) is getattr(ckptd, name)
    loaded = pickle.loads((release / "offered/objects.pickle").read_bytes())
    expected = offer.picklable()[: len(loaded)]
    assert loaded == expected and repr(loaded) == repr(expected)


def released_call(ref, dest=None, *, strict=True): ...


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda ref, dest=None, more=0, *, strict=True, other=0: 0, None),
        (lambda ref="", dest=None, strict=True: 0, None),
        (lambda ref, dest=None: 0, "gone: call takes strict"),
        (lambda ref, dest=None, *, strict=False: 0, "gone: call defaults strict to True"),
        (lambda ref, more=0, dest=None, *, strict=True: 0, "gone: call takes dest as argument 2"),
        (lambda ref, dest=None, *, strict=True, more: 0, "new: call requires more"),
    ],
)
def test_only_what_would_break_a_caller_counts(call, complaint):
    found = offer.broken(offer.describe("call", released_call), offer.describe("call", call))
    assert complaint in found if complaint else found == []
