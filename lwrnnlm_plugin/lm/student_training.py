"""Training one student network on the short-context statistics of any model."""

from collections.abc import Iterator

import numpy as np

from lwrnnlm_plugin.core.jobs import derive_job_seed
from lwrnnlm_plugin.lm.latent.model import LatentModel
from lwrnnlm_plugin.lm.mixture import Mixture
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.lm.sampling import sample
from lwrnnlm_plugin.neural.model import NeuralModel
from lwrnnlm_plugin.neural.student import train_student
from lwrnnlm_plugin.text.corpus import Corpus

# The student trains on this fraction of the words that its n-gram is to cover, but
# needs a minimum to learn its new start state.
_TEXT_FRACTION, _MIN_WORDS = 0.04, 2_000_000


def _iterate_members(
    model: LanguageModel, weight: float
) -> Iterator[tuple[float, LanguageModel]]:
    """Yields the weights and members of an ensemble, each with at most one network."""
    if isinstance(model, Mixture):
        for member_weight, member in zip(model.weights, model.members, strict=True):
            assert isinstance(member, LanguageModel)
            yield from _iterate_members(member, weight * member_weight)
    elif isinstance(model, LatentModel) and model.instances[0].network:
        for instance in model.instances:
            yield weight / len(model.instances), LatentModel([instance])
    elif weight:
        yield weight, model


def find_recurrent_network(model: LanguageModel) -> NeuralModel | None:
    """Returns the first recurrent network within ``model``, or None.

    A network with a fixed window does not qualify, as it cannot distinguish an unknown
    history from the start of a sentence.
    """
    for _, member in _iterate_members(model, 1.0):
        network = (
            member.instances[0].network if isinstance(member, LatentModel) else member
        )
        if isinstance(network, NeuralModel) and not network.settings.window:
            return network
    return None


def train_student_model(
    teacher: LanguageModel,
    network: NeuralModel,
    order: int,
    words: int,
    seed: int,
    workers: int | None,
) -> NeuralModel:
    """Fine-tunes ``network`` on the teacher's text, for an n-gram of ``words`` words.

    Each member of an ensemble samples its own sentences. That averages their n-gram
    statistics, and costs one network's step per word instead of all of theirs.
    """
    word_count = max(_TEXT_FRACTION * words, min(10 * words, _MIN_WORDS))
    tokens = []
    for index, (weight, member) in enumerate(_iterate_members(teacher, 1.0)):
        count, member_seed = 1 + int(weight * word_count), derive_job_seed(seed, index)
        tokens.append(sample(member, count, seed=member_seed, workers=workers).tokens)
    text = Corpus(teacher.vocab, np.concatenate(tokens))
    return train_student(network, text, order, seed)
