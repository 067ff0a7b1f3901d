"""Model directories, atomic outputs and locks."""

import json

import numpy as np
import pytest

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin import LwrnnlmError
from lwrnnlm_plugin.core.checkpoints import lock_checkpoint_directory
from lwrnnlm_plugin.core.files import atomic_write


@pytest.fixture
def model_dir(tmp_path, toy_corpus):
    lwrnnlm.train_ngram(toy_corpus, 2).save(tmp_path / "lm")
    return tmp_path / "lm"


@pytest.mark.parametrize("name", ["logp.npy", "vocabulary/words.txt", "model.json"])
@pytest.mark.parametrize("corruption", ["truncate", "flip", "remove"])
def test_corrupted_file_is_reported(model_dir, name, corruption):
    data = bytearray((model_dir / name).read_bytes())
    data[-2] ^= 1
    (model_dir / name).write_bytes(
        data[: len(data) // 2] if corruption == "truncate" else data
    )
    if corruption == "remove":
        (model_dir / name).unlink()
    with pytest.raises(LwrnnlmError, match=name):
        lwrnnlm.load_model(model_dir)


def test_newer_format_requires_an_upgrade(model_dir):
    index = json.loads((model_dir / "model.json").read_text())
    (model_dir / "model.json").write_text(json.dumps(index | {"format": 2}))
    with pytest.raises(LwrnnlmError, match=r"format 2.*Upgrade"):
        lwrnnlm.load_model(model_dir)


def test_saving_replaces_a_model_but_never_other_files(model_dir, toy_corpus):
    model = lwrnnlm.train_ngram(toy_corpus, 3)
    model.save(model_dir)
    assert lwrnnlm.load_model(model_dir).order == 3
    (model_dir / "notes.txt").write_text("mine")
    lwrnnlm.train_ngram(toy_corpus, 1).save(model_dir)
    assert lwrnnlm.load_model(model_dir).order == 1
    assert (model_dir / "notes.txt").read_text() == "mine"


def test_full_disk_keeps_the_previous_output(model_dir, toy_corpus, monkeypatch):
    def raise_disk_full(*_args, **_kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", raise_disk_full)
    with pytest.raises(LwrnnlmError, match="No space left"):
        lwrnnlm.train_ngram(toy_corpus, 3).save(model_dir)
    with (
        pytest.raises(LwrnnlmError),
        atomic_write(model_dir.parent / "out.txt") as stream,
    ):
        stream.write("half")
        raise_disk_full()
    assert [path.name for path in model_dir.parent.iterdir()] == ["lm"]
    assert lwrnnlm.load_model(model_dir).order == 2


def test_checkpoint_directory_is_locked_against_a_second_run(tmp_path):
    with (
        lock_checkpoint_directory(tmp_path / "lw"),
        pytest.raises(LwrnnlmError, match="another run"),
        lock_checkpoint_directory(tmp_path / "lw"),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_checksum_covers_settings_but_not_json_formatting(model_dir):
    index = json.loads((model_dir / "model.json").read_text())
    (model_dir / "model.json").write_text(json.dumps(index, sort_keys=True) + "\r\n")
    assert lwrnnlm.load_model(model_dir).order == 2
    index["parts"]["vocabulary"]["settings"]["unit"] = "char"
    (model_dir / "model.json").write_text(json.dumps(index))
    with pytest.raises(LwrnnlmError, match=r"model\.json.*altered"):
        lwrnnlm.load_model(model_dir)


def test_loading_never_unpickles(model_dir):
    class Marker:
        def __reduce__(self):
            return (model_dir / "unpickled").touch, ()

    np.save(model_dir / "logp.npy", np.array([Marker()]), allow_pickle=True)
    with pytest.raises(LwrnnlmError, match=r"logp\.npy"):
        lwrnnlm.load_model(model_dir)
    assert not (model_dir / "unpickled").exists()
