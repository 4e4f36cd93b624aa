"""`sample`: the Langevin samplers on a user's own posterior."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from torch_psdca import progress as bars
from torch_psdca.arguments import count
from torch_psdca.core.precision import full_precision
from torch_psdca.core.randomness import Purpose, resolve_seed, stream
from torch_psdca.samplers.arguments import Layout, data_columns, flat_starts
from torch_psdca.samplers.diagnosis import diagnose
from torch_psdca.samplers.langevin import Langevin
from torch_psdca.samplers.posterior import Posterior
from torch_psdca.samplers.support import supported, validation_kept
from torch_psdca.samplers.tracing import Compiled, Traced

CHECK_EVERY = 100  # Steps between looks for NaN. Fewer stop sooner, and wait more for a GPU.
# A chain has diverged if f rises by so many nats a parameter. One that samples rises by a half.
RUNAWAY = 1000.0
FAR = 1e12  # A θ beyond this with an infinite f has overflowed.
STUCK = 0.01  # A mean probability of acceptance under which a chain has hardly moved.


def sample(
    log_likelihood: Callable[..., Tensor],
    log_prior: Callable[[Any], Tensor | float],
    data: Any,
    initial: Any,
    *,
    sampler: Langevin,
    chains: int | None = None,
    burn_in: int | None = None,
    thin: int = 1,
    seed: int | None = None,
    progress: bool = True,
    compile: bool = False,
) -> Any:
    """Draw from the posterior ∝ prior(θ)·Π_i likelihood(θ, row i), in many chains at once.

    Both functions are written for one θ, and `torch.vmap` runs them over chains and rows.

    Args:
        log_likelihood: Maps θ and one row of each array in `data` to one number.
        log_prior: Maps θ to one number.
        data: An array, or a tuple of arrays, with one entry a row.
        initial: Where the chains start: a tensor, a dict of tensors, or a list with one of those
            for each chain. θ has its form, and sampling runs on its device and in its dtype.
        sampler: One from `torch_psdca.samplers`. Each chain takes its `steps`.
        chains: Their number. By default 4, or the length of the list.
        burn_in: The first steps, which are dropped. By default half of them.
        thin: Of the other steps, every `thin`-th is kept.
        seed: Seeds a private random stream. None draws it once from the global generator.
        progress: Whether to show a progress bar.
        compile: Whether to use `torch.compile`, which pays on long chains.

    Returns:
        A tensor `[chain, draw, ...]`, or a dict of them.
    """
    if not isinstance(sampler, Langevin):
        raise TypeError(
            f"sampler must come from torch_psdca.samplers, such as MALA(step_size, steps), "
            f"got {sampler!r}"
        )
    burn_in = sampler.steps // 2 if burn_in is None else count("burn_in", burn_in, least=0)
    kept = range(burn_in + count("thin", thin), sampler.steps + 1, thin)
    if not kept:
        raise ValueError(
            f"burn_in={burn_in} and thin={thin} leave no draw of the sampler's {sampler.steps} "
            "steps. Raise its steps"
        )
    with torch.inference_mode(False), torch.no_grad():
        positions, layout = flat_starts(initial, chains)
        columns = data_columns(data, like=positions)
        with torch.autocast(positions.device.type, enabled=False), full_precision():
            posterior = _posterior(log_likelihood, log_prior, columns, layout, positions)
            recorded = replace(posterior, run=Compiled() if compile else Traced())
            generator = stream(resolve_seed(seed), Purpose.CHAINS, 0, positions.device)
            draws = _run(sampler, recorded, positions, kept, generator, progress)
            exact = data_columns(data, like=torch.empty(0, dtype=torch.float64, device="cpu"))
            with validation_kept():
                finding = diagnose(sampler, posterior, draws, exact)
    if finding:
        warnings.warn(finding, stacklevel=2)
    return layout.shaped(draws)


def _posterior(
    log_likelihood: Callable[..., Tensor],
    log_prior: Callable[[Any], Tensor | float],
    columns: tuple[Tensor, ...],
    layout: Layout,
    starts: Tensor,
) -> Posterior:
    """The user's functions on a flat θ, with −∞ outside the support of their distributions."""

    def likelihood(theta: Tensor, *row: Tensor) -> Tensor:
        return _number("log_likelihood", log_likelihood(layout.shaped(theta), *row), theta)

    def prior(theta: Tensor) -> Tensor:
        return _number("log_prior", log_prior(layout.shaped(theta)), theta)

    # Rows outside the support at every θ, such as fractional counts, bound no parameter.
    of_rows_alone = Posterior(supported(likelihood), lambda theta: theta.new_zeros(()), columns)
    with validation_kept():
        energy, _ = of_rows_alone.energy_and_gradient(starts)
    rows_are_supported = bool(energy.isfinite().all())
    return Posterior(supported(likelihood, strict=rows_are_supported), supported(prior), columns)


