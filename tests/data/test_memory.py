import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from tests.support import build, gaussian
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.core import sizes
from torch_psdca.solvers.solved.memory import SolvedBudget

ROWS = 10**10


class Huge(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        raise AssertionError("a row was read")


@pytest.mark.parametrize(
    "data",
    [(torch.zeros(1, 3).expand(ROWS, 3), torch.zeros(1).expand(ROWS)), Huge(), DataLoader(Huge())],
    ids=["pair", "dataset", "loader"],
)
def test_a_problem_that_cannot_fit_is_refused_before_it_is_read(data):
    with pytest.raises(ValueError, match=r"GiB.*Lower num_particles or the number of rows"):
        build(data)


@pytest.mark.parametrize(
    "build_model", [MeanFieldNet.for_data, lambda _, k: MeanFieldNet(3, k, num_particles=2)]
)
def test_more_outputs_than_the_limit_are_refused(build_model):
    x = torch.zeros(200, 3)
    y = torch.zeros(1, 1).expand(200, 100_000)
    with pytest.raises(ValueError, match="100,000 outputs are more than the 10,000"):
        PSDCA(build_model(x, 100_000), (x, y), loss="squared")


def test_more_rows_than_a_machine_has_duals_for_are_refused_with_solved_weights_too():
    with pytest.raises(ValueError, match="GiB"):
        build(Huge(), model=MeanFieldNet(3, neuron="relu"), memory_limit=1e8)


class Largest(TorchFunctionMode):
    """Finds the bytes of the largest tensor that any call gives."""

    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.size = max(self.size, result.nbytes)
        return result


class OnDisk:
    """It is read as an array of h5py's or zarr's is, and counts the most rows read at once."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.most = array, array.shape, array.dtype, 0

    def __getitem__(self, rows):
        self.most = max(self.most, len(self.array[rows]))
        return self.array[rows]

    def __array__(self, *_, **__):
        return self[:]


@pytest.mark.parametrize(("dtype", "lambda2"), [("float32", None), ("int64", 1e-3)])
def test_a_table_on_disk_is_read_and_encoded_within_the_limit(dtype, lambda2, monkeypatch):
    monkeypatch.setattr(sizes, "NUMBERS_AT_ONCE", 2**16)
    x = OnDisk((100 * gaussian(20_000, 8)).numpy().astype(dtype))
    rows = x, x.array[:, 0] / 100
    model = MeanFieldNet.for_data(x, num_particles=16)
    with Largest() as largest:
        PSDCA(model, rows, loss="squared", lambda2=lambda2, seed=0, memory_limit=3e6).step()
    assert x.most < 20_000
    assert largest.size < 3e6


def test_a_table_is_encoded_in_chunks_for_a_prediction(monkeypatch):
    monkeypatch.setattr("torch_psdca.network.model.EVALUATED_AT_ONCE", 2**16)
    x = gaussian(5000, 8)
    model = MeanFieldNet.for_data(x, num_particles=16)
    PSDCA(model, (x[:400], x[:400, 0]), loss="squared", lambda2=1e-3).step()
    with Largest() as largest:
        model(x)
    assert largest.size <= 4 * 2**16 < 4 * len(x) * model.particles.shape[1]


def test_a_small_limit_still_gives_blocks_of_hundreds_of_rows():
    budget = SolvedBudget(MeanFieldNet(20, num_particles=64, neuron="relu"), 64, limit=1e6)
    plan = budget.block_plan(rows=2000, width=21)
    assert plan.block_size / 64 > 500
    assert 4 * max(plan.block_size, plan.kept_size) < 1.1e6
