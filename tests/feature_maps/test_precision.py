"""Low precision only steers: the optimum, the energies and the duals stay as they are."""

import math

import pytest
import torch

from benchmarks.exact_relu import EXACT
from benchmarks.small_problems import SMALL
from tests.support import Cosine, assert_same_bits, build, sample, seeded, stepped, tuned
from torch_psdca import MeanFieldNet
from torch_psdca.core import precision
from torch_psdca.solvers.bounded.feature_maps import ClosedForm, closed_form
from torch_psdca.solvers.bounded.moves.momentum import Momentum
from torch_psdca.solvers.bounded.potential import Potential


@pytest.fixture
def _bfloat16(monkeypatch):
    """Any CPU can emulate it."""
    monkeypatch.setattr(precision, "bfloat16_pays", lambda inputs: inputs.dtype == torch.float32)


@pytest.mark.usefixtures("_bfloat16")
@pytest.mark.parametrize("name", ["cold wave", "wide sides"])
@pytest.mark.parametrize("plenty", [5, math.inf], ids=["re-weighting", "transport"])
def test_fits_reach_the_optimum_of_quadrature(name, plenty):
    small = SMALL[name]
    model = small.model()
    optimizer = small.optimizer(model, kind=tuned(plenty=plenty))
    assert optimizer.fit(progress=False).converged
    assert optimizer._problem().coarse.feature_map.bfloat16
    assert small.error(model) < 0.01 * small.scale
    held = optimizer._problem().cloud(optimizer._run.state.positions)
    exact = optimizer._problem().feature_map.features(held.positions)
    torch.testing.assert_close(held.features.activations, exact.activations)


@pytest.mark.usefixtures("_bfloat16")
def test_moves_stay_exact_however_wrong_the_coarse_products_are(monkeypatch):
    small = SMALL["wave"]
    problem = small.optimizer(small.model())._problem()
    wrong = property(lambda self: (1.3 * self.inputs).bfloat16() if self.bfloat16 else self.inputs)
    monkeypatch.setattr(ClosedForm, "_product_inputs", wrong)
    potential, generator = Potential(problem, small.duals), seeded()
    cloud = potential.draw_prior(10_000, generator)
    for _ in range(240):
        cloud = potential.cloud(Momentum().move(potential, cloud, 0.3, generator).positions)
    h = cloud.features.dense()[:, :, 0]
    assert ((h.mean(0) - small.predictions).abs() < 4 * h.std(0) / 10_000**0.5).all()


def test_tiles_change_nothing(monkeypatch):
    feature_map = build(width=5)[1]._problem().feature_map
    positions, duals = torch.randn(101, 6, generator=seeded()), sample()[1][:, None]
    whole = feature_map.gradient(positions, duals, None)
    monkeypatch.setattr(closed_form, "TILE", 200)
    torch.testing.assert_close(feature_map.gradient(positions, duals, None), whole)


def test_the_users_matmul_precision_reaches_nothing_and_is_kept():
    expected = stepped(*build(sample(200, 60), width=60), 12)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_same_bits(stepped(*build(sample(200, 60), width=60), 12), expected)
        with precision.full_precision():
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("inherited", [False, True])
def test_both_of_pytorchs_interfaces_stay_readable_and_an_inherited_setting_stays_so(inherited):
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    try:
        setattr(
            *(torch.backends, "fp32_precision", "tf32")
            if inherited
            else (matmul, "allow_tf32", True)
        )
        with precision.full_precision():
            assert not matmul.allow_tf32
            assert not matmul.allow_bf16_reduced_precision_reduction
        assert matmul.fp32_precision == "tf32"
        assert matmul.allow_bf16_reduced_precision_reduction
        torch.backends.fp32_precision = "ieee"
        assert matmul.fp32_precision == ("ieee" if inherited else "tf32")
    finally:
        torch.backends.fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("part", ["backbone", "neuron"])
def test_a_users_layers_meet_no_tf32_and_no_varying_kernels_in_cudnn(part, monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)

    def settings():
        return cudnn.allow_tf32, cudnn.conv.fp32_precision, cudnn.benchmark, cudnn.deterministic

    seen = set()
    layer = torch.nn.Identity()
    layer.register_forward_hook(lambda *_: seen.add(settings()))

    class WithLayer(Cosine):
        def __call__(self, particles, inputs):
            return super().__call__(particles, layer(inputs))

    model = MeanFieldNet(3, num_particles=20, neuron=WithLayer() if part == "neuron" else None)
    build(model=model, backbone=layer if part == "backbone" else None)[1].step()
    assert seen == {(False, "ieee", False, True)}
    assert settings() == (True, "tf32", True, False)


@pytest.mark.usefixtures("_bfloat16")
def test_solved_output_weights_reach_their_optimum_with_coarse_forces():
    model, optimizer = EXACT["wave"].start(400)
    assert optimizer.fit(progress=False).converged
    assert optimizer._problem().hidden.bfloat16
    assert EXACT["wave"].error(model) < 0.03
