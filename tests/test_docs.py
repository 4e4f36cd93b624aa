"""Runs the code in the README and the docs."""

import importlib
import inspect
import re
import sys
from collections import UserDict
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.small_problems import Small
from tests.support import (
    ROOT,
    WAVE,
    assert_same_bits,
    automatic,
    gaussian,
    phase,
    rms,
    seeded,
    sine,
    snapshot,
    stepped,
)
from tests.support import code_blocks as blocks
from torch_psdca import PSDCA, MeanFieldNet

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(tmp_path)


def run(*code, **names):
    exec("\n".join(code), names)
    return names


def side(diff, dropped):
    return "\n".join(line[1:] for line in diff.splitlines() if not line.startswith(dropped))


def test_the_readme_example_fits_its_data():
    names = run(*blocks("README.md"))
    assert names["result"].converged
    residuals = names["model"](names["x"]).flatten() - names["y"].flatten()
    assert residuals.square().mean() < 1.1 * 30**2  # The noise.


def test_an_own_neuron_and_loss_fit_their_data():
    names = run(*blocks("docs/how-to/extending.md"))
    assert names["result"].converged
    for model in ("model", "solved"):
        assert (names[model](names["x"]) - names["y"]).abs().max() < 0.05


def test_the_sampling_example_matches_its_conjugate_posterior():
    names = run(*blocks("docs/how-to/sampling.md"))
    design = torch.nn.functional.pad(names["x"], (0, 1), value=1)
    mean = torch.linalg.solve(design.T @ design + torch.eye(4) / 100, design.T @ names["y"])
    by_chain = names["draws"]["w"].mean(1)
    assert names["draws"]["w"].shape == (64, 30, 3)
    assert ((by_chain.mean(0) - mean[:3]).abs() < 4 * by_chain.std(0) / 8).all()


def test_the_classes_example_fits_its_labels_with_the_default_lambdas():
    names = run(*blocks("docs/how-to/losses.md"))
    assert names["result"].converged
    assert (names["probabilities"].argmax(1) == names["labels"]).float().mean() > 0.95
    # The 0.9 expectile of a standard Gaussian is 0.86, and 200 rows fix it to about 0.09.
    assert (names["upper"](names["x"]) - names["x"][:, :1]).mean().item() == pytest.approx(
        0.86, abs=0.3
    )


def test_the_path_example_nears_the_noise():
    names = run(*blocks("docs/how-to/regularisation.md"))
    assert names["result"].converged
    assert names["path"].best.validation_loss < 0.3**2


def test_the_estimator_example_classifies_with_its_defaults():
    names = run(*blocks("docs/how-to/sklearn.md"))
    assert names["classifier"].score(names["x_test"], names["y_test"]) > 0.93
    assert names["shoppers"].score(names["frame"], names["bought"]) == 1


def test_the_raw_data_example_beats_the_mean():
    names = run(*blocks("docs/how-to/raw-data.md"))
    assert names["result"].converged
    assert names["rmse"] < 0.75 * names["y"].std()


def test_the_warm_start_example_fits_the_new_rows():
    names = run(*blocks("docs/how-to/warm-start.md"))
    assert names["result"].converged
    assert rms(names["model"](names["x"][300:])[:, 0] - names["y"][300:]) < 0.2


def test_the_validation_example_scores_its_rows():
    assert run(*blocks("docs/how-to/validation.md"))["last"].validation_accuracy > 0.8


@pytest.mark.parametrize("given", ["", ", lambda1=2e-3, lambda2=4e-3"], ids=["automatic", "given"])
def test_the_parity_example_finds_its_bits(given):
    (code,) = blocks("docs/how-to/parity.md")
    names = run(code.replace('loss="logistic"', 'loss="logistic"' + given))
    assert names["accuracy"] > 0.995
    assert set(names["relevance"].topk(3).indices.tolist()) == {0, 1, 2}


def test_the_band_follows_the_noise_and_widens_between_and_beyond_its_rows():
    names = run(*blocks("docs/how-to/error-bars.md"))
    std, grid = names["std"], names["grid"]
    quiet, noisy = (std[(grid - centre).abs() < 0.8] for centre in (-2, 2))
    assert noisy.mean() > 2 * quiet.mean()
    assert std[[0, 100]].min() > 1.2 * quiet.max()
    assert std[-1] > 1.2 * noisy.max()


