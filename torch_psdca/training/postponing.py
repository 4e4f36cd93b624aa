"""An optimizer that chooses its automatic settings only when something reads them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torch_psdca.training.context import plain_mode, require_full_precision
from torch_psdca.training.run import Run
from torch_psdca.training.start import Started

# The attributes that hold the settings. Until those are chosen, reading one chooses them.
WITH_SETTINGS = ("_run", "defaults", "param_groups")
LAMBDAS = ("lambda1", "lambda2")


class _Postponed(NamedTuple):
    """The `provisional` values of WITH_SETTINGS."""

    provisional: dict[str, Any]
    complete: Callable[[], Started]


class PostponingOptimizer(torch.optim.Optimizer):
    """While the choice is postponed it lacks WITH_SETTINGS, which also holds for any wrapper."""

    _run: Run

    if not TYPE_CHECKING:  # Or every name would pass for an attribute.

        def __getattr__(self, name):
            postponed = vars(self).get("_postponed")
            if postponed is not None and name in WITH_SETTINGS:
                self._choose_settings(postponed.complete)
            return object.__getattribute__(self, name)

    def _postpone(self, complete: Callable[[], Started]) -> None:
        provisional = {name: vars(self).pop(name) for name in WITH_SETTINGS}
        self._postponed = _Postponed(provisional, complete)

    @contextmanager
    def _provisionally(self) -> Iterator[None]:
        """Nothing chooses the settings meanwhile. If the run is given a state, nothing will."""
        postponed = vars(self).pop("_postponed", None)
        if postponed is None:
            yield
            return
        vars(self).update(postponed.provisional)
        state = self._run.state
        try:
            yield
        finally:
            if self._run.state is state:
                self._postpone(postponed.complete)
            else:
                self.defaults |= {name: self.param_groups[0][name] for name in LAMBDAS}

    def _choose_settings(self, complete: Callable[[], Started]) -> None:
        with self._provisionally(), plain_mode(self._run.model):
            require_full_precision(self._run.model)
            self._run, settings, _ = complete()
            self.param_groups[0].update(lambda1=settings.lambda1, lambda2=settings.lambda2)
