"""What looks at a run without changing it: evaluation, metrics, the display and loggers.

The trainer knows them only as the callbacks of `callbacks.py`.
"""
