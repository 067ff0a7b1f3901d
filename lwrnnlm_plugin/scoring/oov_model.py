"""The probability of an OOV word's spelling.

``<unk>`` stands for all OOV words at once. With its score alone, a search would gain by
concatenating words, and could not distinguish a name from noise.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from lwrnnlm_plugin.core.symbols import EOS, SPECIAL_WORDS, UNK
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.scoring.incremental import FeatureSpec
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.vocabulary import Vocabulary

SPELLING_SPEC = FeatureSpec(0.05, 0.06, lower_bound=0.0, is_count=True)
_ORDER = 5


class SpellingModel:
    """A letter n-gram of a word list.

    Each word counts once, so rare words dominate, and OOV words resemble those.

    Args:
        words: The in-vocabulary words.
    """

    def __init__(self, words: Sequence[str]) -> None:
        # An n-gram cannot be trained on no text.
        words = sorted(words) or [" "]
        letters = sorted(set("".join(words)))
        self._vocab = Vocabulary([str(ord(letter)) for letter in letters])
        self._ids = {x: i for i, x in enumerate(letters, len(SPECIAL_WORDS))}
        corpus = self._encode(words)
        self._ngram = train_ngram(corpus, _ORDER, "hpy", burn_in=2, samples=1)

    def _encode(self, words: Sequence[str]) -> Corpus:
        sentences = ([self._ids.get(letter, UNK) for letter in x] for x in words)
        return Corpus.from_ids(self._vocab, sentences)

    def score_words(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each string's log probability as a whole word, and as a prefix."""
        corpus = self._encode(words)
        scores = self._ngram.token_scores(corpus)
        totals = corpus.sentence_sums(scores)
        return totals, totals - scores[corpus.tokens == EOS]


get_spelling_model = lru_cache(maxsize=2)(SpellingModel)


def score_spellings(vocab: Vocabulary, oov_words: Sequence[str]) -> np.ndarray:
    """Returns each word's log probability under the vocabulary's spelling model.

    It is 0 for a vocabulary of characters or pieces, whose LM spells words itself.
    """
    words = vocab.words[len(SPECIAL_WORDS) :]
    if vocab.units.kind != "word" or not (words and oov_words):
        return np.zeros(len(oov_words))
    return get_spelling_model(words).score_words(oov_words)[0]


def sum_spelling_scores(vocab: Vocabulary, texts: Sequence[str]) -> np.ndarray:
    """Returns the sum of :func:`score_spellings` over each text's OOV words."""
    known = frozenset(vocab.words)
    rows = [[word for word in text.split() if word not in known] for text in texts]
    words = list({word for row in rows for word in row})
    scores = dict(zip(words, score_spellings(vocab, words).tolist(), strict=True))
    return np.array([sum(scores[word] for word in row) for row in rows])
