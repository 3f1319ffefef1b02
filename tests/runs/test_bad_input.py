"""Bad input gets one message that names the cause, before anything is written."""

import numpy as np
import pytest
from safetensors.torch import save_file

from support import zoo
from support.jobs import Job, examples


def assert_names(message, words):
    assert [word for word in words if word not in message] == [], message


SETTINGS = [
    (["train.epoch=2"], ["epoch", "epochs"]),
    (["trian.epochs=2"], ["trian", "train"]),
    (["train.optimizer.momentun=0.9"], ["momentun", "momentum"]),
    (["train.optimizer.name=adamm"], ["adamm", "adam"]),
    (["train.optimizer.betas=[0.9, 0.99]"], ["betas"]),
    (["train.loss=crossentropy"], ["crossentropy", "cross_entropy"]),
    (["rounds=0"], ["rounds", "0"]),
    (["rounds=many"], ["rounds", "many"]),
    (["rounds=true"], ["rounds"]),
    (["train=3"], ["train", "table"]),
    (["train.optimizer.lr=-1"], ["train.optimizer.lr", "-1"]),
    (["train.optimizer.lr=inf"], ["train.optimizer.lr", "inf"]),
    (["train.optimizer.nesterov=true"], ["nesterov", "momentum"]),
    (["seed=-1", "round.fraction=1.5"], ["seed", "round.fraction", "1.5"]),
    (["train.epochs=1", "train.steps=5"], ["epochs", "steps"]),
    (["train.batch_size=[4, 8]"], ["batch_size", "2", "3 clients"]),
    (["train.schedule=cosine"], ["train.schedule.rounds"]),
    (["data.clients=5"], ["clients", "3 files"]),
    (["data.train=0.npz", "data.clients=21"], ["21", "20"]),
    (["data.train=0.npz", "data.partition=dirichlet"], ["partition", "clients"]),
    (["data.shape=[2, 2]"], ["0.npz", "[2, 2]"]),
    (["round.min_clients=4"], ["min_clients", "4", "3"]),
    (["round.clients_per_task=3"], ["clients_per_task", "power of two"]),
    (["checkpoints.keep=2"], ["keep", "every"]),
    (["early_stopping.patience=2"], ["data.validation"]),
    (["rounds"], ["--set", "KEY=VALUE"]),
    (["data.train=absent.npz"], ["absent.npz"]),
    (["data.test=absent.npz"], ["absent.npz"]),
    (["model.weights=absent.safetensors"], ["absent.safetensors"]),
    (["model.weights=0.npz"], ["0.npz", "safetensors"]),
    (["model.factory=build"], ["model.factory", "build"]),
    (["model.factory=absent:build"], ["import", "absent"]),
    (["model.factory=support.zoo:mpl"], ["mpl", "mlp"]),
    (["model.factory=support.zoo:not_a_model"], ["not_a_model", "int", "Module"]),
    (["model.factory=support.zoo:broken_factory"], ["the factory is broken", "zoo.py"]),
    (["model.factory=support.curios:all_frozen"], ["all_frozen", "nothing to train"]),
    (["model.factory=support.curios:born_with_nan"], ["bias", "NaN"]),
    (["model.args.widht=4"], ["widht"]),
    (["model.args.inputs=5"], ["does not fit", "0.npz", "(6,)"]),
    (["model.args.classes=2"], ["label 2", "2 outputs"]),
    (["model.args.classes=1"], ["one output", "bce"]),
    (["model.args.classes=1", "train.loss=bce"], ["bce", "0 to 1"]),
    (["train.loss=nll"], ["nll", "log-probabilities", "cross_entropy"]),
    (["train.loss=l2"], ["shape", "(3,)"]),
    (["train.loss=support.zoo:absent"], ["absent"]),
    (["train.loss=support.curios:loss_for_each_example"], ["loss", "mean"]),
    (
        [
            *("model.args.classes=1", "train.loss=l2", "data.validation=test.npz"),
            "checkpoints.best=validation_accuracy",
        ],
        ["checkpoints.best", "accuracy"],
    ),
]


@pytest.mark.parametrize(("overrides", "words"), SETTINGS, ids=[" ".join(s) for s, _ in SETTINGS])
async def test_a_wrong_setting(tmp_path, refusal, overrides, words):
    assert_names(await refusal(Job(tmp_path), *overrides), words)


JOB_FILES = {
    "not TOML": (b"rounds = 2\n[model\n", ["TOML", "line 2"]),
    "empty": (b"", ["rounds", "model", "data"]),
    "UTF-16": ("rounds = 2".encode("utf-16"), ["UTF-8"]),
    "above the limit": (b"#" * (2**20 + 1), ["1048576"]),
}


@pytest.mark.parametrize(("content", "words"), JOB_FILES.values(), ids=list(JOB_FILES))
async def test_a_wrong_job_file(tmp_path, refusal, content, words):
    job = Job(tmp_path)
    job.file.write_bytes(content)

    assert_names(await refusal(job), ["job.toml", *words])


