"""Shows a run's particles and standardisation in the user's model."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from torch_psdca.core.precision import ROUNDING
from torch_psdca.core.weights import Weights
from torch_psdca.data.standard import Standard
from torch_psdca.network.description import resize
from torch_psdca.network.model import MeanFieldNet, mark_written
from torch_psdca.solvers.problem import Problem
from torch_psdca.tables.columns import Columns


class _Written(NamedTuple):
    """`version` is that of the model's particles, and `sums` are of their values and sizes."""

    positions: Tensor
    log_weights: Tensor
    standard: Standard | None
    version: int
    sums: Tensor


class Writer:
    """It writes only what has changed since its last call."""

    def __init__(self, model: MeanFieldNet, columns: Columns) -> None:
        self._model = model
        self._columns = columns
        self._last: _Written | None = None

    def write(
        self,
        problem: Problem,
        positions: Tensor,
        weights: Weights,
        standard: Standard | None,
        generator: torch.Generator,
    ) -> None:
        """The active particles in the user's coordinates, and then copies of them in turn."""
        model = self._model
        last = self._last
        has_new_standard = last is None or last.standard is not standard
        has_new_particles = last is None or has_new_standard or last.positions is not positions
        log_weights = weights.shared(model.num_particles).to(model.log_weights.dtype)
        if has_new_standard:
            self._write_standard(standard)
        # A model that was built in inference mode can be written to only there.
        with torch.inference_mode(model.particles.is_inference()), torch.no_grad():
            if has_new_particles:
                self._write_particles(problem, positions, generator)
            model.log_weights.copy_(log_weights)
        self._last = _Written(
            positions=positions,
            log_weights=log_weights,
            standard=standard,
            version=_version(model.particles),
            sums=_sums(model.particles) if last is None or has_new_particles else last.sums,
        )
        torch.clear_autocast_cache()

    def finds_changes(self) -> bool:
        """Whether anything else has changed the particles, by loading or editing them."""
        particles = self._model.particles
        if self._last is None or self._last.version == _version(particles):
            return False
        before = self._last.sums
        now = _sums(particles).to(before)
        return now.shape != before.shape or not ((now - before).abs() <= ROUNDING * before[1]).all()

    def require_own_weights(self) -> None:
        """Catch DistributedDataParallel, which copies rank 0's buffers to the other ranks."""
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if not has_peers or self._last is None:
            return
        present = self._model.log_weights
        if not torch.equal(present.float(), self._last.log_weights.to(present).float()):
            raise RuntimeError(
                "the model's log_weights were overwritten between steps, as "
                "DistributedDataParallel does with another rank's. PSDCA gains nothing from "
                "it: train without the wrapper, or give every rank the same data and seed"
            )

    def _write_standard(self, standard: Standard | None) -> None:
        model = self._model
        if standard is None:
            model.standardisation = None
            return
        maps = copy.deepcopy(standard.maps)
        model.standardisation = maps.to(model.particles.device, model.particles.dtype)
        model.scale = standard.scale

    def _write_particles(
        self, problem: Problem, positions: Tensor, generator: torch.Generator
    ) -> None:
        model = self._model
        maps = model.standardisation
        # In directions that no row reaches, an automatic model is spared the prior's noise.
        unseen_std = problem.prior_std if maps is None else 0.0
        particles = problem.particles(positions, unseen_std, generator)
        resize(model, particles.shape[1])
        for rows in model.particles.split(len(particles)):
            rows.copy_(particles[: len(rows)])
        intercepts = problem.intercepts(positions)
        if maps is not None and intercepts is not None:
            maps.intercept.copy_(intercepts)
        mark_written(model, self._columns, problem.loss.base.levels)


def _version(particles: Tensor) -> int:
    """It counts the writes that autograd can see, with no wait for a GPU."""
    return 0 if particles.is_inference() else particles._version


def _sums(particles: Tensor) -> Tensor:
    values = particles.detach()
    return torch.stack([values.sum(0), torch.linalg.vector_norm(values, ord=1, dim=0)])
