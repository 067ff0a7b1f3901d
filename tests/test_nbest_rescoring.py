"""The rescore command: its lists, its cache, and its errors."""

import json
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from nbest_helpers import (
    WORDS,
    record,
    run,
    run_json,
    sentences,
    toy_lists,
    write,
    write_lists,
)

from lwrnnlm_plugin import LwrnnlmError, Units, Vocabulary, load_model, read_corpus
from lwrnnlm_plugin.experiments.nbest_sets import rescore_sets
from lwrnnlm_plugin.hypotheses.nbest import NBestLists, read_nbest
from lwrnnlm_plugin.hypotheses.nbest_overlap import check_overlap
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.lm.protocol import Scorer
from lwrnnlm_plugin.rescoring import score_cache
from lwrnnlm_plugin.rescoring.nbest import rescore_nbest
from lwrnnlm_plugin.rescoring.score_cache import ListScorer
from lwrnnlm_plugin.scoring.weights import Term, Weights

ONE_LM = Weights(("lm",), (Term((0,), scale=1.0),))


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    root, text = tmp_path_factory.mktemp("toy"), sentences(500, 7)
    train_ngram(text, 2).save(root / "lm.arpa")
    train_ngram(text[::-1], 3).save(root / "trigram")
    train_ngram(read_corpus(text, units=Units("char", "|")), 5).save(root / "chars")
    return SimpleNamespace(
        lm=root / "lm.arpa",
        trigram=root / "trigram",
        chars=root / "chars",
        dev=write_lists(root / "dev.jsonl", toy_lists(100, 1)),
        test=write_lists(root / "test.jsonl", toy_lists(60, 2)),
    )


@pytest.fixture
def rescore(toy, tmp_path):
    """Returns the command's arguments, with the toy LM and dev set by default."""

    def arguments(lists, *extra_options, lms=(toy.lm,), weights=None, dev=toy.dev):
        source = "--tune-on", dev
        if weights:
            weights.save(tmp_path / "given.json")
            source = "--weights", tmp_path / "given.json"
        if isinstance(lists, list):
            lists = write_lists(tmp_path / "test.jsonl", lists)
        models = [part for lm in lms for part in ("--lm", lm)]
        out = "--out-dir", tmp_path / "out"
        return "rescore", "--nbest", lists, *models, *source, *out, *extra_options

    return arguments


def read_hyp_lines(tmp_path, name="test"):
    return (tmp_path / "out" / name / "hyp.txt").read_text("utf-8").splitlines()


def test_tuning_then_reusing_the_weights(toy, rescore, tmp_path):
    summary = run_json(*rescore(toy.test))
    assert summary["oracle_wer"] == 0 <= summary["wer"] < summary["first_pass_wer"] / 2
    out = tmp_path / "out/test"
    scored = run_json("wer", "--ref", out / "ref.txt", "--hyp", out / "hyp.txt")
    assert scored["wer"] == summary["wer"]
    assert (out / "errs-test-rescored.txt").exists()
    tuned, weights = (
        read_hyp_lines(tmp_path),
        Weights.load(tmp_path / "out/weights.json"),
    )
    unlabeled = [entry | {"ref": None} for entry in toy_lists(60, 2)]
    assert run_json(*rescore(unlabeled, weights=weights))["wer"] is None
    assert read_hyp_lines(tmp_path) == tuned and not (out / "ref.txt").exists()
    assert "| test |" in run(*rescore(unlabeled, weights=weights))


def test_test_references_do_not_affect_the_weights(toy, rescore):
    wrong = [entry | {"ref": entry["hyps"][-1]["text"]} for entry in toy_lists(60, 2)]
    assert (
        run_json(*rescore(wrong))["weights"] == run_json(*rescore(toy.test))["weights"]
    )


