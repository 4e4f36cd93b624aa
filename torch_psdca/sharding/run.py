"""A run whose model holds one rank's share of the particles."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_psdca.certificate import Certificate
from torch_psdca.checkpoint import identity
from torch_psdca.feature_maps import FeatureMap
from torch_psdca.memory import Budget
from torch_psdca.model import MeanFieldNet, with_particles
from torch_psdca.potential import Cloud
from torch_psdca.problem import Problem
from torch_psdca.randomness import branch
from torch_psdca.run import Run
from torch_psdca.sharding.particles import Shard, ShardedCloud
from torch_psdca.sharding.ranks import Ranks
from torch_psdca.sharding.solver import sharded
from torch_psdca.solver import Solver
from torch_psdca.state import State
from torch_psdca.training_set import TrainingSet
from torch_psdca.weights import Weights

T = TypeVar("T")


class ShardedRun(Run):
    """`record` exchanges nothing, so that a loop may log on one rank alone."""

    def __init__(self, budget: Budget, data: TrainingSet, solver: Solver, ranks: Ranks) -> None:
        self.ranks, self.leads = ranks, ranks.rank == 0
        super().__init__(budget, data, sharded(solver, ranks))
        settings = {
            "the sampler's settings": vars(solver.sampler),
            "resample_every": vars(solver.dual_update),
            "dtype": self.model.particles.dtype,
            "memory_limit": budget.chunk(len(data.inputs)) is None,
        }
        ranks.require_same(identity(self) | settings)
        self.basis = ranks.on_first(self._first_basis)

    def lead(self, compute: Callable[[], T]) -> T:
        return self.ranks.on_first(compute)

    def require_same(self, values: dict[str, Any]) -> None:
        plain = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in values.items()}
        self.ranks.require_same(plain | {"the epoch": self.state.epoch})

    def show_loaded(self, problem: Callable[[], Problem]) -> None:
        bound = problem()
        if self.state.epoch:
            self.commit(bound, self.state, self.idle_steps)

    def placed(self, state: State, feature_map: FeatureMap) -> State:
        if not state.epoch:
            return super().placed(state, feature_map)
        if state.active < self.ranks.fewest:
            raise ValueError(f"{state.active} active particles are too few for these ranks")
        shard, cloud, descent = (
            Shard(self.ranks, state.active, feature_map),
            state.cloud,
            state.descent,
        )
        if isinstance(cloud, ShardedCloud):
            cloud = cloud.local()
        else:
            features = cloud.features.like(shard.own(part).clone() for part in cloud.features)
            cloud = Cloud(shard.own(cloud.positions).clone(), features)
            descent = descent and descent._replace(velocity=shard.own(descent.velocity))
        state = super().placed(replace(state, cloud=cloud, descent=descent), feature_map)
        return replace(state, cloud=shard.cloud(state.cloud))

    def whole(self, state: State) -> State:
        if not isinstance(state.cloud, ShardedCloud):
            return state
        gather, descent = state.cloud.features.shard.gather, state.descent
        descent = descent and descent._replace(velocity=gather(descent.velocity))
        return replace(state, cloud=state.cloud.whole(), descent=descent)

    def whole_model(self) -> MeanFieldNet:
        own = self.model.particles, self.model.log_weights
        return with_particles(self.model, *(self.ranks.gather(t, self.ranks.total) for t in own))

    def commit(self, problem: Problem, state: State, idle_steps: int = 0) -> None:
        predictions = super()._predictions(state)
        super().commit(problem, state, idle_steps)
        self._committed = predictions

    def certify(self, problem: Problem) -> Certificate:
        whole = self.whole(self.state)
        return self.lead(lambda: self._certify(problem, whole))

    def _predictions(self, state: State) -> Tensor:
        return self._committed.to(state.duals) if state.epoch else super()._predictions(state)

    def _own_weights(self, state: State) -> Weights:
        return Weights(state.weights.log[self.ranks.share(state.active)])

    def _own(self, generator: torch.Generator) -> torch.Generator:
        return branch(generator, self.ranks.rank)

    def _first_basis(self) -> Tensor | None:
        """Eigenvectors are not unique, so ranks that each found their own could disagree."""
        self._feature_map(self.data.inputs.to(self.model.particles))
        return None if self.basis is None else self.basis.cpu()