def test_the_tutorial_goes_from_a_file_to_a_model_and_its_pictures():
    names = run(*blocks("docs/getting-started/table.md"))
    assert names["result"].converged
    assert rms(names["predictions"][:, 0] - torch.tensor(names["y_test"])) < 0.4 * names["y"].std()
    assert {"weight", "year"} <= set(names["shares"].index[-3:])
    assert names["covered"] == pytest.approx(0.9, abs=3 * (0.09 / 98 + 0.09 / 294) ** 0.5)
    assert all(Path(name).stat().st_size for name in ("relevance.png", "cars.png"))


def test_every_level_of_two_identifiers_is_learnt():
    names = run(*blocks("docs/how-to/levels.md"))
    errors = names["model"].predict(names["x"][5000:]) - names["ratings"][5000:]
    # The noise, and the errors of two effects from 17 rows each.
    assert errors.std() < 1.1 * 0.5 * (1 + 2 / 17) ** 0.5


def test_new_subjects_are_predicted_and_covered():
    names = run(*blocks("docs/how-to/groups.md"))
    errors = names["mean"] - names["y"][~names["known"]]
    assert errors.std() < 1.1 * (1 + 0.3**2) ** 0.5
    covered = (abs(errors) < 1.645 * names["std"]).mean()
    assert covered == pytest.approx(0.9, abs=2 * (0.09 / 100 + 0.09 / 300) ** 0.5)


def test_a_forecast_has_its_week_and_a_band_that_widens():
    names = run(*blocks("docs/how-to/forecasts.md"))
    errors = names["mean"] - names["sales"][340:]
    assert errors.std() < 0.8
    assert (abs(errors) < 1.645 * names["std"]).mean() > 0.8
    assert names["std"][56] > 1.2 * names["std"][0]


def test_the_quantiles_cover_their_levels():
    names = run(*blocks("docs/how-to/quantiles.md"))
    levels = torch.tensor([0.1, 0.5, 0.9])
    shares = torch.tensor((names["minutes"][2000:] < names["predictions"].T).mean(1))
    assert (
        (shares - levels).abs() < 3 * (levels * (1 - levels) * (1 / 400 + 1 / 2000)).sqrt()
    ).all()


def test_the_counts_give_their_rate():
    names = run(*blocks("docs/how-to/counts.md"))
    assert rms(torch.tensor(names["claims_a_year"] / names["rate"]).log()) < 0.12


def test_several_labels_are_learnt_at_once():
    names = run(*blocks("docs/how-to/labels.md"))
    assert (names["predicted"] == names["tags"][200:]).mean() > 0.95
    assert (names["predicted"] == (names["probabilities"] > 0.5)).all()


def test_the_explanations_are_those_of_the_formula():
    names = run(*blocks("docs/how-to/explanations.md"))
    oslo, lima = names["parts"][:, 1, 0].view(-1, 2).mean(0).tolist()
    assert oslo - lima == pytest.approx(100, abs=8)
    assert names["shares"][0].item() == pytest.approx(7500 / (7500 + 2500), abs=0.06)
    assert names["baseline"].std() < 1e-3


def test_the_rows_on_disk_are_fitted():
    names = run(*blocks("docs/how-to/memory.md"))
    assert rms(names["model"](names["x"])[:, 0] - torch.tensor(names["y"])) < 0.2


def test_the_text_head_trains_on_a_stand_in_for_its_encoder(monkeypatch):
    """A bag of words, in which the new texts' words are near to those of their kind."""
    tones = dict.fromkeys(("awful", "dull", "time", "poor", "terrible"), 1)
    tones |= dict.fromkeys(("great", "lovely", "it", "superb", "wonderful"), 2)

    def tokenizer(texts, **_):
        ids = [torch.tensor([tones.get(w, 3) for w in text[:-1].split()]) for text in texts]
        ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
        return UserDict(input_ids=ids, attention_mask=ids.sign())

    class Bag(torch.nn.Embedding):
        config = SimpleNamespace(hidden_size=8)

        def forward(self, input_ids, attention_mask):
            return SimpleNamespace(last_hidden_state=super().forward(input_ids))

    library = Mock()
    library.AutoTokenizer.from_pretrained.return_value = tokenizer
    library.AutoModel.from_pretrained.return_value = Bag(4, 8)
    monkeypatch.setitem(sys.modules, "transformers", library)
    assert run(*blocks("docs/how-to/text.md"))["probabilities"].argmax(1).tolist() == [1, 0]


