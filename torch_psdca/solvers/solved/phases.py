"""The particles travel until their energy is level. The model then pools their last snapshots."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.randomness import normal
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.base import Epoch
from torch_psdca.solvers.bounded import monitor
from torch_psdca.solvers.bounded.transitions import POOL, Event
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.solved import dynamics
from torch_psdca.solvers.solved.dynamics import Particles
from torch_psdca.solvers.solved.hidden import Hidden
from torch_psdca.solvers.solved.ridge import Ridge
from torch_psdca.solvers.state import Info, State
from torch_psdca.solvers.stopping import Drift

STEPS = 5  # In an epoch. More make its snapshots more independent, and wait less for a GPU.
FIRST_ITERATIONS, MOST_ITERATIONS = 4, 40  # Of conjugate gradients in a step.
LEAST_TIME = 3.0  # Of a window, as the sum of its steps' angles. Less trusts a shorter calm.


class Solved(NamedTuple):
    """`snapshots` holds the predictions of each that the model pools, `[snapshots, n, K]`."""

    particles: Particles
    snapshots: Tensor
    drift: Drift
    iterations: int = FIRST_ITERATIONS


class Travel:
    """The model is the moving particles."""

    def init(self, epoch: Epoch, state: State, event: Event) -> State:
        return _settle(epoch, state)

    def step(self, epoch: Epoch, state: State) -> State:
        state, fall, _ = _move(epoch, state)
        # That is the energy's own noise.
        arrived = fall < math.sqrt(epoch.problem.feature_map.width / epoch.count)
        return replace(state, info=state.info._replace(judged=arrived, steady=arrived))

    def finish(self, epoch: Epoch, state: State) -> State:
        return state

    def duals(self, problem: Problem[Hidden], state: State) -> Tensor:
        return state.duals


class Pool(Travel):
    def init(self, epoch: Epoch, state: State, event: Event) -> State:
        if event is not Event.JUDGED:
            state = _settle(epoch, state)
        # If the first window stays within the noise of these predictions, it has not drifted.
        drift = Drift.start(state.duals, state.own.drift.age, state.own.particles.predictions)
        return replace(state, own=state.own._replace(drift=drift))

    def step(self, epoch: Epoch, state: State) -> State:
        state, _, (shift, variance) = _move(epoch, state)
        noise = epoch.tuning.drift * variance
        drift = state.own.drift.judged(shift, noise, state.info.renewal / LEAST_TIME, 0)
        # A fluctuation over time gives the response to a force.
        response = epoch.count * epoch.problem.coupling * variance / epoch.problem.rows
        info = state.info._replace(
            level=drift.level and state.active == epoch.room,
            steady=True,
            response=response / state.duals.shape[1],
        )
        return replace(state, own=state.own._replace(drift=drift), info=info)


def _settle(epoch: Epoch, state: State) -> State:
    """Solve anew, for the newest of the model's particles or for draws from the prior."""
    problem, own = epoch.problem, state.own
    like, width = problem.feature_map.inputs, problem.feature_map.width
    weights, velocity = problem.prior_std * normal((2, epoch.count, width), like, epoch.generator)
    if state.active:
        weights = state.positions[
            torch.arange(epoch.count, device=like.device) % state.active, :width
        ]
    angle = state.duals.new_full((), dynamics.FIRST_ANGLE) if own is None else own.particles.angle
    iterations, ridge = FIRST_ITERATIONS if own is None else own.iterations, Ridge(problem, weights)
    solution = ridge.solve(max(iterations, FIRST_ITERATIONS), own and own.particles.predictions)
    particles = dynamics.settled(ridge, solution, velocity, angle)
    _require_finite(float(particles.force.sum() + particles.mean_square.sum()))
    own = Solved(particles, particles.predictions[None], Drift.start(state.duals), iterations)
    return replace(
        state,
        positions=_positions(problem, particles),
        weights=Weights.equal(epoch.count, problem.device),
        own=own,
        work=state.work + epoch.count / epoch.ranks.total,
    )


def _move(epoch: Epoch, state: State) -> tuple[State, float, list[float]]:
    """An epoch's steps and its snapshot, with the fall of the energy and the drift's measures."""
    problem, ranks, pace = epoch.problem, epoch.ranks, min(epoch.lr, 1) * epoch.tuning.pace
    if len(state.own.particles.positions) != epoch.count:
        state = _settle(epoch, state)
    particles, snapshots, drift, iterations = state.own
    first, times, needs = particles.energy, [], []
    noise = partial(normal, particles.positions.shape, particles.positions, epoch.generator)
    stretches = problem.feature_map.neuron.closed_form and pace > 0
    for index in range(STEPS):
        if stretches and index == STEPS // 2:
            particles = dynamics.stretch(problem, particles, noise(), iterations)
        particles, time, needed = dynamics.step(problem, particles, noise(), pace, iterations)
        drift = drift.after(particles.predictions, particles.predictions.square(), 1)
        times.append(time)
        needs.append(needed)
    # Ranks on unlike processors can round differently, and must not drift apart.
    shared = ("positions", "velocity", "z", "force", "energy", "curvature", "angle")
    agreed = ranks.broadcast(*(getattr(particles, name) for name in shared))
    particles = particles._replace(**dict(zip(shared, agreed, strict=True)))

    curvature, turned = problem.loss.curvature(particles.predictions), torch.stack(times)
    # The particles cancel the noise that exceeds nλ2.
    noises = (curvature * particles.mean_square).clamp(max=problem.rows * problem.lambda2)
    measures = [
        monitor.fenchel_gap(problem, particles.predictions, state.duals),
        problem.mean(noises.sum(1)) / epoch.count,
        first - particles.energy,
        turned.sum(),
        turned.count_nonzero().double(),
        torch.stack(needs).max().double(),
        *problem.summed(drift.measure(curvature)),
    ]
    gap, floor, fall, time, taken, needed, *drifts = ranks.broadcast(torch.stack(measures))[
        0
    ].tolist()
    _require_finite(monitor.sound(gap) + fall)

    positions, active = _positions(problem, particles), epoch.count
    if state.phase == POOL:
        positions, active = epoch.pooled(positions, state)
    snapshots = torch.cat([particles.predictions[None], snapshots])[: active // epoch.count]
    iterations = min(2 * iterations if needed > iterations else int(needed), MOST_ITERATIONS)
    moved = replace(
        state,
        positions=positions,
        weights=Weights.equal(active, problem.device),
        duals=problem.loss.derivative(snapshots.mean(0)) if epoch.lr else state.duals,
        own=Solved(particles, snapshots, drift, iterations),
        work=state.work + (STEPS + stretches) * epoch.count / ranks.total,
        info=Info(gap, floor, floor, taken / STEPS, time, resolution=floor),
    )
    # Steps that are all undone mean that their start was not solved well enough.
    return moved if taken else _settle(epoch, moved), fall, drifts


def _require_finite(value: float) -> None:
    if not math.isfinite(value):
        raise RuntimeError(
            "an epoch met NaN or infinity: the neuron, its gradient or the loss is not finite. The "
            "model and optimizer keep their last good state"
        )


def _positions(problem: Problem[Hidden], particles: Particles) -> Tensor:
    count, z = len(particles.positions), particles.z.to(particles.positions.dtype)
    outputs = z[:-1] * (count / problem.feature_map.scale)
    return torch.cat([particles.positions, outputs, z[-1].expand_as(outputs)], 1)
