"""What the output guard overwrites, deletes, keeps and refuses."""

import multiprocessing
import os
import shutil
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from workspace import contents, write_lines

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin import LwrnnlmError
from lwrnnlm_plugin.core import manifest
from lwrnnlm_plugin.core.checkpoints import Checkpoint, lock_checkpoint_directory
from lwrnnlm_plugin.core.files import atomic_path, atomic_write, lock_output_directory
from lwrnnlm_plugin.core.inputs import protect_inputs
from lwrnnlm_plugin.core.manifest import MANIFEST_NAME
from lwrnnlm_plugin.core.outputs import remove_output
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.storage import Record

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def _enter_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(path, text):
    with atomic_write(path) as stream:
        stream.write(text)


def write_directory(path, files):
    with atomic_path(path) as directory:
        directory.mkdir()
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)


def read_files(directory="."):
    items = contents(directory).items()
    return {
        name: content.decode()
        for name, content in items
        if Path(name).name != MANIFEST_NAME
    }


@pytest.mark.parametrize("seed", range(10))
def test_random_operations_agree_with_a_model_of_ownership(seed):
    rng, expected, owners = np.random.default_rng(seed), {}, {}
    names, root = ["a", "b", "sub/c", "sub/d"], Path("0")
    for step in range(1, 60):
        name, text = str(rng.choice(names)), f"{step:03}"
        operation = rng.choice(["write", "edit", "remove", "copy", "fail"])
        is_foreign = owners.get(name) == "user"
        if operation == "write" and is_foreign:
            with pytest.raises(LwrnnlmError, match=f"{name}: lwrnnlm has no record"):
                write_file(root / name, text)
        elif operation == "write":
            write_file(root / name, text)
            expected[name], owners[name] = text, "package"
        elif operation == "edit":
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
            expected[name], owners[name] = text, "user"
        elif operation == "remove":
            assert remove_output(root / name) != is_foreign
            if is_foreign:
                (root / name).unlink()
            expected.pop(name, None), owners.pop(name, None)
        elif operation == "copy" and root.exists():
            root = shutil.copytree(root, Path(text), copy_function=shutil.copy)
        else:
            with pytest.raises(LwrnnlmError), lock_output_directory(root):
                remove_output(root / name)
                for other in names * 2:
                    write_file(root / other, text)
                raise LwrnnlmError("failed")
        assert read_files(root) == expected


def test_python_saves_refuse_a_users_files(toy_corpus):
    write_lines("corpus.txt", ["a b", "b a"])
    write_lines("data/words.txt", ["a"])
    expected, model = contents("."), lwrnnlm.train_ngram("corpus.txt", 2)
    for path in ("corpus.txt", "data", "data/words.txt"):
        with pytest.raises(LwrnnlmError, match=path):
            model.save(path)
    with pytest.raises(LwrnnlmError, match=r"corpus\.txt"):
        lwrnnlm.write_text(toy_corpus, "corpus.txt")
    assert contents(".") == expected


def test_replacing_a_model_deletes_only_the_model(toy_corpus, toy_lw):
    model = lwrnnlm.train_ngram(toy_corpus, 2)
    model.save("expected")
    assert MANIFEST_NAME not in [*os.listdir(), *os.listdir("expected")]
    toy_lw.save("lm")
    model.save("lm/nested")
    kept = {f"nested/{name}": content for name, content in contents("expected").items()}
    for name in ("notes", "vectors.npy", "instance-0/ngram/notes", "vocabulary/notes"):
        write_lines(f"lm/{name}", ["kept"])
        kept[name] = b"kept\n"
    Path("lm/empty").mkdir()
    model.save("lm")
    assert contents("lm") == contents("expected") | kept
    assert Path("lm/empty").is_dir() and not Path("lm/instance-1").exists()


def test_new_model_file_does_not_replace_a_users_file(toy_corpus, toy_lw):
    toy_lw.save("lm")
    write_lines("lm/logp.npy", ["kept"])
    expected = contents(".")
    with pytest.raises(LwrnnlmError, match=r"lm/logp\.npy"):
        lwrnnlm.train_ngram(toy_corpus, 2).save("lm")
    assert contents(".") == expected


