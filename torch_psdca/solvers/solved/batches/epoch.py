"""An epoch on mini-batches: the chain's steps, and what held-out rows make of their mean."""

from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.randomness import branch, normal
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.problem import require_sound
from torch_psdca.solvers.solved.batches import quantiles
from torch_psdca.solvers.solved.batches.chain import Chain
from torch_psdca.solvers.solved.batches.network import Network, centred
from torch_psdca.solvers.solved.batches.scoring import Verdict, judged, mean_over_ranks
from torch_psdca.solvers.solved.batches.state import Batching, BeforeBatches
from torch_psdca.solvers.solved.problem import require_finite
from torch_psdca.solvers.solved.state import SolvedEpoch, SolvedInfo, SolvedState

SETTLING = 0.3  # The mean leaves out this share of an epoch's steps, while the chain adapts.
REMEMBER_EVERY = 3  # Steps. Momentum makes nearer ones alike.
FIRST_CENTRING_ROUNDS = 12  # Each moves the intercept by 1 at most, and a rare label's is far.


def begin(epoch: SolvedEpoch, state: SolvedState, plan: BeforeBatches) -> SolvedState:
    """From the model's newest particles, or from the prior's with output weights of 0."""
    lambda1 = min(epoch.problem.lambda1, plan.most_lambda1)
    least_lambda1 = min(plan.least_lambda1, lambda1)
    problem = epoch.problem.with_lambdas(lambda1, epoch.problem.lambda2)
    schedule = epoch.tuning.batches
    count = min(schedule.width(problem), epoch.ranks.total)
    width = problem.hidden.width
    if state.active:
        directions = width
        positions = state.positions[torch.arange(count, device=problem.device) % state.active]
    else:
        directions = schedule.first_directions(problem)
        draws = problem.prior_std * normal((count, directions), problem.like, epoch.generator)
        positions = functional.pad(draws, (width - directions, 2 * problem.hidden.outputs))
    network = Network.of(problem, positions)
    probe = quantiles.eased(problem, network.predictions(problem, problem.split.probe.inputs))
    network = centred(problem, network, probe, FIRST_CENTRING_ROUNDS).network
    (positions,) = epoch.ranks.broadcast(network.positions())
    return replace(
        state,
        positions=positions,
        weights=Weights.equal(count, problem.device),
        phase_state=Batching(
            best=positions,
            best_lambda1=lambda1,
            chain=positions,
            lambda1=lambda1,
            least_lambda1=least_lambda1,
            cooling=min(
                schedule.cooling, (least_lambda1 / lambda1) ** (1 / schedule.most_coolings)
            ),
            directions=directions,
            step_size=schedule.first_step_size(problem),
        ),
    )


def advance(epoch: SolvedEpoch, state: SolvedState, last: Batching) -> SolvedState:
    """The model becomes the mean of this epoch's steps, unless held-out rows speak against it."""
    problem = epoch.problem.with_lambdas(last.lambda1, epoch.problem.lambda2)
    schedule = epoch.tuning.batches
    pace = min(epoch.lr, 1)
    probe = problem.split.probe
    old = Network.of(problem, last.best)
    old_predictions = old.predictions(problem, probe.inputs)
    eased_probe = quantiles.eased(problem, old_predictions)
    eased = replace(problem, loss=replace(problem.loss, base=eased_probe.loss.base))
    curvature = mean_over_ranks(problem, eased_probe.loss.curvature(old_predictions))

    duals = state.duals.clone()
    chain = run_chain(replace(epoch, problem=eased), last, curvature, duals)
    moving = centred(problem, chain.network.widened(problem), eased_probe)
    new = centred(problem, chain.mean.widened(problem), eased_probe)
    verdict = judged(problem, last, new.network, old, schedule, pace)
    kept_predictions = new.predictions if verdict.is_kept else old_predictions

    # These duals were not fitted to the particles as they stand now.
    old_duals = probe.loss.derivative(old_predictions)
    end = moving
    middle = new
    is_slowed = pace < 1
    if is_slowed:  # Shorter steps would hide the distance that is left.
        trial = run_chain(replace(epoch, problem=eased, lr=1), last, curvature, duals.clone())
        end = centred(problem, trial.network.widened(problem), eased_probe)
        middle = centred(problem, trial.mean.widened(problem), eased_probe)
    on_probe = problem.on(probe)
    gap, floor, loss = epoch.ranks.agreed(
        on_probe.fenchel_gap(end.predictions, old_duals),
        # With no drift, the last step would be this far from the mean.
        on_probe.fenchel_gap(end.predictions, probe.loss.derivative(middle.predictions)),
        mean_over_ranks(problem, probe.loss.value(kept_predictions)),
    )
    require_sound(gap)
    require_finite(gap + loss)
    # Ranks on unlike processors can round differently, and must not drift apart.
    moved, mean = epoch.ranks.broadcast(moving.network.positions(), new.network.positions())
    following = replace(_following(epoch, last, verdict, pace), chain=moved, loss=loss)
    if verdict.is_kept:
        following = replace(following, best=mean, best_lambda1=last.lambda1)
    return replace(
        state,
        positions=following.best,
        lambdas=(following.best_lambda1, problem.lambda2),
        duals=duals if epoch.lr else state.duals,
        phase_state=following,
        work=state.work + work(epoch, last) * (2 if is_slowed else 1),
        info=SolvedInfo(gap=gap, floor=floor, renewal=pace, held_out_loss=verdict.loss),
    )


