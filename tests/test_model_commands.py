"""The commands that train, derive and measure models."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from fixtures import PlainArpa, run, run_cli_expecting_error, toy_sentences

import lwrnnlm_plugin as lwrnnlm


@pytest.fixture(autouse=True)
def _write_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name, count in ("train", 200), ("valid", 30):
        (tmp_path / name).write_text("\n".join(toy_sentences(rng, count, 10)))


def run_line(line):
    return run(*line.split())


def run_ppl(model, options=""):
    return json.loads(run_line(f"ppl {model} --text valid --json {options}"))


def test_pipeline_from_text_to_a_pruned_mixture():
    network = "--text train --valid valid --hidden-size 16 --epochs 3"
    run_line("train ngram --text train --order 3 --smoothing hpy --out hpy")
    run_line("train lw --text train --instances 2 --sweeps 3 --out lw")
    run_line(f"train rnn {network} --architecture elman --instances 2 --out rnn")
    run_line(f"train lwrnn --lw lw {network} --out lrn")
    for name in "rnn", "lw", "lrn":
        run_line(f"approximate {name} --order 3 --words 5000 --out {name}.arpa")
    run_line("mix hpy rnn.arpa lw.arpa lrn.arpa --valid valid --out all.arpa.gz")
    run_line("prune all.arpa.gz --max-ngrams 200 --out small.arpa")
    run_line("mix small.arpa rnn lw lrn --valid valid --out everything")
    assert len(PlainArpa("small.arpa").entries) == 200
    member_ppls = [run_ppl(name)["ppl"] for name in ("small.arpa", "rnn", "lw", "lrn")]
    assert run_ppl("everything")["ppl"] <= min(member_ppls) + 1e-3
    viterbi = run_ppl("lw", "--scoring viterbi --average sentence")
    assert viterbi["ppl"] > member_ppls[2]
    assert not viterbi["is_probability"]
    assert "--paths does not apply to --scoring marginal" in run_cli_expecting_error(
        "ppl", "lw", "--text", "valid", "--paths", 3
    )
    assert "approximate" in run_cli_expecting_error(
        "prune", "lw", "--max-ngrams", 50, "--out", "x.arpa"
    )
    assert "directory as --out" in run_cli_expecting_error(
        "mix", "hpy", "lw", "--weights", "1,1", "--out", "x.arpa"
    )
    assert run_line("inspect lw").count("ngrams") == 2
    output = run("inspect", "lrn", "--sentence", "w0 w2", "--word", "w0", "--top", 2)
    assert [len(line.split()) for line in output.splitlines()] == [3, 3, 4, 4, 2, 2]


@pytest.mark.parametrize("kind", ["feedforward", "factorised"])
def test_window_networks_work_in_every_model_command(kind):
    network = "--text train --valid valid --hidden-size 16 --dropout 0"
    run_line("train ngram --text train --order 1 --out unigram")
    run_line(f"train {kind} {network} --epochs 3 --out net")
    run_line("train lw --text train --instances 2 --sweeps 2 --out lw")
    run_line(
        f"train lwrnn --lw lw {network} --architecture {kind} --epochs 2 --out lrn"
    )
    for name in "net", "lrn":
        run_line(f"approximate {name} --order 3 --words 50000 --out {name}.arpa")
        assert run_ppl(name)["ppl"] < 0.8 * run_ppl("unigram")["ppl"]
        assert run_ppl(f"{name}.arpa")["ppl"] == pytest.approx(
            run_ppl(name)["ppl"], rel=0.1
        )
    run_line("mix net lrn unigram --valid valid --out mixed")
    assert run_ppl("mixed")["ppl"] <= run_ppl("net")["ppl"] + 1e-2
    transitions = lwrnnlm.load_model("lrn").instances[0].network
    assert transitions.context_length == (4 if kind == "feedforward" else 1)


def test_init_keeps_the_shape_and_vocabulary_of_its_model():
    common = "--text train --valid valid"
    run_line(
        f"train rnn {common} --hidden-size 16 --vocab-size 8 --epochs 1 --out first"
    )
    run_line(f"train rnn {common} --init first --tuning-epochs 3 --out second")
    first, second = map(lwrnnlm.load_model, ("first", "second"))
    assert (second.vocab, second.settings.hidden_size) == (first.vocab, 16)
    assert second.history[0] < first.history[0]
    run_line("train ngram --text train --order 2 --out ngram")
    assert "--init" in run_cli_expecting_error(
        *f"train rnn {common} --init ngram --out x".split()
    )


def test_ppl_omits_unknown_words_and_score_keeps_every_line(tmp_path):
    run_line("train ngram --text train --order 2 --out m.arpa")
    (tmp_path / "valid").write_text("w0 zebra w2\n\nw2 <unk>\n")
    oracle = PlainArpa("m.arpa")
    expected = [oracle.score(line) for line in ("w0 <unk> w2", "", "w2 <unk>")]
    scores = [float(field) for field in run_line("score m.arpa --text valid").split()]
    assert scores == pytest.approx(expected, abs=1e-4)
    total = expected[0] + expected[2] - oracle.log10(["w0"], "<unk>") * math.log(10)
    result = run_ppl("m.arpa")
    assert (result["tokens"], result["oovs"]) == (6, 1)
    assert result["ppl"] == pytest.approx(math.exp(-total / 6), rel=1e-5)


def test_sampling_is_fixed_by_the_seed_for_any_number_of_workers(tmp_path, monkeypatch):
    monkeypatch.setattr("lwrnnlm_plugin.lm.sampling._SHARD_WORDS", (300, 300))
    run_line("train ngram --text train --order 2 --out lm")
    for name, options in ("a", "--workers 1"), ("b", "--workers 2"), ("c", "--seed 1"):
        run_line(f"sample lm --words 1000 --out {name} {options}")
    a, b, c = ((tmp_path / name).read_text() for name in "abc")
    assert a == b != c
    assert 1000 <= len(a.split()) < 1050


def test_ngram_commands_import_neither_torch_nor_k2_nor_a_compiler():
    script = (
        "import sys; from lwrnnlm_plugin.cli.main import main\n"
        "for line in sys.argv[1:]: main(line.split(), standalone_mode=False)\n"
        "print(*sorted({'numba', 'torch', 'k2', 'lhotse'} & set(sys.modules)), sep=',')"
    )

    def list_heavy_imports(*lines):
        command = [sys.executable, "-c", script, *lines]
        return subprocess.check_output(command, text=True).splitlines()[-1]

    assert list_heavy_imports("--help") == ""
    lines = (
        "train ngram --text train --order 3 --smoothing hpy --out h.arpa",
        "train ngram --text train --order 2 --out m.arpa",
        "mix m.arpa h.arpa --valid valid --out n",
        "prune n --max-ngrams 30 --out p.arpa",
        "sample p.arpa --words 10 --out sampled",
        "ppl p.arpa --text valid",
    )
    for line in lines:
        run(*line.split())
    assert list_heavy_imports(*lines) == ""


def test_every_public_name_exists():
    assert all(callable(getattr(lwrnnlm, name)) for name in lwrnnlm.__all__)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train ngram --text train --order 10 --out m.arpa", "1<=x<=9"),
        ("train ngram --text absent --order 2 --out m.arpa", "absent"),
        ("train ngram --text train --order 2 --out .", "would remove"),
        ("train ngram --text train --order 2 --out train/m.arpa", "cannot write"),
        ("train ngram --text train --order 2 --unit piece --out m.arpa", "--bpe-model"),
        ("train lw --text train --alpha 0 --out lw", "--alpha"),
        (
            "train ngram --text train --order 2 --smoothing hpy --samples 0 --out m",
            "--samples is 0",
        ),
        ("ppl train --text valid", "ARPA"),
        ("ppl . --text valid", "model.json"),
    ],
)
def test_invalid_arguments_give_an_error_and_write_nothing(tmp_path, line, message):
    assert message in run_cli_expecting_error(*line.split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["train", "valid"]
