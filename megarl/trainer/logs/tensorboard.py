"""TensorBoard's event files.

They are written without `SummaryWriter`, whose thread dies at its first failure and can then block its caller for ever.
"""

import io
import os
import socket
import textwrap
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megarl.trainer.logs.failures import LogFailures
from megarl.weights.files.durable import append_whole


class TensorBoardLog:
    """A writer of TensorBoard event files, which buffers nothing: each call writes before it returns.

    After a failed write, or if the file is deleted, it begins a new file.
    """

    def __init__(self, folder: Path, failures: LogFailures) -> None:
        self._folder, self._failures = folder, failures
        self._file: Path | None = None
        self._purge_step: int | None = None

    def open(self, purge_step: int | None) -> None:
        """Begin a new event file. With `purge_step`, TensorBoard hides earlier files' events from that step on."""
        self._file, self._purge_step = None, purge_step
        with self._failures.tolerated("tensorboard/"):
            self._append(0, [])

    def log_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._failures.tolerated("tensorboard/"):
            from torch.utils.tensorboard.summary import scalar

            self._append(step, [scalar(name, value) for name, value in metrics.items()])

    def log_text(self, step: int, name: str, literal: str) -> None:
        with self._failures.tolerated("tensorboard/"):
            from torch.utils.tensorboard.summary import text

            # TensorBoard renders Markdown, in which indented text is literal.
            self._append(step, [text(name, textwrap.indent(literal, "    ", lambda _: True))])

    def _append(self, step: int, summaries: Iterable[Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        self._failures.make_folder(self._folder)
        now, events = time.time(), []
        file, self._file = self._file, None  # abandon the file if this fails: a cut record hides all later ones
        if file is None or not file.exists():
            file = (
                self._folder / f"events.out.tfevents.{int(now)}.{socket.gethostname()}.{time.time_ns()}.{os.getpid()}"
            )
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
        if self._purge_step is not None:
            events.append(Event(wall_time=now, step=self._purge_step, session_log=SessionLog(status=SessionLog.START)))
        events += [Event(wall_time=now, step=step, summary=summary) for summary in summaries]
        writer = RecordWriter(records := io.BytesIO())
        for event in events:
            writer.write(event.SerializeToString())
        append_whole(file, records.getvalue())
        self._file, self._purge_step = file, None
