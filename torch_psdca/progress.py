"""The progress bar, for the ways in that show one."""

import math
import sys
from typing import Any

from tqdm.auto import tqdm


def progress(shown: bool, **options: Any) -> "tqdm[Any]":
    """A terminal or a notebook sees every update. A log gets only the first and the last."""
    is_live = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    quiet: dict[str, Any] = {} if is_live else {"mininterval": math.inf, "maxinterval": math.inf}
    bar: tqdm[Any] = tqdm(disable=not shown, **options, **quiet)
    return bar
