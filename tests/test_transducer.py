"""The LM objects for beam search, called the way that icefall calls them."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from lattice_helpers import CHARS, WholeHistory, latent, ngram, sentences

from lwrnnlm_plugin import NetworkSettings, train_rnn
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.integrations import transducer
from lwrnnlm_plugin.integrations.transducer import LodrLm, TransducerLm
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.text.reading import read_corpus
from lwrnnlm_plugin.text.units import Units

TEXTS = ["A AB BA", "B", "", "BA BA A"]


def train_tokenizer(directory, lines, size):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix=directory / "bpe",
        model_type="bpe",
        vocab_size=size,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
    )
    path = str(directory / "bpe.model")
    return sentencepiece.SentencePieceProcessor(path), Units.from_bpe_model(path)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    sp, units = train_tokenizer(tmp_path_factory.mktemp("bpe"), sentences(200), 10)
    return sp, train_ngram(read_corpus(sentences(200), units=units), 3)


class MixedState(WholeHistory):
    """Its state has arrays of several types and shapes, as latent models' have."""

    def start(self):
        return (
            *super().start(),
            np.zeros((1, 3, 2), np.float32),
            np.ones((1, 3), bool),
        )

    def log_probs(self, state, rows, words):
        return super().log_probs(state, rows, words) - state[1][rows, 2, 1]

    def advance(self, state, rows, words):
        return (
            *super().advance(state, rows, words),
            state[1][rows] + 0.25,
            ~state[2][rows],
        )


def score_by_rescoring(lm, rows):
    def pad_rows(rows):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True)

    lengths = torch.tensor([len(row) + 1 for row in rows])
    x, y = pad_rows([[1, *row] for row in rows]), pad_rows([[*row, 1] for row in rows])
    losses = lm.lm(x=x, y=y, lengths=lengths)
    assert losses.shape == y.shape
    assert not losses[torch.arange(y.shape[1]) >= lengths[:, None]].any()
    return -losses.sum(dim=1).numpy()


def score_by_fusion(lm, rows):
    """Keeps a state for each hypothesis, and concatenates the active ones."""
    scores, state = lm.score_token(torch.tensor([[lm.sos_id]]), torch.tensor([1]))
    hyps, totals = [(scores.reshape(-1), state)] * len(rows), np.zeros(len(rows))
    for step in range(max(map(len, rows))):
        active = [i for i, row in enumerate(rows) if step < len(row)][::-1]
        state = tuple(torch.cat([hyps[i][1][k] for i in active], dim=1) for k in (0, 1))
        x = torch.tensor([[rows[i][step]] for i in active])
        scores, state = lm.score_token(x, torch.ones(len(x)), state)
        assert torch.isfinite(scores).all()
        for row_index, i in enumerate(active):
            totals[i] += hyps[i][0][rows[i][step]]
            hyps[i] = (
                scores[row_index],
                tuple(part[:, row_index, :].unsqueeze(1) for part in state),
            )
    return totals + [float(scores[lm.sos_id]) for scores, _ in hyps]


def score_by_lodr(lodr, row):
    state, total = lodr.lm.start, 0.0
    for label in row:
        (state,), (cost,) = lodr.get_next_state_and_cost(state, label)
        assert 0 <= cost < math.inf
        state, total = next(iter({state: cost})), total - cost
    return total


@pytest.mark.parametrize("kind", ["ngram", "mixed state"])
def test_fusion_and_rescoring_give_the_models_own_scores(pieces, kind):
    sp, model = pieces
    model = model if kind == "ngram" else MixedState(model.vocab)
    lm, rows = TransducerLm(model, sp, lm_scale=0.4), sp.encode(TEXTS)
    assert (lm.lm_type, lm.lm_scale) == ("rnn", 0.4)
    assert score_by_fusion(lm, rows) == pytest.approx(model.score(TEXTS), abs=1e-4)
    assert score_by_rescoring(lm, rows) == pytest.approx(model.score(TEXTS), abs=1e-4)


@pytest.mark.parametrize("cache_size", [0, 100])
def test_transformer_fuses_from_padded_prefixes(pieces, monkeypatch, cache_size):
    monkeypatch.setattr(transducer, "_MAX_CACHED_PREFIXES", cache_size)
    sp, corpus = pieces[0], pieces[1].vocab.encode(sentences(20))
    model = train_rnn(corpus, corpus, NetworkSettings("transformer", 16, epochs=1))
    lm, totals = TransducerLm(model, sp), np.zeros(len(TEXTS))
    rows = [torch.tensor([lm.sos_id, *row, lm.sos_id]) for row in sp.encode(TEXTS)]
    assert lm.lm_type == "transformer"
    queries = [(i, n) for i, row in enumerate(rows) for n in range(1, len(row))]
    for batch in np.array_split(np.random.default_rng(0).permutation(queries), 5):
        x = torch.nn.utils.rnn.pad_sequence([rows[i][:n] for i, n in batch], True)
        scores, _ = lm.score_token(x, torch.tensor(batch[:, 1]), None)
        for (i, n), row_scores in zip(batch, scores, strict=True):
            totals[i] += float(row_scores[rows[i][n]])
    assert totals == pytest.approx(model.score(TEXTS), abs=1e-4)
    with pytest.raises(LwrnnlmError, match="bigram"):
        LodrLm(model, sp)


