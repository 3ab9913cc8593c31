import os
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
def test_the_gpu_check_needs_no_bentoml_and_no_network():
    code = "import sys; sys.modules['bentoml'] = None; from benchmarks import gpu; sys.exit(gpu.main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "--device", "cpu", "--tiny"]
    done = subprocess.run(command, cwd=ROOT, env={**os.environ, "HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("| yes |")) == (0, 4), done.stdout + done.stderr
