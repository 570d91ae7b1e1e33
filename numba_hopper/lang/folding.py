"""The builtins that keep constants constant. The compiler folds them, and the simulator must agree."""

import math
from collections.abc import Callable
from typing import Any

FOLDABLE_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    *(abs, bool, divmod, int, len, max, min, slice, sum),
    *(math.ceil, math.floor, math.prod),
)
