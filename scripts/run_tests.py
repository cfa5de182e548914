"""Runs cmocka programs and pytest folders, and ends with one line that counts all their tests."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

PROGRAM_SECONDS = 1200


def summary(counts: Counter[str]) -> str:
    return f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"


def with_exit_status(counts: Counter[str], status: int) -> Counter[str]:
    """A crash, a leak found at exit or a run without tests is a failure, though no test reported one."""
    if not counts["failed"] and (status != 0 or not counts.total()):
        counts["failed"] = 1
    return counts


def run_cmocka(program: str) -> Counter[str]:
    done = subprocess.run(
        ["timeout", "--foreground", "--verbose", "--kill-after=10", str(PROGRAM_SECONDS), program],
        env={**os.environ, "CMOCKA_MESSAGE_OUTPUT": "TAP"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        check=False,
    )
    counts: Counter[str] = Counter()
    for line in done.stdout.splitlines():
        if line.startswith(("ok ", "not ok ")):
            counts["skipped" if "# SKIP" in line else "passed" if line.startswith("ok") else "failed"] += 1
    counts = with_exit_status(counts, done.returncode)
    if counts["failed"]:
        print(f"{done.stdout}{program} ended with status {done.returncode}")
    print(f"{program}: {summary(counts)}", flush=True)
    return counts


def run_pytest(target: str, jobs: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.xml"
        flags = [f"--junitxml={report}", f"--numprocesses={jobs}", "--dist=loadfile"]
        # PyTorch's idle threads would otherwise spin on the cores that the other workers need.
        environment = {"GOMP_SPINCOUNT": "1000", **os.environ}
        status = subprocess.call([sys.executable, "-m", "pytest", *flags, target], env=environment)
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            tags = {child.tag for child in case}
            counts["failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"] += 1
    return with_exit_status(counts, status)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cmocka", nargs="*", default=[], metavar="PROGRAM")
    parser.add_argument("--pytest", nargs="*", default=[], metavar="PATH")
    parser.add_argument("--jobs", type=int, default=0, help="how many tests run at once; 0 starts no pytest workers")
    args = parser.parse_args()
    with ThreadPoolExecutor(max(args.jobs, 1)) as pool:
        programs = list(pool.map(run_cmocka, args.cmocka))
    total = sum([*programs, *(run_pytest(path, args.jobs) for path in args.pytest)], Counter[str]())
    print(summary(total))
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
