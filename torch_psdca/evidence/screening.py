"""Finds the few inputs that matter among more than there are rows, by forward selection."""

import math

import torch
from torch import Tensor

CHANCE = 0.02  # Of choosing an input where none matters, about.
MOST_CHOSEN = 0.1  # As a share of the rows. More inputs than that are no few.
LEFT_TO_OTHERS = 0.02  # Of the prior's variance, so that those can still be learnt.


def screened(inputs: Tensor, responses: Tensor) -> Tensor | None:
    """A factor on each input's deviation, or None if all together explain more than a few.

    Both are centred, and have been multiplied by the roots of their rows' weights.
    """
    rows, width = inputs.shape
    outputs = responses.shape[1]
    # Laurent and Massart's bound on the largest of so many χ² of `outputs` degrees of freedom.
    rarity = math.log(width / CHANCE)
    least_gain = 2 * rarity + (outputs - 1) + 2 * math.sqrt((outputs - 1) * rarity)
    variances = inputs.square().sum(0)
    left = inputs.clone()
    targets = responses
    is_chosen = torch.zeros_like(variances, dtype=torch.bool)
    for _ in range(int(MOST_CHOSEN * rows)):
        directions = (left / left.norm(dim=0)).nan_to_num(0, 0, 0).masked_fill(is_chosen, 0)
        explained = (directions.T @ responses).square() / responses.square().sum(0)
        gains = -rows * (-explained.nan_to_num().clamp(max=1)).log1p().sum(1)
        best = int(gains.argmax())
        if not gains[best] > least_gain:
            break
        is_chosen[best] = True
        direction = directions[:, best, None]
        left -= direction @ (direction.T @ left)
        responses = responses - direction @ (direction.T @ responses)
    chosen = int(is_chosen.sum())
    # Each chosen input costs the nats that name it, and those of its slopes.
    cost = chosen * (math.log(width) + outputs * math.log(rows) / 2)
    surprise = cost + rows / 2 * float(responses.square().sum(0).log().sum())
    if not chosen or surprise > _surprise_of_ridge(inputs, targets):
        return None
    of_chosen = (1 - LEFT_TO_OTHERS) * variances.sum() / variances[is_chosen].sum()
    return (LEFT_TO_OTHERS + of_chosen * is_chosen).sqrt()


def _surprise_of_ridge(inputs: Tensor, targets: Tensor) -> float:
    """The negative log evidence of a linear model on all the inputs, at its best ridge."""
    eigenvalues, directions = torch.linalg.eigh(inputs @ inputs.T)
    # Centring has left the least direction empty, in the targets too.
    sizes = (eigenvalues[1:] / eigenvalues.mean()).clamp(min=0)
    ratios = torch.logspace(-3, 3, 13, device="cpu").to(sizes)[:, None]
    variances = 1 + ratios * sizes
    misfits = variances.reciprocal() @ (directions[:, 1:].T @ targets).square()
    surprises = len(inputs) * misfits.log() + variances.log().sum(1, keepdim=True)
    return float(surprises.sum(1).min()) / 2