def test_corrupted_model_of_the_previous_release_is_replaced(toy_corpus):
    shutil.copytree(Path(__file__).parent / "format1/mixture", "lm")
    Path("lm/member-0/logp.npy").write_bytes(b"truncated")
    model = lwrnnlm.train_ngram(toy_corpus, 2)
    model.save("lm")
    model.save("expected")
    assert contents("lm") == contents("expected")


def test_saving_into_the_working_directory_keeps_it_valid(toy_corpus, monkeypatch):
    Path("lm").mkdir()
    monkeypatch.chdir("lm")
    for order in (1, 2):
        lwrnnlm.train_ngram(toy_corpus, order).save(".")
        assert lwrnnlm.load_model(".").order == order


def test_directory_output_replaces_only_its_previous_members():
    write_directory("out", dict.fromkeys(["a", "stale/b", "edited", "input"], "1"))
    write_file("out/standalone", "1")
    Path("out/edited").write_text("2")
    Path("out/same").write_text("2")
    with protect_inputs(["out/input"]):
        write_directory("out", {"a": "2", "same": "2", "new/c": "2"})
    expected = {"standalone": "1", "input": "1"}
    expected |= dict.fromkeys(["a", "edited", "same", "new/c"], "2")
    assert read_files("out") == expected and not Path("out/stale").exists()
    with pytest.raises(LwrnnlmError, match=r"out/edited: .* applies to out/same\."):
        write_directory("out", dict.fromkeys(["a", "edited", "same"], "3"))
    with pytest.raises(LwrnnlmError, match="only replaced as a whole"):
        write_file("out/a", "3")
    assert read_files("out") == expected
    assert not remove_output("out")
    assert read_files("out") == {"edited": "2", "same": "2"}


def test_nothing_is_deleted_through_a_symbolic_link():
    write_directory("out", {"sub/a": "1", "b": "1"})
    shutil.move("out/sub", "moved")
    os.symlink("../moved", "out/sub")
    write_file("own", "1")
    os.symlink("own", "link")
    assert not remove_output("link")
    with pytest.raises(LwrnnlmError, match="out/sub"):
        write_directory("out", {"sub/a": "2"})
    write_directory("out", {"b": "2"})
    assert read_files("moved") == {"a": "1"} and Path("own").exists()
    write_file("link", "2")
    assert Path("link").is_symlink() and Path("own").read_text() == "2"


def test_hidden_user_files_are_kept(toy_corpus):
    names = [
        f".{role}-{name}" for role in ("tmp", "old", "lock") for name in ("a", "lm")
    ]
    for name in [*names, ".lock", ".run-lm.partial"]:
        write_lines(name, ["kept"])
    expected = read_files()
    with lock_output_directory("."), lock_checkpoint_directory("lm"):
        write_file("a", "1")
        lwrnnlm.train_ngram(toy_corpus, 2).save("lm")
    assert remove_output("a") and remove_output("lm")
    assert read_files() == expected and not Path(MANIFEST_NAME).exists()


def test_corrupted_checkpoint_is_replaced_and_user_files_are_kept():
    checkpoint = Checkpoint.of("partial", "inputs")
    checkpoint.save(Record("state", arrays={"values": np.arange(3)}))
    (checkpoint.directory / "model.json").write_text("{")
    assert checkpoint.load() is None and not checkpoint.directory.exists()
    write_lines(checkpoint.directory / "notes", ["kept"])
    assert checkpoint.load() is None
    checkpoint.save(Record("state", arrays={"values": np.arange(4)}))
    assert len(checkpoint.load().arrays["values"]) == 4
    assert (checkpoint.directory / "notes").exists()


def test_empty_file_is_replaced_unless_it_is_an_input():
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        pass
    assert not remove_output(file.name)
    with protect_inputs([file.name]), pytest.raises(LwrnnlmError, match="an input"):
        write_file(file.name, "1")
    write_file(file.name, "1")
    assert Path(file.name).read_text() == "1"


