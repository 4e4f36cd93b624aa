"""Two real processes that share the rows. Starting them is slow, so one start runs all checks."""

import os
from datetime import timedelta
from functools import partial

import pandas as pd
import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks.exact_relu import EXACT
from tests.batches import runs
from tests.data import test_frames
from tests.sharding.test_ranks import everyones
from tests.support import assert_same_bits, code_blocks, on_two_ranks, rms, sine, snapshot, stepped
from tests.test_state_dict import X, table_model, trained
from torch_psdca import PSDCA, MeanFieldNet

WAVE = EXACT["wave"]


def sharded(model, data, **options):
    options = {"loss": "squared", "seed": 0, "process_group": dist.group.WORLD} | options
    return model, PSDCA(model, data, shard="rows", **options)


def wave(rank, data=None, **options):
    model = MeanFieldNet(1, num_particles=200, neuron="relu", scale=WAVE.scale)
    data = data or [values.split([13, 7])[rank] for values in (WAVE.x, WAVE.y)]
    return sharded(model, data, lambda1=WAVE.lambda1, lambda2=WAVE.lambda2, **options)


def unequal_shares_reach_the_exact_optimum(rank, folder):
    model, optimizer = wave(rank)
    assert optimizer.fit(progress=False).converged
    assert WAVE.error(model) < 0.05
    certificate = optimizer.certify()
    assert WAVE.distance(model) < certificate.prediction_error
    assert_same_bits(*everyones([model.state_dict(), list(certificate)]))


def a_distributed_samplers_padding_is_not_counted(rank, folder):
    rows = TensorDataset(WAVE.x[:19], WAVE.y[:19])
    model, optimizer = wave(rank, DataLoader(rows, 4, sampler=DistributedSampler(rows)))
    assert sum(everyones(len(optimizer.duals))) == 19
    stepped(model, optimizer, 6)
    assert_same_bits(*everyones(model.state_dict()))


def settings_and_levels_come_from_all_ranks(rank, folder):
    (x, y), (new, truth) = (test_frames.table(400, seed) for seed in (0, 1))
    own, labels = (x["city"] == "Oslo") == rank, (y > 2.5).astype(int) + (x["city"] == "Oslo")
    model = MeanFieldNet.for_data(x[own], 3, num_particles=256)
    _, optimizer = sharded(model, (x[own], labels[own]), loss="cross_entropy")
    assert labels[own].nunique() < 3
    stepped(model, optimizer)
    assert_same_bits(*everyones(model.state_dict()))
    wanted = torch.tensor((truth > 2.5).astype(int) + (new["city"] == "Oslo"))
    assert (optimizer.predictive()(new)[0].argmax(1) == wanted).double().mean() > 0.85


def a_run_resumes_to_the_bit_and_from_one_process(rank, folder):
    first, second, alone = wave(rank), wave(rank), WAVE.start(200)
    stepped(*first)
    second[1].load_state_dict(first[1].state_dict())
    assert_same_bits(snapshot(*second), snapshot(*first))
    assert_same_bits(stepped(*second), stepped(*first))
    stepped(*alone)
    second[1].load_state_dict(alone[1].state_dict())
    assert second[1].fit(progress=False).history[0].epoch == 5
    assert WAVE.error(second[0]) < 0.05


def many_sorted_rows_stop_together_and_resume(rank, folder):
    """For the classes, one rank has too few rows to hold any out."""
    options = {"process_group": dist.group.WORLD, "shard": "rows"}
    for y, outputs, loss, border in (
        (runs.Y, 1, "squared", 0.5),
        (runs.X.argmax(1), 3, "cross_entropy", runs.X[:, 0].topk(3).values[-1]),
    ):
        own = (runs.X[:, 0] > border) == rank
        start = partial(runs.start, (runs.X[own], y[own]), outputs, loss=loss, **options)
        first, second = start(), start()
        stepped(*first, 2)
        second[1].load_state_dict(first[1].state_dict())
        assert first[1].fit(progress=False, max_seconds=1000 + rank).reason == "held_out"
        assert second[1].fit(progress=False).reason == "held_out"
        assert_same_bits(snapshot(*second), snapshot(*first))
        assert_same_bits(*everyones(first[0].state_dict()))
        mean, _ = first[1].predictive()(runs.NEW_X)
        if outputs == 1:
            assert rms(mean[:, 0] - runs.truth(runs.NEW_X)) < runs.NOISE / 4
        else:
            assert (mean.argmax(1) == runs.NEW_X.argmax(1)).double().mean() > 0.98


