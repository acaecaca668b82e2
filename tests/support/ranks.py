"""Runs a function as several ranks, and fails with the error that came first."""

import gc
import time
import traceback

from children import on_ranks
from torch import distributed


def run_on_ranks(function, size=2, agent=None):
    """Gives each rank's result. The errors of the other ranks only say that they have lost the one that failed."""

    def timed(rank):
        gc.freeze()  # Each `wrap` walks through all objects, which takes long with those of torch among them.
        try:
            result = function(rank)
            if distributed.is_initialized():
                distributed.barrier()  # Rank 0 has the store, which the others may still need.
            return None, result
        except BaseException as error:
            error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
            return time.time(), error

    outcomes = on_ranks(timed, size, agent)
    failures = [outcome for outcome in outcomes if outcome[0] is not None]
    if failures:
        raise min(failures, key=lambda failure: failure[0])[1]
    return [result for _, result in outcomes]
