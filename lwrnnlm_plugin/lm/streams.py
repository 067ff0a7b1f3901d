"""Scoring and sampling many sentences in parallel with a left-to-right model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lwrnnlm_plugin.core.progress import track_progress
from lwrnnlm_plugin.core.symbols import EOS, MAX_SENTENCE_TOKENS

if TYPE_CHECKING:
    from lwrnnlm_plugin.text.corpus import Corpus

State = tuple[np.ndarray, ...]
Step = Callable[[State, np.ndarray, np.ndarray], tuple[np.ndarray, State]]

# Enough streams for each member of an ensemble to sample a large batch.
_STREAM_COUNT = 4096


class PrefixLevel(NamedTuple):
    """The arcs at one depth of a prefix tree, and the tokens that lie on them.

    Attributes:
        parents: For each arc, the index of its predecessor in the previous level.
        words: Each arc's word.
        positions: The tokens' indices in the corpus.
        arcs: Each token's arc.
    """

    parents: np.ndarray
    words: np.ndarray
    positions: np.ndarray
    arcs: np.ndarray


def iterate_prefix_levels(
    corpus: Corpus, first: int, stop: int
) -> Iterator[PrefixLevel]:
    """Yields the prefix tree of sentences ``first`` to ``stop``, from the root down."""
    vocab_size, positions = len(corpus.vocab), corpus.offsets[:-1][first:stop]
    arcs = np.zeros(len(positions), np.int64)
    while len(positions):
        words = corpus.tokens[positions]
        keys, arcs = np.unique(arcs * vocab_size + words, return_inverse=True)
        yield PrefixLevel(keys // vocab_size, keys % vocab_size, positions, arcs)
        positions, arcs = positions[words != EOS] + 1, arcs[words != EOS]


def score_prefix_tree(
    start: State, step: Step, corpus: Corpus, batch_size: int
) -> np.ndarray:
    """Returns per-token scores, taking one step for each distinct prefix.

    Prefixes are shared within each batch of sentences, so among the hypotheses of an
    N-best list.
    """
    scores = np.empty(len(corpus.tokens), np.float32)
    with track_progress(None, "Scoring", "token", len(scores)) as bar:
        for first in range(0, len(corpus), batch_size):
            state = start
            for level in iterate_prefix_levels(corpus, first, first + batch_size):
                arc_scores, state = step(state, level.parents, level.words)
                scores[level.positions] = arc_scores[level.arcs]
                bar.update(len(level.positions))
    return scores


def sample_streams(
    start: State,
    sample_step: Callable[[State], tuple[np.ndarray, State]],
    word_count: int,
    batch_size: int,
) -> np.ndarray:
    """Samples whole sentences in parallel streams, until there are enough words.

    A stream that ends a sentence begins the next. Once there are enough words, every
    open sentence is finished, so that the sample is not biased against long sentences.

    Args:
        start: One state, at the start of a sentence. Its arrays may be tensors.
        sample_step: Samples a word for each state; returns the words and new states.
        word_count: The minimum number of words, excluding sentence ends.
        batch_size: The model's batch size. Sampling uses wider batches if it is small.
    """
    stream_count = max(1, min(max(batch_size, _STREAM_COUNT), word_count // 250))
    state = tuple(array[np.zeros(stream_count, np.int64)] for array in start)
    streams, lengths = np.arange(stream_count), np.zeros(stream_count, np.int64)
    steps, sampled_count, empty_step_count = [], 0, 0
    while len(streams):
        words, state = sample_step(state)
        lengths += 1
        has_ended = (words == EOS) | (lengths >= MAX_SENTENCE_TOKENS)
        steps.append(np.full(stream_count, -1, np.int32))
        steps[-1][streams] = np.where(has_ended, EOS, words)
        sampled_count += len(streams) - int(has_ended.sum())
        empty_step_count = empty_step_count + 1 if has_ended.all() else 0
        if sampled_count < word_count and empty_step_count < MAX_SENTENCE_TOKENS:
            lengths[has_ended] = 0
            for array, start_array in zip(state, start, strict=True):
                array[has_ended] = start_array
        else:
            streams, lengths = streams[~has_ended], lengths[~has_ended]
            state = tuple(array[~has_ended] for array in state)
    tokens = np.stack(steps, axis=1).ravel()
    return tokens[tokens >= 0]