@pytest.mark.parametrize("kind", ["ngram", "latent"])
def test_a_character_lm_fuses_by_a_token_table(kind):
    model = ngram(3, "char") if kind == "ngram" else latent("char")
    rows = [[CHARS.index(x) for x in row] for row in model.vocab.units.split(TEXTS)]
    lm = TransducerLm(model, CHARS, sos_id=0)
    assert score_by_fusion(lm, rows) == pytest.approx(model.score(TEXTS), abs=1e-4)


class CharTokenizer:
    """Has the interface of the tokenizer in icefall's CSJ recipe."""

    pieces = ("<blk>", *"猫犬が", "<unk>", "<sos/eos>")

    def get_piece_size(self):
        return len(self.pieces)

    def id_to_piece(self, token_id):
        return self.pieces[token_id]


def test_csj_table_has_a_character_at_id_1():
    model = train_ngram(read_corpus(["猫が", "猫", "犬が猫"], units=Units("char")), 2)
    lm = TransducerLm(model, CharTokenizer())
    assert lm.sos_id == 5
    expected = model.score(["猫が", "犬猫"])
    assert score_by_fusion(lm, [[1, 3], [2, 1]]) == pytest.approx(expected, abs=1e-4)
    first_score = model.token_scores(model.vocab.encode(["猫"]))[0]
    assert score_by_lodr(LodrLm(model, CharTokenizer()), [1]) == pytest.approx(
        first_score
    )
    with pytest.raises(LwrnnlmError, match="ordinary token '猫'"):
        TransducerLm(model, CharTokenizer(), sos_id=1)


def test_a_character_lm_reads_any_name_of_the_word_boundary():
    model = ngram(3, "char")
    rows = [[CHARS.index(x) for x in row] for row in model.vocab.units.split(TEXTS)]
    lm = TransducerLm(model, ["<space>" if x == "|" else x for x in CHARS])
    assert score_by_fusion(lm, rows) == pytest.approx(model.score(TEXTS), abs=1e-4)


def test_a_word_lm_rescores_by_detokenizing_but_cannot_fuse(pieces):
    sp, texts = pieces[0], [*TEXTS, "ABBA A"]
    lm = TransducerLm(ngram(), sp, oov_penalty=2.0)
    expected = ngram().score(texts) - [0, 0, 0, 0, 2]
    assert score_by_rescoring(lm, sp.encode(texts)) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(LwrnnlmError, match="Unit mismatch"):
        score_by_fusion(lm, [[3]])
    with pytest.raises(LwrnnlmError, match="Unit mismatch"):
        LodrLm(ngram(), sp)


def test_lodr_agrees_with_kenlm(pieces, tmp_path):
    kenlm = pytest.importorskip("kenlm")
    sp, model = pieces
    model.save(tmp_path / "lm.arpa")
    lodr, kenlm_model = (
        LodrLm(tmp_path / "lm.arpa", sp),
        kenlm.Model(str(tmp_path / "lm.arpa")),
    )
    for row in sp.encode(TEXTS):
        text = " ".join(sp.id_to_piece(row))
        assert lodr.score(text) == pytest.approx(kenlm_model.score(text), abs=1e-4)
        expected = kenlm_model.score(text, eos=False) * math.log(10)
        assert score_by_lodr(lodr, row) == pytest.approx(expected, abs=1e-4)


def test_an_unseen_piece_of_1024_has_a_finite_score():
    table = ["<blk>", "<sos/eos>", "<unk>", *(f"▁p{i}" for i in range(1021)), "#0"]
    model = train_ngram(sentences(3000, words=table[3:1023]), 2)
    assert table[1023] not in model.vocab
    assert -40 < score_by_lodr(LodrLm(model, table), [5, 1023, 6]) < 0


def test_another_tokenizer_is_refused(pieces, tmp_path):
    sp, model = pieces
    smaller, units = train_tokenizer(tmp_path, sentences(200), 8)
    other = train_ngram(read_corpus(sentences(200), units=units), 2)
    for adapter_class in (TransducerLm, LodrLm):
        for lm, tokens in ((model, smaller), (other, sp)):
            with pytest.raises(LwrnnlmError, match="different tokenizers"):
                adapter_class(lm, tokens)
    with pytest.raises(LwrnnlmError, match="label 99"):
        score_by_rescoring(TransducerLm(model, sp), [[99]])


def test_the_transducer_snippet_of_the_docs(pieces, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "icefall.md").read_text()
    part = page[page.index("## Transducer beam search") :]
    monkeypatch.chdir(tmp_path)
    sp, model = pieces
    model.save("exp/piece-lm")
    model.save("exp/bigram")
    names = {"sp": sp}
    exec(re.search(r"```python\n(.*?)```", part, re.DOTALL)[1], names)
    assert score_by_rescoring(names["LM"], [[]]) == pytest.approx(model.score([""]))
    assert names["LODR_lm"].score("") * math.log(10) == pytest.approx(
        model.score([""])[0]
    )