def test_fifo_and_a_device_are_written_directly():
    os.mkfifo("fifo")
    writer = threading.Thread(target=write_file, args=("fifo", "1"), daemon=True)
    writer.start()
    assert Path("fifo").read_text() == "1"
    writer.join()
    write_file(os.devnull, "1")
    assert not remove_output("fifo") and os.listdir() == ["fifo"]


def _write_files(writer_index):
    for index in range(30):
        write_file(f"{writer_index}-{index}", "1")
        write_file("shared", str(writer_index))


def test_parallel_writers_all_update_the_manifest():
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(_write_files, range(3))
    assert len(read_files()) == 91
    assert all(map(remove_output, read_files())) and not os.listdir()


def test_adding_a_file_to_a_large_directory_parses_no_manifest(monkeypatch):
    for index in range(80):
        write_file(str(index), "1")
    with open(MANIFEST_NAME, "a") as stream:
        stream.write('{"name": "truncated by a kill')
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "_parse_manifest", None)
        write_file("new", "1")
    assert remove_output("new") and remove_output("0")


def test_large_file_is_read_again_only_if_its_mtime_changed(monkeypatch):
    monkeypatch.setattr(manifest, "_LARGE_FILE_BYTES", 4)
    write_file("large", "1234")
    shutil.copytree(".", "copy", copy_function=shutil.copy)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "compute_crc32", None)
        assert remove_output("large")
    os.utime("copy/large", ns=(1, 1))
    write_file("copy/large", "5678")
    Path("copy/large").write_text("5679")
    os.utime("copy/large", ns=(2, 2))
    assert not remove_output("copy/large")


def test_each_user_has_a_manifest_in_a_sticky_directory():
    Path("shared").mkdir()
    Path("shared").chmod(0o1777)
    for text in "12":
        write_file("shared/a", text)
    assert sorted(os.listdir("shared")) == [f"{MANIFEST_NAME}-{os.getuid()}", "a"]
    Path("shared").chmod(0o755)
    write_file("shared/a", "3")
    assert Path("shared/a").read_text() == "3"


def test_result_inherits_the_inputs_of_the_call_that_made_it(toy_corpus):
    train = track_inputs("text")(lwrnnlm.train_ngram)
    prune = track_inputs("model")(lwrnnlm.prune)
    save = track_inputs("model")(lambda model, path: model.save(path))
    lwrnnlm.write_text(toy_corpus, "corpus.txt")
    expected = contents(".")
    with pytest.raises(LwrnnlmError, match=r"corpus\.txt: this is an input"):
        save(prune(train(text=["corpus.txt"], order=2), 30), "corpus.txt")
    assert contents(".") == expected
    save(train(["a b", "corpus.txt"], 2), "corpus.txt")
    assert lwrnnlm.load_model("corpus.txt").order == 2


def test_results_without_a_manifest_are_recognized_by_their_summary():
    shutil.copytree(Path(__file__).parent / "format1/lattices", "out")
    Path("out/first-pass.json").touch()
    summary_mtime = Path("out/first-pass.json").stat().st_mtime_ns
    os.utime("out/test/ref.txt", ns=(summary_mtime + 1,) * 2)
    for name in ("test/ref.txt", "weights.json"):
        with pytest.raises(LwrnnlmError, match="no record"):
            write_file(f"out/{name}", "1")
    with lock_output_directory("out"):
        write_file("out/first-pass.json", "1")
        write_file("out/test/hyp.txt", "1")
        assert remove_output("out/test/lattices.npz")
        assert not remove_output("out/test/ref.txt")


def test_rollback_restores_a_deleted_file_in_an_emptied_directory():
    write_file("out/test/ref.txt", "1")
    with pytest.raises(LwrnnlmError), lock_output_directory("out"):
        assert remove_output("out/test/ref.txt")
        write_file("out/test/hyp.txt", "2")
        raise LwrnnlmError("failed")
    assert read_files("out") == {"test/ref.txt": "1"}
    assert remove_output("out/test/ref.txt")
