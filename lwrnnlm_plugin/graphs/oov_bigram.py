"""The token bigram that scores out-of-vocabulary (OOV) words in LG and HLG."""

import numpy as np

from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.text.word_fragments import get_fragment_text

# The number of arcs is quadratic in this.
MAX_TOKENS = 512
_PRIOR_WEIGHT = 5.0


def estimate_oov_bigram(lang: Lang) -> tuple[np.ndarray, np.ndarray]:
    """Estimates a token bigram from the lexicon, in which each word counts once.

    Rare words outnumber common ones there, so it approximates OOV words.

    Returns:
        The token labels, and the log probability of each column's token after each
        row's. An additional last row and column are the word's start and end.
    """
    splits, values = lang.token_labels
    frequencies = np.bincount(values, minlength=len(lang.tokens))
    ranked = sorted(lang.fragments, key=lambda token: (-frequencies[token], token))
    tokens = np.array(ranked[:MAX_TOKENS])
    boundary, other = len(tokens), len(tokens) + 1
    index = np.full(len(lang.tokens), other)
    index[tokens] = np.arange(boundary)
    sequence = np.append(np.insert(index[values], splits[:-1], boundary), boundary)
    counts = np.zeros((other + 1, other + 1))
    np.add.at(counts, (sequence[:-1], sequence[1:]), 1)
    counts = counts[:other, :other]
    table = lang.symbol_table
    texts = [table.texts[i] for i in np.array(table.blank_first_ids)[tokens]]
    starts_word = np.array(
        [table.kind == "piece" and text[:1] == " " for text in texts] + [False]
    )
    # Pieces mark a word's start with ▁, but characters may mark its end with it.
    starts_word &= counts[boundary, starts_word].sum() >= counts[boundary].sum() / 2
    prior = 1 + counts.sum(axis=0)
    counts += _PRIOR_WEIGHT * prior / prior.sum()

    labels = [lang.words[lang.fragments[token]] for token in tokens]
    is_empty = np.array(
        [not get_fragment_text(label).strip() for label in labels] + [False]
    )
    ends_word = is_empty & ~starts_word
    is_allowed = np.ones(counts.shape, bool)
    is_allowed[:boundary, starts_word] = False
    is_allowed[ends_word, :boundary] = is_allowed[boundary, ends_word] = False
    # In Chinese and Japanese, a word needs no boundary token.
    needs_boundary = table.is_segmented or not table.boundary
    if needs_boundary and starts_word.any():
        is_allowed[boundary] = starts_word
    if needs_boundary and ends_word.any():
        is_allowed[:, boundary] = ends_word
    is_allowed[boundary, boundary] = False
    is_allowed[is_empty & starts_word, boundary] = False
    counts *= is_allowed
    with np.errstate(divide="ignore"):
        return tokens, np.log(counts / np.maximum(counts.sum(axis=1), 1e-30)[:, None])
