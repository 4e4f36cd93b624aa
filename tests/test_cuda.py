import io

import pytest
import torch
from torch import distributed as dist

from benchmarks import large_problems
from benchmarks.exact_relu import EXACT
from tests.batches import runs
from tests.data import test_sparse
from tests.support import METHODS, SIDES, WAVE, assert_same_bits, build, rms, stepped
from torch_psdca import PSDCA, MeanFieldNet

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("small", [WAVE, SIDES], ids=["squared", "logistic"])
def test_a_model_moved_to_the_gpu_mid_run_reaches_the_optimum(small, method):
    model = small.model()
    optimizer = small.optimizer(model, **METHODS[method])
    stepped(model, optimizer, 2)
    model.cuda()
    optimizer.step(indices=[0, 1])
    assert optimizer.fit(progress=False).converged
    assert optimizer.duals.is_cuda
    assert small.error(model) < 0.01


def test_a_seed_fixes_the_run_and_spares_the_global_generator():
    pair = [build(model=MeanFieldNet(3, device="cuda")) for _ in range(2)]
    before = torch.cuda.get_rng_state()
    with torch.autocast("cuda"):
        first = stepped(*pair[0], 20)
    assert_same_bits(first, stepped(*pair[1], 20))
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_saved_on_the_gpu_and_continued_on_the_cpu():
    on_gpu, on_cpu, file = WAVE.model(device="cuda"), WAVE.model(), io.BytesIO()
    first, second = WAVE.optimizer(on_gpu), WAVE.optimizer(on_cpu)
    stepped(on_gpu, first)
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file))
    assert second.fit(progress=False).history[0].epoch == 5
    assert WAVE.error(on_cpu) < 0.01


def test_a_wide_problem_ends_where_it_does_on_the_cpu_and_is_certified():
    problem, predictions = large_problems.sign(), []
    for device in ("cpu", "cuda"):
        model = problem.to(device).model()
        optimizer = problem.optimizer(model)
        assert optimizer.fit(progress=False).converged
        predictions.append(model(problem.x_test.to(device)).detach().cpu())
    assert (predictions[0] - predictions[1]).square().mean().sqrt() < problem.tolerance
    assert 0 < optimizer.certify().prediction_error < 5 * problem.tolerance


@pytest.mark.parametrize("name", ["wave", "cold wave"])
def test_solved_output_weights_reach_the_optimum_and_are_certified(name):
    model, optimizer = EXACT[name].start(device="cuda")
    assert optimizer.fit(progress=False).converged
    assert EXACT[name].error(model) < 0.03
    assert EXACT[name].distance(model) < optimizer.certify().prediction_error


def test_a_table_of_classes_is_fitted_with_nothing_set():
    x = torch.randn(600, 30)
    model, labels = MeanFieldNet.for_data(x, 3, device="cuda"), x[:, :3].argmax(1)
    optimizer = PSDCA(model, (x, labels), loss="cross_entropy", seed=0)
    assert optimizer.fit(progress=False).converged
    assert (optimizer.predictive()(x.cuda())[0].argmax(1).cpu() == labels).float().mean() > 0.9


def test_many_rows_stop_on_held_out_ones_and_go_on_to_the_optimum():
    model, optimizer = runs.stopped(device="cuda")
    assert runs.error(lambda x: model(x.cuda())) < runs.NOISE / 4
    assert optimizer.fit(until="optimum", progress=False).reason == "optimum"
    assert runs.error(lambda x: model(x.cuda())) < runs.NOISE / 4


def test_sparse_rows_train_as_on_the_cpu():
    errors = []
    for device in ("cpu", "cuda"):
        model, _ = runs.stopped((test_sparse.X, test_sparse.Y), width=1000, device=device)
        errors.append(rms(model.cpu()(test_sparse.X)[:, 0] - torch.tensor(test_sparse.SIGNAL)))
    assert errors[1] < 1.5 * errors[0]


def test_many_rows_of_one_column_leave_no_nan_in_the_factor():
    x = torch.randn(60_000, 1)
    model = MeanFieldNet(1, num_particles=768, neuron="relu", scale=5.0, device="cuda")
    optimizer = PSDCA(model, (x, x.sin()), loss="squared", lambda1=1e-10, lambda2=2e-10, seed=0)
    stepped(model, optimizer)
    assert rms(model(x.cuda()).cpu() - x.sin()) < 0.01


def test_a_convolutional_backbone_gives_the_outputs_of_the_cpu_and_repeats_its_bits():
    x, y = torch.randn(200, 16, 8, 8), torch.randn(200)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(16, 32, 8), torch.nn.Flatten())
    inputs = []
    for device in ("cpu", "cuda", "cuda"):
        head = MeanFieldNet(32, num_particles=50, device=device)
        _, optimizer = build((x, y.tanh()), model=head, backbone=backbone.to(device))
        inputs.append(optimizer._run.data.inputs.whole())
    torch.testing.assert_close(inputs[1], inputs[0], atol=2e-5, rtol=0)  # TF32 leaves about 1e-3.
    assert_same_bits(inputs[2], inputs[1])


@pytest.mark.parametrize("backend", [None, "nccl", "cuda:nccl", "cpu:gloo,cuda:nccl"])
@pytest.mark.parametrize(("neuron", "shard"), [("tanh", "particles"), ("relu", "rows")])
def test_a_group_trains_whatever_its_backend_is_called(backend, neuron, shard, tmp_path):
    dist.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = MeanFieldNet(3, num_particles=50, neuron=neuron, device="cuda")
        _, optimizer = build(model=model, process_group=dist.group.WORLD, shard=shard)
        assert optimizer.fit(progress=False, checkpoint=tmp_path / "run.pt").converged
    finally:
        dist.destroy_process_group()
