"""Records the time of an asynchronous run, which drove it and so needs no pricing."""

import dataclasses
from collections.abc import Callable
from typing import Any

from farflung.monitoring.traffic import TrafficRecorder
from farflung.network.timeline import Moment, Timeline
from farflung.runfolder.files import write_text
from farflung.runfolder.folder import TIMELINE
from farflung.runfolder.timeline import header_line, moment_lines, read_timeline


class TimelineRecorder(TrafficRecorder):
    """It has no timeline in a replay, nor in a live run before its end."""

    _unwritten = ""

    def begin(self, timeline: Timeline, done: int) -> None:
        stored = read_timeline(self.folder.path / TIMELINE) if self.folder and done else None
        self.replace(stored or timeline)

    def replace(self, timeline: Timeline) -> None:
        self.record = dataclasses.replace(self.record, timeline=timeline)
        if self.folder and self.folder.writer:
            write_text(self.folder.path / TIMELINE, header_line(timeline) + moment_lines(timeline.moments))

    def add(self, moment: Moment) -> None:
        assert self.record.timeline
        self.record.timeline.moments.append(moment)
        self._unwritten += moment_lines([moment]) if self.folder else ""

    def flush(self) -> None:
        super().flush()
        if self.folder:
            self.folder.append(TIMELINE, self._unwritten)
        self._unwritten = ""

    def priced(self, steps: int, measured_step_seconds: float, warn: Callable[[str], None]) -> dict[str, Any]:
        if not ((timeline := self.record.timeline) and (clock := timeline.clock(steps))):
            return {}
        if timeline.step_seconds is None:
            return {"run_seconds": clock.seconds, **{key: clock.summary()[key] for key in ("utilization", "goodput")}}
        return {"network": timeline.network, **clock.summary()}
