"""Run the GPU tests and the GPU benchmark without a network, and write the benchmark's tables to a file."""

import argparse
import subprocess
import sys
from pathlib import Path

import torch


def main() -> int:
    """Return the exit status: 1 if a test or a row of the benchmark has failed, else 0."""
    parser = argparse.ArgumentParser(prog="python -m scripts.check_gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu.md"), help="The file for the tables.")
    options, benchmark_flags = parser.parse_known_args()
    if not torch.cuda.is_available():
        print("There is no GPU, so the tests are skipped and the benchmark runs on the CPU.", file=sys.stderr)
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "on_a_gpu", "--numprocesses", "auto"])
    command = [sys.executable, "-m", "scripts.benchmark", "--offline", "--parts", "steps", "inference"]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with options.output.open("w") as file:
        benchmark = subprocess.run([*command, *benchmark_flags], stdout=file)
    print(options.output.read_text())
    return int(bool(tests.returncode or benchmark.returncode))


if __name__ == "__main__":
    sys.exit(main())
