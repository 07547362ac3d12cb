"""Runs child processes that import this checkout, installed or not."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAUNCHER_PREFIXES = ("SLURM_", "SLURMD_", "TORCHELASTIC_", "OMPI_", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK")


def child_environment(**variables):
    """This environment without what pytest or a launcher put there, and with ``variables``."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", *LAUNCHER_PREFIXES))}
    return kept | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))} | variables


def python(*arguments, cwd=None, **variables):
    command = [sys.executable, *map(str, arguments)]
    environment = child_environment(**variables)
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)


def story(result):
    return f"exit status {result.returncode}\n--- stdout\n{result.stdout}\n--- stderr\n{result.stderr}"
