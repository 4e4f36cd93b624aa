"""Finds columns that nearly follow from others, and whose small rest matters to the target.

Beside its column such a rest is too small for a neuron to see, though least squares finds it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.data import spread
from torch_psdca.tables.differences import MOST_TERMS

LARGEST_REST = 0.15  # In a column's spreads. Training finds a larger one by itself.
SMALLEST_REST = 1e-9  # A smaller one is rounding.
LEAST_SHARE = 0.1  # It must explain this share of the variance that the columns leave,
LEAST_SCORE = 5.0  # and stand out by so many standard errors.
MOST_COLUMNS = 256  # The search takes time with their square.


class Difference(NamedTuple):
    """A `column`, less the `partners` times their `weights`."""

    column: int
    partners: list[int]
    weights: list[float]


def differences(
    cells: Tensor, columns: list[int], shares: Tensor, targets: Tensor
) -> list[Difference]:
    """Among these `columns` of numbers. `targets` are `[n, K]`."""
    if not 1 < len(columns) <= min(MOST_COLUMNS, len(cells) // 2):
        return []
    values = cells[:, columns].double()
    found = spread.of_inputs(values, shares)
    offsets = values - found.centre
    is_usable = offsets.abs() <= found.bound  # That leaves out the gaps too.
    kept = _with_enough_rows(is_usable, found.spread > 0)
    if len(kept) < 2:
        return []
    rows = is_usable[:, kept].all(1)
    roots = shares[rows].sqrt()
    design = roots * functional.pad(offsets[rows][:, kept], (1, 0), value=1.0)
    sizes = design.norm(dim=0).clamp(min=torch.finfo(design.dtype).tiny)
    design = design / sizes
    # Each column of the basis is what the columns before it leave of one.
    basis, triangle = torch.linalg.qr(design)
    rests = triangle.diagonal().abs()
    responses = roots * (targets[rows] - targets[rows][0])
    is_small = (rests > SMALLEST_REST) & (rests < LARGEST_REST)
    if not is_small.any():
        return []
    ordinary = torch.linalg.qr(design[:, rests >= LARGEST_REST]).Q
    unexplained = _without(ordinary, responses)
    result: list[Difference] = []
    for place in is_small.nonzero()[:, 0].tolist():
        if not _matters(basis[:, place], ordinary, unexplained):
            continue
        partners, weights = _partners(design, place, rests)
        terms = sum(len(earlier.partners) for earlier in result) + len(partners)
        if len(partners) and terms <= MOST_TERMS:
            result.append(
                Difference(
                    column=columns[kept[place - 1]],
                    partners=[columns[kept[partner - 1]] for partner in partners],
                    weights=(weights * sizes[place] / sizes[partners]).tolist(),
                )
            )
    return result


def terms_of(found: list[Difference], places: list[int]) -> Tensor | None:
    """For differences at these `places` among the numbers, in values that float32 holds."""
    terms = [
        (place, partner, weight)
        for place, difference in zip(places, found, strict=True)
        for partner, weight in zip(difference.partners, difference.weights, strict=True)
    ]
    return torch.tensor(terms, dtype=torch.float32, device="cpu").double() if terms else None


def _with_enough_rows(is_usable: Tensor, varies: Tensor) -> list[int]:
    """As many columns as leave two complete rows for each, and a tenth of all the rows."""
    order = is_usable.sum(0).argsort(descending=True, stable=True)
    order = order[varies[order]]
    complete = is_usable[:, order].cumprod(1).sum(0)
    counts = torch.arange(1, len(order) + 1, device="cpu")
    enough = (complete > 2 * counts) & (10 * complete >= len(is_usable))
    return sorted(order[enough].tolist())


def _matters(rest: Tensor, ordinary: Tensor, responses: Tensor) -> bool:
    """Whether it or its size explains the `responses`, which the `ordinary` basis has left."""
    rows, width = ordinary.shape
    features = _without(ordinary, torch.stack([rest, rest.abs()], 1))
    explained = ((features / features.norm(dim=0)).T @ responses).square().sum(0)
    least = max(LEAST_SHARE, LEAST_SCORE**2 / (rows - width))
    return bool((explained > least * (responses.square().sum(0) - explained)).any())


def _without(basis: Tensor, values: Tensor) -> Tensor:
    return values - basis @ (basis.T @ values)


def _partners(design: Tensor, place: int, rests: Tensor) -> tuple[list[int], Tensor]:
    """The earlier columns that a column's rest depends on, and their weights."""

    def weights_on(columns: Tensor) -> Tensor:
        solution: Tensor = torch.linalg.lstsq(design[:, columns], design[:, place, None]).solution
        return solution[:, 0]

    earlier = (rests[:place] > rests[place]).nonzero()[:, 0]
    is_needed = weights_on(earlier).abs() > rests[place]
    is_needed[0] = True  # The constant.
    needed = earlier[is_needed]
    return needed[1:].tolist(), weights_on(needed)[1:]
