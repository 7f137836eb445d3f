"""A trainer for Slurm's tasks that needs no library, and so starts at once.

Arguments: a directory, and the save to resume from, if any. It saves one step, and waits for a file
named `finish`. After SIGTERM it takes two seconds over a last save, and exits with 0.
`FAULTS` may hold `nan`, for a bad save once `diverge` exists, and `deaf`, to go on after SIGTERM
until `quit` does. Both hold for the first start only. Each rank tells what it does in `rank-N`.
"""

import json
import math
import os
import signal
import socket
import struct
import sys
import time
from pathlib import Path

LAST_SAVE_SECONDS = 2


def say(*words):
    with open(f"rank-{rank}", "a") as file:
        print(*words, file=file)


def save(step, value=1.0):
    if rank == 0:
        header = json.dumps({"weight": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})
        data = struct.pack("<Q", len(header)) + header.encode() + struct.pack("<2f", step, value)
        (out / "step.tmp").write_bytes(data)
        (out / "step.tmp").rename(out / f"step-{step}.safetensors")
    say("saved", step)


def on_term(*_):
    global is_stopped
    is_stopped = True
    say("SIGTERM")


out, rank, is_stopped = Path(sys.argv[1]), int(os.environ["SLURM_PROCID"]), False
step = int(Path(sys.argv[2]).stem.removeprefix("step-")) if sys.argv[2:] else 0
faults = "" if step else os.environ.get("FAULTS", "")
signal.signal(signal.SIGTERM, on_term)
out.mkdir(exist_ok=True)
say("from", step, "on", socket.gethostname())
save(step := step + 1)
if "nan" in faults:
    while not os.path.exists("diverge"):
        time.sleep(0.05)
    save(step := step + 1, math.nan)
while "deaf" in faults:
    time.sleep(0.05)
    if os.path.exists("quit"):
        sys.exit()
    if "from 1" in Path("rank-0").read_text():
        sys.exit(say("outlived its attempt"))
while not (is_stopped or os.path.exists("finish")):
    time.sleep(0.05)
if is_stopped:
    time.sleep(LAST_SAVE_SECONDS)
    save(step + 1)
