"""Training an LRN from an LW, as in section 4.2 of the paper."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lwrnnlm_plugin.core.checkpoints import compute_cache_key
from lwrnnlm_plugin.core.errors import LwrnnlmError, check_range
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.jobs import derive_job_seed, run_jobs
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.lm.latent.instance import Instance
from lwrnnlm_plugin.lm.latent.model import LatentModel
from lwrnnlm_plugin.lm.latent.path_sampling import sample_best_paths
from lwrnnlm_plugin.lm.latent.settings import MarginalSettings
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.neural.model import NeuralModel
from lwrnnlm_plugin.neural.settings import NetworkSettings
from lwrnnlm_plugin.neural.training import get_initial_networks, train_network
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.reading import Text, as_corpus

# A network's step costs far more than an n-gram's, so an LRN's beam is narrower.
_SEARCH = MarginalSettings(beam=4, candidates=8, floor=0.03)


@dataclass(frozen=True)
class _TrainingJob:
    instance: Instance
    init: NeuralModel | None
    seed: int
    label: str


def infer_latent_text(
    instance: Instance,
    corpus: Corpus,
    candidates: int,
    rng: np.random.Generator,
    initial_path: np.ndarray | None = None,
) -> Corpus:
    """Returns each sentence's best of ``candidates`` Gibbs samples (Equation 6)."""
    path = np.array(corpus.tokens if initial_path is None else initial_path)
    best = sample_best_paths(
        instance, corpus, path, np.arange(len(path)), candidates, rng
    )
    return Corpus(corpus.vocab, best, corpus.oov)


def _train_transitions(
    corpus: Corpus,
    valid: Corpus,
    settings: NetworkSettings,
    candidates: int,
    checkpoint_dir: PathLike | None,
    job: _TrainingJob,
) -> NeuralModel:
    rng, instance = np.random.default_rng(job.seed), job.instance
    return train_network(
        infer_latent_text(instance, corpus, candidates, rng, instance.assignment),
        infer_latent_text(instance, valid, candidates, rng),
        settings,
        seed=job.seed,
        init=job.init,
        checkpoint_dir=checkpoint_dir,
        label=job.label,
    )


@track_inputs("lw", "text", "valid", "init")
def train_lwrnn(
    lw: LanguageModel,
    text: Text,
    valid: Text,
    settings: NetworkSettings | None = None,
    *,
    instances: int | None = None,
    candidates: int = 8,
    init: LanguageModel | None = None,
    warm_start: bool = True,
    seed: int = 0,
    workers: int | None = None,
    checkpoint_dir: PathLike | None = None,
) -> LatentModel:
    """Trains one network on each LW instance's latent words, and keeps its emissions.

    Args:
        lw: A model from :func:`train_lw`.
        text: The training text, normally the LW's own.
        valid: Validation text, whose latent words decide when to stop.
        settings: The networks' shape and training.
        instances: How many of the LW's instances to use. By default, all.
        candidates: The paper's M: Gibbs samples to pick each sentence's path from.
        init: A word-level RNN, or an ensemble of them, to start from.
        warm_start: Whether to train such an RNN first, if there is no ``init`` and
            more than one instance.
        seed: The random seed. The model does not depend on ``workers``.
        workers: How many networks train at once.
        checkpoint_dir: A directory for checkpoints, from which a later call resumes.
    """
    if not isinstance(lw, LatentModel):
        raise LwrnnlmError(
            "`lw` is not a latent words model. Train one with 'lwrnnlm train lw'."
        )
    count = len(lw.instances) if instances is None else instances
    check_range("`instances`", count, 1, len(lw.instances))
    check_range("`candidates`", candidates, 1)
    corpus, valid = as_corpus(text, lw.vocab), as_corpus(valid, lw.vocab)
    settings = settings or NetworkSettings()
    initial_networks = get_initial_networks(init, lw.vocab) if init else []
    if warm_start and not initial_networks and count > 1:
        initial_networks = [
            train_network(
                corpus, valid, settings, seed=seed, checkpoint_dir=checkpoint_dir
            )
        ]
    base_instances = [
        replace(instance, network=None, assignment=None)
        for instance in lw.instances[:count]
    ]
    # On the LW's own text, sampling continues from each chain's last assignment.
    is_same_text = lw.settings.get("text") == compute_cache_key(corpus.tokens)
    sources = lw.instances if is_same_text else base_instances
    jobs = [
        _TrainingJob(
            sources[i],
            initial_networks[i % len(initial_networks)] if initial_networks else None,
            derive_job_seed(seed, i),
            f"LRN {i + 1}/{count}",
        )
        for i in range(count)
    ]
    train = partial(
        _train_transitions, corpus, valid, settings, candidates, checkpoint_dir
    )
    networks = list(run_jobs(train, jobs, workers))
    return LatentModel(
        [
            replace(instance, network=network)
            for instance, network in zip(base_instances, networks, strict=True)
        ],
        {"lw": lw.settings.get("lw"), "candidates": candidates, "seed": seed},
        _SEARCH,
    )
