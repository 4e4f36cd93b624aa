"""`sample`: the Langevin samplers on a user's own posterior."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from torch_psdca import progress as bars
from torch_psdca.arguments import count
from torch_psdca.core.precision import full_precision
from torch_psdca.core.randomness import Purpose, resolve_seed, stream
from torch_psdca.samplers.diagnosis import diagnose
from torch_psdca.samplers.langevin import Langevin
from torch_psdca.samplers.posterior import Posterior, eager
from torch_psdca.samplers.support import supported, validation_kept
from torch_psdca.samplers.tracing import Compiled, Traced
from torch_psdca.tables.tensors import as_tensor, require_finite, warn_if_misaligned

CHAINS = 4  # By default. Enough for R-hat.
CHECK_EVERY = 100  # Steps between looks for NaN. Fewer stop sooner, and wait more for a GPU.
RUNAWAY = 1000.0  # A rise of f, in nats a parameter. A chain that samples rises by about a half.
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
        positions, shaped = _flattened(initial, chains)
        columns = _columns(data, positions)

        def likelihood(theta: Tensor, *row: Tensor) -> Tensor:
            return _number("log_likelihood", log_likelihood(shaped(theta), *row), theta)

        prior = supported(lambda theta: _number("log_prior", log_prior(shaped(theta)), theta))
        with torch.autocast(positions.device.type, enabled=False), full_precision():
            # Rows outside the support at every θ, such as fractional counts, bound no parameter.
            with validation_kept():
                energy, _ = Posterior(
                    supported(likelihood), lambda theta: theta.new_zeros(()), columns
                ).energy_and_gradient(positions)
            checked = supported(likelihood, strict=bool(energy.isfinite().all()))
            posterior = Posterior(checked, prior, columns, Compiled() if compile else Traced())
            generator = stream(resolve_seed(seed), Purpose.CHAINS, 0, positions.device)
            draws = _run(sampler, posterior, positions, kept, generator, progress)
            with validation_kept():
                findings = diagnose(
                    sampler,
                    replace(posterior, run=eager),
                    draws,
                    _columns(data, positions.new_empty(0, dtype=torch.float64, device="cpu")),
                )
    for finding in findings:
        warnings.warn(finding, stacklevel=2)
    return shaped(draws)


def _run(
    sampler: Langevin,
    posterior: Posterior,
    positions: Tensor,
    kept: range,
    generator: torch.Generator,
    progress: bool,
) -> Tensor:
    first_energy, gradient = posterior.energy_and_gradient(positions)
    if (chain := _first(~(first_energy + gradient.sum(1)).isfinite())) is not None:
        raise ValueError(
            f"the log-posterior or its gradient is NaN or infinite where chain {chain} starts, "
            "which may be outside the support. Choose another initial"
        )
    draws = positions.new_empty(len(positions), len(kept), positions.shape[1])
    acceptance = positions.new_zeros(len(positions))
    name, step = type(sampler).__name__, 0
    advice = f"Lower step_size={sampler.step_size:g}, or rescale the parameters"
    steps = islice(sampler.chain(posterior, positions, generator), kept[-1])
    try:
        with bars.progress(
            progress, iterable=steps, desc=name, total=kept[-1], unit=" steps"
        ) as bar:
            for step, (positions, probabilities) in enumerate(bar, 1):
                acceptance += probabilities.nan_to_num()
                if step in kept:
                    draws[:, kept.index(step)] = positions
                if step % CHECK_EVERY == 0 and not positions.isfinite().all():
                    break
        rise = posterior.energy_and_gradient(positions)[0] - first_energy
    except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
        # A factorisation refuses the values that a diverging chain reaches.
        raise RuntimeError(
            f"{name} diverged, or left the model's domain, after step {step}. {advice}"
        ) from error
    # An infinite f at a finite θ is outside the support, which the diagnosis reports.
    sound = (
        (rise < RUNAWAY * positions.shape[1]) | (rise.isposinf() & (positions.abs().amax(1) < FAR))
    ) & positions.isfinite().all(1)
    if (chain := _first(~sound)) is not None:
        raise RuntimeError(f"{name}'s chain {chain} diverged by step {step}. {advice}")
    if (chain := _first(acceptance < STUCK * step)) is not None:
        warnings.warn(
            f"{name}'s chain {chain} accepted under {STUCK:.0%} of its steps. {advice}",
            stacklevel=3,
        )
    return draws


def _flattened(initial: Any, chains: int | None) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """The starts as `[chains, p]`, and the way back from `[..., p]` to the user's form."""
    listed = isinstance(initial, (list, tuple)) and not all(
        isinstance(start, (int, float)) for start in initial
    )
    starts = list(initial) if listed else [initial]
    chains = count("chains", (len(starts) if listed else CHAINS) if chains is None else chains)
    if listed and chains != len(starts):
        raise ValueError(f"initial lists {len(starts)} starts, but chains={chains}")
    named = isinstance(starts[0], Mapping)
    parts = [
        {
            name: as_tensor(value, "initial")
            for name, value in (start if isinstance(start, Mapping) else {None: start}).items()
        }
        for start in starts
    ]
    shapes = {name: value.shape for name, value in parts[0].items()}
    if any({name: value.shape for name, value in part.items()} != shapes for part in parts):
        raise ValueError("the starts in initial differ in their names or shapes")
    sizes = [math.prod(shape) for shape in shapes.values()]
    if not sum(sizes):
        raise ValueError("initial has no parameters")
    # Python's own numbers arrive as float64, and must not decide for the tensors beside them.
    given = starts[0].values() if named else starts[:1]
    dtypes = [as_tensor(value, "initial").dtype for value in given if hasattr(value, "dtype")]
    floats = [dtype for dtype in dtypes if dtype.is_floating_point] or [torch.get_default_dtype()]
    dtype = reduce(torch.promote_types, floats, torch.float32)
    device = max((value.device for value in parts[0].values()), key=lambda d: d.type != "cpu")
    rows = [
        torch.cat([part[name].to(device, dtype).flatten() for name in shapes]) for part in parts
    ]

    def shaped(flat: Tensor) -> Any:
        if not named:
            return flat.reshape((*flat.shape[:-1], *shapes[None]))
        pieces = zip(shapes.items(), flat.split(sizes, dim=-1), strict=True)
        return {name: piece.reshape((*flat.shape[:-1], *shape)) for (name, shape), piece in pieces}

    return torch.stack(rows).expand(chains, -1).clone(), shaped


