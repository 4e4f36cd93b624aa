"""Binds a model's neuron to rows, in the coordinates and blocks that a run takes them in."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_psdca.core import rotation
from torch_psdca.core.ranks import Ranks
from torch_psdca.data.memory import Budget, workplace
from torch_psdca.data.sample import sample_of_all_ranks
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.network.neurons import kind_of
from torch_psdca.solvers.bounded.feature_maps import Autograd, ClosedForm, FeatureMap
from torch_psdca.solvers.bounded.feature_maps.chunked import Chunked
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.solved.hidden import Hidden


def bind(
    budget: Budget, ranks: Ranks, rows: TrainingSet, standard: Standard | None, basis: Tensor | None
) -> Problem[Any]:
    """With λ of 1. Without a `basis`, positions are the user's particles."""
    model, like = budget.model, workplace(budget.model)
    neuron, outputs, scale = kind_of(model.neuron), model.out_features, (standard or model).scale
    basis, loss = None if basis is None else basis.to(like.device), rows.loss.to(like)
    if not neuron.has_output_weights:
        inputs = rows.inputs.whole().to(like)
        if basis is None:
            return Problem(chunked(budget, Autograd(neuron, inputs, outputs, scale)), loss, 1, 1)
        whole = ClosedForm.rotate(neuron.built_in("rotation"), inputs, basis, outputs, scale)
        return Problem(chunked(budget, whole), loss, 1, 1)
    parts: Any = rows.inputs.map(partial(_placed, like, basis))
    first = next(iter(parts))[:0].clone()
    held, numbers, room = budget.room(len(rows), first.shape[1])
    if held:
        inputs = first.new_empty(len(rows), first.shape[1])
        for place, part in zip(parts.places(), parts, strict=True):
            inputs[place] = part
        parts = [inputs]
    basis, summed = None if basis is None else basis.to(like), ranks.sum_over_rows
    hidden = Hidden(
        neuron, parts, first, basis, outputs, scale, bool(standard), summed, numbers, room
    )
    elsewhere = int(summed(loss.targets.new_full((), len(rows)))) - len(rows)
    return Problem(hidden, loss, 1, 1, elsewhere, summed)


def in_users_coordinates(budget: Budget, rows: TrainingSet, standard: Standard | None) -> Problem:
    """With λ of 1, and any output weights among the positions."""
    model, like, neuron = budget.model, workplace(budget.model), kind_of(budget.model.neuron)
    arguments = rows.inputs.whole().to(like), model.out_features, (standard or model).scale
    if not neuron.closed_form:
        return Problem(chunked(budget, Autograd(neuron, *arguments)), rows.loss.to(like), 1, 1)
    whole = ClosedForm.unrotated(neuron.built_in("a closed form"), *arguments)
    return Problem(chunked(budget, whole), rows.loss.to(like), 1, 1)


def chunked(budget: Budget, whole: Autograd | ClosedForm) -> FeatureMap:
    chunk = budget.chunk(rows := len(whole.inputs))
    return whole if chunk is None else Chunked(whole, chunk, budget.columns(rows))


def directions(
    budget: Budget, ranks: Ranks, rows: TrainingSet, automatic: bool, learnt: bool
) -> Tensor:
    """The basis for a built-in neuron. Eigenvectors are not unique, so only one rank finds them.

    A backbone's `learnt` outputs may later reach any direction. Solved output weights with
    `automatic` settings leave out the least.
    """
    like, solved = workplace(budget.model), kind_of(budget.model.neuron).has_output_weights
    if solved and automatic and not learnt:
        inputs = sample_of_all_ranks(rows, budget, ranks).inputs.whole().to(like)
        find = partial(rotation.leading_directions, inputs)
    elif learnt or (solved and (ranks.size > 1 or len(rows) > budget.model.particles.shape[1])):
        products = ranks.sum_over_rows(rotation.products(part.to(like) for part in rows.inputs))
        least = -torch.inf if learnt else rotation.UNSEEN
        find = partial(rotation.eigenvectors, products / products[-1, -1], least)
    else:
        find = partial(rotation.principal_directions, rows.inputs.whole().to(like))
    return ranks.on_first(lambda: find().to("cpu", like.dtype))


def _placed(like: Tensor, basis: Tensor | None, rows: Tensor) -> Tensor:
    rows = rows.to(like)
    return rows if basis is None else torch.addmm(basis[-1].to(rows), rows, basis[:-1].to(rows))
