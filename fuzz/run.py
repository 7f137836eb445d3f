"""Fuzz the parsers. An input that fails is left in tests/formats/fuzzed/, as a test."""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS / "support"))
warnings.simplefilter("ignore")

with atheris.instrument_imports(include=["ckptd"], enable_loader_override=False):
    from fuzz_targets import TARGETS, Target


def fuzz(name, seconds, top):
    target = Target(name, top)
    (corpus := top / "corpus").mkdir()
    (corpus / "seed").write_bytes(target.seed)
    (TESTS / "formats/fuzzed").mkdir(exist_ok=True)
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={TESTS}/formats/fuzzed/{name}."]
    flags += ["-timeout=20", "-rss_limit_mb=3072", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], target.run)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scratch:
        fuzz(options.targets[0], options.seconds, options.scratch)
    failed = []
    for name in options.targets:  # libFuzzer ends its process, so each gets its own
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="ckptd-fuzz-") as scratch:
            flags = [f"--seconds={options.seconds}", f"--scratch={scratch}"]
            if subprocess.run([sys.executable, __file__, name, *flags]).returncode:
                failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
