"""Real processes on loopback. Starting them is slow, so each start runs several checks."""

import io
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr
from dataclasses import replace
from datetime import timedelta
from unittest.mock import Mock, patch

import pytest
import torch
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks import large_problems
from tests.support import (
    METHODS,
    SIDES,
    WAVE,
    assert_same_bits,
    build,
    events,
    fit_briefly,
    on_two_ranks,
    phase,
    sample,
    snapshot,
    stepped,
    tuned,
    write_digits,
)
from torch_psdca import MeanFieldNet
from torch_psdca.solvers.bounded.modes import watch

SHARES = (2596, 1500)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def sharded(small, rank, shares=SHARES, **options):
    model = small.model(shares[rank])
    return model, small.optimizer(model, process_group=dist.group.WORLD, **options)


def identical_wrapped_ranks_train_and_mixed_weights_are_refused(rank, folder):
    x, _ = sample()
    model, optimizer = build()
    wrapped = DistributedDataParallel(model)
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        build(model=wrapped)
    for _ in range(4):
        wrapped(x).sum().backward()
        optimizer.step()
    assert_same_bits(snapshot(model, optimizer), stepped(*build()))

    model, optimizer = build(seed=rank)
    wrapped = DistributedDataParallel(model)
    optimizer.step()
    wrapped(x).sum().backward()
    if rank == 1:
        with pytest.raises(RuntimeError, match="DistributedDataParallel"):
            optimizer.step()


def shards_reach_the_exact_optimum(rank, folder):
    for small, method in ((WAVE, "tuned"), (SIDES, "tuned"), (WAVE, "mala")):
        model, optimizer = sharded(small, rank, **METHODS[method])
        writer = Mock()
        with redirect_stderr(io.StringIO()) as bar:
            result = optimizer.fit(writer=writer)
        assert result.converged
        assert bool(bar.getvalue()) == writer.add_scalar.called == (rank == 0)
        whole, certificate = optimizer.gather(), optimizer.certify()
        assert small.error(whole) < min(0.01, certificate.prediction_error)
        assert whole.num_particles == sum(SHARES)
        assert len(whole.particles.unique(dim=0)) > 0.95 * sum(SHARES)  # Both were given seed 0.
        assert_same_bits(whole.particles.split(SHARES)[rank], model.particles)
        assert float(whole.log_weights.logsumexp(0)) == pytest.approx(0, abs=1e-5)
        assert_same_bits(*everyones([optimizer.duals, whole.state_dict(), list(certificate)]))


def a_wide_problem_descends_in_chunks_to_one_processs_optimum(rank, folder):
    wide = large_problems.sign()
    wide = replace(wide, x=wide.x[:200], y=wide.y[:200])
    alone = wide.model(400)
    fit_briefly(wide.optimizer(alone), 30)
    _, optimizer = sharded(wide, rank, (200, 200), memory_limit=4e6)
    records = fit_briefly(optimizer, 30).history
    assert records[1].acceptance_rate == 1
    assert (optimizer.gather()(wide.x) - alone(wide.x)).square().mean().sqrt() < 0.02


def a_stiff_problem_pools_snapshots_on_uneven_ranks(rank, folder):
    cars = large_problems.cars()
    alone = cars.model(500)
    assert cars.optimizer(alone).fit(progress=False).converged
    _, optimizer = sharded(cars, rank, (333, 167))
    assert optimizer.fit(progress=False, checkpoint=folder / "stiff.pt").converged
    assert phase(optimizer) == "pool"
    assert (optimizer.gather()(cars.x) - alone(cars.x)).square().mean().sqrt() < cars.tolerance
    assert optimizer.certify().prediction_error < 3 * cars.tolerance