def _columns(data: Any, like: Tensor) -> tuple[Tensor, ...]:
    """Copies on the chains' device. Whole numbers stay whole, since they may be indices."""
    several = isinstance(data, tuple)
    named = {f"data[{i}]": values for i, values in enumerate(data)} if several else {"data": data}
    warn_if_misaligned(**named)
    columns = []
    for name, values in named.items():
        column = as_tensor(values, name)
        if column.ndim == 0 or len(column) == 0:
            raise ValueError(f"{name} has no rows")
        dtype = like.dtype if column.is_floating_point() else column.dtype
        columns.append(
            column.to(like.device).to(dtype, copy=True)
            if like.is_cpu
            else column.to(like.device, dtype, copy=True)
        )
        require_finite(columns[-1], name, dtype)
    if len({len(column) for column in columns}) != 1:
        raise ValueError(f"the arrays in data differ in length: {[len(c) for c in columns]}")
    return tuple(columns)


def _number(name: str, value: Tensor | float, like: Tensor) -> Tensor:
    value = torch.as_tensor(value, dtype=like.dtype, device=like.device)
    if value.numel() != 1:
        raise ValueError(f"{name} must return one number, but returned shape {list(value.shape)}")
    return value.reshape(()) if value.ndim else value


def _first(flags: Tensor) -> int | None:
    found = flags.nonzero()
    return int(found[0]) if len(found) else None