def test_the_shipped_networks_predict_as_the_model_does():
    names = run(*blocks("docs/how-to/shipping.md"))
    x, wanted = names["x"][:50], names["model"](names["x"][:50])
    assert rms(torch.export.load("model.pt2").module()(x) - wanted) < 1e-4
    assert rms(names["small"](x) - wanted) < 0.05
    assert rms(names["exported"].module()(names["cells"]) - names["priced"](names["frame"])) < 1e-4


def test_the_rivals_curves_meet_at_the_optimum():
    curves = run(*blocks("docs/how-to/rivals.md"), x=WAVE.x, y=WAVE.y)["curves"]
    optimum = rms(WAVE.predictions - WAVE.y)
    for name in ("PSDCA", "MFLD", "PDA"):
        assert (2 * curves[name][-1][1]) ** 0.5 == pytest.approx(optimum, abs=0.04)
    assert curves["SGD"][-1][1] < curves["SGD"][0][1]


@pytest.mark.parametrize("loop", [1, 2, 3], ids=["plain", "lightning", "accelerate"])
def test_a_backbone_and_its_head_train_together(loop):
    (x, y), code = sine(128), blocks("docs/how-to/backbone.md")
    names = run(code[0], loader=DataLoader(TensorDataset(x, y[:, None]), 32, shuffle=True))
    first = names["backbone"][0].weight.detach().clone()
    model = run(code[loop], **names)["model"].cpu()
    assert not torch.equal(model[0][0].weight, first)
    assert rms(model(x)[:, 0] - y) < 0.25 * y.std()


def test_many_rows_stop_early_and_go_on_to_the_optimum():
    names = run(*blocks("docs/how-to/many-rows.md"))
    assert (names["good"].reason, names["best"].reason) == ("held_out", "optimum")
    assert phase(names["optimizer"]) == "solved"


def test_the_first_model_is_certified():
    names = run(*blocks("docs/getting-started/first-model.md"))
    assert names["result"].converged
    assert (names["predictions"][:, 0] - names["y"]).square().mean() < 0.02 * names["y"].var()
    assert 0 < names["certificate"].prediction_error < 0.5


def test_the_examples_that_go_on_from_a_model():
    model = WAVE.model(500)
    optimizer = PSDCA(model, (WAVE.x, WAVE.y), loss="squared", lambda1=1e-3, lambda2=1e-3, seed=0)
    pages = [f"docs/how-to/{name}.md" for name in ("checkpoints", "diagnostics", "objectives")]
    code = [block for page in (*pages, "docs/background/method.md") for block in blocks(page)]
    given = {"model": model, "optimizer": optimizer, "x": WAVE.x, "y": WAVE.y}
    names = run(*code, **given, torch=torch, PSDCA=PSDCA)
    assert names["result"].converged
    assert_same_bits(names["copy"].particles, names["saved"]["model"]["particles"])
    assert names["alignment"] > names["kernel_alignment"](WAVE.model(), WAVE.x, WAVE.y)
    assert names["upper"] == pytest.approx(names["lower"], abs=1e-3)
    assert names["optimizer"].state_dict()["psdca"]["identity"]["sampler"] == "ula"


def test_the_distributed_example_runs_as_one_rank(monkeypatch):
    place = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in place.items():
        monkeypatch.setenv(name, value)
    names = {}
    for code in blocks("docs/how-to/distributed.md")[:2]:  # The recipes run in test_rows.py.
        names = run(code, **names)
        assert names["result"].converged
        assert rms(names["model"](names["x"])[:, 0] - names["y"]) ** 2 < 0.1 * names["y"].var()


def test_every_page_with_code_is_run_by_a_test():
    source = Path(__file__).read_text()
    for page in PAGES:
        assert "```python" not in page.read_text() or re.search(rf'["/]{page.stem}[".]', source)


def signature(function):
    """As the docs write it."""
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"`{function.__name__}{inspect.Signature(bare)}`".replace("'", '"')


