"""An interrupt, a NaN, a full disk or a kill leaves the last good state."""

import errno
import random
import resource
import sys
import time

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from tests.support import (
    METHODS,
    Cosine,
    assert_same_bits,
    build,
    events,
    fit_briefly,
    fork_server,
    snapshot,
    stepped,
)
from torch_psdca import MeanFieldNet
from torch_psdca.losses.regression import Squared
from torch_psdca.samplers import MALA, ULA


class Breakable(Cosine):
    broken = False

    def __call__(self, particles, inputs):
        values = super().__call__(particles, inputs)
        if self.broken:
            return values.index_fill(0, torch.tensor([3]), torch.nan)
        return values


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("steps", [0, 3])
def test_one_nan_from_the_neuron_is_named_and_survived(method, steps):
    run, twin = (
        build(model=MeanFieldNet(3, num_particles=50, neuron=Breakable()), **METHODS[method])
        for _ in range(2)
    )
    before = stepped(*run, steps)
    run[0].neuron.broken = True
    with pytest.raises(RuntimeError, match="neuron"):
        run[1].step()
    assert_same_bits(snapshot(*run), before)
    run[0].neuron.broken = False
    assert_same_bits(stepped(*run, 2), stepped(*twin, steps + 2))


@pytest.mark.parametrize("method", ["tuned", "ula"])
def test_a_nan_from_the_loss_is_named(method):
    class Broken(Squared):
        def derivative(self, predictions, targets):
            return predictions * torch.nan

    run = build(loss=Broken(), **METHODS[method])
    before = snapshot(*run)
    with pytest.raises(RuntimeError, match="loss's derivative"):
        run[1].step()
    assert_same_bits(snapshot(*run), before)


def test_an_unbounded_neuron_is_refused():
    class Tall(Cosine):
        def __call__(self, particles, inputs):
            return 2 * super().__call__(particles, inputs)

    with pytest.raises(ValueError, match="within ±1"):
        build(model=MeanFieldNet(3, neuron=Tall()))[1].step()


@pytest.mark.parametrize("sampler", [ULA(1.01, 2), ULA(1e6, 50), MALA(1e38, 2)])
def test_a_diverging_sampler_is_named(sampler):
    run = build(sampler=sampler)
    before = stepped(*run, 1)
    with pytest.raises(RuntimeError, match=r"diverge.*step_size"):
        run[1].step()
    assert_same_bits(snapshot(*run), before)


def interrupted_step(optimizer, at):
    """Raise KeyboardInterrupt at the package's `at`-th line. Return how many lines ran."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_globals.get("__name__", "").startswith("torch_psdca"):
            return None
        # A real signal is never handled between a with block and its exit.
        if event == "line" and frame.f_code.co_name not in ("plain_mode", "step"):
            lines += 1
            if lines == at:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        optimizer.step()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return lines


def test_ctrl_c_anywhere_in_a_step_leaves_the_state_before_or_after_it():
    reference = build()
    states = [stepped(*reference, 1)]
    total = interrupted_step(reference[1], at=None)
    states += [snapshot(*reference), stepped(*reference, 1)]
    outcomes = set()
    for at in [*range(1, total - 20, 13), *range(total - 20, total + 1)]:
        run = build()
        run[1].step()
        interrupted_step(run[1], at)
        done = int(run[1].gradient_evaluations > states[0][-1])
        assert_same_bits(snapshot(*run), states[done])
        assert_same_bits(stepped(*run, 2 - done), states[2])
        outcomes.add(done)
    assert outcomes == {0, 1}


@pytest.mark.parametrize("room", [0, 3000, 10000])
def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, room):
    path, (_, optimizer) = tmp_path / "run.pt", build()
    fit_briefly(optimizer, 3, checkpoint=path)
    saved, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="last checkpoint is intact") as raised:
            fit_briefly(optimizer, 3, checkpoint=path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert path.read_bytes() == saved
    assert list(tmp_path.iterdir()) == [path]
    assert optimizer.fit(checkpoint=path, progress=False).converged


EPOCHS = 150


def train(folder, started):
    torch.set_num_threads(1)
    _, optimizer = build(particles=600)
    with SummaryWriter(folder / "log") as writer:
        add_scalar = writer.add_scalar
        writer.add_scalar = lambda *entry: (add_scalar(*entry), setattr(started, "value", 1))
        fit_briefly(optimizer, EPOCHS, tol=0, writer=writer, checkpoint=folder / "run.pt")


def test_a_process_killed_twenty_times_ends_with_the_same_bits_and_one_curve(tmp_path):
    context = fork_server()
    moments = random.Random(0)

    def start(folder):
        started = context.RawValue("b", 0)
        process = context.Process(target=train, args=(folder, started))
        process.start()
        while process.is_alive() and not started.value:
            time.sleep(0.001)
        return process

    for _ in range(20):
        process = start(tmp_path / "killed")
        time.sleep(moments.uniform(0, 0.03))
        process.kill()
        process.join()
        assert process.exitcode == -9
    assert torch.load(tmp_path / "killed/run.pt")["fit"]["epochs"] > 1
    for name in ("killed", "whole"):
        process = start(tmp_path / name)
        process.join()
        assert process.exitcode == 0

    killed, whole = (torch.load(tmp_path / name / "run.pt") for name in ("killed", "whole"))
    assert_same_bits(killed["model"], whole["model"])
    killed, whole = (events(tmp_path / name / "log") for name in ("killed", "whole"))
    for tag in whole.Tags()["scalars"]:
        curves = [sorted((e.step, e.value) for e in log.Scalars(tag)) for log in (killed, whole)]
        assert curves[0] == curves[1]
    assert sorted(e.step for e in killed.Histograms("duals")) == list(range(1, EPOCHS + 1))
