"""Runs on just enough rows for mini-batches, with few particles so that they are quick."""

import torch

from tests.support import gaussian, rms, tuned
from torch_psdca import MeanFieldNet
from torch_psdca.solvers.solved.batches.schedule import Schedule

ROWS = 5000
NOISE = 0.3
QUICK = tuned(batches=Schedule(particles=48, first_steps=40))


def truth(x):
    return (1.5 * x[:, 0]).sin() + x[:, 1].abs()


def noisy(rows=ROWS, seed=0):
    x = gaussian(rows, 3, seed)
    return x, truth(x) + NOISE * gaussian(rows, 1, seed + 100)[:, 0]


X, Y = noisy()
NEW_X, NEW_Y = noisy(seed=1)


def start(data=(X, Y), outputs=1, width=3, neuron="relu", model=None, device=None, **options):
    if model is None:
        size = {"num_particles": 128, "scale": "auto", "device": device}
        model = MeanFieldNet(width, outputs, neuron=neuron, **size)
    return model, QUICK(model, data, **{"loss": "squared", "seed": 0} | options)


def stopped(*arguments, **options):
    model, optimizer = start(*arguments, **options)
    assert optimizer.fit(progress=False).reason == "held_out"
    return model, optimizer


@torch.no_grad()
def error(model):
    """From the truth, on new rows. A straight line's is 0.7, and a constant's 0.93."""
    return rms(model(NEW_X)[:, 0].cpu() - truth(NEW_X))
