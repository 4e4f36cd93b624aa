import math

import pytest
from torch import nn

from tests.support import Cosine, build, fit_briefly, sine
from torch_psdca import PSDCA, MeanFieldNet


class Relu:
    def num_parameters(self, in_features, out_features):
        return in_features + 2

    def __call__(self, particles, inputs):
        sums = particles[:, :-2] @ inputs.T + particles[:, -2:-1]
        return particles[:, -1:].tanh() * sums.relu() / 20


def test_a_neuron_that_leaves_its_bound_in_training_gets_no_bound_on_its_error():
    model = MeanFieldNet(3, num_particles=500, neuron=Relu(), scale=3.0)
    optimizer = PSDCA(model, sine(), loss="squared", seed=0)
    with pytest.warns(UserWarning, match="bound of ±1"):
        fit_briefly(optimizer, 100)
    with pytest.warns(UserWarning, match="bound of ±1"):
        assert optimizer.certify().prediction_error == math.inf


@pytest.mark.parametrize(
    "mix", [lambda h: (h - h.mean(0)) / 2, lambda h: nn.functional.dropout(h) / 2]
)
def test_a_neuron_that_mixes_particles_or_is_random_gets_a_warning(mix):
    class Mixed(Cosine):
        def __call__(self, particles, inputs):
            return mix(super().__call__(particles, inputs))

    _, optimizer = build(model=MeanFieldNet(3, neuron=Mixed()))
    with pytest.warns(UserWarning, match="depends on the others, or is random"):
        optimizer.step()


def test_a_loss_on_a_log_rate_gets_no_warning_about_the_targets_range():
    x, y = sine()
    for loss in (nn.PoissonNLLLoss(), lambda f, y: f.exp() - y * f):
        model, optimizer = build((x, (1 + y).exp()), model=MeanFieldNet(3, scale=4.0), loss=loss)
        assert optimizer.fit(progress=False).converged
        assert (model(x)[:, 0] - 1 - y).abs().mean() < 0.15
