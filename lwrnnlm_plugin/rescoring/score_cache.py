"""Running an LM over N-best lists once, and caching its per-token scores."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from lwrnnlm_plugin.core.arrays import concatenate_ranges
from lwrnnlm_plugin.core.checkpoints import Checkpoint, compute_cache_key
from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.jobs import get_worker_count, run_jobs, run_threads
from lwrnnlm_plugin.core.ownership import MODEL_INDEX
from lwrnnlm_plugin.core.progress import log, track_progress
from lwrnnlm_plugin.core.score_weights import Feature
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.core.symbols import EOS, UNK
from lwrnnlm_plugin.hypotheses.nbest import NBestLists
from lwrnnlm_plugin.lm.loading import as_scorer, load_model
from lwrnnlm_plugin.lm.protocol import Scorer
from lwrnnlm_plugin.metrics.coverage import compute_oov_rate
from lwrnnlm_plugin.metrics.wer import Transcripts, compute_percentage
from lwrnnlm_plugin.rescoring.lm_matching import compute_model_fingerprint
from lwrnnlm_plugin.scoring.oov_model import sum_spelling_scores
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.reading import as_corpus
from lwrnnlm_plugin.text.units import Units

# Part of each cache key. Change it when a model's scores change.
_SCORES_VERSION = "0.1.0"
_SHARD_SENTENCES = 1024
# With less work than this left, starting processes costs more than it saves.
_SECONDS_WORTH_SHARING = 6.0
# Fewer tokens than this may all be OOV even with the right LM.
_MIN_TOKENS_TO_CHECK = 100


@dataclass(frozen=True, eq=False)
class TokenScores:
    """One LM's scores of every token of some lists, including sentence ends.

    Attributes:
        vocabulary: A hash that is equal for LMs that can be interpolated per token.
        scores: Natural logs.
        unknown: True for each token outside the vocabulary.
        offsets: Hypothesis ``i`` has ``scores[offsets[i] : offsets[i + 1]]``.
        spelling: For each hypothesis, the log probability of its OOV words'
            spellings. None stands for zeros.
    """

    vocabulary: str
    scores: np.ndarray
    unknown: np.ndarray
    offsets: np.ndarray
    spelling: np.ndarray | None = None

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sums per-token values within each hypothesis."""
        return np.add.reduceat(values, self.offsets[:-1], dtype=np.float64)

    def compute_features(
        self, key: int, log_probs: np.ndarray
    ) -> dict[Feature, np.ndarray]:
        """Returns each hypothesis's LM, OOV and spelling features, under ``key``.

        Args:
            key: The index of the LM or its term.
            log_probs: The token scores, after flooring and any interpolation.
        """
        values = {"lm": self.sums(log_probs), "oov": self.sums(self.unknown)}
        if self.spelling is not None:
            values["spelling"] = self.spelling
        return {Feature(kind, key): column for kind, column in values.items()}

    def select_hypotheses(self, indices: np.ndarray) -> TokenScores:
        """Returns the scores of the hypotheses that have these ``indices``."""
        lengths = np.diff(self.offsets)[indices]
        tokens = concatenate_ranges(self.offsets[indices], lengths)
        offsets = np.append(0, np.cumsum(lengths))
        spelling = None if self.spelling is None else self.spelling[indices]
        return TokenScores(
            self.vocabulary,
            self.scores[tokens],
            self.unknown[tokens],
            offsets,
            spelling,
        )


