"""The benchmarks run to their end."""

import subprocess
import sys

import pytest

from benchmarks.servers import ROOT


@pytest.mark.slow
def test_the_benchmark_compares_us_with_the_baseline():
    command = [sys.executable, "-m", "benchmarks", "--clients", "2", "--seconds", "0.5", "--rounds", "1"]
    rows = [line.split(" | ") for line in subprocess.check_output(command, cwd=ROOT, text=True).splitlines()]
    assert [(row[1], row[5]) for row in rows if row[0] == "| 2"] == [("Tiffin", "0"), ("baseline", "0")]


@pytest.mark.slow
def test_the_gpu_check_is_rehearsed_on_a_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--tiny"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    counts = [done.stdout.count(cell) for cell in ("| yes |", "| triton |")]
    assert (done.returncode, counts) == (0, [26, 25]), done.stdout + done.stderr
    assert done.stdout.count("| met |") + done.stdout.count("| missed |") == 8