def test_several_sets_and_overlap_with_the_tuning_set(toy, rescore, tmp_path, caplog):
    renamed = [entry | {"id": f"copy-{entry['id']}"} for entry in toy_lists(100, 1)[:5]]
    same_ids = [entry | {"id": f"s1-{i}"} for i, entry in enumerate(toy_lists(20, 3))]
    mixed = write_lists(tmp_path / "m.jsonl", renamed + same_ids)
    extra_options = "--nbest", toy.dev, "--nbest", f"mixed={mixed}"
    sets = run_json(*rescore(toy.test, *extra_options))["sets"]
    counts = {name: entry["in_tuning_set"] for name, entry in sets.items()}
    assert counts == {"test": 0, "dev": 100, "mixed": 5}
    assert "5 of the 25 utterances of mixed are in the tuning set" in caplog.text
    assert len(read_hyp_lines(tmp_path, "mixed")) == 25


def test_test_sentences_in_the_training_text_are_reported(
    toy, rescore, tmp_path, caplog
):
    text = write(tmp_path / "train", max(sentences(60, 2), key=len))
    run(*rescore(toy.test, "--train-text", text))
    assert "are in the training text (s2-" in caplog.text


@pytest.mark.parametrize("terms", [(), (Term((0,), scale=0.0),)])
def test_zero_weight_reproduces_the_first_pass_including_ties(rescore, tmp_path, terms):
    records = toy_lists(50, 4)
    for entry in records:
        for rank, hyp in enumerate(entry["hyps"]):
            hyp.update(score=round(hyp["score"] / 3) - 0.1, first_pass_lm=-rank / 7)
    records.append(record("float32", "BA", ("BE", -812.3002), ("BA", -812.3001)))
    for hyp in records[-1]["hyps"]:
        hyp["first_pass_lm"] = -1
    run(*rescore(records, weights=Weights(("lm",), terms)))
    assert read_hyp_lines(tmp_path) == [
        f"{entry['id']} {entry['hyps'][0]['text']}" for entry in records
    ]


def test_scores_add_up_as_documented(toy):
    models = [load_model(path) for path in (toy.lm, toy.trigram, toy.chars)]
    hyps = [
        {"text": text, "score": -2.0 - i, "first_pass_lm": -1.5 * i, "own": i * i}
        for i, text in enumerate(["TA BE", "", "BA ZOE KIX", "BA BE"])
    ]
    terms = Term((0, 1), (0.25, 0.75), 0.5, 2.0), Term((2,), scale=-0.125)
    weights = Weights(("a", "b", "c"), terms, 0.25, 0.5, {"own": 3.0}, subtracted=1)
    lists = NBestLists.from_records([{"id": "u", "hyps": hyps}])
    scores = rescore_nbest(lists, models[:2], weights, models[2:]).scores
    for hyp, score in zip(hyps, scores, strict=True):
        a, b, c = (lm.token_scores(lm.vocab.encode([hyp["text"]])) for lm in models)
        expected = hyp["score"] - 0.75 * hyp["first_pass_lm"] + 3 * hyp["own"]
        expected += (
            0.5 * np.log(0.25 * np.exp(a) + 0.75 * np.exp(b)).sum() - c.sum() / 8
        )
        expected -= 0.5 * len(hyp["text"].split()) + 2 * hyp["text"].count("ZOE")
        assert score == pytest.approx(expected, abs=1e-4)


def test_listed_bigram_overrides_a_more_probable_backoff_path(tmp_path):
    arpa = "\\data\\\nngram 1=4\nngram 2=1\n\n\\1-grams:\n-99 <s> 0\n-1 </s>\n"
    arpa += "-1 A -0.1\n-0.5 B 0\n\n\\2-grams:\n-3 A B\n\n\\end\\\n"
    lists = NBestLists.from_records([record("u", "A B", ("A B", 0), ("A ZOE", 0))])
    scores = rescore_nbest(lists, [write(tmp_path / "a.arpa", arpa)], ONE_LM).scores
    assert scores[0] == pytest.approx(-5 * math.log(10)) and np.isfinite(scores[1])


