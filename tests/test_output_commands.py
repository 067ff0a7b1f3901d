"""No command replaces an input or a user's file, and each reruns over its output."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from fixtures import run, run_cli_expecting_error
from workspace import COMMANDS, NEED_K2, command, contents, write_inputs, write_lines

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.cli.main import main

_NETWORK = "--text train.txt --valid valid.txt --hidden-size 8 --epochs 1"
_CHARACTERS = "--unit char --word-boundary |"
ALL_COMMANDS = COMMANDS | {
    "feedforward": f"train feedforward {_NETWORK} --out",
    "factorised": f"train factorised {_NETWORK} --out",
    "char-rnn": f"train rnn {_NETWORK} {_CHARACTERS} --out",
    "char-2gram": f"train ngram --text train.txt --order 2 {_CHARACTERS} --out",
    "lodr.fst.txt": "export lodr char-2gram --tokens tokens.txt --out",
    "lm.onnx": "export onnx char-rnn --tokens tokens.txt --out",
    "greedy": "decode --lang-dir lang --speech data/test --greedy --out-dir",
    "fused": "fuse --tokens tokens.txt --speech data/test --lm lm=3gram.arpa "
    "--lm-scale 0.3 --length-bonus 0 --out-dir",
    "las": "train-las --train data/dev --valid data/test --tokens tokens.txt "
    "--hidden-size 8 --epochs 1 --out",
    "scored": "wer --ref data/test/text --hyp rescored/test/hyp.txt --out-dir",
}
_REQUIRED_MODULES = dict.fromkeys(NEED_K2, "k2") | {"lm.onnx": "onnx", "las": "torch"}
USER_TEXT = "the user's own file\n"


def get_arguments(output, path=None):
    return [*shlex.split(ALL_COMMANDS[output]), str(path or output)]


def create_output(output):
    """Runs the command of ``output``, after those that create its inputs."""
    if output in _REQUIRED_MODULES:
        pytest.importorskip(_REQUIRED_MODULES[output])
    if not Path(output).exists():
        for argument in get_arguments(output)[1:-1]:
            name = argument.rpartition("=")[2].partition("/")[0]
            is_subcommand = ALL_COMMANDS[output].startswith(f"train {name} ")
            if name in ALL_COMMANDS and not is_subcommand:
                create_output(name)
        run(*get_arguments(output))


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outputs")
    write_inputs(directory)
    return directory


@pytest.fixture
def copy_workspace(shared_directory, tmp_path, monkeypatch):
    """Returns a function that enters a copy, as by ``cp -r``, with these outputs."""

    def copy(*outputs):
        monkeypatch.chdir(shared_directory)
        for output in outputs:
            create_output(output)
        shutil.copytree(shared_directory, tmp_path / "copy", copy_function=shutil.copy)
        monkeypatch.chdir(tmp_path / "copy")

    return copy


def assert_refused(arguments, *fragments):
    """Checks the message, and that no file was created, changed or deleted."""

    def get_snapshot():
        return {
            name: content
            for name, content in contents(".").items()
            if "cache/" not in name
        }

    before = get_snapshot()
    message = run_cli_expecting_error(*arguments)
    for fragment in fragments:
        assert fragment in message
    assert get_snapshot() == before


def list_leaf_commands(group, prefix=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        subcommand = group.get_command(context, name)
        if isinstance(subcommand, click.Group):
            yield from list_leaf_commands(subcommand, (*prefix, name))
        else:
            yield [*prefix, name], subcommand


def test_command_table_covers_every_command_that_writes():
    writers = [
        " ".join(names)
        for names, leaf in list_leaf_commands(main)
        if {"out", "out_dir"} & {parameter.name for parameter in leaf.params}
    ]
    assert len(writers) >= 22
    for writer in writers:
        assert any(line.startswith(f"{writer} ") for line in ALL_COMMANDS.values()), (
            writer
        )


@pytest.mark.parametrize("output", ALL_COMMANDS)
def test_command_replaces_its_own_files_and_no_others(output, copy_workspace):
    copy_workspace(output)
    arguments, files = get_arguments(output), [Path(output)]
    if Path(output).is_dir():
        files = [
            Path(output, name)
            for name in sorted(contents(output))
            if not any(part.startswith((".", "cache")) for part in Path(name).parts)
        ]
        write_lines(files[-1].parent / "notes.txt", ["kept"])
    inodes = [file.stat().st_ino for file in files]
    # Links keep the inode numbers in use, so a replaced file has a new one.
    for index, file in enumerate(files):
        os.link(file, f"link-{index}")
    run(*arguments)
    assert set(inodes).isdisjoint(file.stat().st_ino for file in files)
    if Path(output).is_dir():
        assert (files[-1].parent / "notes.txt").read_text() == "kept\n"
    text_files = [file for file in files if file.suffix != ".npy"]
    for file in {text_files[0], text_files[-1]}:
        original = file.read_bytes()
        file.write_text(USER_TEXT)
        assert_refused(arguments, file.name, "Give" if file.stem == "model" else "Move")
        file.write_bytes(original)


@pytest.mark.parametrize(
    ("arguments", "replaced"),
    [
        ("train ngram --text train.txt --order 2 --out train.txt", "train.txt"),
        ("train ngram --text sampled.txt.gz --order 2 --out", "sampled.txt.gz"),
        ("train ngram --text sampled.txt.gz --order 2 --out", "symbolic.txt.gz"),
        ("train ngram --text symbolic.txt.gz --order 2 --out", "sampled.txt.gz"),
        ("train ngram --text hard.txt.gz --order 2 --out", "sampled.txt.gz"),
        ("train ngram --text sampled.txt.gz --order 2 --out", "lw/../sampled.txt.gz"),
        (
            "train ngram --text train.txt --vocab 1gram/vocabulary/words.txt "
            "--order 2 --out",
            "1gram",
        ),
        (f"train rnn {_NETWORK} --init rnn --out", "rnn"),
        (f"train lwrnn --lw lw {_NETWORK} --out", "lw"),
        ("sample 3gram.arpa --words 10 --out", "3gram.arpa"),
        ("sample lw --words 10 --out", "lw/vocabulary/words.txt"),
        ("approximate lw --order 2 --words 10 --out", "lw/"),
        ("mix 3gram.arpa rnn --valid valid.txt --out", "rnn"),
        ("prune 3gram.arpa --max-ngrams 40 --out", "3gram.arpa"),
        ("prune 3gram.arpa --like 1gram --out", "1gram"),
        ("lang 1gram --tokens tokens.txt --out", "1gram"),
        ("compile 1gram --lang-dir lang --out", "lang/L.pt"),
        ("compile 1gram --lang-dir lang --out", "lang/words.txt"),
        ("export lodr 3gram.arpa --tokens tokens.txt --out", "3gram.arpa"),
        ("export onnx rnn --tokens lang/tokens.txt --out", "lang/tokens.txt"),
        ("nbest --lattices rescored/test --out", "rescored/test/hyp.txt"),
        ("report --results . --system rescored --set test --out-dir", "rescored"),
        (
            "rescore --nbest test=dev.jsonl --lm 3gram.arpa --tune-on test.jsonl "
            "--ref test=rescored/dev/hyp.txt --nbest dev=test.jsonl --out-dir",
            "rescored",
        ),
    ],
)
def test_output_never_replaces_an_input(arguments, replaced, copy_workspace):
    copy_workspace("sampled.txt.gz", "3gram.arpa", "rnn", "lang", "rescored")
    os.symlink("sampled.txt.gz", "symbolic.txt.gz")
    os.link("sampled.txt.gz", "hard.txt.gz")
    if "--ref" in arguments:
        run(*command("rescored"), "--nbest", "dev.jsonl")
    arguments = shlex.split(arguments.removesuffix(f" {replaced}"))
    assert_refused([*arguments, replaced], "this is an input", replaced.rstrip("/"))


def test_output_inside_an_input_directory_is_allowed_and_survives(copy_workspace):
    copy_workspace("lang")
    for _ in range(2):
        run("compile", "1gram", "--lang-dir", "lang", "--out", "lang/HLG.pt")
        run("sample", "1gram", "--words", 20, "--out", "1gram/sampled.txt")
    expected = Path("1gram/sampled.txt").read_text()
    run("train", "ngram", "--text", "1gram/sampled.txt", "--order", 2, "--out", "1gram")
    assert lwrnnlm.load_model("1gram").order == 2
    assert Path("1gram/sampled.txt").read_text() == expected


def test_output_may_have_the_name_of_a_setting(copy_workspace):
    copy_workspace("lang")
    for order in (1, 2):
        options = "--text", "train.txt", "--smoothing", "mkn", "--order", order
        run("train", "ngram", *options, "--out", "mkn")
    assert lwrnnlm.load_model("mkn").order == 2


def test_lang_keeps_the_files_beside_its_token_table(copy_workspace):
    copy_workspace("1gram")
    Path("bpe").mkdir()
    shutil.copy("tokens.txt", "bpe")
    Path("bpe/bpe.model").write_text(USER_TEXT)
    expected = contents("bpe")
    run("lang", "1gram", "--tokens", "bpe/tokens.txt", "--out", "bpe")
    assert contents("bpe").items() >= expected.items()
    run("compile", "1gram", "--lang-dir", "bpe", "--out", "bpe/HLG.pt")


def write_lists_without_references():
    records = map(json.loads, Path("test.jsonl").read_text().splitlines())
    lists = [
        json.dumps({"id": record["id"], "hyps": record["hyps"]}) for record in records
    ]
    write_lines("unlabeled/test.jsonl", lists)
    options = "--weights rescored/weights.json --lm 3gram.arpa"
    return shlex.split(f"rescore --nbest unlabeled/test.jsonl {options} --out-dir")


def test_rescore_keeps_a_users_references_and_deletes_its_own(copy_workspace):
    copy_workspace("rescored")
    arguments = write_lists_without_references()
    shutil.copy("rescored/test/ref.txt", "data/test")
    expected = Path("data/test/ref.txt").read_text()
    # Writing the same references there does not make the file ours.
    run(*command("rescored", "data"))
    run(*arguments, "data")
    assert Path("data/test/ref.txt").read_text() == expected
    weights = Path("rescored/weights.json").read_text()
    run(*arguments, "rescored")
    assert not Path("rescored/test/ref.txt").exists()
    assert Path("rescored/weights.json").read_text() == weights


def test_training_keeps_a_users_files_in_the_partial_directory(copy_workspace):
    copy_workspace()
    write_lines("new.partial/notes.txt", ["kept"])
    write_lines("new.partial/run-1/weights.npy", ["kept"])
    expected = contents("new.partial")
    run(*command("rnn", "new"))
    assert contents("new.partial") == expected
    write_lines("other.partial", ["kept"])
    assert_refused(command("rnn", "other"), "other.partial: this is a file")


def test_outputs_are_checked_before_inputs_are_read(copy_workspace):
    copy_workspace()
    Path("corrupted").write_bytes(b"\0\xff")
    for name in ("out.txt", "out/results.json", "out/test/hyp.txt"):
        write_lines(name, ["kept"])
    for arguments in (
        "train rnn --text corrupted --valid corrupted --out out.txt",
        "export onnx corrupted --tokens corrupted --out out.txt",
        "rescore --nbest test=corrupted --weights corrupted --out-dir out",
        "rescore-lattices --lattices test=corrupted --weights corrupted --out-dir out",
        "decode --lang-dir . --speech test=corrupted --graph corrupted --out-dir out",
        "fuse --tokens corrupted --speech test=corrupted --out-dir out",
    ):
        assert_refused(arguments.split(), "no record of writing this file")


def test_standard_output_is_appended_to_unless_it_is_an_input(copy_workspace):
    copy_workspace("3gram.arpa")
    program = [sys.executable, "-m", "lwrnnlm_plugin", *command("1gram", "/dev/stdout")]
    write_lines("log", ["earlier"])
    expected = Path("train.txt").read_text()
    for name, status in (("log", 0), ("train.txt", 1)):
        with open(name, "a") as stream:
            assert subprocess.run(program, stdout=stream).returncode == status
    assert Path("log").read_text().startswith("earlier\n\\data\\\n")
    assert Path("train.txt").read_text() == expected


def test_python_calls_never_replace_their_inputs(copy_workspace):
    copy_workspace("sampled.txt.gz", "3gram.arpa", "lang", "rescored")
    text, arpa = "sampled.txt.gz", "3gram.arpa"
    calls = [
        lambda: lwrnnlm.train_ngram(text, 2).save(text),
        lambda: lwrnnlm.train_ngram(lwrnnlm.read_corpus(text), 2).save(text),
        lambda: lwrnnlm.prune(arpa, 40).save(arpa),
        lambda: lwrnnlm.mix([arpa, "1gram"], "valid.txt").save("1gram"),
        lambda: lwrnnlm.approximate(lwrnnlm.load_model("lw"), 2, 100).save("lw"),
        lambda: lwrnnlm.write_text(lwrnnlm.sample(arpa, 10), arpa),
        lambda: lwrnnlm.compile_graph("1gram", "lang", "lang/L.pt"),
    ]
    expected = contents(".")
    for call in calls:
        with pytest.raises(lwrnnlm.LwrnnlmError, match="this is an input"):
            call()
    assert contents(".") == expected
