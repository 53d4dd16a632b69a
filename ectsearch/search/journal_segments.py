"""Optuna's journal on S3, which cannot append to an object. New entries go to segments named after their offset."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from ectsearch.storage.atomic import write_bytes
from ectsearch.storage.lease import verify_lease

MAX_SEGMENT_BYTES = 64_000


def merge_segments(journal_path: Path) -> None:
    """Merge the segments of `journal_path` into it, also on a disk that the run was copied to. Safe to interrupt."""
    if segment_paths := sorted(journal_path.parent.glob(f"{journal_path.name}.[0-9]*")):
        content = bytearray(journal_path.read_bytes() if journal_path.exists() else b"")
        for segment_path in segment_paths:
            content[int(segment_path.suffix[1:]) :] = segment_path.read_bytes()
        write_bytes(journal_path, bytes(content))
        for segment_path in segment_paths:
            segment_path.unlink()


class SegmentBackend(BaseJournalBackend):
    """A journal backend that rewrites only the last segment of `journal_path`. Call `merge_segments` first."""

    def __init__(self, journal_path: Path) -> None:
        content = journal_path.read_bytes() if journal_path.exists() else b""
        self._journal_path, self._entries = journal_path, content.splitlines()
        self._segment_offset, self._segment = len(content), b""

    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        return map(json.loads, self._entries[log_number_from:])

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        if len(self._segment) > MAX_SEGMENT_BYTES:
            self._segment_offset, self._segment = self._segment_offset + len(self._segment), b""
        entries = [json.dumps(log, separators=(",", ":")).encode() for log in logs]
        segment = self._segment + b"".join(entry + b"\n" for entry in entries)
        verify_lease(self._journal_path.parent)
        write_bytes(self._journal_path.with_name(f"{self._journal_path.name}.{self._segment_offset:012d}"), segment)
        self._segment = segment
        self._entries += entries
