"""Training an n-gram model on text."""

import numpy as np

from lwrnnlm_plugin.core.errors import check_choice, check_range
from lwrnnlm_plugin.core.memory import MemoryBudget, parse_budget
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.symbols import MAX_ORDER
from lwrnnlm_plugin.lm.ngram.counting import count_ngrams
from lwrnnlm_plugin.lm.ngram.kneser_ney import estimate_kneser_ney
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.pitman_yor import estimate_pitman_yor
from lwrnnlm_plugin.text.reading import Text, as_corpus

SMOOTHINGS = ("mkn", "hpy")


@track_inputs("text")
def train_ngram(
    text: Text,
    order: int,
    smoothing: str = "mkn",
    *,
    burn_in: int = 20,
    samples: int = 10,
    seed: int = 0,
    memory: int | str | None = None,
) -> NgramModel:
    """Trains an n-gram model.

    Args:
        text: A corpus, a path or a list of sentences.
        order: The n-gram order, from 1 to 9.
        smoothing: ``"mkn"``, modified Kneser-Ney, or ``"hpy"``, Pitman-Yor.
        burn_in: For ``"hpy"``, the Gibbs sweeps before the first sample.
        samples: For ``"hpy"``, the number of samples to average.
        seed: For ``"hpy"``, the sampler's random seed.
        memory: The memory limit for counts and Kneser-Ney estimates, in bytes or like
            ``"4G"``. By default half of the available memory. Larger arrays go to
            temporary files, which does not change the model.
    """
    check_choice("`smoothing`", smoothing, SMOOTHINGS)
    check_range("`order`", order, 1, MAX_ORDER)
    max_bytes = None if memory is None else parse_budget(memory)
    corpus = as_corpus(text)
    budget = MemoryBudget.within(max_bytes)
    counts = count_ngrams(corpus, order, budget=budget)
    if smoothing == "mkn":
        return estimate_kneser_ney(corpus.vocab, counts, budget)
    rng = np.random.default_rng(seed)
    model = estimate_pitman_yor(corpus.vocab, counts, burn_in, samples, rng)
    model.settings["seed"] = seed
    return model