@dataclass(frozen=True)
class ListScorer:
    """An LM for N-best lists, which is loaded only if its scores are not in the cache.

    Attributes:
        model: A model directory or an ARPA file. A model in memory is not cached,
            and runs in this process.
        scoring: ``"marginal"`` or ``"viterbi"``.
        cache_dir: The score cache, keyed by the content of the model and the lists.
        units: The tokenization of an ARPA file's LM.
        workers: The most threads or processes. The scores do not depend on it.
        encoding: The text encoding of an ARPA file.
    """

    model: Scorer | PathLike
    scoring: str = "marginal"
    cache_dir: PathLike | None = None
    units: Units | None = None
    workers: int | None = None
    encoding: str = "utf-8"
    _last_scores: dict[str, TokenScores] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        """The LM's name in messages and saved weights."""
        in_memory = isinstance(self.model, Scorer)
        return type(self.model).__name__ if in_memory else str(self.model)

    @cached_property
    def scorer(self) -> Scorer:
        """The loaded model."""
        if isinstance(self.model, Scorer):
            return as_scorer(self.model, self.scoring)
        loaded = load_model(self.model, units=self.units, encoding=self.encoding)
        return as_scorer(loaded, self.scoring)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the model's parameters, by which saved weights identify it."""
        entry = self._get_cache_entry("fingerprint", "")
        if (record := entry.load()) is None:
            value = compute_model_fingerprint(self.scorer)
            entry.save(record := Record("fingerprint", {"value": value}))
        return record.settings["value"]

    @cached_property
    def _content_hash(self) -> str:
        """Hashes an ARPA file, or a directory's index of checksums."""
        path = Path(self.name)
        digest = hashlib.sha256(
            _serialize_units(self.units if path.is_file() else None)
        )
        digest.update(self.encoding.encode())
        try:
            with open(path / MODEL_INDEX if path.is_dir() else path, "rb") as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
        except OSError:
            raise create_file_error(
                path, None, "no model is here. Pass a model directory or an ARPA file."
            ) from None
        return digest.hexdigest()

    def _get_cache_entry(self, scoring: str, key: str) -> Checkpoint:
        if self.cache_dir is None or isinstance(self.model, Scorer):
            return Checkpoint()
        return Checkpoint.of(
            self.cache_dir, _SCORES_VERSION, self._content_hash, scoring, key
        )

    def __call__(self, lists: NBestLists) -> TokenScores:
        """Returns the scores of all hypotheses."""
        if lists.content not in self._last_scores:
            self._last_scores.clear()
            self._last_scores[lists.content] = self._load_or_score(lists)
        return self._last_scores[lists.content]

    def _load_or_score(self, lists: NBestLists) -> TokenScores:
        entry = self._get_cache_entry(self.scoring, lists.content)
        record = entry.load()
        if record is None and self.scoring != "marginal" and self.scorer.is_probability:
            # With no latent words, both scorings are equal.
            entry = self._get_cache_entry("marginal", lists.content)
            record = entry.load()
        if record is None:
            log.info("Scoring %s with %s", lists.name, self.name)
            record = self._score_lists(lists)
            entry.save(record)
        arrays = (record.arrays[key] for key in ("scores", "unknown", "offsets"))
        result = TokenScores(record.settings["vocabulary"], *arrays)
        word_count = len(result.unknown) - len(lists.texts)
        if (rate := compute_percentage(int(result.unknown.sum()), word_count)) > 50:
            log.warning(
                "%s knows only %.1f%% of the tokens of %s. Check case and units.",
                *(self.name, 100 - rate, lists.name),
            )
        return replace(result, spelling=self._load_spelling_scores(lists, result))

    def _load_spelling_scores(
        self, lists: NBestLists, tokens: TokenScores
    ) -> np.ndarray | None:
        if not tokens.unknown.any():
            return None
        entry = self._get_cache_entry("spelling", lists.content)
        if (record := entry.load()) is None:
            indices = np.flatnonzero(tokens.sums(tokens.unknown))
            texts, totals = (
                [lists.texts[i] for i in indices],
                np.zeros(len(lists.texts)),
            )
            totals[indices] = sum_spelling_scores(self.scorer.vocab, texts)
            entry.save(record := Record("spelling", arrays={"totals": totals}))
        return record.arrays["totals"]

    def oov_rate(self, refs: Transcripts) -> float:
        """Returns the percentage of the references' tokens that are OOV."""
        entry = self._get_cache_entry(
            "oov rate", compute_cache_key(list(refs.values()))
        )
        if (record := entry.load()) is None:
            rate = compute_oov_rate(refs, self.scorer.vocab)
            entry.save(record := Record("oov rate", {"rate": rate}))
        return record.settings["rate"]

    def _score_lists(self, lists: NBestLists) -> Record:
        vocab = self.scorer.vocab
        corpus = vocab.encode(lists.texts)
        if corpus.num_words >= _MIN_TOKENS_TO_CHECK:
            as_corpus(corpus, vocab, f"{lists.name} under {self.name}")
        # Sorted hypotheses share the longest prefixes, wherever a batch ends.
        get_text = lists.texts.__getitem__
        order = np.array([i for x in lists.spans() for i in sorted(x, key=get_text)])
        shard_size = max(_SHARD_SENTENCES, getattr(self.scorer, "batch_size", 0))
        shards = np.split(order, range(shard_size, len(order), shard_size))
        scores = np.empty(len(corpus.tokens), np.float32)
        results = self._score_shards(
            [corpus.tokens[corpus.positions(x)] for x in shards]
        )
        with track_progress(None, self.name, "hypothesis", len(order)) as bar:
            for shard, result in zip(shards, results, strict=True):
                scores[corpus.positions(shard)] = result
                bar.update(len(shard))
        key = compute_cache_key(sorted(vocab.words), _serialize_units(vocab.units))
        arrays = {"scores": scores, "unknown": ~corpus.known, "offsets": corpus.offsets}
        return Record("token scores", {"vocabulary": key}, arrays)

    def _score_shards(self, shards: list[np.ndarray]) -> Iterator[np.ndarray]:
        """Scores shards in this process, until worker processes would be faster."""
        if self.scorer.releases_gil:
            yield from run_threads(self.score_tokens, shards, self.workers)
            return
        can_use_processes = (
            not isinstance(self.model, Scorer) and get_worker_count(self.workers) > 1
        )
        if can_use_processes:
            # The first call loads kernels, so it is not timed.
            self.score_tokens(np.array([UNK, EOS], np.int32))
        start, scored_count, token_count = time.perf_counter(), 0, sum(map(len, shards))
        for done_count, tokens in enumerate(shards, 1):
            yield self.score_tokens(tokens)
            elapsed = time.perf_counter() - start
            scored_count += len(tokens)
            # The time of a single short shard is too noisy to extrapolate far.
            remaining = elapsed * min(token_count / scored_count - 1, 20)
            if can_use_processes and remaining > _SECONDS_WORTH_SHARING:
                source = self.name, self.scoring, self.units, self.encoding
                jobs = [(source, x) for x in shards[done_count:]]
                yield from run_jobs(_score_shard, jobs, self.workers)
                _load_scorer.cache_clear()
                return

    def score_tokens(self, tokens: np.ndarray) -> np.ndarray:
        """Scores sentences that are already encoded."""
        return self.scorer.token_scores(Corpus(self.scorer.vocab, tokens))


def _serialize_units(units: Units | None) -> bytes:
    units = units or Units()
    text = f"Units(kind={units.kind!r}, boundary={units.boundary!r})"
    return text.encode() + units.piece_model


@lru_cache(maxsize=1)
def _load_scorer(
    path: str, scoring: str, units: Units | None, encoding: str
) -> ListScorer:
    return ListScorer(path, scoring, units=units, encoding=encoding)


def _score_shard(
    job: tuple[tuple[str, str, Units | None, str], np.ndarray],
) -> np.ndarray:
    return _load_scorer(*job[0]).score_tokens(job[1])
