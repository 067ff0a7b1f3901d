"""Perplexity, sentence scores and word scores of any model on a text."""

import math
import sys
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.files import PathLike, normalize_spaces
from lwrnnlm_plugin.lm.loading import as_scorer
from lwrnnlm_plugin.lm.protocol import Scorer
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.reading import (
    Text,
    as_corpus,
    check_coverage,
    get_source_name,
    iterate_sentences,
    read_corpus,
    remap_corpus_ids,
)
from lwrnnlm_plugin.text.word_segmentation import CJK_CHARACTER


@dataclass(frozen=True)
class Perplexity:
    """A model's fit to a text whose sentences are scored independently.

    Attributes:
        ppl: The perplexity per token.
        tokens: Tokens of ``unit`` plus sentence ends, except those out of vocabulary.
        oovs: Out-of-vocabulary tokens. They are left out of ``logprob`` too.
        logprob: The total natural-log score.
        is_probability: False for Viterbi scores, which give no true perplexity.
        unit: What a token is: ``"word"``, ``"char"`` or ``"piece"``.
        sentences: The number of sentences, and so of sentence ends.
        words: The number of space-separated words that ``logprob`` covers, or None if
            the text is unsegmented, as Chinese or Japanese may be.
        word_ppl: exp(-logprob / (words + sentences)), or None without ``words``.
    """

    ppl: float
    tokens: int
    oovs: int
    logprob: float
    is_probability: bool
    unit: str
    sentences: int
    words: int | None
    word_ppl: float | None

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields by the keys that ``lwrnnlm ppl --json`` prints."""
        return {
            "ppl": self.ppl,
            "tokens": self.tokens,
            "oovs": self.oovs,
            "logprob": self.logprob,
            "is_probability": self.is_probability,
            "unit": self.unit,
            "sentences": self.sentences,
            "words": self.words,
            "word_ppl": self.word_ppl,
        }


class WordScore(NamedTuple):
    """A word's natural-log probability, given the words before it.

    Attributes:
        word: The word as it is in the text, or ``</s>`` for the sentence end.
        score: For a model of characters or pieces, the sum over the word's tokens.
        is_oov: Whether any of its tokens is outside the vocabulary.
    """

    word: str
    score: float
    is_oov: bool


def _count_words(corpus: Corpus) -> int | None:
    units = corpus.vocab.units
    if units.kind == "word":
        return int(np.count_nonzero(corpus.known)) - len(corpus)
    word_count = corpus.source_word_count
    if word_count is None:
        if units.kind == "char" and not units.boundary:
            return None
        word_count = sum(
            len(units.join(tokens).split()) for tokens in corpus.sentences()
        )
    is_cjk = np.array([bool(CJK_CHARACTER.search(word)) for word in corpus.vocab.words])
    cjk_token_count = corpus.counts()[is_cjk].sum()
    # Chinese and Japanese words average fewer than 2 characters.
    return None if cjk_token_count > 4 * word_count else word_count


def perplexity(
    model: Scorer | PathLike, text: Text, scoring: str = "marginal"
) -> Perplexity:
    """Measures a model's perplexity on a text. Sentences are scored independently.

    Args:
        model: Any model, or its path.
        text: A corpus, a path or a list of sentences.
        scoring: How latent words are scored: ``"marginal"`` or ``"viterbi"``.
    """
    scorer = as_scorer(model, scoring)
    corpus = as_corpus(text, scorer.vocab)
    scores = scorer.token_scores(corpus)[corpus.known]
    total = float(scores.sum(dtype=np.float64))
    word_count, word_ppl = _count_words(corpus), None
    if word_count is not None:
        entropy = -total / (word_count + len(corpus))
        word_ppl = math.exp(entropy) if entropy < math.log(sys.float_info.max) else None
    return Perplexity(
        float(np.exp(-total / len(scores))),
        len(scores),
        len(corpus.tokens) - len(scores),
        total,
        scorer.is_probability,
        corpus.vocab.units.kind,
        len(corpus),
        word_count,
        word_ppl,
    )


def sentence_scores(
    model: Scorer | PathLike,
    text: Text,
    scoring: str = "marginal",
    *,
    skip_oov: bool = False,
    name: object = None,
) -> np.ndarray:
    """Returns the natural-log score of every line, blank ones included.

    Args:
        model: Any model, or its path.
        text: A corpus, a path or a list of sentences.
        scoring: How latent words are scored: ``"marginal"`` or ``"viterbi"``.
        skip_oov: Whether to omit unknown words, instead of scoring them as ``<unk>``.
        name: The name of the text in error messages.
    """
    scorer = as_scorer(model, scoring)
    name = name or get_source_name(text)
    if not isinstance(text, Corpus):
        text = read_corpus(text, scorer.vocab, keep_blank=True)
    corpus = remap_corpus_ids(text, scorer.vocab)
    return corpus.sentence_sums(_score_tokens(scorer, corpus, skip_oov, name))


def _score_tokens(
    scorer: Scorer, corpus: Corpus, skip_oov: bool, name: object
) -> np.ndarray:
    check_coverage(corpus, name)
    scores = scorer.token_scores(corpus)
    return np.where(corpus.known, scores, 0) if skip_oov else scores


def score_words(
    model: Scorer | PathLike,
    text: Text,
    scoring: str = "marginal",
    *,
    skip_oov: bool = False,
    name: object = None,
) -> list[list[WordScore]]:
    """Returns, for every line, the scores of its words and then that of its end.

    They sum to the result of :func:`sentence_scores`.

    Args:
        model: Any model, or its path.
        text: A corpus, a path or a list of sentences.
        scoring: How latent words are scored: ``"marginal"`` or ``"viterbi"``.
        skip_oov: Whether unknown words score 0, instead of as ``<unk>``.
        name: The name of the text in error messages.
    """
    scorer = as_scorer(model, scoring)
    units, name = scorer.vocab.units, name or get_source_name(text)
    if isinstance(text, Corpus):
        corpus = remap_corpus_ids(text, scorer.vocab)
        lines = [units.join(tokens) for tokens in text.sentences()]
    else:
        lines = list(iterate_sentences(text, keep_blank=True))
        corpus = scorer.vocab.encode(lines)
    sentences = [normalize_spaces(line).split() for line in lines]
    distinct_words = list({word for words in sentences for word in words})
    token_counts = {
        word: len(tokens) - tokens.count("<s>") - tokens.count("</s>")
        for word, tokens in zip(
            distinct_words, units.split(distinct_words), strict=True
        )
    }
    sentences = [
        [word for word in sentence if token_counts[word]] for sentence in sentences
    ]
    lengths = [
        length
        for sentence in sentences
        for length in (*map(token_counts.get, sentence), 1)
    ]
    offsets = np.cumsum([0, *lengths])
    if offsets[-1] != len(corpus.tokens):
        raise LwrnnlmError(
            f"{name}: the model's tokens span several words of this text, so words "
            "have no scores of their own. Score whole sentences instead."
        )
    if not lengths:
        return []
    token_scores = _score_tokens(scorer, corpus, skip_oov, name)
    scores = np.add.reduceat(token_scores, offsets[:-1], dtype=np.float64).tolist()
    oov_flags = np.logical_or.reduceat(~corpus.known, offsets[:-1]).tolist()
    words = (word for sentence in sentences for word in (*sentence, "</s>"))
    results = map(WordScore, words, scores, oov_flags)
    return [list(islice(results, len(sentence) + 1)) for sentence in sentences]
