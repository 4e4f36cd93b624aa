"""Test loss against data passes, for each sampler at its best step."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.langevin.tasks import Task
from torch_psdca.samplers import SAGALD, SGLD, SVRGLD
from torch_psdca.samplers.langevin import Langevin
from torch_psdca.samplers.posterior import Posterior
from torch_psdca.samplers.tracing import Traced

STEPS = [10 ** (k / 2) for k in range(-7, 5)]  # Times 1/n.
ANCHOR_SHARES = (0.01, 0.1, 0.5)  # B/n.
POINTS_A_PASS = 4


class Curve(NamedTuple):
    step_size: float
    anchor_size: int | None
    passes: list[float]
    losses: list[float]

    def at(self, passes: float) -> float | None:
        return dict(zip(self.passes, self.losses, strict=True)).get(passes)


class Counted:
    """A posterior that adds up the rows' gradients which all chains take."""

    def __init__(self, posterior: Posterior) -> None:
        self._posterior, self.touched = posterior, 0

    def __getattr__(self, name: str):
        return getattr(self._posterior, name)

    def gradient(self, positions: Tensor, rows: Tensor | None) -> Tensor:
        self.touched += len(positions) * (self.size if rows is None else rows.shape[-1])
        return self._posterior.gradient(positions, rows)

    def row_gradients(self, positions: Tensor, rows: Tensor) -> Tensor:
        self.touched += len(positions) * rows.shape[-1]
        return self._posterior.row_gradients(positions, rows)


def best_curves(task: Task, chains: int, keep: Callable) -> dict[str, Curve]:
    """`keep(key, compute)` may hold a result of an earlier run."""

    def best(sampler: Langevin) -> Curve:
        key = (task.name, sampler, chains, task.passes, STEPS)
        return Curve(*keep(key, lambda: tuple(best_step(task, sampler, chains))))

    exact = SVRGLD(1, 1, task.batch_size)
    sizes = sorted({max(2 * task.batch_size, int(share * task.rows)) for share in ANCHOR_SHARES})
    return {
        "SGLD": best(SGLD(1, 1, task.batch_size)),
        "SVRG-LD": best(exact),
        "SAGA-LD": best(SAGALD(1, 1, task.batch_size)),
        "SVRG-LD+": min((best(replace(exact, anchor_size=size)) for size in sizes), key=_score),
    }


def best_step(task: Task, sampler: Langevin, chains: int) -> Curve:
    """Runs the whole grid at once, with `chains` chains at each step size.

    A point is the test loss at the mean of the later half of a chain's path so far.
    """
    shape, generator = task.initial.shape, torch.Generator().manual_seed(0)
    sizes = (torch.tensor(STEPS) / task.rows).repeat_interleave(chains)[:, None]
    spread = (2 * sizes).sqrt()

    class OnGrid(type(sampler)):
        def _diffuse(self, positions, gradient, noise):
            return positions.addcmul(spread, noise).addcmul_(sizes, gradient, value=-1)

    target = Counted(
        Posterior(
            lambda theta, *row: task.log_likelihood(theta.view(shape), *row),
            lambda theta: task.log_prior(theta.view(shape)),
            task.data,
            Traced(),
        )
    )
    start = task.initial.flatten().repeat(len(sizes), 1)
    total, sums, passes, losses = start.double() * 0, [(0, 0)], [], []
    due = 1 / POINTS_A_PASS
    for step, (positions, _) in enumerate(OnGrid(**vars(sampler)).chain(target, start, generator)):
        total += positions
        if target.touched <= due * task.rows * len(sizes):
            continue
        if step:  # The steps before this one fitted in the passes that are due.
            since, before = min(sums, key=lambda mark: abs(mark[0] - step / 2))
            sums.append((step, total - positions))
            mean = ((sums[-1][1] - before) / (step - since)).float().view(-1, *shape)
        while target.touched > due * task.rows * len(sizes) and due <= task.passes:
            if step:
                passes.append(due)
                losses.append(task.test_loss(mean).view(-1, chains).mean(1).nan_to_num(torch.inf))
            due += 1 / POINTS_A_PASS
        if due > task.passes:
            break
    anchor_size = getattr(sampler, "anchor_size", None)
    curves = zip(STEPS, torch.stack(losses).T.tolist(), strict=True)
    return min((Curve(s / task.rows, anchor_size, passes, c) for s, c in curves), key=_score)


def _score(curve: Curve) -> float:
    """The mean loss over the later half of the passes."""
    later = [y for x, y in zip(*curve[2:], strict=True) if 2 * x > curve.passes[-1]]
    return sum(later) / len(later)