def _following(epoch: SolvedEpoch, last: Batching, verdict: Verdict, pace: float) -> Batching:
    """With the settings of the next epoch. After an idle one it looks more closely."""
    schedule = epoch.tuning.batches
    cooling = last.cooling
    directions = last.directions
    slowing = schedule.slowing
    idle_epochs = 0.0
    if verdict.is_blank and last.lambda1 > last.least_lambda1:  # Less decay may yet learn.
        cooling = last.cooling**2
        slowing = 1.0
    elif verdict.is_idle:
        directions = min(2 * directions, epoch.problem.hidden.width)
        slowing = schedule.braking
        idle_epochs = last.idle_epochs + pace
    return replace(
        last,
        lambda1=max(last.lambda1 * cooling**pace, last.least_lambda1),
        directions=directions,
        step_size=last.step_size * slowing**pace,
        epochs=last.epochs + 1,
        idle_epochs=idle_epochs,
        excess=verdict.excess,
        held_out_error=verdict.error,
    )


def work(epoch: SolvedEpoch, last: Batching) -> float:
    """That of the next epoch, in gradient evaluations."""
    problem = epoch.problem
    schedule = epoch.tuning.batches
    batch_share = min(schedule.batch_rows(problem) / problem.rows, 1)
    return schedule.steps(problem, last.epochs) * batch_share * len(last.chain) / epoch.ranks.total


def run_chain(epoch: SolvedEpoch, last: Batching, curvature: Tensor, duals: Tensor) -> Chain:
    """It writes each row's newest dual to `duals`."""
    problem = epoch.problem
    schedule = epoch.tuning.batches
    split = problem.split
    batch_rows = schedule.batch_rows(problem)
    step_size = last.step_size * min(epoch.lr, 1)
    # With a row's worth of curvature more, one rare label cannot throw the intercept far.
    damped_curvature = curvature + problem.mean_factor / batch_rows
    start = Network.of(problem, last.chain).narrowed(last.directions)
    chain = Chain(problem, start, step_size, damped_curvature)

    steps = schedule.steps(problem, last.epochs)
    own_length = max(round(batch_rows * len(problem.loss) / problem.rows), 1)
    generator = branch(epoch.generator, epoch.ranks.rank, torch.device("cpu"))
    batches = islice(split.batches(own_length, steps, last.directions, generator), steps)
    for count, (inputs, places) in enumerate(batches):
        rows_stood_for = len(problem.loss) / len(places)
        loss = problem.loss.index_select(places)
        batch_duals = chain.step(inputs, loss, rows_stood_for)
        duals.index_copy_(0, places, batch_duals)
        if count >= SETTLING * steps and count % REMEMBER_EVERY == 0:
            chain.remember()
    return chain
