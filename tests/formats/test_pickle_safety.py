"""A pickle that would run code is reported and never run; ordinary pickling is left alone."""

import argparse
import collections
import datetime
import decimal
import functools
import logging
import operator
import os
import pathlib
import pickle
import random
import re
import runpy
import subprocess

import numpy as np
import pytest
import torch
from saves import TORCH_FORMATS, Reduces, codes, rezip, save

import ckptd


def attacks(marker):
    touch, code = f"touch {marker}", f"open({str(marker)!r}, 'w')"
    inner = pickle.dumps(Reduces(os.system, touch), 2)
    return {
        "system": Reduces(os.system, touch),
        "eval": Reduces(eval, code),
        "exec": Reduces(exec, code),
        "open": Reduces(open, str(marker), "w"),
        "popen": Reduces(subprocess.Popen, ["touch", str(marker)]),
        "runpy": Reduces(runpy._run_code, code, {}),
        "map": Reduces(list, Reduces(map, os.system, [touch])),
        "loads": Reduces(pickle.loads, inner),
        "from_bytes": Reduces(torch.storage._load_from_bytes, inner),
        "path": Reduces(pathlib.Path.touch, marker),
    }


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("format", TORCH_FORMATS)
@pytest.mark.parametrize("name", attacks(pathlib.Path()))
def test_attacks(tmp_path, checker, name, format, protocol):
    marker = tmp_path / "ran"
    state = {"w": torch.ones(2), "x": attacks(marker)[name]}
    report = checker(save(state, tmp_path / "a.pt", format, protocol=protocol))
    assert (report.status, codes(report)) == ("invalid", {"unsafe_pickle"})
    assert not marker.exists()


@pytest.mark.parametrize(
    "opcodes",
    [
        b"cbuiltins\ngetattr\n(cbuiltins\n__import__\n(Vos\ntRVsystem\ntR(Vtrue\ntR.",
        b"(Vtrue\nios\nsystem\n.",
        b"\x80\x04ctorch\nserialization.os.system\n(Vtrue\ntR.",
        b"cfunctools\npartial\n(cos\nsystem\nVtrue\ntR)R.",
        b"cos\nsystem\n(Vtrue\ntR\xff",
        b"\x80\x02csubprocess\nPopen\nq\0)\x810h\0(Vtrue\ntR.",
        b"\x80\x04ctorch.serialization.os\nsystem\n)R0ctorch\nserialization.os.system\n)R.",
    ],
    ids=["getattr", "inst", "dotted", "partial", "then damage", "allocated first", "spelt twice"],
)
def test_hand_written_attacks(tmp_path, opcodes):
    zipped = rezip(
        save({}, tmp_path / "a.pt"), lambda name, data: opcodes if name == "data.pkl" else data
    )
    assert codes(ckptd.check(zipped)) == {"unsafe_pickle"}


def test_a_plain_pickle_under_a_checkpoints_name(tmp_path):
    (tmp_path / "a.pt").write_bytes(pickle.dumps(Reduces(os.system, "true")))
    assert codes(ckptd.check(tmp_path / "a.pt")) == {"unsafe_pickle"}


def leave_marker(path):
    pathlib.Path(path).touch()


@pytest.mark.parametrize("format", TORCH_FORMATS)
def test_the_load_test_calls_none_of_the_users_code(tmp_path, checker, format):
    path = save(Reduces(leave_marker, str(tmp_path / "ran")), tmp_path / "a.pt", format)
    report = checker(path)
    assert report.status == "valid" and "load" in report.checks
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("format", TORCH_FORMATS)
def test_ordinary_pickling_is_safe(tmp_path, checker, format, protocol):
    model = torch.nn.TransformerEncoderLayer(8, 2, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    state = {
        "model": model,
        "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10).state_dict(),
        "method": model.forward,
        "functions": [torch.relu, os.path.join, print, functools.partial(max, 1)],
        "getters": [operator.itemgetter(1), operator.attrgetter("a"), operator.methodcaller("a")],
        "values": [datetime.datetime.now(), decimal.Decimal(1), pathlib.Path("a"), re.compile("a")],
        "containers": [collections.defaultdict(list), collections.Counter("ab"), range(3), {1}],
        "rng": [
            random.Random(1),
            np.random.default_rng(1),
            np.random.get_state(),
            torch.Generator(),
        ],
        "other": [argparse.Namespace(a=1), logging.getLogger("a"), np.float32(1), b"os.system"],
    }
    report = checker(save(state, tmp_path / "a.pt", format, protocol=protocol))
    assert report.status == "valid" and "load" in report.checks, report.findings