def _run(
    sampler: Langevin,
    posterior: Posterior,
    positions: Tensor,
    kept: range,
    generator: torch.Generator,
    progress: bool,
) -> Tensor:
    """The draws of the `kept` steps, `[chain, draw, p]`."""
    first_energy = _starting_energy(posterior, positions)
    draws = positions.new_empty(len(positions), len(kept), positions.shape[1])
    total_acceptance = positions.new_zeros(len(positions))
    name = type(sampler).__name__
    advice = f"Lower step_size={sampler.step_size:g}, or rescale the parameters"
    steps = islice(sampler.chain(posterior, positions, generator), kept[-1])
    bar = bars.progress(progress, iterable=steps, desc=name, total=kept[-1], unit=" steps")
    step = 0
    try:
        with bar:
            for step, (positions, acceptance) in enumerate(bar, 1):
                total_acceptance += acceptance.nan_to_num()
                if step in kept:
                    draws[:, kept.index(step)] = positions
                if step % CHECK_EVERY == 0 and not positions.isfinite().all():
                    break
        last_energy, _ = posterior.energy_and_gradient(positions)
    except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
        # A factorisation refuses the values that a diverging chain reaches.
        raise RuntimeError(
            f"{name} diverged, or left the model's domain, after step {step}. {advice}"
        ) from error

    diverged = _first(~_is_sound(positions, rise=last_energy - first_energy))
    if diverged is not None:
        raise RuntimeError(f"{name}'s chain {diverged} diverged by step {step}. {advice}")
    stuck = _first(total_acceptance < STUCK * step)
    if stuck is not None:
        warnings.warn(
            f"{name}'s chain {stuck} accepted under {STUCK:.0%} of its steps. {advice}",
            stacklevel=3,
        )
    return draws


def _starting_energy(posterior: Posterior, positions: Tensor) -> Tensor:
    energy, gradient = posterior.energy_and_gradient(positions)
    chain = _first(~(energy + gradient.sum(1)).isfinite())
    if chain is not None:
        raise ValueError(
            f"the log-posterior or its gradient is NaN or infinite where chain {chain} starts, "
            "which may be outside the support. Choose another initial"
        )
    return energy


def _is_sound(positions: Tensor, rise: Tensor) -> Tensor:
    """For each chain, whose f has had this `rise`."""
    has_stayed = rise < RUNAWAY * positions.shape[1]
    # An infinite f at an ordinary θ is outside the support, which the diagnosis reports.
    is_outside = rise.isposinf() & (positions.abs().amax(1) < FAR)
    return (has_stayed | is_outside) & positions.isfinite().all(1)


def _number(name: str, value: Tensor | float, like: Tensor) -> Tensor:
    value = torch.as_tensor(value, dtype=like.dtype, device=like.device)
    if value.numel() != 1:
        raise ValueError(f"{name} must return one number, but returned shape {list(value.shape)}")
    return value.reshape(()) if value.ndim else value


def _first(flags: Tensor) -> int | None:
    found = flags.nonzero()
    return int(found[0]) if len(found) else None
