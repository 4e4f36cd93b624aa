"""The solver's steps on sharded particles."""

from dataclasses import dataclass, field, fields, replace
from typing import cast

import torch
from torch import Tensor

from torch_psdca.descent import Descent
from torch_psdca.features import no_features
from torch_psdca.lookout import Search
from torch_psdca.potential import Cloud, Potential
from torch_psdca.problem import Problem
from torch_psdca.randomness import branch
from torch_psdca.sharding.particles import Shard, ShardedCloud
from torch_psdca.sharding.ranks import Ranks
from torch_psdca.solver import DescendingSolver, Solver
from torch_psdca.state import State
from torch_psdca.weights import Weights


@dataclass(frozen=True)
class ShardedSolver(Solver):
    """All ranks draw alike from the epoch's stream, and each moves on a branch of its own."""

    ranks: Ranks = field(kw_only=True)

    def finish(self, problem: Problem, state: State, lr: float) -> State:
        return self._agreed(super().finish(problem, state, lr))

    def _count(self, state: State) -> int:
        return max(super()._count(state), self.ranks.fewest)

    def _own(self, generator: torch.Generator) -> torch.Generator:
        return branch(generator, self.ranks.rank)

    def _draw(self, potential: Potential, count: int, generator: torch.Generator) -> Cloud:
        share = self.ranks.share(count)
        local = potential.draw_prior(share.stop - share.start, self._own(generator))
        potential.work = count / 2
        return Shard(self.ranks, count, potential.feature_map).cloud(local)

    def _move(
        self,
        potential: Potential,
        cloud: Cloud,
        weights: Weights,
        state: State,
        generator: torch.Generator,
    ) -> tuple[Cloud, Tensor]:
        cloud = cast(ShardedCloud, cloud)
        shard, local = cloud.features.shard, cloud.local()
        own = Weights(shard.own(weights.log).log_softmax(0))
        start = replace(state, cloud=local) if cloud is state.cloud else state
        moved, measures = super()._move(potential, local, own, start, self._own(generator))
        share = len(own) / len(weights)
        sums = self.ranks.sum(torch.cat([share * measures, measures.new_tensor([potential.work])]))
        potential.work = float(sums[-1])
        return shard.cloud(moved), sums[:-1]

    def _search(self, search: Search, problem: Problem, state: State, lr: float) -> State:
        """Rank 0 searches, since ranks that each ran the scouts could drift apart by rounding."""
        positions = cast(ShardedCloud, state.cloud).features.shard.gather(state.cloud.positions)

        def run() -> tuple[State, Tensor | None]:
            cloud = Cloud(positions, problem.feature_map.features(positions))
            found = search(problem, replace(state, cloud=cloud, descent=None), lr, self.seed)
            changed = None if found.cloud is cloud else found.cloud.positions.cpu()
            bare = replace(found, cloud=Cloud(torch.empty(0), no_features()))
            return bare.with_duals_on(torch.device("cpu")), changed

        found, changed = self.ranks.on_first(run)
        cloud = state.cloud
        if changed is not None:
            shard = cast(ShardedCloud, cloud).features.shard
            own = shard.own(changed).to(positions.device)
            cloud = ShardedCloud(own, shard.features(own))
        return replace(found.with_duals_on(positions.device), cloud=cloud, descent=state.descent)

    def _reweight(self, problem: Problem, state: State, rows: Tensor | None, lr: float) -> State:
        return self._agreed(super()._reweight(problem, state, rows, lr))

    def _agreed(self, state: State) -> State:
        """Ranks on unlike processors can round differently, so all go on from rank 0's result."""
        both = self.ranks.firsts(torch.cat([state.weights.log, state.duals.flatten()]))
        log_weights, duals = both.split([state.active, state.duals.numel()])
        return replace(state, weights=Weights(log_weights), duals=duals.view(state.duals.shape))


class ShardedDescendingSolver(ShardedSolver, DescendingSolver):
    def _descend(self, problem: Problem, state: State, before: Descent) -> State:
        shard = Shard(self.ranks, state.active, problem.feature_map)
        state = super()._descend(replace(problem, feature_map=shard), state, before)  # type: ignore[arg-type]
        # Each rank measured the stiffness on its own particles.
        after = state.descent
        assert after is not None
        stiffness = self.ranks.sum(after.stiffness * (len(after.velocity) / state.active))
        return self._agreed(replace(state, descent=after._replace(stiffness=stiffness)))


def sharded(solver: Solver, ranks: Ranks) -> ShardedSolver:
    kind = ShardedDescendingSolver if isinstance(solver, DescendingSolver) else ShardedSolver
    settings = {field.name: getattr(solver, field.name) for field in fields(solver)}
    return replace(kind(**settings, ranks=ranks), seed=ranks.on_first(lambda: solver.seed))
