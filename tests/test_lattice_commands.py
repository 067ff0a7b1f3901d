"""`lwrnnlm rescore-lattices`, from stored lattices to result files."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import kaldialign
import numpy as np
import pytest
from click.testing import CliRunner
from lattice_helpers import (
    CHARS,
    WORDS,
    brute_force,
    latent,
    lattice_of,
    new_score,
    ngram,
    sentences,
    store,
)

from lwrnnlm_plugin import (
    LwrnnlmError,
    NetworkSettings,
    rescore_lattices,
    train_rnn,
    tune_lattices,
)
from lwrnnlm_plugin.cli.main import main
from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.fst.fsa import Fsa, pack_arcs
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice
from lwrnnlm_plugin.lm.loading import load_model
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.scoring.weights import Term, Weights
from lwrnnlm_plugin.text.transcripts import read_table


def write_noisy_set(directory, count, seed):
    """Each word of a reference has one alternative, which often scores higher."""
    rng = np.random.default_rng(seed)
    refs = {f"s{seed}-{i}": text for i, text in enumerate(sentences(count, seed))}
    lattices = {}
    for key, text in refs.items():
        arcs = []
        for slot, word in enumerate(text.split()):
            arcs.append(
                (slot, slot + 1, [WORDS.index(word)], rng.normal(-1, 0.01), 0.0)
            )
            arcs.append((slot, slot + 1, [rng.integers(1, 6)], rng.normal(-1.6), 0.0))
        lattices[key] = lattice_of([*arcs, (slot + 1, slot + 2, [], 0.0, 0.0)])
    refs[f"s{seed}-lost"], lattices[f"s{seed}-lost"] = "A B", lattice_of([])
    store(directory, lattices, WORDS, refs)
    return lattices, refs


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == code, result.output
    assert not result.exception or isinstance(result.exception, SystemExit)
    return result


@pytest.fixture
def test_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ngram().save("exp/rnn")
    ngram(4).save("exp/4gram.arpa")
    write_noisy_set(Path("exp/first-pass/dev"), 80, 5)
    return write_noisy_set(Path("exp/first-pass/test"), 20, 6)


RESCORE = ["rescore-lattices", "--lattices", "exp/first-pass/test", "--out-dir", "out"]
TUNE = ["--tune-on", "exp/first-pass/dev"]


def test_tuned_rescoring_equals_brute_force(test_set):
    lattices, refs = test_set
    result = run(*RESCORE, *TUNE, "--lm", "exp/rnn", "--json", "--workers", "2")
    summary, weights = json.loads(result.stdout), Weights.load("out/weights.json")
    assert summary == json.loads(Path("out/results.json").read_text())
    assert summary["oracle_wer"] <= summary["wer"] < summary["first_pass_wer"]
    assert (summary["empty"], summary["pruned"], summary["in_tuning_set"]) == (1, 0, 0)
    hyps, models, oracle_errors = (
        read_table("out/test/hyp.txt"),
        [load_model("exp/rnn")],
        0,
    )
    assert list(hyps) == list(refs)
    for key, lattice in lattices.items():
        path_scores = brute_force(lattice, WORDS) or {"": (0.0, 0.0)}
        best = max(
            path_scores,
            key=lambda text, scores=path_scores: new_score(
                text, *scores[text], models, weights
            ),
        )
        assert hyps[key] == best
        reference = refs[key].split()
        oracle_errors += min(
            kaldialign.edit_distance(reference, text.split())["total"]
            for text in path_scores
        )
    words = sum(len(text.split()) for text in refs.values())
    assert summary["oracle_wer"] == pytest.approx(100 * oracle_errors / words)
    ctm_rows = [
        line.split() for line in Path("out/test/hyp.ctm").read_text().splitlines()
    ]
    for key, text in hyps.items():
        assert [row[4] for row in ctm_rows if row[0] == key] == text.split()


@pytest.mark.parametrize("scoring", ["marginal", "viterbi"])
def test_latent_words_rescore_as_they_do_on_full_lists(test_set, scoring):
    latent().save("lw")
    options = ["--lm", "lw", "--scoring", scoring, "--json"]
    summary = json.loads(run(*RESCORE, *TUNE, *options).stdout)
    assert summary["wer"] < summary["first_pass_wer"]
    run("nbest", *RESCORE[1:3], "--num-paths", "1000", "--out", "test.jsonl")
    tuned = ["--weights", "out/weights.json", "--out-dir", "lists"]
    run("rescore", "--nbest", "test.jsonl", *options, *tuned)
    assert read_table("out/test/hyp.txt") == read_table("lists/test/hyp.txt")


def test_a_reference_with_an_unknown_name_is_reported(test_set):
    lattice = lattice_of([(0, 1, [1, 5], -1.0, -1.0), (1, 2, [], 0.0, 0.0)])
    store(Path("names"), {"a": lattice}, WORDS, {"a": "A ZELDA"})
    Weights(("lm",), (Term((0,), (1.0,), 1.0, 50.0),)).save("w.json")
    options = "--lattices names --lm exp/rnn --weights w.json --out-dir out --json"
    summary = json.loads(run("rescore-lattices", *options.split()).stdout)
    assert read_table("out/names/hyp.txt") == {"a": "A ABBA"}
    assert (summary["oracle_wer"], summary["oov_rates"]) == (50, {"exp/rnn": 50})


def test_zero_weights_reproduce_the_first_pass(test_set):
    train_ngram(["A B AB BA ABBA"] * 3 + ["ABBA"] * 2, 1).save("flat")
    Weights(("flat",)).save("zero.json")
    run(*RESCORE, "--weights", "zero.json", "--lm", "flat")
    expected = {
        key: next(iter(brute_force(lattice, WORDS)), "")
        for key, lattice in test_set[0].items()
    }
    assert read_table("out/test/hyp.txt") == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--lm", "exp/rnn"], "either --tune-on or --weights"),
        (["--lm", "exp/rnn", "--tune-on", "exp"], "no lattices.npz"),
        (["--lm", "lower", *TUNE], "Unit mismatch"),
        (["--lm", "exp/rnn", "--weights", "two.json"], "weights are for 2 --lm"),
        (["--lm", "exp/rnn", *TUNE, "--out-dir", "exp/first-pass"], "would replace"),
        (["--lm", "exp/rnn", *TUNE, "--ignore-score", "typo"], "use one of letters"),
        (["--lm", "exp/rnn", *TUNE, "--beam", "nan"], "beam"),
    ],
)
def test_invalid_input_is_reported_and_writes_no_results(test_set, arguments, message):
    train_ngram([line.lower() for line in sentences(50)], 2).save("lower")
    Weights(("a", "b")).save("two.json")
    command = RESCORE[:-2] if "--out-dir" in arguments else RESCORE
    assert message in run(*command, *arguments, code=1).output
    assert not Path("out/test").exists()


@pytest.mark.parametrize("tokens", [[], ["--tokens", "tokens.txt"]])
def test_ctm_times_follow_the_tokens_and_not_the_labels(tmp_path, monkeypatch, tokens):
    monkeypatch.chdir(tmp_path)
    Path("tokens.txt").write_text(
        "".join(f"{token} {i}\n" for i, token in enumerate(CHARS))
    )
    # _ A B | _ B A |, with AB emitted at its second token and BA at its last.
    labels, words = [0, 2, 3, 1, 0, 3, 2, 1, -1], [0, 0, 3, 0, 0, 0, 4, 0, -1]
    arcs = pack_arcs(np.arange(9), np.arange(1, 10), labels, -1.0)
    frames = np.array([0, 10, 12, 13, 14, 30, 31, 34])
    graph = Fsa(arcs, Ragged.from_labels(np.array(words)))
    lattices = {"今-1": Lattice(graph, np.zeros(9, np.float32), frames)}
    store(Path("set"), lattices, WORDS, frame_shift=None)
    Weights().save("zero.json")
    arguments = "--lattices set --weights zero.json --out-dir out --frame-shift 0.1"
    run("rescore-lattices", *arguments.split(), *tokens)
    lengths = ("0.300", "0.400") if tokens else ("0.400", "0.500")
    assert Path("out/set/hyp.ctm").read_text().splitlines() == [
        f"今-1 1 1.000 {lengths[0]} AB",
        f"今-1 1 3.000 {lengths[1]} BA",
    ]


def test_documentation_examples_run(test_set):
    page, names = (Path(__file__).parents[1] / "docs" / "lattices.md").read_text(), {}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run(*shlex.split(line)[1:])
    assert Path("exp/dev.jsonl.gz").exists()
    tuned = read_table("exp/rescored/test/hyp.txt")
    assert tuned == read_table("exp/again/again/hyp.txt") == names["hyps"]


def test_saved_weights_match_their_lms_by_content(test_set):
    lms = ["exp/rnn", "exp/4gram.arpa"]
    weights = tune_lattices("exp/first-pass/dev", lms, keep_all=True).weights
    replace(weights, terms=(Term((0,), scale=2.0),)).save("w.json")
    swapped = "--lm", lms[1], "--lm", lms[0], "--weights", "w.json", "--json"
    assert json.loads(run(*RESCORE, *swapped).stdout)["lm_weights"] == [0, 2]
    result = run(*RESCORE, *swapped, "--match-lms", "position")
    assert json.loads(result.stdout)["lm_weights"] == [2, 0]
    ngram(3).save("other")
    with pytest.raises(LwrnnlmError, match="not tuned for `lms` other"):
        rescore_lattices("exp/first-pass/test", [lms[0], "other"], weights)


@pytest.mark.parametrize(
    "option", ["--num-paths=5", "--history=2", "--encoding=ascii", "--keep-all"]
)
def test_options_without_effect_are_refused(test_set, option):
    Weights(("exp/rnn",), (Term((0,), scale=1.0),)).save("w.json")
    output = run(*RESCORE, "--lm", "exp/rnn", "--weights", "w.json", option, code=2)
    assert f"{option.partition('=')[0]} has no effect" in output.output


def test_without_a_frame_shift_only_a_generated_ctm_is_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lattice = lattice_of([(0, 1, [1], -1.0, -1.0), (1, 2, [], 0.0, 0.0)])
    store(Path("set"), {"a": lattice}, WORDS, frame_shift=None)
    Weights().save("w.json")
    command = "rescore-lattices", "--lattices=set", "--weights=w.json", "--out-dir=out"
    ctm = Path("out/set/hyp.ctm")
    run(*command, "--frame-shift=0.1")
    assert ctm.exists()
    assert json.loads(run(*command, "--json").stdout)["utterances"] == 1
    assert not ctm.exists()
    ctm.write_text("from another tool")
    run(*command)
    assert ctm.read_text() == "from another tool"
    Path("tokens.txt").write_text("<blk> 0\nA 1\n")
    assert "--frame-shift" in run(*command, "--tokens=tokens.txt", code=1).output


@pytest.mark.parametrize(
    "inputs", ["rescore --nbest test.jsonl", " ".join(RESCORE[:3])]
)
def test_device_applies_only_to_networks(test_set, monkeypatch, inputs):
    monkeypatch.setenv("LWRNNLM_DEVICE", "")
    run("nbest", *RESCORE[1:3], "--out", "test.jsonl")
    Weights(("lm",), (Term((0,), scale=1.0),)).save("w.json")
    command = f"{inputs} --weights w.json --out-dir out".split()
    output = run(*command, "--lm", "exp/4gram.arpa", "--device", "cuda", code=2).output
    assert "--device has no effect without a network" in output
    settings = NetworkSettings(hidden_size=8, epochs=1, device="cpu")
    train_rnn(sentences(50), sentences(5, 1), settings).save("network")
    output = run(*command, "--lm", "network", "--device", "cuda:99", code=1).output
    assert "cuda:99" in output
    run(*command, "--lm", "network", "--device", "cpu")
    assert list(read_table("out/test/hyp.txt")) == list(test_set[1])
