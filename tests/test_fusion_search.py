"""Shallow fusion's search and scores, against enumeration and torch's CTC loss."""

import json
import math
from itertools import product

import numpy as np
import pytest
import torch
from fixtures import run, run_cli_expecting_error
from lattice_helpers import CHARS, PIECES, latent, ngram, sentences, text_of
from workspace import make, write_inputs, write_lines

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin import FusionBeam, FusionWeights, PrefixScorer, Speller
from lwrnnlm_plugin.experiments import shallow_fusion as shallow
from lwrnnlm_plugin.scoring.oov_model import score_spellings
from lwrnnlm_plugin.text.speller import Prefix

UNLIMITED_BEAM = FusionBeam(5000, math.inf)


def generate_frames(rng, count, tokens):
    return np.log(rng.dirichlet([0.5] * tokens, count))


def compute_ctc_score(frames, labels):
    return -torch.nn.functional.ctc_loss(
        torch.from_numpy(frames)[:, None],
        torch.tensor([labels], dtype=torch.long),
        [len(frames)],
        [len(labels)],
        reduction="sum",
    ).item()


def train_char_model():
    units = lwrnnlm.Units("char", "|")
    return lwrnnlm.train_ngram(lwrnnlm.read_corpus(sentences(100), units=units), 3)


def score_text(model, text, penalty=5.0):
    """Scores a sentence whole, with the documented rule for unknown words."""
    scores = model.token_scores(model.vocab.encode([text])).astype(float)
    for i, word in enumerate(text.split()):
        if model.vocab.units.kind == "word" and word not in model.vocab:
            scores[i] = score_spellings(model.vocab, [word])[0] - penalty
    return scores.sum()


@pytest.mark.parametrize("seed", range(3))
def test_ctc_steps_multiply_to_the_probability_of_all_alignments(seed):
    rng = np.random.default_rng(seed)
    frames = [generate_frames(rng, count, 4) for count in (30, 13, 21)]
    labels, rows = rng.integers(1, 4, (3, 6)), np.arange(3)
    decoder = lwrnnlm.CtcDecoder(frames)
    scores, totals = decoder.start().numpy(), np.zeros(3)
    for tokens in labels.T:
        assert np.exp(scores).sum(axis=1) == pytest.approx(1)
        totals += scores[rows, tokens]
        scores = decoder.step(rows, tokens).numpy()
    expected = list(map(compute_ctc_score, frames, labels.tolist()))
    assert totals + scores[:, decoder.end] == pytest.approx(expected)


def test_ctc_does_not_underflow_on_a_long_high_entropy_utterance():
    frames = generate_frames(np.random.default_rng(0), 1200, 4)
    decoder, labels, total = lwrnnlm.CtcDecoder([frames]), [], 0.0
    scores = decoder.start()[0]
    while (token := int(scores.argmax())) != decoder.end:
        total += scores[token].item()
        labels.append(token)
        scores = decoder.step(np.array([0]), np.array([token]))[0]
    assert total + scores[decoder.end].item() == pytest.approx(
        compute_ctc_score(frames, labels)
    )


@pytest.mark.parametrize(
    ("table", "length", "model"),
    [
        (CHARS, 5, ngram),
        (PIECES, 3, ngram),
        (CHARS, 4, train_char_model),
        (PIECES, 3, train_char_model),
        (CHARS, 4, latent),
    ],
)
def test_an_unlimited_beam_finds_the_best_of_all_transcripts(table, length, model):
    rng = np.random.default_rng(length)
    frames = [generate_frames(rng, count, len(table)) for count in (length, length - 1)]
    models = [model(), lwrnnlm.train_ngram(sentences(30), 1)]
    weights = [
        FusionWeights((0, 0), 0),
        FusionWeights((0, 0), 2),
        FusionWeights((0.5, 0), 1.5),
        FusionWeights((1.5, -0.7), 3),
    ]
    results = lwrnnlm.beam_search(
        lwrnnlm.CtcDecoder(frames),
        Speller.of_tokens(table),
        list(map(PrefixScorer, models)),
        weights,
        UNLIMITED_BEAM,
    )
    tokens = range(1, len(table))
    sequences = [x for n in range(length + 1) for x in product(tokens, repeat=n)]
    texts = [text_of(labels, table) for labels in sequences]
    terms = {x: [*(score_text(y, x) for y in models), len(x.split())] for x in {*texts}}
    for utterance, log_probs in enumerate(frames):
        acoustic = np.array(
            [compute_ctc_score(log_probs, labels) for labels in sequences]
        )
        for best, x in zip(results, weights, strict=True):
            added = np.dot([terms[y] for y in texts], (*x.lm_scales, x.length_bonus))
            totals = acoustic + added
            assert best[utterance].score == pytest.approx(totals.max(), abs=1e-4)
            assert best[utterance].text == texts[totals.argmax()]


