import pytest
import torch

from tests.support import gaussian
from torch_psdca.core import weighted

VALUES = gaussian(20, 2).double()
ONES = torch.ones(20, 1).double()


@pytest.mark.parametrize("place", [1, 7.25, 20])
def test_with_equal_weights_a_quantile_lies_between_the_ordered_values(place):
    expected = VALUES.quantile((place - 1) / 19, dim=0)
    torch.testing.assert_close(weighted.quantile(VALUES, 3 * ONES, place / 20), expected)


def test_rows_of_negligible_weight_change_nothing():
    values = torch.cat([VALUES, 10 * VALUES])
    weights = torch.cat([ONES, 1e-12 * ONES])
    assert weighted.effective_rows(weights) == pytest.approx(20)
    torch.testing.assert_close(weighted.mean(values, weights), VALUES.mean(0))
    expected = weighted.quantile(VALUES, ONES, 0.87)
    torch.testing.assert_close(weighted.quantile(values, weights, 0.87), expected)
