import gzip
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from tests.support import events, write_digits
from torch_psdca import MeanFieldNet
from torch_psdca.diagnostics import kernel_alignment
from torch_psdca.mnist import arguments, digits, launch
from torch_psdca.mnist.command import main

SMALL = ["--train-size", "60", "--particles", "100", "--device", "cpu"]


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_main_job_reaches_the_papers_accuracy(capsys):
    main([])
    report = capsys.readouterr().out
    assert "mlxtend" in report
    assert "800 training and 200 test" in report
    assert "Converged" in report
    assert float(re.search(r"Training accuracy +([\d.]+)%", report)[1]) >= 99.8

    (folder,) = Path("runs").iterdir()
    assert shlex.split(report.splitlines()[-1])[-2:] == ["--logdir", str(folder)]
    gaps = [event.value for event in events(folder).Scalars("duality_gap")]
    assert gaps[-1] < 1e-4 * gaps[0]
    for run, tag in ((folder, "duality_gap"), (folder / "floor", "gap_floor")):
        drawn, wanted = events(run).Scalars("gap_and_floor"), events(folder).Scalars(tag)
        assert [event.value for event in drawn] == [event.value for event in wanted]
    (logged,) = events(folder).Scalars("certificate/prediction_error")
    assert f"up to about {logged.value:.2g} from" in report
    assert logged.value < 0.05
    model = MeanFieldNet.from_state_dict(torch.load(folder / "model.pt"))
    _, test = digits.from_mlxtend((2, 4), None)
    accuracy = (model(test.x)[:, 0].sign() == test.y).float().mean()
    assert accuracy > 0.95
    alignments = events(folder).Scalars("kernel_alignment/test")
    assert [event.step for event in alignments[:4]] == [1, 2, 4, 8]
    assert alignments[-1].value == pytest.approx(kernel_alignment(model, *test), abs=0.01)
    assert events(folder).Scalars("singular_values/1")[-1].step == len(gaps)
    assert f"Test accuracy      {accuracy:.2%}" in report


def test_the_sample_keeps_test_images_out_of_training():
    train, test = digits.from_mlxtend((7, 1), None)
    assert (train.y.sum(), test.y.sum()) == (0, 0)
    assert len(torch.cat([train.x, test.x]).unique(dim=0)) == 1000


def test_the_full_set_is_read_in_file_order(tmp_path, capsys):
    images = write_digits(tmp_path)
    train, _ = digits.from_folder(tmp_path, (4, 2), 3)
    assert train.y.tolist() == [-1, 1, -1]
    torch.testing.assert_close(train.x, (images[[2, 4, 12]].flatten(1) / 255 - 0.1307) / 0.3081)
    with pytest.warns(UserWarning, match="did not converge"):
        main([*SMALL, "--data", str(tmp_path), "--max-epochs", "2"])
    assert "60 training and 80 test" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:fit did not converge")
def test_the_papers_algorithm_resumes_as_one_curve(capsys):
    flags = [*SMALL, "--algorithm", "paper", "--steps", "2", "--loss", "logistic", "--seed", "3"]
    flags += ["--digits", "3", "8", "--max-epochs", "3", "--out", "my run"]
    main(flags)
    with pytest.raises(SystemExit):
        main(flags)
    assert "--resume" in capsys.readouterr().err
    main([*flags, "--resume"])
    assert [event.step for event in events("my run").Scalars("duality_gap")] == [1, 2, 3, 4, 5, 6]
    assert [event.step for event in events("my run").Scalars("singular_values/1")] == [
        1,
        2,
        3,
        4,
        6,
    ]
    saved = torch.load("my run/checkpoint.pt")["optimizer"]["psdca"]
    used = [saved["identity"][key] for key in ("sampler", "dual_update", "loss")]
    assert (used, saved["seed"]) == (["ula", "coordinate", "logistic"], 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--digits 2 2", "different"),
        ("--digits 2 10", "invalid choice"),
        ("--train-size 0", "--train-size"),
        ("--train-size 801", "800 training images"),
        ("--lambda2 0", "lambda2"),
        ("--device cuda:99", "not available"),
        ("--resume", "needs --out"),
    ],
)
def test_bad_flags_leave_a_message_and_no_files(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_without_mlxtend_the_message_names_both_ways_out(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mlxtend.data.mnist", None)
    with pytest.raises(SystemExit):
        main([])
    assert re.search(r"\[mnist\].*--data", capsys.readouterr().err)


@pytest.mark.filterwarnings("ignore:fit did not converge")
@pytest.mark.parametrize("flag", ["--step-size", "--steps"])
def test_a_flag_of_the_papers_algorithm_alone_gets_a_warning(flag):
    with pytest.warns(UserWarning, match=f"{flag} is ignored"):
        main([*SMALL, "--max-epochs", "1", flag, "2"])


@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_a_model_without_its_checkpoint_is_not_overwritten(resume, capsys):
    Path("model.pt").write_text("mine")
    with pytest.raises(SystemExit):
        main([*SMALL, "--out", ".", *resume])
    assert "model.pt would be overwritten" in capsys.readouterr().err
    assert Path("model.pt").read_text() == "mine"


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte", "train-labels-idx1-ubyte"])
@pytest.mark.parametrize("length", [0, 6, 300])
def test_a_file_that_is_cut_short_is_named(name, length, tmp_path):
    write_digits(tmp_path)
    path = tmp_path / "MNIST/raw" / name
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        digits.from_folder(tmp_path, (2, 4), 10)


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_packed_files_and_the_raw_folder_itself_work(ending, tmp_path):
    write_digits(tmp_path)
    expected = digits.from_folder(tmp_path, (2, 4), 10)
    for path in list((tmp_path / "MNIST/raw").iterdir()):
        packed = gzip.compress(path.read_bytes())
        path.rename(f"{path}{ending}").write_bytes(packed)
    torch.testing.assert_close(digits.from_folder(tmp_path / "MNIST/raw", (2, 4), 10), expected)


def test_two_ranks_on_one_gpu_take_the_cpu_or_are_refused(monkeypatch):
    for name, value in {"LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "a"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert arguments.parse([]).device == "cpu"
    with pytest.raises(ValueError, match="2 processes need a GPU each"), launch.joined("cuda"):
        pass


@pytest.mark.filterwarnings("ignore:fit did not converge")
@pytest.mark.parametrize(
    ("flags", "least"),
    [
        (["--neuron", "relu"], 93),
        (["--neuron", "relu", "--digits", "all", "--loss", "logistic"], 70),
        (["--digits", "all", "--lambda2", "0.02"], 30),
    ],
    ids=["relu", "all digits", "all digits, gated"],
)
def test_other_neurons_and_all_digits(flags, least, capsys):
    main([*SMALL, "--train-size", "150", "--particles", "64", "--max-epochs", "6", *flags])
    assert float(re.search(r"Test accuracy +([\d.]+)%", capsys.readouterr().out)[1]) > least


@pytest.mark.parametrize(
    "flags", [["--digits", "all", "2"], ["--digits", "2"], ["--neuron=relu", "--algorithm=paper"]]
)
def test_flags_that_do_not_go_together_are_named(flags, capsys):
    with pytest.raises(SystemExit):
        main(flags)
    assert re.search("error: --(digits|algorithm)", capsys.readouterr().err)
