"""The benchmark's own arithmetic."""

import os
import sys

import pytest

from benchmarks.jobs.marks import Mark
from benchmarks.measuring import MB, CommandError, Measured, measure
from benchmarks.report import markdown


def took(seconds, megabytes):
    return Measured(seconds, [(0.0, int(megabytes * MB))], "")


def test_memory_counts_a_grandchild():
    hold = "import time; held = b'x' * 200_000_000; time.sleep(1)"
    start = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {hold!r}])"
    assert 200 * MB < measure([sys.executable, "-c", start], os.environ).memory < 300 * MB


def test_a_failed_command_is_not_a_measurement():
    with pytest.raises(CommandError, match="exited with 1:\nbroken"):
        measure([sys.executable, "-c", "raise SystemExit('broken')"], os.environ)


def test_a_stage_gets_the_peak_of_its_own_stretch():
    measured = Measured(4, [(0, 90), (1, 10), (2, 30), (3, 20), (4, 70)], "")
    assert measured.memory_between(1.5, 2.5) == 30
    assert measured.memory_between(3.1, 3.2) == 70


@pytest.mark.parametrize(("ours", "met"), [(took(10, 500), True), (took(11, 500), False), (took(10, 501), False)])
def test_a_mark_needs_both_speed_and_memory(ours, met):
    assert Mark(3, 1 / 2).judge("job", ours, [took(20, 1000), took(10, 600)])["Met"] is met


def test_rows_become_tables():
    rows = [{"table": "T", "Job": "a|b", "Seconds": 1234.5}, {"table": "T", "Job": "c", "Met": False}]
    assert markdown(rows).splitlines()[2:] == [
        "| Job | Seconds | Met |",
        "| --- | --- | --- |",
        r"| a\|b | 1,234 |  |",
        "| c |  | **no** |",
    ]
