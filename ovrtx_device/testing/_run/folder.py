"""Creates the temporary folder of a checked run, and combines its processes' records into one report."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from ovrtx_device.testing._checker.report import accepting_text
from ovrtx_device.testing._checker.summary import combined
from ovrtx_device.testing._run.startup import SETTINGS, VARIABLE, with_watch

_GRACE_SECONDS = 5  # time for child processes to notice that the program has exited, and to exit too


class RunFolder:
    def __init__(self, simulate: int | None, accept: list[str]) -> None:
        self.path, self._simulate, self._accept = tempfile.mkdtemp(prefix="ovrtx-device-check-"), simulate, accept
        Path(self.path, SETTINGS).write_text(json.dumps({"simulate": simulate, "accept": accept}), "utf-8")

    def environment(self) -> dict[str, str]:
        """This process's environment, with the variables added that make a child Python process check itself."""
        return with_watch({**os.environ, VARIABLE: self.path}, self.path)

    def state(self) -> object:
        """A cheap snapshot of the record files' sizes, which changes when a process reports something new."""
        return {path.name: path.stat().st_size for path in Path(self.path).glob("*.json")}

    def report(self, *, is_over: bool = False) -> dict[str, Any]:
        """The JSON report so far. With ``is_over``, it also covers processes that were unchecked or did not finish."""
        records, deadline = self._records(), time.monotonic() + _GRACE_SECONDS
        while is_over and any(map(_is_running, records)) and time.monotonic() < deadline:
            time.sleep(0.05)
            records = self._records()
        notes = [self._note_on(record) for record in records if is_over]
        report = combined([{"accept": self._accept}, *records, *notes], self._simulate, sees_children=True)
        return report | {"processes": sum("pid" in record for record in records)}

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _records(self) -> list[dict[str, Any]]:
        folder = Path(self.path)
        if not (folder / SETTINGS).exists() or any(folder.glob("*.lost")):
            return [{"fault": f"The findings were lost, because {self.path} was deleted or its disk is full."}]
        return [json.loads(path.read_text("utf-8")) for path in sorted(folder.glob("*.json"))]

    def _note_on(self, record: dict[str, Any]) -> dict[str, Any]:
        if command := record.get("unwatched"):
            if text := accepting_text(self._accept, [command]):
                return {"used_accept": [text], "not_seen": {f"the process {command!r}": 1}}
            fix = f"Leave out {record['option']}, or accept the process by some words of its command line."
            return {"fault": f"The process {command!r} was not checked, because it ignores PYTHONPATH. {fix}"}
        if _is_running(record):
            return {"fault": f"The process {record['pid']} outlived the program, so the rest of it was not checked."}
        killed = {"the counts and the last checks of a process that was killed": 1}
        return {"not_seen": killed} if record.get("pid") else {}


def _is_running(record: dict[str, Any]) -> bool:
    try:
        status = Path(f"/proc/{record.get('pid')}/stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b")")[2].split()[0] != b"Z"