def a_move_sends_no_particles_and_logging_needs_one_rank(rank, folder):
    _, optimizer = build(width=200, particles=50, lr=0, process_group=dist.group.WORLD)
    optimizer.step()
    with (
        patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        optimizer.step()
    sent = [call.args[1] for call in gather.mock_calls] + [c.args[0] for c in reduce.mock_calls]
    assert max(tensor.numel() for tensor in sent) == 50
    if rank == 0:
        optimizer.log(writer := Mock())
        assert writer.add_scalar.called


def a_rescue_on_rank_0_reaches_every_rank(rank, folder):
    _, optimizer = sharded(WAVE, rank, (100, 100), kind=tuned(calibration=False))
    search = watch.search
    with (
        patch.object(watch, "search", lambda *args: search(*args)._replace(excess=200.0)),
    ):
        (record,) = fit_briefly(optimizer, 1, tol=1e9).history
    assert record.effective_sample_size == pytest.approx(record.active_particles)
    assert_same_bits(*everyones(optimizer.state_dict()["psdca"]["state"]["positions"]))
    assert optimizer.state_dict()["psdca"]["state"]["verdict"]["lost"]


def a_checkpoint_resumes_to_the_bit_and_from_one_process(rank, folder):
    first, second = sharded(WAVE, rank), sharded(WAVE, rank, seed=None)
    stepped(*first, 7)
    second[1].load_state_dict(first[1].state_dict())
    assert_same_bits(snapshot(*second), snapshot(*first))
    assert_same_bits(stepped(*second), stepped(*first))

    model = WAVE.model()
    alone = WAVE.optimizer(model)
    stepped(model, alone, 3)
    second[1].load_state_dict(alone.state_dict())
    torch.testing.assert_close(second[1].gather()(WAVE.x), model(WAVE.x))
    best, _ = second[1].fit_path((WAVE.x, WAVE.y), factors=[3, 1], progress=False)
    assert best.lambda2 == WAVE.lambda2


def ranks_that_differ_are_told_in_what(rank, folder):
    with pytest.raises(ValueError, match="ranks 0 and 1 differ in data"):
        sharded(replace(WAVE, y=WAVE.y.roll(rank)), rank)
    with pytest.raises(ValueError, match="differ in lambda1"):
        sharded(WAVE, rank, lambda1=1 + rank)[1].step()
    with pytest.raises(ValueError, match="differ in indices"):
        sharded(WAVE, rank)[1].step(indices=[rank])


def a_dead_rank_stops_the_other(rank, folder):
    def schedule(epoch):
        if (epoch, rank) == (3, 1):
            os._exit(0)
        return 2000

    _, optimizer = sharded(WAVE, rank, particle_schedule=schedule)
    with pytest.raises(RuntimeError, match="another rank has died"):
        optimizer.fit(checkpoint=folder / "run.pt", progress=False)


def rank_main(rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    store = f"file://{folder / 'store'}"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    for check in (
        identical_wrapped_ranks_train_and_mixed_weights_are_refused,
        shards_reach_the_exact_optimum,
        a_wide_problem_descends_in_chunks_to_one_processs_optimum,
        a_stiff_problem_pools_snapshots_on_uneven_ranks,
        a_move_sends_no_particles_and_logging_needs_one_rank,
        a_rescue_on_rank_0_reaches_every_rank,
        a_checkpoint_resumes_to_the_bit_and_from_one_process,
        ranks_that_differ_are_told_in_what,
        a_dead_rank_stops_the_other,
    ):
        check(rank, folder)


def test_two_ranks_and_then_one_process_from_their_last_checkpoint(tmp_path):
    on_two_ranks(rank_main, tmp_path)
    model = WAVE.model()
    result = WAVE.optimizer(model).fit(checkpoint=tmp_path / "run.pt", progress=False)
    assert result.converged
    assert result.history[0].epoch == 4
    assert WAVE.error(model) < 0.01


def test_one_process_gathers_a_copy():
    model, optimizer = build()
    stepped(model, optimizer)
    whole = optimizer.gather()
    assert_same_bits(whole.state_dict(), model.state_dict())
    optimizer.step()
    assert not torch.equal(whole.particles, model.particles)
    with pytest.raises(TypeError, match="process_group"):
        build(process_group="world")


def test_torchrun_trains_mnist(tmp_path):
    write_digits(tmp_path)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    flags = ["--data", tmp_path, "--train-size", "60", "--particles", "101", "--out", tmp_path]
    command = [*launcher, "-m", "torch_psdca.mnist", *flags, "--device=cpu", "--max-epochs=20"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    (accuracy,) = re.findall(r"Training accuracy +([\d.]+)%", report)
    assert float(accuracy) == 100
    MeanFieldNet(784, num_particles=101).load_state_dict(torch.load(tmp_path / "model.pt"))
    steps = [event.step for event in events(tmp_path).Scalars("duality_gap")]
    assert steps == list(range(1, len(steps) + 1))
