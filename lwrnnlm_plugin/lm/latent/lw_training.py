"""Training an LW model: independent Gibbs chains, one for each instance."""

import time
from functools import partial

import numpy as np

from lwrnnlm_plugin.core.checkpoints import Checkpoint, compute_cache_key
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.jobs import run_jobs
from lwrnnlm_plugin.core.progress import log, track_progress
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.lm.latent.chain import GibbsChain
from lwrnnlm_plugin.lm.latent.emission import Emission
from lwrnnlm_plugin.lm.latent.instance import Instance
from lwrnnlm_plugin.lm.latent.model import LatentModel
from lwrnnlm_plugin.lm.latent.settings import LwSettings
from lwrnnlm_plugin.lm.ngram.counting import count_ngrams
from lwrnnlm_plugin.lm.ngram.pitman_yor import estimate_pitman_yor
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.reading import Text, as_corpus

_SECONDS_BETWEEN_CHECKPOINTS = 120
_BURN_IN, _SAMPLES = 6, 4


def _encode_settings(settings: LwSettings) -> np.ndarray:
    """Returns the bytes that identify ``settings`` in stored checkpoint names."""
    # An instance does not depend on how many others there are.
    values = settings.to_dict() | {"instances": 1}
    fields = ", ".join(f"{key}={value!r}" for key, value in values.items())
    return np.frombuffer(f"LwSettings({fields})".encode(), np.uint8)


def _sample_latent_words(
    corpus: Corpus,
    settings: LwSettings,
    rng: np.random.Generator,
    checkpoint: Checkpoint,
    label: str,
) -> np.ndarray:
    order = min(settings.order, settings.chain_order)
    chain = GibbsChain(
        corpus, order, settings.alpha, settings.beta, rng, checkpoint.load()
    )
    saved_at = time.monotonic()
    for _ in track_progress(range(chain.sweeps, settings.sweeps), label, "sweep"):
        chain.sweep(settings.draws)
        if time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
            checkpoint.save(chain.to_record())
            saved_at = time.monotonic()
    return chain.get_latent_words()


def _train_instance(
    corpus: Corpus,
    settings: LwSettings,
    seed: int,
    checkpoint_dir: PathLike | None,
    index: int,
) -> Record:
    encoded_settings = _encode_settings(settings)
    key_inputs = corpus.tokens, len(corpus.vocab), encoded_settings, seed, index
    finished = Checkpoint.of(checkpoint_dir, "instance", *key_inputs)
    if record := finished.load():
        return record
    rng = np.random.default_rng([seed, index])
    label = f"LW {index + 1}/{settings.instances}"
    checkpoint = Checkpoint.of(checkpoint_dir, "chain", *key_inputs)
    latent = _sample_latent_words(corpus, settings, rng, checkpoint, label)
    counts = count_ngrams(Corpus(corpus.vocab, latent), settings.order)
    record = Instance(
        Emission.from_assignment(corpus, latent, settings.alpha, settings.beta),
        estimate_pitman_yor(corpus.vocab, counts, _BURN_IN, _SAMPLES, rng),
        assignment=latent,
    ).to_record()
    finished.save(record)
    percent = 100 * np.count_nonzero(latent != corpus.tokens) / corpus.num_words
    log.info("%s: %.0f%% of the latent words differ from the text.", label, percent)
    return record


@track_inputs("text")
def train_lw(
    text: Text,
    settings: LwSettings | None = None,
    *,
    seed: int = 0,
    workers: int | None = None,
    checkpoint_dir: PathLike | None = None,
) -> LatentModel:
    """Trains a latent words model with Pitman-Yor transitions.

    Args:
        text: A corpus, a path or a list of sentences.
        settings: The order, the number of instances and the sampler's settings.
        seed: The random seed. The model does not depend on ``workers``.
        workers: How many chains run at once.
        checkpoint_dir: A directory for checkpoints, from which a later call resumes.
    """
    corpus, settings = as_corpus(text), settings or LwSettings()
    job = partial(_train_instance, corpus, settings, seed, checkpoint_dir)
    records = run_jobs(job, range(settings.instances), workers)
    instances = [Instance.from_record(record, corpus.vocab) for record in records]
    text_key = compute_cache_key(corpus.tokens)
    return LatentModel(
        instances, {"lw": settings.to_dict(), "seed": seed, "text": text_key}
    )