def test_empty_lists_and_unknown_words_lose_no_utterance(rescore, tmp_path):
    records = [
        record("none", "BA BE"),
        record("blank", "BA", ("", None)),
        record("name", "BA ZOE", ("BA ZOE", -1)),
        record("special", "", ("", 0), ("<s> </s> #0 <UNK>\nBA", -90)),
    ]
    summary = run_json(*rescore(records))
    assert read_hyp_lines(tmp_path) == ["none", "blank", "name BA ZOE", "special"]
    assert (summary["wer"], summary["oracle_wer"], summary["empty"]) == (60, 60, 3)
    assert list(summary["oov_rates"].values()) == [20]
    assert run_json(*rescore(records[:2]))["wer"] == 100


def test_character_and_piece_lms(toy, rescore, tmp_path):
    import sentencepiece

    text = sentences(500, 7)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*text, "Q"]),
        model_prefix=tmp_path / "bpe",
        model_type="bpe",
        vocab_size=40,
        character_coverage=1,
        minloglevel=2,
    )
    units = Units.from_bpe_model(tmp_path / "bpe.model")
    train_ngram(read_corpus(text, units=units), 4).save(tmp_path / "bpe.arpa")
    pieces = rescore(
        toy.test, "--bpe-model", tmp_path / "bpe.model", lms=[tmp_path / "bpe.arpa"]
    )
    for command in pieces, rescore(toy.test, lms=[toy.chars]):
        summary = run_json(*command)
        assert summary["wer"] < summary["first_pass_wer"] / 2
    unseen = NBestLists.from_records([record("u", "Q", ("Q", 0))])
    scores = ListScorer(tmp_path / "bpe.arpa", units=units)(unseen)
    assert np.isfinite(scores.scores).all() and not scores.unknown.any()
    # Each is trained on different sentences, so both get a weight.
    halves = tmp_path / "words", tmp_path / "chars"
    train_ngram(text[:15], 2).save(halves[0])
    train_ngram(read_corpus(text[15:30], units=Units("char", "|")), 6).save(halves[1])
    summary = run_json(*rescore(toy.test, "--keep-all", lms=halves))
    assert [term["members"] for term in summary["weights"]["terms"]] == [[0], [1]]


def test_text_without_spaces_is_tuned_on_cer(rescore, tmp_path):
    text = [line.replace(" ", "") for line in sentences(500, 7)]
    train_ngram(read_corpus(text, units=Units("char")), 5).save(tmp_path / "lm")
    for name, seed in ("dev", 1), ("test", 2):
        lines = "".join(json.dumps(entry) + "\n" for entry in toy_lists(80, seed))
        write(tmp_path / name, lines.replace(" ", ""))
    inputs = {"lms": [tmp_path / "lm"], "dev": tmp_path / "dev"}
    summary = run_json(*rescore(tmp_path / "test", "--metric", "cer", **inputs))
    assert summary["cer"] < summary["first_pass_cer"] / 2


def test_an_lm_in_another_case_is_refused_with_its_coverage(toy, rescore, tmp_path):
    train_ngram([line.lower() for line in sentences(50, 7)], 2).save(
        tmp_path / "low.arpa"
    )
    output = run(*rescore(toy.test, lms=[tmp_path / "low.arpa"]), fails=True)
    assert "covers only 0.0%" in output and "low.arpa" in output


def test_references_in_another_case_are_refused(rescore):
    lower = [entry | {"ref": entry["ref"].lower()} for entry in toy_lists(10, 2)]
    assert "the case differs" in run(*rescore(lower), fails=True)