def distributed_checkpoint_takes_a_wrapped_model_whole_to_every_rank(rank, folder):
    frame = pd.DataFrame({"a": X[:, 0], "b": ["x", "y", None] * 20})
    table, optimizer = table_model(frame, loss="quantile")
    optimizer.step()
    cases = [
        (trained(scale=3.0), MeanFieldNet(3, num_particles=50, scale=1.0), X),
        (trained(scale="auto"), MeanFieldNet(3, num_particles=50, scale="auto"), X),
        (table, MeanFieldNet.for_data(frame, num_particles=20), frame),
    ]
    from_first = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for model, fresh, x in cases:
        state = get_model_state_dict(nn.Sequential(model))
        set_model_state_dict(nn.Sequential(fresh), {} if rank else state, options=from_first)
        assert_same_bits(fresh(x), model(x))
        assert fresh.quantiles == model.quantiles
        wrapped = DistributedDataParallel(fresh)
        set_model_state_dict(wrapped, get_model_state_dict(wrapped))
        assert_same_bits(fresh(x), model(x))


def bad_rows_on_one_rank_stop_both(rank, folder):
    with pytest.raises(ValueError, match="NaN"):
        wave(rank, (WAVE.x / rank, WAVE.y))


def the_recipes_for_lightning_and_accelerate_train_one_model(rank, folder):
    x, y = sine(101)
    for recipe in code_blocks("docs/how-to/distributed.md")[-2:]:
        names = {"dataset": TensorDataset(x, y[:, None])}
        exec(recipe, names)
        assert_same_bits(*everyones(names["model"].state_dict()))
        assert rms(names["model"](x)[:, 0] - y) < 0.1 * y.std()


def a_dead_rank_stops_the_other(rank, folder):
    def schedule(epoch):
        if (epoch, rank) == (3, 1):
            os._exit(0)
        return 200

    _, optimizer = wave(rank, particle_schedule=schedule)
    with pytest.raises(RuntimeError, match="another rank has died"):
        optimizer.fit(checkpoint=folder / "run.pt", progress=False)


def rank_main(rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    os.chdir(folder)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    place |= {
        "GROUP_RANK": 0,
        "TORCHELASTIC_RUN_ID": 0,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 0,
    }
    os.environ.update({name: str(value) for name, value in place.items()}, CUDA_VISIBLE_DEVICES="")
    os.environ["ACCELERATE_USE_CPU"] = "true"
    store = f"file://{folder / 'store'}"
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    for check in (
        unequal_shares_reach_the_exact_optimum,
        a_distributed_samplers_padding_is_not_counted,
        settings_and_levels_come_from_all_ranks,
        a_run_resumes_to_the_bit_and_from_one_process,
        many_sorted_rows_stop_together_and_resume,
        distributed_checkpoint_takes_a_wrapped_model_whole_to_every_rank,
        bad_rows_on_one_rank_stop_both,
        the_recipes_for_lightning_and_accelerate_train_one_model,
        a_dead_rank_stops_the_other,
    ):
        check(rank, folder)


def test_two_ranks_and_then_one_process_from_their_last_checkpoint(tmp_path):
    on_two_ranks(rank_main, tmp_path)
    model, optimizer = WAVE.start(200)
    result = optimizer.fit(checkpoint=tmp_path / "run.pt", progress=False)
    assert result.converged
    assert result.history[0].epoch == 4
    assert WAVE.error(model) < 0.05
