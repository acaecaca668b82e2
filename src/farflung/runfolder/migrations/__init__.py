"""All that farflung knows about its earlier formats, as pure functions from one version to the next.

The rest of the package sees only today's forms. An old default becomes an ordinary explicit setting. Where the old
behaviour was a fault, the run keeps its state and goes on corrected, and `settings.corrections` says so.
"""