def test_each_model_is_run_once_until_it_or_the_lists_change(
    toy, rescore, tmp_path, monkeypatch
):
    calls, original = [], NgramModel.token_scores
    monkeypatch.setattr(
        NgramModel, "token_scores", lambda *args: calls.append(1) or original(*args)
    )
    lm = write(tmp_path / "copy.arpa", toy.lm.read_text())

    def run_and_count_calls(lists, *lms, flags=()):
        calls.clear()
        summary = run_json(
            *rescore(lists, "--keep-all", "--workers", 1, *flags, lms=lms)
        )
        return len(calls), summary["lm_weights"], summary["wer"]

    uncached = run_and_count_calls(toy.test, toy.lm)
    assert uncached[0] == 2 and run_and_count_calls(toy.test, lm) == (0, *uncached[1:])
    assert run_and_count_calls(toy.test, lm, flags=["--scoring", "viterbi"])[0] == 0
    assert run_and_count_calls(toy.test, toy.trigram, lm)[0] == 2
    assert run_and_count_calls(toy_lists(10, 9), lm)[0] == 1
    lm.unlink()
    train_ngram(sentences(90, 8), 2).save(lm)
    assert run_and_count_calls(toy.test, lm)[0] == 2
    for file in (tmp_path / "out/cache").glob("*/scores.npy"):
        file.write_bytes(file.read_bytes()[:-9])
    assert run_and_count_calls(toy.test, toy.lm) == uncached


class RecordingScorer(Scorer):
    vocab = Vocabulary(WORDS)

    def __init__(self):
        self.batches = []

    def token_scores(self, corpus):
        self.batches.append([" ".join(line) for line in corpus.sentences()])
        return -np.float32(corpus.tokens)

    def to_record(self):
        raise NotImplementedError


def test_large_list_is_scored_in_bounded_sorted_batches():
    lists = NBestLists.from_records(toy_lists(1, 1, size=3000) + toy_lists(3, 2))
    model = RecordingScorer()
    scores = ListScorer(model)(lists)
    assert max(map(len, model.batches)) <= 1024
    assert [text for batch in model.batches for text in batch][:3000] == sorted(
        lists.texts[:3000]
    )
    np.testing.assert_array_equal(
        scores.scores, -model.vocab.encode(lists.texts).tokens
    )


def test_scores_are_independent_of_worker_count(toy, monkeypatch):
    monkeypatch.setattr(score_cache, "_SECONDS_WORTH_SHARING", 0)
    monkeypatch.setattr(score_cache, "_SHARD_SENTENCES", 100)
    monkeypatch.setattr(NgramModel, "batch_size", 1)
    lists = read_nbest(toy.test)
    serial, parallel = (
        ListScorer(toy.trigram, workers=count)(lists).scores for count in (1, 2)
    )
    np.testing.assert_array_equal(serial, parallel)


def test_rescoring_works_while_k2_and_torch_are_broken(toy, rescore):
    code = "import sys; sys.modules.update(k2=None, torch=None)\n"
    code += "from lwrnnlm_plugin.cli.main import main; main()"
    command = [sys.executable, "-c", code, *map(str, rescore(toy.test, "--json"))]
    summary = json.loads(
        subprocess.run(command, capture_output=True, check=True).stdout
    )
    assert summary["wer"] < summary["first_pass_wer"]


KALDI = {
    "words_text": "a-b-10 TA\na-b-2 BE\na-b-1 BA BE\nc-1\n",
    "acwt": "a-b-1 10\na-b-2 30\na-b-10 50\nc-1 0\n",
    "lmwt.withlm": "c-1 0\na-b-1 4\na-b-2 3\na-b-10 5\n",
    "lmwt.nolm": "a-b-1 1\na-b-2 0.5\na-b-10 1\nc-1 0\n",
    "lmwt.rnn": "a-b-1 7\na-b-2 8\na-b-10 9\nc-1 0\n",
}


def write_kaldi_directory(directory, **changes):
    for name, text in (KALDI | changes).items():
        write(directory / name, text)
    return directory


