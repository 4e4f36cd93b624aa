import copy
import io
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.support import (
    METHODS,
    ROOT,
    WAVE,
    assert_same_bits,
    automatic,
    both_neurons,
    build,
    fit_briefly,
    sample,
    snapshot,
    stepped,
)
from torch_psdca import MeanFieldNet
from torch_psdca.samplers import ULA

X, Y = sample()


def reloaded(run, fresh):
    file = io.BytesIO()
    torch.save([part.state_dict() for part in run], file)
    file.seek(0)
    for part, state in zip(fresh, torch.load(file), strict=True):
        part.load_state_dict(state)
    return fresh


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("by_indices", [False, True])
def test_resuming_mid_epoch_is_bit_identical(method, by_indices):
    def make(**options):
        loader = DataLoader(TensorDataset(X, Y), 7)
        return build(loader, **METHODS[method], **options)

    def train(run, steps):
        for step in steps:
            run[1].step(indices=torch.arange(24).split(7)[step % 4] if by_indices else None)
        return snapshot(*run)

    first = make()
    resumed = {}
    for start, stop in pairwise([0, 1, 7, 38]):
        train(first, range(start, stop))
        resumed[stop] = reloaded(first, make(seed=9, lambda1=0.5))
        assert resumed[stop][1].duality_gap() == first[1].duality_gap()
    unbroken = train(make(), range(46))
    for stop, run in resumed.items():
        assert_same_bits(train(run, range(stop, 46)), unbroken)


def test_numpy_scalars_do_not_reach_the_file():
    run = build(lambda1=np.float64(0.01), seed=np.int64(3), sampler=ULA(np.float32(0.01), 2))
    run[1].param_groups[0]["lambda2"] = np.float64(0.02)
    stepped(*run)
    assert_same_bits(
        stepped(*reloaded(run, build(sampler=ULA(np.float32(0.01), 2)))), stepped(*run)
    )


def test_a_state_dict_shares_no_tensor_with_any_run():
    run, loaded, twin = build(), build(), build()
    stepped(*run)
    saved = run[1].state_dict()
    tensors = {k: v for k, v in saved["psdca"]["state"].items() if isinstance(v, torch.Tensor)}
    before = copy.deepcopy(tensors)
    loaded[1].load_state_dict(saved)
    stepped(*run, 1)
    assert_same_bits(tensors, before)
    for tensor in (*tensors.values(), saved["psdca"]["basis"]):
        tensor.zero_()
    assert_same_bits(stepped(*loaded, 2), stepped(*twin, 6))


@pytest.mark.parametrize("steps", [1, 3, 20])
def test_the_models_state_dict_alone_gives_the_predictions(steps):
    run, fresh = build(), MeanFieldNet(3, num_particles=200)
    stepped(*run, steps)
    fresh.load_state_dict(run[0].state_dict())
    assert torch.equal(fresh(X), run[0](X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X.flip(0), Y.flip(0))}, "data's values or their order"),
        ({"data": (X, Y / 2)}, "data's values"),
        ({"data": sample(20)}, r"rows \(24 in the checkpoint, 20 here\)"),
        ({"particles": 100}, r"num_particles \(200 in the checkpoint, 100 here\)"),
        ({"data": (X, Y > 0), "loss": "logistic"}, "loss .squared in the checkpoint, logistic"),
        ({"model": MeanFieldNet(3, num_particles=200, scale=2)}, "scale"),
        (METHODS["mala"], "sampler.*dual_update"),
    ],
)
def test_another_problems_checkpoint_is_refused_and_nothing_changes(options, message, tmp_path):
    path, (_, source), run = tmp_path / "run.pt", build(), build(**options)
    fit_briefly(source, 6, checkpoint=path)
    before, saved = stepped(*run), path.read_bytes()
    with pytest.raises(ValueError, match=message):
        run[1].load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match=message):
        run[1].fit(checkpoint=path)
    assert_same_bits(snapshot(*run), before)
    assert path.read_bytes() == saved


def test_newer_and_foreign_formats_are_refused():
    model, optimizer = build()
    saved = optimizer.state_dict()
    saved["psdca"] = {"version": 99}
    with pytest.raises(ValueError, match="version 99"):
        optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="not the state_dict of a PSDCA"):
        optimizer.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())


@pytest.mark.parametrize("kind", ["empty", "text", "truncated", "model", "tensor"])
def test_fit_does_not_overwrite_a_file_that_it_cannot_read(tmp_path, kind):
    path, (model, optimizer) = tmp_path / "run.pt", build()
    torch.save(X if kind == "tensor" else model.state_dict(), path)
    whole = path.read_bytes()
    content = {"empty": b"", "text": b"notes", "truncated": whole[:-99]}.get(kind, whole)
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not a checkpoint written by fit"):
        optimizer.fit(checkpoint=path)
    assert path.read_bytes() == content


