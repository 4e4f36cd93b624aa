"""Our SGLD and MALA beside those of `posteriors` and BlackJAX, on one logistic regression."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from benchmarks.langevin.tasks import Task, gaussian
from torch_psdca.samplers import MALA, SGLD, sample

CHAINS, STEPS, BATCH, THIN, REPEATS = 256, 3000, 32, 10, 3
SGLD_STEP, MALA_STEP = 1e-4, 3e-3

Run = Callable[[], np.ndarray]  # Returns the later half of the draws, [chain, draw, p].


def measure(task: Task) -> list[tuple[str, float, float, float]]:
    """Each entry's seconds for a first call and for a later one, and the norm of its mean."""
    sgld, mala = SGLD(SGLD_STEP, STEPS, BATCH), MALA(MALA_STEP, STEPS)
    runs = {
        "SGLD": _ours(task, sgld),
        "SGLD, shared rows": _ours(task, SGLD(SGLD_STEP, STEPS, BATCH, shared_rows=True)),
        "`posteriors` SGLD, batched by hand": _posteriors(task),
        "MALA": _ours(task, mala),
        "MALA, `compile=True`": _ours(task, mala, compile=True),
        "BlackJAX MALA, `jit`": _blackjax(task),
    }
    seconds, norms = {name: [] for name in runs}, {}
    for _ in range(1 + REPEATS):  # In turns, so that a slow spell of the machine falls on all.
        for name, run in runs.items():
            start = time.perf_counter()
            draws = run()
            seconds[name].append(time.perf_counter() - start)
            norms[name] = float(np.linalg.norm(draws.mean((0, 1))))
    return [(name, times[0], median(times[1:]), norms[name]) for name, times in seconds.items()]


def _ours(task: Task, sampler, **options) -> Run:
    options |= {"sampler": sampler, "chains": CHAINS, "thin": THIN, "seed": 0, "progress": False}
    run = partial(sample, task.log_likelihood, task.log_prior, task.data, task.initial, **options)
    return lambda: run().numpy()


def _posteriors(task: Task) -> Run:
    """All chains as one parameter, which spares it `vmap`. Its rows may repeat within a batch."""
    import posteriors

    x, y = task.data

    def log_posterior(w, batch):
        likelihood = logsigmoid(batch[1] * (batch[0] @ w[:, :, None])[:, :, 0]).sum()
        return task.rows / BATCH * likelihood + gaussian(w), torch.tensor([])

    def run():
        transform, draws = posteriors.sgmcmc.sgld.build(log_posterior, SGLD_STEP), []
        state = transform.init(task.initial.repeat(CHAINS, 1))
        for step in range(STEPS):
            rows = torch.randint(task.rows, (CHAINS, BATCH))
            state, _ = transform.update(state, (x[rows], y[rows]))
            if 2 * step >= STEPS and step % THIN == 0:
                draws.append(state.params)
        return torch.stack(draws, 1).numpy()

    return run


def _blackjax(task: Task) -> Run:
    import blackjax
    import jax

    x, y, initial = (jax.numpy.asarray(array.numpy()) for array in (*task.data, task.initial))
    kernel = blackjax.mala(lambda w: jax.nn.log_sigmoid(y * (x @ w)).sum() - w @ w / 2, MALA_STEP)

    def step(state, key):
        state, _ = kernel.step(key, state)
        return state, state.position

    @jax.jit
    @jax.vmap
    def chains(key):
        _, path = jax.lax.scan(step, kernel.init(initial), jax.random.split(key, STEPS))
        return path[STEPS // 2 :: THIN]

    return lambda: np.asarray(chains(jax.random.split(jax.random.key(0), CHAINS)))