async def test_a_job_file_saved_on_windows_gives_the_same_result(tmp_path):
    clean, windows = Job(tmp_path / "clean"), Job(tmp_path / "windows")
    windows.file.write_text(clean.file.read_text(), encoding="utf-8-sig", newline="\r\n")

    assert (await windows.run()).bits == (await clean.run()).bits


def with_one(array, value):
    """In the middle, where a look at the first or last rows would miss it."""
    changed = array.astype(np.result_type(array, value))
    changed[len(array) // 2] = value
    return changed


DATA = {
    "label too high": (lambda x, y: (x, with_one(y, 7)), ["label 7", "0 to 2"]),
    "negative label": (lambda x, y: (x, with_one(y, -1)), ["label -1"]),
    "fractional label": (lambda x, y: (x, with_one(y, 0.5)), ["0.5", "l2"]),
    "NaN label": (lambda x, y: (x, with_one(y, np.nan)), ["NaN"]),
    "NaN feature": (lambda x, y: (with_one(x, np.nan), y), ["NaN"]),
    "too few labels": (lambda x, y: (x, y[:-1]), ["40", "39"]),
    "too few features": (lambda x, y: (x[:, :5], y), ["does not fit", "(5,)"]),
}


@pytest.mark.parametrize("file", ["2.npz", "test.npz"])
@pytest.mark.parametrize(("spoil", "words"), DATA.values(), ids=list(DATA))
async def test_wrong_examples_in_any_file(tmp_path, refusal, file, spoil, words):
    job = Job(tmp_path, data={"test": "test.npz"})
    job.save(file, *spoil(*examples(40)))

    assert_names(await refusal(job), [file, *words])


async def test_no_examples_to_train_or_test_on(tmp_path, refusal):
    assert_names(await refusal(Job(tmp_path, [0, 0])), ["data.train", "0 examples"])
    assert_names(await refusal(Job(tmp_path, [8, 0]), "data.test=1.npz"), ["1.npz", "0 examples"])


LABELS = {
    "whole floats": np.float64,
    "bytes": np.uint8,
    "a column": lambda y: y[:, None],
    "one-hot": lambda y: np.eye(3)[y],
}


@pytest.mark.parametrize("saved_as", LABELS.values(), ids=list(LABELS))
async def test_labels_as_people_save_them_give_the_same_result(tmp_path, saved_as):
    clean, other = Job(tmp_path / "clean"), Job(tmp_path / "other")
    for number, (x, y) in enumerate(other.clients):
        other.save(f"{number}.npz", x, saved_as(y))

    (model, history), (clean_model, clean_history) = [(await j.run()).bits for j in (other, clean)]
    assert model == clean_model
    # Rows of probabilities go through another kernel, which rounds the reported loss its own way.
    assert [r["train_loss"] for r in history] == pytest.approx(
        [r["train_loss"] for r in clean_history]
    )


async def test_a_token_beyond_the_vocabulary(tmp_path, refusal):
    job = Job(tmp_path, [9], "tokens")
    job.save("0.npz", with_one(np.ones((9, 6), int), 20), np.zeros(9, int))

    assert_names(await refusal(job), ["0.npz", "does not fit", "out of range"])


async def test_a_sequence_model_with_its_classes_last(tmp_path, refusal):
    job = Job(tmp_path, [9], "classes_last")
    job.save("0.npz", np.full((9, 6), 3), np.full((9, 6), 4))

    assert_names(await refusal(job), ["(6, 20)", "transpose"])


async def test_first_weights_of_another_model(tmp_path, refusal):
    job = Job(tmp_path, model={"weights": "other.safetensors"})
    save_file(zoo.mlp(width=5).state_dict(), tmp_path / "other.safetensors")

    assert_names(await refusal(job), ["other.safetensors", "0.weight", "(5, 6)", "(8, 6)"])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("\ndef build(:", ["SyntaxError", "line 2"]),
        ("import not_installed", ["not_installed"]),
        ("\n1 / 0", ["ZeroDivisionError", "model.py", "line 2"]),
        ("import sys\nsys.exit(0)", ["exit", "model.py", "__main__"]),
        ("build = 3", ["model:build", "int"]),
    ],
)
async def test_a_model_file_that_cannot_be_imported(tmp_path, refusal, source, words):
    job = Job(tmp_path, model={"factory": "model:build"})
    (tmp_path / "model.py").write_text(source)

    assert_names(await refusal(job), words)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"workers": 0}, ["--workers 0", "--broker"]), ({"broker": "locl"}, ["broker", "amqp://"])],
)
async def test_a_wrong_option(tmp_path, refusal, options, words):
    assert_names(await refusal(Job(tmp_path), **options), words)


async def test_an_out_that_is_a_file(tmp_path, refusal):
    job = Job(tmp_path)
    job.out.write_text("mine")

    assert "--out" in await refusal(job)
