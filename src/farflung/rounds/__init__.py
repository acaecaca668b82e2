"""Who computes in each step, who takes part in each round, and who joins.

`membership.py` has the interface, and its simplest form, in which all nodes do everything. The other memberships are
`sampled`, `faulty`, `live`, `recorded`, and for asynchronous strategies `event_queue` and `live_asynchronous`.
"""
