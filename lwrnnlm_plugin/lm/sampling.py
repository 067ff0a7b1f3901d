"""Generating text from any model."""

from functools import partial
from itertools import chain

import numpy as np

from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.files import PathLike, atomic_write
from lwrnnlm_plugin.core.jobs import get_worker_count, run_jobs, run_threads
from lwrnnlm_plugin.core.progress import track_progress
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.symbols import EOS
from lwrnnlm_plugin.lm.loading import as_model
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.text.corpus import Corpus

MAX_WORDS = 900_000_000
# The range of words per shard. Larger shards allow wider batches, but there should be
# enough for many cores. Threads have no start-up cost, so small jobs that can use them
# get smaller shards.
_SHARD_WORDS, _TARGET_SHARD_COUNT = (1_000_000, 4_000_000), 32


def _sample_shards(
    model: LanguageModel, words: int, seed: int, shards: np.ndarray
) -> list[np.ndarray]:
    parts = []
    for shard in track_progress(shards.tolist(), "Sampling", "shard"):
        rng = np.random.default_rng([seed, shard])
        parts.append(model.sample(words, rng))
    return parts


@track_inputs("model")
def sample(
    model: LanguageModel | PathLike,
    words: int,
    *,
    seed: int = 0,
    workers: int | None = None,
) -> Corpus:
    """Samples whole sentences, up to the one that reaches ``words`` words.

    Args:
        model: Any model, or its path.
        words: The minimum number of words, excluding sentence ends.
        seed: The random seed. The text does not depend on ``workers``.
        workers: The number of cores to use.
    """
    check_range("`words`", words, 1, MAX_WORDS)
    loaded, (min_words, max_words) = as_model(model), _SHARD_WORDS
    uses_threads = loaded.releases_gil and words < _TARGET_SHARD_COUNT * min_words
    min_words //= 4 if uses_threads else 1
    words_per_shard = int(np.clip(words // _TARGET_SHARD_COUNT, min_words, max_words))
    if loaded.words_per_shard:
        words_per_shard, uses_threads = loaded.words_per_shard, True
    shard_count = -(-words // words_per_shard)
    run = run_threads if uses_threads else run_jobs
    job_count = min(shard_count, get_worker_count(workers))
    jobs = np.array_split(np.arange(shard_count), job_count)
    job = partial(_sample_shards, loaded, -(-words // shard_count), seed)
    tokens = np.concatenate(list(chain.from_iterable(run(job, jobs, workers))))
    ends = np.flatnonzero(tokens == EOS)
    last = min(int(np.searchsorted(ends - np.arange(len(ends)), words)), len(ends) - 1)
    return Corpus(loaded.vocab, tokens[: ends[last] + 1])


@track_inputs("corpus")
def write_text(corpus: Corpus, path: PathLike) -> None:
    """Writes one sentence per line. An empty sentence is a blank line.

    Args:
        corpus: The sentences.
        path: The output file, which is compressed if its suffix says so.
    """
    with atomic_write(path) as stream:
        for batch in np.array_split(np.arange(len(corpus)), 1 + len(corpus) // 50_000):
            lines = map(corpus.vocab.units.join, corpus.subset(batch).sentences())
            stream.write("".join(f"{line}\n" for line in lines))
