"""Shows a run's particles and standardisation in the user's model."""

import copy
from typing import Any

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.data.standard import Standard
from torch_psdca.network.model import MeanFieldNet, mark_written, resize
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.solved.hidden import Hidden
from torch_psdca.tables.columns import Columns


class Writer:
    """It writes only what has changed since its last call."""

    def __init__(self, model: MeanFieldNet, columns: Columns) -> None:
        self._model, self._columns = model, columns
        self._last: tuple[Tensor, Tensor, Standard | None] | None = None

    def write(
        self,
        problem: Problem[Any],
        positions: Tensor,
        weights: Weights,
        standard: Standard | None,
        generator: torch.Generator,
    ) -> None:
        """The active particles in the user's coordinates, and then copies of them in turn."""
        model, last = self._model, self._last
        log_weights = weights.shared(model.num_particles).to(model.log_weights.dtype)
        if last is None or last[2] is not standard:
            maps = standard and copy.deepcopy(standard.maps)
            model.standardisation = maps and maps.to(model.particles.device, model.particles.dtype)
            model.scale = model.scale if standard is None else standard.scale
        # A model that was built in inference mode can be written to only there.
        with torch.inference_mode(model.particles.is_inference()), torch.no_grad():
            if last is None or last[0] is not positions or last[2] is not standard:
                # In directions that no row reaches, an automatic model is spared the prior's noise.
                std = problem.prior_std if standard is None else 0.0
                particles = problem.feature_map.particles(positions, std, generator)
                resize(model, particles.shape[1])
                if isinstance(problem.feature_map, Hidden) and model.standardisation is not None:
                    model.standardisation.intercept.copy_(problem.feature_map.intercepts(positions))
                for rows in model.particles.split(len(particles)):
                    rows.copy_(particles[: len(rows)])
                mark_written(model, self._columns)
            model.log_weights.copy_(log_weights)
        self._last = positions, log_weights, standard
        torch.clear_autocast_cache()

    def require_own_weights(self) -> None:
        """Catch DistributedDataParallel, which copies rank 0's buffers to the other ranks."""
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed and torch.distributed.get_world_size() > 1 and self._last is not None:
            weights = self._model.log_weights
            if not torch.equal(weights.float(), self._last[1].to(weights).float()):
                raise RuntimeError(
                    "the model's log_weights were overwritten between steps, as "
                    "DistributedDataParallel does with another rank's. PSDCA gains nothing from "
                    "it: train without the wrapper, or give every rank the same data and seed"
                )