def test_pruned_search_does_not_depend_on_batching():
    rng, lms = np.random.default_rng(0), [PrefixScorer(ngram())]
    frames = [generate_frames(rng, count, 4) for count in (25, 9, 16)]
    weights = [FusionWeights((x,), y) for x in (0, 0.3, 2) for y in (-1, 2)]

    def search(frames, weights):
        decoder, speller = lwrnnlm.CtcDecoder(frames), Speller.of_tokens(CHARS)
        return lwrnnlm.beam_search(decoder, speller, lms, weights, FusionBeam(2, 4))

    batched = search(frames, weights)
    assert len({results[0].text for results in batched}) > 2
    for (i, x), (j, log_probs) in product(enumerate(weights), enumerate(frames)):
        ((single,),) = search([log_probs], [x])
        assert single[:2] == (batched[i][j].text, pytest.approx(batched[i][j].score))


def test_partial_word_scores_the_sum_over_its_completions(toy_rnn):
    words, start = toy_rnn.vocab.words, toy_rnn.start()
    after = toy_rnn.advance(start, np.array([0]), toy_rnn.vocab.ids(["w2"]))
    probs = np.exp(toy_rnn.distribution(after)[0])
    exact, approximate = PrefixScorer(toy_rnn, 100, 20), PrefixScorer(toy_rnn, 100, 1)
    for partial_word in ("w", "w1", "w10", "w7"):
        expected = probs[[word.startswith(partial_word) for word in words]].sum()
        prefixes = [Prefix(("w2",)), Prefix(("w2",), partial_word)]
        assert np.exp(np.diff(exact(prefixes))) == pytest.approx(expected, rel=1e-4)
        assert expected / 3 < np.exp(np.diff(approximate(prefixes))) < expected * 3
    assert np.diff(exact([Prefix(), Prefix((), "x")])) < -100


def test_nan_scores_are_refused():
    decoder = lwrnnlm.CtcDecoder([np.zeros((2, 4))])
    decoder.start = lambda: torch.full((1, 4), math.nan)
    with pytest.raises(lwrnnlm.LwrnnlmError, match="NaN"):
        lwrnnlm.beam_search(decoder, Speller.of_tokens(CHARS), [], [FusionWeights()])


@pytest.fixture
def fuse_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    make("1gram", "3gram.arpa")
    return "fuse", "--tokens", "tokens.txt", "--speech", "data/test", "--out-dir", "out"


def test_command_tunes_compares_and_resumes_from_its_cache(fuse_command, monkeypatch):
    lms = "--lm", "3g=3gram.arpa", "--subtract", "1gram"
    command = *fuse_command, *lms, "--tune-on", "data/dev", "--tuning-utterances", 12
    summary = json.loads(run(*command, "--json"))
    rates = {name: x["sets"]["test"]["wer"] for name, x in summary.items()}
    assert rates == {"no-lm": 10, "3g": 0, "3g-1gram": 0}
    assert summary["3g-1gram"]["subtract_scale"] > summary["3g"]["subtract_scale"] == 0
    files = "--ref", "data/test/text", "--hyp", "out/no-lm/test/hyp.txt"
    assert json.loads(run("wer", *files, "--json"))["wer"] == 10
    with monkeypatch.context() as patch:
        patch.setattr(shallow, "beam_search", None)
        assert "-10.00 [" in run(*command)
    run("train", "ngram", "--text", "train.txt", "--order", 1, "--out", "3gram.arpa")
    assert json.loads(run(*command, "--json"))["3g"]["sets"]["test"]["wer"] > 0


def test_invalid_input_is_reported_and_nothing_is_written(fuse_command, tmp_path):
    write_lines("lower.txt", ["the cat sees a dog"] * 5)
    run("train", "ngram", "--text", "lower.txt", "--order", 1, "--out", "lower")
    fixed = "--lm-scale", 0.5
    for message, arguments in {
        "--tune-on": ("--lm", "1gram"),
        "one case and script": ("--lm", "lower", *fixed),
        "needs an --lm": ("--subtract", "1gram"),
        "name of its own": ("--lm", "no-lm=1gram", *fixed),
        "--baseline-name": ("--baseline-name", "../x"),
        "--lm-scale is": ("--lm", "1gram", "--lm-scale", -1),
        "--length-bonus is nan": ("--length-bonus", "nan"),
        "--beam is 0": ("--beam", 0),
        "Give one of": ("--whisper", "model"),
    }.items():
        assert message in run_cli_expecting_error(*fuse_command, *arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("script", "limit", "expected"),
    [
        ("C|" + "A|BA|" * 20, 41, "C A BA"),
        ("C|" + "A|BA|" * 20, 43, "C A BA"),
        ("A|" * 30, 20, "A"),
        ("A|" * 9, 20, "A"),
        ("A|" * 6, 20, "A A A A A A"),
        ("A|B|C|A|B|C|", 8, "A B C A"),
    ],
)
def test_beam_search_removes_trailing_repetition(script, limit, expected):
    tokens = ["<blk>", "|", "A", "B", "C"]

    class ScriptedDecoder:
        end, limits = 0, (limit,)

        def start(self):
            self.remaining = iter([*map(tokens.index, script), 0])
            return self.step([0], [0])

        def step(self, rows, tokens_read):
            logits = 30 * torch.eye(len(tokens))[next(self.remaining)]
            return logits.log_softmax(0).expand(len(rows), -1)

    speller = lwrnnlm.Speller.of_tokens(tokens)
    results = lwrnnlm.beam_search(
        ScriptedDecoder(), speller, [], [lwrnnlm.FusionWeights()]
    )
    assert results[0][0].text == expected
