"""Rescoring word lattices with any LMs, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.jobs import run_threads
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.score_weights import Feature, FeatureValues
from lwrnnlm_plugin.fst.acceptor import build_acceptor
from lwrnnlm_plugin.hypotheses.lattice_store import Lattice
from lwrnnlm_plugin.hypotheses.word_lattice import (
    MAX_PATHS,
    Paths,
    WordLattice,
    build_word_lattice,
)
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.rescoring.expansion import (
    ExpandedLattice,
    compute_word_features,
    expand_lattices,
)
from lwrnnlm_plugin.rescoring.score_cache import ListScorer
from lwrnnlm_plugin.scoring.incremental import compute_extra_features, create_scorers
from lwrnnlm_plugin.scoring.lm_scorer import LmScorer, encode_spellings, to_lm_ids
from lwrnnlm_plugin.scoring.weights import Weights, check_mixture
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.labels import Labels

_DEFAULT_BEAM, _DEFAULT_MAX_ACTIVE, _NGRAM_MAX_ACTIVE = 6.0, 64, 5000
# The first pass is pruned at this multiple of the beam, as rescoring may rerank paths.
_FIRST_PASS_BEAM_FACTOR = 1.5
# A batch of lattices fits in this memory even if all of them reach max_active.
_BATCH_BYTES, _MAX_BATCH_SIZE = 1 << 30, 128
# For each arc of a level: the copies of its scorer states, and its other memory.
_STATE_COPIES, _ARC_BYTES = 4, 4000


@dataclass(frozen=True)
class Pruning:
    """How much of a lattice is rescored.

    Attributes:
        beam: An arc is dropped if its best path is estimated to be more than this
            below the best. The default is 6, or no limit if all LMs are n-grams.
        max_active: The most arcs of one lattice for each word position. The default
            is 64, or 5,000 if all LMs are n-grams.
        history: Paths that end in this many equal words share the state of a network
            or a latent-word model. n-grams always keep their whole context.
        branches: The most forks in the first pass's word lattice, which then holds at
            least as many of the best word sequences.
        num_paths: How many top paths Viterbi scoring and tuning use.
        max_arcs: The most arcs of one rescored k2 lattice.
    """

    beam: float | None = None
    max_active: int | None = None
    history: int = 3
    branches: int = 1000
    num_paths: int = 100
    max_arcs: int = 2_000_000

    def __post_init__(self) -> None:
        check_range("`beam`", self.beam or 0, 0)
        check_range("`history`", self.history, 0)
        check_range("`max_arcs`", self.max_arcs, 1)
        for name in ("max_active", "branches", "num_paths"):
            if (value := getattr(self, name)) is not None:
                check_range(f"`{name}`", value, 1, MAX_PATHS)


class LatticeRescorer:
    """Rescores lattices over one symbol table with LMs and registered scorers.

    Args:
        scorers: The LMs, in the order of ``weights.lms``. Those with no weight are
            not loaded.
        weights: The weights of all features.
        labels: The lattices' symbol table.
        pruning: How much of each lattice to rescore.
        workers: The number of threads. The results do not depend on it.

    Attributes:
        needs_sentences: Whether some LM scores only whole sentences. The expansion
            then uses its marginal scores, if it has any, to find paths for it.
    """

    def __init__(
        self,
        scorers: Sequence[ListScorer],
        weights: Weights,
        labels: Labels,
        pruning: Pruning,
        workers: int | None = None,
    ) -> None:
        self.weights, self.labels, self.pruning = weights, labels, pruning
        self._scorers = {i: scorers[i].scorer for i in weights.used}
        self._extra_names = [*weights.to_score_weights().get_extra_weights()]
        self._extra_scorers = create_scorers(self._extra_names)
        self._lms: dict[int, LmScorer] = {}
        self.needs_sentences, self._workers = False, workers
        for term in weights.terms:
            vocabs = [self._scorers[i].vocab for i in term.members]
            check_mixture({(frozenset(vocab.words), vocab.units) for vocab in vocabs})
            labels.check_model(vocabs[0])
            lms = {}
            for i in term.members:
                model = self._scorers[i]
                if not isinstance(model, LanguageModel):
                    self.needs_sentences = True
                    model = replace(scorers[i], scoring="marginal").scorer
                if isinstance(model, LanguageModel):
                    lms[i] = LmScorer(model)
            if len(lms) == len(term.members):
                self._lms |= lms
        all_scorers = [*self._lms.values(), *self._extra_scorers]
        self._state_bytes = sum(a.nbytes for x in all_scorers for a in x.start())
        beam, max_active = _DEFAULT_BEAM, _DEFAULT_MAX_ACTIVE
        if all(scorer.context_length is not None for scorer in all_scorers):
            beam, max_active = np.inf, _NGRAM_MAX_ACTIVE
        self._beam = beam if pruning.beam is None else pruning.beam
        self._max_active = pruning.max_active or max_active

    def compact(
        self, lattice: Lattice, best_labels: np.ndarray | None = None
    ) -> WordLattice:
        """Returns as much of the first pass's word lattice as the expansion can use."""
        branches, beam = self.pruning.branches, _FIRST_PASS_BEAM_FACTOR * self._beam
        return build_word_lattice(
            lattice, self.labels, branches, best_labels, beam=beam
        )

    def expand(
        self, lattices: Iterable[WordLattice], lm_scale: float = 1.0
    ) -> Iterator[ExpandedLattice]:
        """Yields each lattice, expanded by the scorers' states.

        Pruning and merging multiply the weights' terms by ``lm_scale``.
        """
        arc_bytes = _STATE_COPIES * self._state_bytes + _ARC_BYTES
        batch_size = _BATCH_BYTES // (self._max_active * arc_bytes)
        batch_size, remaining = min(_MAX_BATCH_SIZE, max(1, batch_size)), iter(lattices)

        def expand_batch(batch: list[WordLattice]) -> list[ExpandedLattice]:
            scoring = self._lms, self._extra_scorers, self.weights, lm_scale
            limits = self._beam, self._max_active, self.pruning.history
            return expand_lattices(batch, self.labels, *scoring, *limits)

        batches = iter(lambda: list(islice(remaining, batch_size)), [])
        for results in run_threads(expand_batch, batches, self._workers):
            yield from results

    def score_paths(self, lists: Sequence[Paths]) -> list[ExpandedLattice]:
        """Scores whole paths exactly, and returns each list as a lattice."""
        if not lists:
            return []
        texts = [text for paths in lists for text in paths.texts]
        features = compute_extra_features(self._extra_names, texts)
        for index, term in enumerate(self.weights.terms):
            corpora = {i: self._encode_paths(i, lists) for i in term.members}
            scores = {i: self._scorers[i].token_scores(x) for i, x in corpora.items()}
            corpus = corpora[term.members[0]]
            for kind, values in (
                ("lm", term.interpolate(scores)),
                ("oov", ~corpus.known),
            ):
                features[Feature(kind, index)] = corpus.sentence_sums(1.0 * values)
        spans = pairwise(np.cumsum([0, *(len(paths.texts) for paths in lists)]))
        return [
            self._build_union(paths, {k: x[begin:end] for k, x in features.items()})
            for paths, (begin, end) in zip(lists, spans, strict=True)
        ]

    def _encode_paths(self, lm_index: int, lists: Sequence[Paths]) -> Corpus:
        vocab, parts = self._scorers[lm_index].vocab, []
        for lattice, _, arcs, _ in lists:
            words = encode_spellings(vocab, self.labels, lattice.spellings)
            word_ids = lattice.acceptor.label[arcs.values] % len(words)
            parts.append(Ragged.from_rows(words).take(word_ids).values)
        labels = np.concatenate(parts)
        ids = to_lm_ids(vocab, labels).astype(np.int32)
        return Corpus(vocab, ids, labels >= len(vocab))

    def _build_union(
        self, paths: Paths, path_features: FeatureValues
    ) -> ExpandedLattice:
        """Returns a union of linear paths, with ``path_features`` on the last arcs."""
        (splits, arcs), lattice = paths.arcs, paths.lattice
        source, last_arcs = np.arange(len(arcs)), splits[1:] - 1
        target = source + 1
        source[splits[:-1]], target[last_arcs] = 0, len(arcs)
        union = build_acceptor(source, target, *(x[arcs] for x in lattice.acceptor[2:]))
        vocabs = {i: scorer.vocab for i, scorer in self._scorers.items()}
        by_word = compute_word_features(
            self.weights, vocabs, self.labels, lattice.spellings
        )
        features = {name: values[union.label] for name, values in by_word.items()}
        order = np.argsort(source, kind="stable")
        for name, values in path_features.items():
            features[name] = np.bincount(last_arcs, values)[order]
        return ExpandedLattice(lattice._replace(acceptor=union), features, False)


def warn_of_pruning(
    name: str, lattice_count: int, failed_count: int, capped_count: int
) -> None:
    """Warns of lattices that had no path, and of pruning beyond the beam."""
    if failed_count:
        message = "%s: %d of %d lattices have no path, and give an empty text."
        log.warning(message, name, failed_count, lattice_count)
    if capped_count:
        log.warning(
            "%s: %d of %d lattices were pruned further than the beam, to bound "
            "memory. Increase `max_active` and `branches` to keep more.",
            *(name, capped_count, lattice_count),
        )