def test_kaldi_lists(rescore, tmp_path, caplog):
    write_kaldi_directory(tmp_path / "test/archives.1")
    refs = write(tmp_path / "refs", "a-b BE\nc TA\nlost KA KE\n")
    lists = read_nbest(tmp_path / "test", refs)
    assert (lists.ids, lists.texts) == (
        ["a-b", "c", "lost"],
        ["BA BE", "BE", "TA", "", ""],
    )
    assert lists.score[:3].tolist() == [-5, -6, -10]
    assert lists.first_pass_lm[:3].tolist() == [-3, -2.5, -4]
    assert lists.extra["rnn"][:3].tolist() == [-7, -8, -9]
    assert "count as deletions: lost" in caplog.text
    weights = Weights(("lm",), word_penalty=2.0)
    summary = run_json(*rescore(tmp_path / "test", "--ref", refs, weights=weights))
    assert (summary["first_pass_wer"], summary["wer"]) == (100, 75)
    read_nbest(tmp_path / "test", acoustic_scale=0.01)
    assert "check `acoustic_scale`" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"acwt": "a-b-1 10\na-b-2 x\n"}, "acwt:2: expected"),
        ({"acwt": "a-b-1 10\n"}, "'a-b-10' is in only one"),
        (dict.fromkeys(KALDI, "utt 1\n"), "does not end in a rank"),
        ({"ref.txt": "other BA\n"}, "no id here has a reference"),
    ],
)
def test_bad_kaldi_lists(tmp_path, changes, message):
    with pytest.raises(LwrnnlmError, match=message):
        read_nbest(write_kaldi_directory(tmp_path, **changes))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": "b", "hyps": [', "not JSON"),
        ("[1]", "no N-best list"),
        ('{"id": "b", "hyps": ["BA"]}', "no N-best list"),
        ('{"id": "b", "hyps": {}}', "no N-best list"),
        ('{"id": "b", "ref": ["BA"], "hyps": []}', "no N-best list"),
        ('{"id": "b", "hyps": [{"text": "\\ud800"}]}', "no N-best list"),
        ('{"id": "a", "hyps": []}', "appears twice"),
        ('{"id": "b c", "hyps": []}', "not one word"),
        (json.dumps(record("b", "", ("A", 0), ("B",))), "2 has no 'score'"),
        (json.dumps(record("b", "", ("A", 0), ("B", math.nan))), "2 has nan"),
        (json.dumps(record("b", "", ("A", "0"), ("B", 1))), "1 has '0'"),
        (json.dumps(record("b", "", ("A", 0, 0), ("B", 0, 0))), "earlier ones have"),
    ],
)
def test_invalid_lines_are_reported_and_nothing_is_written(
    rescore, tmp_path, line, message
):
    first = json.dumps(record("a", "BA", ("BA", 0), ("BE", -1)))
    output = run(*rescore(write(tmp_path / "bad", f"{first}\n{line}\n")), fails=True)
    assert "bad:2: " in output and message in output
    assert not (tmp_path / "out").exists()


def test_lists_with_bom_crlf_and_tabs(toy, tmp_path):
    text = "\ufeff" + toy.test.read_text().replace("\n", "\r\n\r\n").replace(" ", " \t")
    clean, saved = read_nbest(toy.test), read_nbest(write(tmp_path / "x", text.strip()))
    assert saved.transcripts(saved.offsets[:-1]) == clean.transcripts(
        clean.offsets[:-1]
    )
    np.testing.assert_array_equal(saved.errors(), clean.errors())


def test_mismatched_weights_are_refused(toy, rescore):
    mixed = Weights(("a", "b"), (Term((0, 1), (0.5, 0.5), 1.0),))
    for weights, lms, extra_options, message in [
        (mixed, [toy.lm], [], "are for 2 --lm"),
        (mixed, [toy.lm, toy.chars], [], "vocabularies differ"),
        (Weights(extra={"own": 1.0}), [], [], "'own', which these hypotheses lack"),
        (Weights(first_pass_lm_scale=0.0), [], [], "'first_pass_lm', which these"),
        (ONE_LM, [toy.lm], ["--scoring", "viterbi"], "tuned with --scoring marginal"),
        (ONE_LM, [toy.lm], ["--tune-on", toy.dev], "either --tune-on"),
        (ONE_LM, [toy.lm], ["--nbest", f"test={toy.dev}"], "Two sets are called"),
        (ONE_LM, [toy.lm], ["--nbest", f"../up={toy.dev}"], "cannot name a directory"),
    ]:
        command = rescore(toy.test, *extra_options, lms=lms, weights=weights)
        assert message in run(*command, fails=True)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"format": 2}',
        '{"subtracted": "x"}',
        pytest.param("[" * 3000, id="deep"),
        pytest.param('{"word_penalty": ' + "9" * 400 + "}", id="huge"),
        '{"word_penalty": NaN}',
        '{"word_penalty": "1"}',
        '{"lm_scale": 1}',
        '{"terms": [{"members": [0]}]}',
        '{"lms": ["a"], "terms": [{"members": [0], "mixture": [0.5]}]}',
    ],
)
def test_bad_weights_files(tmp_path, text):
    with pytest.raises(LwrnnlmError, match="no rescoring weights"):
        Weights.load(write(tmp_path / "weights.json", text))


