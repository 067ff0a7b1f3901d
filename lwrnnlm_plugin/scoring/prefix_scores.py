"""Scores of unfinished transcripts, for searches that extend them token by token."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.symbols import FINAL
from lwrnnlm_plugin.lm.loading import as_model
from lwrnnlm_plugin.lm.protocol import LanguageModel, State, concatenate_states
from lwrnnlm_plugin.scoring.incremental import IncrementalScorer
from lwrnnlm_plugin.scoring.lm_scorer import LmScorer
from lwrnnlm_plugin.scoring.look_ahead import LookAheadScorer
from lwrnnlm_plugin.text.speller import Prefix
from lwrnnlm_plugin.text.word_segmentation import segment_words

UNKNOWN_PENALTY = 5.0


class _Node:
    """A label sequence, with the scorer's feature totals and state after it."""

    __slots__ = ("children", "state", "totals")
    state: State
    totals: list[float]

    def __init__(self) -> None:
        self.children: dict[int, _Node] = {}


def _gather_states(nodes: list[_Node]) -> tuple[State, np.ndarray]:
    """Returns one batch of the distinct nodes' states, and each node's row in it."""
    indices: dict[_Node, int] = {}
    rows = [indices.setdefault(node, len(indices)) for node in nodes]
    return concatenate_states([node.state for node in indices]), np.array(rows)


class PrefixCache:
    """Runs a scorer on prefixes, and keeps its states in a trie of labels.

    Args:
        scorer: The scorer. It reads each edge of the trie once.
    """

    def __init__(self, scorer: IncrementalScorer) -> None:
        self.scorer, root = scorer, _Node()
        root.totals, root.state = [0.0] * len(scorer.features), scorer.start()
        self._nodes: dict[tuple[str, ...], _Node] = {(): root}
        self._values: dict[Prefix, list[float]] = {}
        self._pending_edges: list[tuple[_Node, int]] = []

    def _add_labels(self, node: _Node, labels: Iterable[int]) -> _Node:
        for label in labels:
            if label not in node.children:
                node.children[label] = _Node()
                self._pending_edges.append((node, label))
            node = node.children[label]
        return node

    def _add_prefix(self, prefix: Prefix) -> _Node:
        words, cached_count = prefix.words, len(prefix.words)
        while (node := self._nodes.get(words[:cached_count])) is None:
            cached_count -= 1
        for i in range(cached_count, len(words)):
            node = self._add_labels(node, self.scorer.encode_word(words[i]))
            self._nodes[words[: i + 1]] = node
        if prefix.ended:
            return self._add_labels(node, [FINAL])
        if not prefix.partial:
            return node
        return self._add_labels(node, self.scorer.encode_partial_word(prefix.partial))

    def _score_pending_edges(self) -> None:
        """Scores the new edges, in batches of those whose parent has a state."""
        edges, self._pending_edges = self._pending_edges, []
        while edges:
            batch = [edge for edge in edges if hasattr(edge[0], "state")]
            edges = [edge for edge in edges if not hasattr(edge[0], "state")]
            parents = [parent for parent, _ in batch]
            labels = np.array([label for _, label in batch])
            values, state = self.scorer.step(*_gather_states(parents), labels)
            totals = (values + [parent.totals for parent in parents]).tolist()
            for row, (parent, label) in enumerate(batch):
                child = parent.children[label]
                child.totals = totals[row]
                child.state = tuple([array[row : row + 1] for array in state])

    def score_prefixes(self, prefixes: Sequence[Prefix]) -> np.ndarray:
        """Returns the (prefixes, features) totals, with the scorer's look-ahead."""
        new = {x: self._add_prefix(x) for x in prefixes if x not in self._values}
        self._score_pending_edges()
        self._values.update((prefix, node.totals) for prefix, node in new.items())
        has_look_ahead = type(self.scorer).look_ahead != IncrementalScorer.look_ahead
        if has_look_ahead and (unfinished := [x for x in new if x.partial]):
            nodes, words = [new[x] for x in unfinished], [x.partial for x in unfinished]
            estimates = self.scorer.look_ahead(*_gather_states(nodes), words)
            totals = (estimates + [node.totals for node in nodes]).tolist()
            self._values.update(zip(unfinished, totals, strict=True))
        values = np.array([self._values[prefix] for prefix in prefixes])
        return values.reshape(len(prefixes), len(self.scorer.features))


class PrefixScorer:
    """Scores prefixes with an LM, and caches its states until :meth:`forget`.

    An ended prefix gets the LM's log probability of that sentence. A word LM gives a
    partial word the probability of all its completions, and other LMs read its
    characters or pieces. For a word LM, an OOV word scores the log probability of its
    spelling minus ``unknown_penalty``, and unsegmented text is read as the fewest
    in-vocabulary words.

    Args:
        model: Any language model, or its path.
        unknown_penalty: The negative log of a word LM's OOV rate.
        in_context: How many completions of a partial word a word LM scores in context.
            The others count with their unigram probability.
    """

    def __init__(
        self,
        model: LanguageModel | PathLike,
        unknown_penalty: float = UNKNOWN_PENALTY,
        in_context: int = 4,
    ) -> None:
        check_range("`unknown_penalty`", unknown_penalty, 0, 1000)
        self.model, self._word_scorer = as_model(model), None
        if self.model.vocab.units.kind == "word":
            self._word_scorer = LookAheadScorer(self.model, unknown_penalty, in_context)
        self._cache = PrefixCache(self._word_scorer or LmScorer(self.model))
        self._get_words = lru_cache(maxsize=1 << 14)(self._segment_text)

    def forget(self) -> None:
        """Frees all cached states."""
        self._cache = PrefixCache(self._cache.scorer)
        if self._word_scorer:
            self._word_scorer.oov_words.clear()

    def _segment_text(self, text: str, is_partial: bool) -> list[str]:
        assert self._word_scorer
        is_prefix = self._word_scorer.has_prefix if is_partial else None
        return segment_words(text, self.model.vocab, is_prefix)

    def segment(self, prefix: Prefix) -> Prefix:
        """Returns ``prefix`` in a word LM's words. Other LMs leave it unchanged."""
        if prefix.is_segmented or self._word_scorer is None:
            return prefix
        words = [word for text in prefix.words for word in self._get_words(text, False)]
        *finished, partial = self._get_words(prefix.partial, True) or [""]
        return Prefix((*words, *finished), partial, prefix.ended)

    def __call__(self, prefixes: Sequence[Prefix]) -> np.ndarray:
        """Returns the natural-log score of each prefix, from the sentence's start."""
        return self._cache.score_prefixes(list(map(self.segment, prefixes)))[:, 0]
