"""Which hosts keep up with the others, as far as their statuses tell."""

from farflung.comm.live.messages import Position, Status

_CLOSE_BEHIND = 1.0  # Seconds.


class Pace:
    def __init__(self) -> None:
        self._behind: dict[str, tuple[Position, float]] = {}
        self._marks: dict[tuple[str, str | None], tuple[int, float]] = {}
        self._caught_up: set[tuple[str, str | None]] = set()

    def late(self, members: list[Status], since: float, now: float) -> list[Status]:
        """Gives those that have begun no round `since` then, though another had begun a later one."""
        if not members:
            return []
        furthest = max(each.reached for each in members)
        late = []
        for status in members:
            host = status.seat.host
            if status.reached == furthest or status.is_settling:
                self._behind.pop(host, None)
            elif host not in self._behind or self._behind[host][0] != status.reached:
                self._behind[host] = status.reached, now
            elif self._behind[host][1] < since:
                late.append(status)
        return late

    def has_caught_up(self, joiner: Status, members: list[Status], now: float) -> bool:
        """Says whether it has once come to where the members were, soon after they were there."""
        key = joiner.seat.host, joiner.renounced
        step, marked_at = self._marks.get(key, (-1, -float("inf")))
        if joiner.step >= max(step, 0) and joiner.version is None:
            if now - marked_at < _CLOSE_BEHIND:
                self._caught_up.add(key)
            self._marks[key] = min(each.step for each in members), now
        return key in self._caught_up