def test_latent_words_are_scored_and_cached_by_scoring(toy, rescore, tmp_path):
    text, lw = write(tmp_path / "text", "\n".join(sentences(500, 7))), tmp_path / "lw"
    run("train", "lw", "--text", text, "--instances", 1, "--sweeps", 3, "--out", lw)
    lists, model = read_nbest(toy.test), load_model(lw)
    for scoring in "marginal", "viterbi":
        summary = run_json(*rescore(toy.test, "--scoring", scoring, lms=[lw]))
        assert summary["wer"] < summary["first_pass_wer"] / 2
        assert summary["weights"]["scoring"] == scoring
        cached = ListScorer(lw, scoring, tmp_path / "out/cache")(lists)
        expected = model.with_scoring(scoring).score(lists.texts)
        np.testing.assert_allclose(cached.sums(cached.scores), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("option", "weights", "message"),
    [
        ("--combine=linear", ONE_LM, "--combine has no effect with --weights"),
        ("--keep-all", ONE_LM, "--keep-all has no effect"),
        ("--ignore-score=letters", ONE_LM, "--ignore-score has no effect"),
        (f"--tune-ref={__file__}", ONE_LM, "--tune-ref has no effect"),
        ("--metric=cer", ONE_LM, "tuned with --metric wer"),
        ("--acoustic-scale=1", ONE_LM, "no effect without Kaldi's lists"),
        ("--unit=char", ONE_LM, "store their own units"),
        ("--match-lms=position", None, "no effect with --tune-on"),
        ("--ignore-score=typo", None, "use one of letters, spelling"),
    ],
)
def test_options_without_effect_are_refused(toy, rescore, option, weights, message):
    command = rescore(toy.test, option, lms=[toy.trigram], weights=weights)
    assert message in run(*command, fails=True)


def test_inapplicable_combinations_are_refused(toy, rescore, tmp_path):
    command = rescore(toy.test, "--combine=linear", lms=[toy.lm, toy.chars])
    assert "needs LMs with one vocabulary" in run(*command, fails=True)
    unlabeled = [record("a", None, ("BA", 0))]
    command = rescore(unlabeled, "--train-text", toy.lm, weights=ONE_LM)
    assert "no effect without references" in run(*command, fails=True)
    sets = {"test": read_nbest(toy.test)}
    with pytest.raises(LwrnnlmError, match="`keep_all=True` applies only"):
        rescore_sets(sets, [toy.lm], tmp_path / "out", weights=ONE_LM, keep_all=True)


@pytest.mark.parametrize("prefix", ["dev", "test"])
def test_short_equal_lists_are_no_overlap(prefix, caplog):
    def make_lists(seed, id_prefix):
        records = toy_lists(20, seed)
        records += [
            record("", text, (text, -0.008), ("NOT", -5)) for text in ("YES", "NO")
        ]
        return NBestLists.from_records(
            entry | {"id": f"{id_prefix}{i}"} for i, entry in enumerate(records)
        )

    dev = make_lists(1, "dev")
    assert check_overlap(dev, {"test": make_lists(2, prefix)}) == {"test": 0}
    assert not caplog.text
    assert check_overlap(dev, {"copy": make_lists(1, prefix)}) == {"copy": 22}
    silent = NBestLists.from_records([*toy_lists(2, 1), record("silence", "")])
    assert check_overlap(silent, {"same": silent}) == {"same": 3}
