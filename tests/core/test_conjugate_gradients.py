from itertools import islice

import torch

from tests.support import gaussian
from torch_psdca.core.conjugate_gradients import conjugate_gradients


def test_separate_systems_are_each_solved_from_a_start_in_as_many_steps_as_unknowns():
    roots = gaussian(8, 4).double().view(2, 4, 4)
    matrices = torch.eye(4) + roots @ roots.mT
    right_sides, start = gaussian(4, 2, seed=1).double(), gaussian(4, 2, seed=2).double()

    def system(columns):
        return torch.einsum("kij,jk->ik", matrices, columns)

    diagonals = matrices.diagonal(dim1=1, dim2=2).T
    iterates = conjugate_gradients(
        system,
        right_sides - system(start),
        start=start,
        precondition=lambda residual: residual / diagonals,
        axes=(0,),
    )
    *_, last = islice(iterates, 4)
    torch.testing.assert_close(last.solution, torch.linalg.solve(matrices, right_sides.T).T)
