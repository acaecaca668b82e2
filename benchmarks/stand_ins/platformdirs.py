"""Stands in for platformdirs on a machine without it. farflung imports it, but a run without a folder calls nothing."""
