"""Viterbi scoring: the joint probability of a sentence and its best latent path."""

from collections.abc import Sequence

import numpy as np

from lwrnnlm_plugin.core.arrays import validate_ids
from lwrnnlm_plugin.core.progress import track_progress
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.lm.latent.instance import Instance
from lwrnnlm_plugin.lm.latent.path_sampling import sample_best_paths
from lwrnnlm_plugin.lm.latent.settings import ViterbiSettings
from lwrnnlm_plugin.lm.protocol import Scorer
from lwrnnlm_plugin.text.corpus import Corpus

_BATCH_TOKENS = 500_000


def _compute_token_keys(corpus: Corpus) -> np.ndarray:
    """Keys each token by its word, and by its occurrence number within the sentence.

    The hypotheses of an N-best list then use the same random numbers for the same
    words, so that sampling noise mostly cancels between them.
    """
    sentences = np.repeat(np.arange(len(corpus)), np.diff(corpus.offsets))
    pairs = sentences * len(corpus.vocab) + corpus.tokens
    order = np.argsort(pairs, kind="stable")
    keys = corpus.tokens.astype(np.int64)
    occurrences = np.arange(len(keys)) - np.searchsorted(pairs[order], pairs[order])
    keys[order] += occurrences << 32
    return keys


class ViterbiScorer(Scorer):
    """The paper's section 4.3: LW n-grams propose paths, and the model ranks them.

    Scores are joint with the best path for the whole sentence, so they are not
    probabilities of the words. They do not depend on the other sentences of a batch.

    Args:
        model: The latent words model, which is what :meth:`save` writes.
        instances: Its instances.
        settings: How candidate paths are sampled and scored.
    """

    is_probability = False

    def __init__(
        self, model: Scorer, instances: Sequence[Instance], settings: ViterbiSettings
    ) -> None:
        self.model, self.vocab = model, model.vocab
        self.instances, self.settings = instances, settings

    def sample_candidate_paths(self, corpus: Corpus) -> list[np.ndarray]:
        """Returns the candidate paths, each with a latent word for every token."""
        keys, paths = _compute_token_keys(corpus), [corpus.tokens]
        sweeps = self.settings.sweeps
        for index, instance in enumerate(self.instances):
            rng, path = np.random.default_rng(index), corpus.tokens.copy()
            for _ in range(index, self.settings.paths, len(self.instances)):
                best = sample_best_paths(instance, corpus, path, keys, sweeps, rng)
                paths.append(best)
        return paths

    def _compute_joint_scores(self, words: np.ndarray, latent: Corpus) -> np.ndarray:
        """Scores each token with its latent word, averaging over the instances."""
        starts, lengths = latent.offsets[:-1], np.diff(latent.offsets)
        total = np.full(len(words), -np.inf)
        for instance in self.instances:
            emissions = instance.emission.compute_probabilities(words, latent.tokens)
            scores = np.log(emissions) + instance.transitions.token_scores(latent)
            if self.settings.average == "sentence":
                sums = np.cumsum(scores)
                scores = sums - np.repeat((sums - scores)[starts], lengths)
            total = np.logaddexp(total, scores)
        total -= np.log(len(self.instances))
        if self.settings.average == "token":
            return total
        # Differences of the prefixes' scores add up to Equation 7.
        steps = np.diff(total, prepend=0)
        steps[starts] = total[starts]
        return steps

    def select_best_paths(
        self, corpus: Corpus, paths: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the latent words and scores of each sentence's best given path."""
        sentence_count = len(corpus)
        stacked = Corpus(self.vocab, np.concatenate(paths))
        # Each sentence's paths are made adjacent, so that they share prefix scores.
        order = np.arange(len(stacked)).reshape(len(paths), sentence_count).T.ravel()
        latent = stacked.subset(order)
        words = corpus.tokens[corpus.positions(order % sentence_count)]
        scores = self._compute_joint_scores(words, latent)
        best = latent.sentence_sums(scores).reshape(sentence_count, -1).argmax(axis=1)
        positions = latent.positions(np.arange(sentence_count) * len(paths) + best)
        return latent.tokens[positions], scores[positions]

    def decode(self, corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
        """Returns the best path found, and its score, for every token."""
        latent = validate_ids(corpus.tokens, len(self.vocab)).copy()
        scores, offsets = np.empty(len(latent), np.float32), corpus.offsets
        batch_tokens = max(1, _BATCH_TOKENS // (self.settings.paths + 1))
        batch_starts = np.flatnonzero(np.diff(offsets[:-1] // batch_tokens)) + 1
        batches = np.split(np.arange(len(corpus)), batch_starts)
        for batch in track_progress(batches if len(corpus) else [], "Viterbi", "batch"):
            part = corpus.subset(batch)
            span = slice(offsets[batch[0]], offsets[batch[-1] + 1])
            paths = self.sample_candidate_paths(part)
            latent[span], scores[span] = self.select_best_paths(part, paths)
        return latent, scores

    def token_scores(self, corpus: Corpus) -> np.ndarray:
        return self.decode(corpus)[1]

    def to_record(self) -> Record:
        return self.model.to_record()