def test_fit_does_not_resume_with_other_lambdas(tmp_path):
    fit_briefly(build()[1], 2, checkpoint=tmp_path / "run.pt")
    with pytest.raises(ValueError, match=r"lambda2=0\.01, but this optimizer has 0\.5"):
        build(lambda2=0.5)[1].fit(checkpoint=tmp_path / "run.pt")


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ({}, {"max_epochs": 1000}),
        ({}, {"max_epochs": 9}),
        (METHODS["ula"] | {"resample_every": 2}, {"max_epochs": 9, "iterate": "random"}),
    ],
)
def test_fit_finishes_an_interrupted_call(tmp_path, method, options):
    path, writer = tmp_path / "new/run.pt", Mock()
    writer.flush.side_effect = [None] * 7 + [KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        fit_briefly(build(**method)[1], checkpoint=path, writer=writer, **options)
    resumed, whole = build(**method), build(**method)
    rest = fit_briefly(resumed[1], checkpoint=str(path), **options)
    assert rest.history == fit_briefly(whole[1], **options).history[7:]
    assert_same_bits(snapshot(*resumed), snapshot(*whole))


def test_a_finished_call_goes_on_only_if_it_had_not_converged(tmp_path):
    path, runs = tmp_path / "run.pt", [build() for _ in range(3)]
    fit_briefly(runs[0][1], 3, checkpoint=path)
    assert runs[1][1].fit(checkpoint=path, progress=False).history[0].epoch == 4
    again = runs[2][1].fit(checkpoint=path, progress=False)
    assert (again.converged, again.epochs) == (True, 0)
    assert_same_bits(snapshot(*runs[2]), snapshot(*runs[1]))


def test_a_run_saved_in_another_dtype_continues():
    models = WAVE.model(dtype=torch.float64), WAVE.model()
    first, second = ((model, WAVE.optimizer(model)) for model in models)
    stepped(*first)
    reloaded(first, second)[1].fit(progress=False)
    assert WAVE.error(models[1]) < 0.01


def test_the_version_1_checkpoint_opens_whole(tmp_path):
    """`fit` wrote this file when it was interrupted. Never regenerate it."""
    path = tmp_path / "run.pt"
    path.write_bytes((ROOT / "tests/fixtures/version_1.pt").read_bytes())
    saved = torch.load(path)
    state = saved["optimizer"]["psdca"]["state"]
    assert saved["optimizer"]["psdca"]["version"] == 1

    def make():
        x = torch.arange(-4, 4)[:, None] / 2
        return x, build((x, x / 4), width=1, particles=64)

    x, (model, optimizer) = make()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert torch.equal(optimizer.duals, state["duals"][:, 0].float())
    assert optimizer.duality_gap() == state["reading"]["gap"]
    assert optimizer.gradient_evaluations == state["work"]
    predictions = state["log_weights"].exp().float() @ state["activations"][:, :, 0]
    torch.testing.assert_close(model(x)[:, 0], predictions)

    result = make()[1][1].fit(checkpoint=path, progress=False)
    assert result.converged
    assert result.history[0].epoch == state["epoch"] + 1
    # The prior alone has 0.04. One epoch's gap is too noisy at 64 particles, so three are summed.
    assert sum(r.duality_gap for r in result.history[:3]) < 3 * 0.01


def test_the_version_2_checkpoint_without_features_opens_whole(tmp_path):
    """A weighted three-class run in chunks wrote this file. Never regenerate it."""
    saved, x = torch.load(ROOT / "tests/fixtures/version_2.pt"), torch.arange(-6, 6)[:, None] / 2
    stored = saved["optimizer"]["psdca"]
    assert (stored["version"], stored["state"]["activations"].numel()) == (2, 0)
    weights, model = 1 + torch.arange(12) % 2, MeanFieldNet(1, 3, num_particles=64, scale=3)
    data, options = (x, torch.arange(12) // 4), {"loss": "cross_entropy", "sample_weight": weights}
    _, optimizer = build(data, model=model, **options)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(optimizer.duals, saved["duals"])
    optimizer.log(writer := Mock(log_dir=tmp_path))
    losses = torch.nn.functional.cross_entropy(model(x), data[1], reduction="none").detach()
    writer.add_scalar.assert_any_call(
        "loss", pytest.approx(float(losses @ weights.float() / 18), rel=1e-4), 5
    )
    assert optimizer.fit(progress=False).history[0].epoch == 6


@both_neurons
@pytest.mark.parametrize("part", ["x", "y"])
def test_other_data_is_refused_though_float32_would_merge_it(part, neuron):
    def start(sign):
        x, y = X.double(), Y.double()
        if part == "x":
            x = x * torch.tensor([1, sign, 1]) + torch.tensor([0, 1.7e9, 0])
        return automatic((x, 1.7e9 + sign * y if part == "y" else y), 1, 20, neuron, lambda2=0.01)

    first = start(1)
    stepped(*first, 1)
    assert_same_bits(stepped(*reloaded(first, start(1)), 0), snapshot(*first))
    with pytest.raises(ValueError, match="the data's values"):
        reloaded(first, start(-1))
