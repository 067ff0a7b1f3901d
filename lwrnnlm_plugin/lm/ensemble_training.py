"""The paper's RNN LM: a mixture of networks that differ only in their seeds."""

from functools import partial

from lwrnnlm_plugin.core.errors import check_range
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.jobs import derive_job_seed, run_jobs
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.lm.mixture import Mixture
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.neural.model import NeuralModel
from lwrnnlm_plugin.neural.settings import NetworkSettings
from lwrnnlm_plugin.neural.training import get_initial_networks, train_network
from lwrnnlm_plugin.text.reading import Text, as_corpus


def _train_member(
    train: partial[NeuralModel],
    seed: int,
    initial_networks: list[NeuralModel],
    member_count: int,
    index: int,
) -> NeuralModel:
    init = initial_networks[index % len(initial_networks)] if initial_networks else None
    label = f"Network {index + 1}/{member_count}"
    return train(seed=derive_job_seed(seed, index), init=init, label=label)


@track_inputs("text", "valid", "init")
def train_rnn(
    text: Text,
    valid: Text,
    settings: NetworkSettings | None = None,
    *,
    instances: int | None = None,
    init: LanguageModel | None = None,
    seed: int = 0,
    workers: int | None = None,
    checkpoint_dir: PathLike | None = None,
) -> LanguageModel:
    """Trains a network of any architecture, or an equal mixture of several.

    Args:
        text: A corpus, a path or a list of sentences.
        valid: Validation text, which decides when to stop.
        settings: The networks' shape and training.
        instances: The number of networks. By default 1, or as many as ``init`` has.
        init: A network, or an ensemble of them, to continue training.
        seed: The random seed. The model does not depend on ``workers``.
        workers: How many networks train at once.
        checkpoint_dir: A directory for checkpoints, from which a later call resumes.
    """
    corpus = as_corpus(text, init.vocab if init else None)
    initial_networks = get_initial_networks(init, corpus.vocab) if init else []
    if instances is None:
        instances = len(initial_networks) or 1
    check_range("`instances`", instances, 1, 1000)
    valid = as_corpus(valid, corpus.vocab)
    train = partial(
        train_network, corpus, valid, settings, checkpoint_dir=checkpoint_dir
    )
    job = partial(_train_member, train, seed, initial_networks, instances)
    networks = list(run_jobs(job, range(instances), workers))
    return networks[0] if instances == 1 else Mixture(networks)
