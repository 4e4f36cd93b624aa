"""A record's fields say what they are, and that decides what is cast, shared out and stored."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from torch_psdca.core import records
from torch_psdca.core.records import ByParticle, ByRow, Role
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.state import Info, PhaseState, State


class Inner(NamedTuple):
    momentum: ByParticle
    residuals: ByRow | None


@dataclass(frozen=True, kw_only=True)
class NewPhase(PhaseState):
    inner: Inner


def state(phase):
    positions, duals = torch.zeros(4, 2), torch.zeros(3, 1).double()
    weights = Weights.equal(4, duals.device)
    return State(positions=positions, weights=weights, duals=duals, info=Info(), phase_state=phase)


def test_a_new_field_is_shared_out_cast_and_found_by_its_role_alone():
    whole = state(NewPhase(inner=Inner(torch.ones(4, 2), torch.ones(3, 1).double())))
    inner = (
        whole.map_particles(lambda values: values[:1]).to(torch.ones(1).half()).phase_state.inner
    )
    assert (inner.momentum.shape, inner.momentum.dtype) == ((1, 2), torch.float16)
    assert (inner.residuals.shape, inner.residuals.dtype) == ((3, 1), torch.float64)
    by_row = records.tensors(whole, lambda role: Role.BY_ROW in role)
    assert [float(values.sum()) for values in by_row] == [0, 3]


def test_a_tensor_without_a_role_is_refused():
    @dataclass(frozen=True, kw_only=True)
    class Careless(PhaseState):
        momentum: Tensor

    with pytest.raises(TypeError, match=r"Careless\.momentum"):
        state(Careless(momentum=torch.ones(4, 2))).to(torch.ones(1))