@pytest.mark.parametrize(
    "suffix", ["", ".samplers", ".sklearn", ".objectives", ".diagnostics", ".baselines"]
)
def test_the_reference_has_every_public_name_with_its_arguments_and_defaults(suffix):
    reference = (ROOT / "docs/api.md").read_text()
    module = importlib.import_module("torch_psdca" + suffix)
    for name in module.__all__:
        assert signature(getattr(module, name)) in reference
    for name, member in (vars(PSDCA) | vars(MeanFieldNet)).items():
        if not name.startswith("_") and not hasattr(torch.nn.Module, name):
            shown = signature(member) if inspect.isfunction(member) else f"`{name}"
            if isinstance(member, classmethod):
                shown = signature(getattr(MeanFieldNet, name))[1:]
            assert shown in reference or name == "add_param_group"


def wave_loader():
    return DataLoader(TensorDataset(WAVE.x, WAVE.y[:, None]), 4, shuffle=True)


@cache
def standardised_wave():
    """The problem that scale="auto" makes of it."""
    model, optimizer = automatic((WAVE.x, WAVE.y))
    optimizer.step()
    maps, group = model.standardisation, optimizer.param_groups[0]
    x, y = maps.inputs(WAVE.x), (WAVE.y - maps.output_centre) / maps.output_spread
    return Small(x, y, "squared", group["lambda1"], group["lambda2"], model.scale)


@pytest.mark.parametrize("loop", [0, 1, 2], ids=["plain", "lightning", "accelerate"])
def test_two_changed_lines_reach_the_optimum(loop):
    imports, diff = blocks("docs/how-to/loops.md")[0], blocks("docs/how-to/loops.md", "diff")[loop]
    assert len(re.findall(r"^\+", diff, re.MULTILINE)) == 2
    before = run(imports, side(diff, "+"), loader=wave_loader())["model"].cpu()
    assert (before(WAVE.x)[:, 0] - WAVE.y).square().mean() < WAVE.y.var()
    after = run(imports, side(diff, "-"), loader=wave_loader())["model"].cpu()
    assert rms(after(WAVE.x)[:, 0] - WAVE.y) < 0.05 * WAVE.y.std()
    bounded = side(diff, "-").replace('neuron="relu", ', "")  # Quadrature knows its optimum.
    after = run(imports, bounded, loader=wave_loader())["model"].cpu()
    exact, maps = standardised_wave(), after.standardisation
    assert rms(after(WAVE.x) - maps.outputs(exact.predictions[:, None])) < 0.01


@pytest.mark.parametrize("loop", [1, 2], ids=["lightning", "accelerate"])
def test_on_many_rows_those_loops_train_on_mini_batches(loop):
    imports, diff = blocks("docs/how-to/loops.md")[0], blocks("docs/how-to/loops.md", "diff")[loop]
    x = gaussian(5000, 1)
    loader = DataLoader(TensorDataset(x, x.sin() + 0.3 * gaussian(5000, 1, seed=1)), 2500)
    names = run(imports, side(diff, "-").replace("40", "2"), loader=loader)
    optimizer = names["optimizer"].optimizer if loop == 2 else names["module"].trainer.optimizers[0]
    assert phase(optimizer) == "batches"
    assert rms(names["model"].cpu()(x) - x.sin()) < 0.06


def test_lightning_resumes_from_its_own_checkpoint():
    import lightning

    imports, diff = blocks("docs/how-to/loops.md")[0], blocks("docs/how-to/loops.md", "diff")[1]
    names = run(imports, side(diff, "-"), loader=wave_loader())
    stopped, resumed = names["module"].trainer, names["Regressor"]()
    trainer = lightning.Trainer(max_epochs=43, devices=1)
    trainer.fit(resumed, wave_loader(), ckpt_path=stopped.checkpoint_callback.best_model_path)
    names["model"].to(trainer.strategy.root_device)
    expected = stepped(names["model"], stopped.optimizers[0], 3 * 4)
    assert_same_bits(snapshot(resumed.net.to(expected[0].device), trainer.optimizers[0]), expected)


def test_a_head_trains_on_a_frozen_backbone():
    backbone, head = torchvision.models.resnet18(), MeanFieldNet(512, scale="auto")
    backbone.fc, labels = torch.nn.Identity(), torch.arange(120) % 2
    images = torch.randn(120, 3, 32, 32, generator=seeded()) + labels[:, None, None, None] - 0.5
    PSDCA(head, (images[:80], labels[:80]), loss="logistic", backbone=backbone).fit()
    assert ((head(backbone.eval()(images[80:]))[:, 0] > 0) == labels[80:]).float().mean() > 0.9


def test_links_lead_to_files_and_their_headings():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, (page.name, name, anchor)
