"""`--expect` under `ckptd run --stop-on-bad`, with a trainer that is faster than its evaluators."""

import contextlib

import pytest
from daemons import until
from evaluators import begun, evaluating, trained
from jobs import Job, arguments_of
from saves import save

from ckptd.store import holder

pytestmark = pytest.mark.slow

# It keeps only its last save. After the second, it waits for the evaluators to begin.
TRAIN = """
if latest:
    say("from", os.path.basename(latest))
    sys.exit()
os.makedirs("out", exist_ok=True)
for step in range(1, 8):
    shutil.copyfile(f"made/{step}.pt", "out/.tmp")
    os.rename("out/.tmp", f"out/step-{step}.pt")
    pathlib.Path(f"out/step-{step - 1}.pt").unlink(missing_ok=True)
    (log,) = pathlib.Path("out.ckptd").glob("*.log")
    while f"step-{step}.pt is valid" not in log.read_text():
        time.sleep(0.02)
    if step == 2:
        hold()
say("done")
"""


@contextlib.contextmanager
def training(top, evaluators, *flags):
    for step in range(1, 8):
        save(trained(step), top / f"made/{step}.pt")
    (top / "hold").touch()
    options = ("--stop-on-bad", "--restarts", 1, "--keep-last", 1, "--settle", 0.1)
    flags = ("--store", "out.ckptd", "--expect", "accuracy>=0.7", *flags)
    with Job(top, arguments_of("out", TRAIN, *options)) as job, contextlib.ExitStack() as stack:
        until(lambda: holder.daemon_of(top / "out.ckptd"))
        for _ in range(evaluators):
            stack.enter_context(evaluating(top, None, *flags, ref="out"))
        until(lambda: begun(top))
        job.release()
        job.says("done")
        (top / "hold").unlink()
        yield job


def test_with_every_it_goes_back_to_the_last_save_that_passed(tmp_path):
    for step in (4, 6):
        (tmp_path / f"accuracy-{step}").write_text("0.5")
    with training(tmp_path, 1, "--every", 2) as job:
        assert (job.status(), job.lines()) == (0, ["done", "from step-2.pt"])


def test_it_goes_back_before_the_first_low_score_though_that_comes_last(tmp_path):
    for step in (3, 4):
        (tmp_path / f"accuracy-{step}").write_text("0.5")
    (tmp_path / "hold-3").touch()
    with training(tmp_path, 2) as job:
        until(lambda: "step-4.pt is suspect" in job.errors() and 7 in begun(tmp_path))
        (tmp_path / "hold-3").unlink()
        assert (job.status(), job.lines()) == (0, ["done", "from step-2.pt"])
    assert "The last valid one is out/step-2.pt." in job.errors()
