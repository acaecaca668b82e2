"""Values of options in the flat form that recipes and the command line give."""

from collections.abc import Mapping
from typing import Any

from farflung._util.validation import is_null

__all__ = ["Flat", "is_null"]

Flat = Mapping[str, Any]
"""The values of one layer, such as a recipe or the command line, by dotted name."""
