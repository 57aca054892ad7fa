"""--capture: the failed step's inputs, the sound weights and the report, in a folder that appears whole or not at all.

Each process of the program writes its tensors to a hidden folder beside it. The one that reports adds the report.
"""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tensorcheck.core.errors import UsageError, WriteError, cause_of, require_local
from tensorcheck.core.findings import failed
from tensorcheck.features.trace.results import Trace
from tensorcheck.files.formats import FORMATS, memory
from tensorcheck.inspection import saving
from tensorcheck.report import Report, render
from tensorcheck.report.page import ViewOptions
from tensorcheck.runtime import Runtime


class Capture(NamedTuple):
    named: str  # As the user has.
    folder: Path
    staging: Path

    @staticmethod
    def of(named: str, run: str) -> "Capture":
        """`run` is a name that the processes of this run share. Raises UsageError if the folder cannot be made."""
        require_local(named, "a capture")
        folder = Path(os.path.abspath(named))
        if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
            raise UsageError(f"{named} exists. Name a new folder for --capture")
        if not os.access(folder.parent, os.W_OK):
            raise UsageError(f"{named} cannot be made, since {folder.parent} is missing or cannot be written to")
        return Capture(named, folder, folder.with_name(f".{folder.name}.{run}"))

    def add(self, groups: Mapping[str, Mapping[str, Any]], rank: int | None) -> None:
        """Writes a safetensors file for each group that has tensors."""
        prefix = "" if rank is None else f"rank{rank}-"
        try:
            self.staging.mkdir(exist_ok=True)
        except OSError as error:
            raise WriteError(f"cannot write {self.named}: {cause_of(error)}") from error
        with Runtime(threads=1) as runtime:
            for group, named in groups.items():
                if tensors := memory.read_object(dict(named)).tensors if named else []:
                    path = str(self.staging / f"{prefix}{group}.safetensors")
                    saving.write(tensors, path, FORMATS["safetensors"], runtime.engine, force=False)

    def complete(self, report: Report[Trace], *, is_whole: bool) -> Report[Trace]:
        """It `is_whole` if no process has failed to write its tensors. Returns the report, which names the folder."""
        try:
            if not (is_whole and any(origin.severity == "error" for origin in report.body.origins) and report.failures):
                return report
            written = replace(report, body=report.body._replace(written=[*report.body.written, self.named]))
            self.staging.mkdir(exist_ok=True)
            (self.staging / "report.json").write_text(render("json", written, ViewOptions()), "utf-8")
            self.staging.rename(self.folder)
        except OSError as error:
            return report.with_item(failed(self.named, None, f"cannot write the capture: {cause_of(error)}"))
        finally:
            shutil.rmtree(self.staging, ignore_errors=True)
        return written
