"""The run itself.

`trainer.py` is the loop of `farflung.train`, and `wrap.py` lets the user's own loop take its place. Both drive a
`Replica`. `job.py` turns options into the objects that a run needs, and `refusals.py` says what does not go together.
"""
