"""Approximating any model by an n-gram, and an n-gram by a smaller one."""

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_choice, check_range
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.symbols import MAX_ORDER
from lwrnnlm_plugin.lm.loading import as_model, as_ngram
from lwrnnlm_plugin.lm.ngram.counting import count_ngrams
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.ngram.pitman_yor import estimate_pitman_yor
from lwrnnlm_plugin.lm.ngram.pruning import prune_ngram
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.lm.sampling import MAX_WORDS, sample

METHODS = ("auto", "distil", "sample")
# Sampled text is long, so its hyperparameters converge in a few sweeps.
_BURN_IN, _SAMPLES = 3, 2
# Singletons above this order would take most of the memory, and are mostly noise.
_SINGLETON_ORDER = 2


@track_inputs("model")
def approximate(
    model: LanguageModel | PathLike,
    order: int,
    words: int,
    *,
    method: str = "auto",
    seed: int = 0,
    workers: int | None = None,
) -> NgramModel:
    """Returns an n-gram that approximates a model. No text is written to disk.

    Args:
        model: Any model, or its path. The n-gram keeps its whole vocabulary.
        order: The n-gram's order.
        words: The length of the model's text that the n-gram is to cover, in words.
        method: ``"sample"`` generates that text, and applies Pitman-Yor smoothing to
            its counts. ``"distil"`` lists a network's own probabilities for the n-grams
            that the text is expected to contain. ``"auto"`` is ``"distil"`` if the
            model has a recurrent network, and otherwise ``"sample"``.
        seed: The random seed. The result does not depend on ``workers``.
        workers: The number of cores to use.
    """
    # These load Numba, which pruning does not need.
    from lwrnnlm_plugin.lm.distillation import distill_ngram_model
    from lwrnnlm_plugin.lm.student_training import (
        find_recurrent_network,
        train_student_model,
    )

    check_range("`order`", order, 1, MAX_ORDER)
    check_range("`words`", words, 1, MAX_WORDS)
    check_choice("`method`", method, METHODS)
    teacher = as_model(model)
    network = None if method == "sample" else find_recurrent_network(teacher)
    if network:
        student = train_student_model(teacher, network, order, words, seed, workers)
        result = distill_ngram_model(student, order, words, workers)
    elif method == "distil":
        raise LwrnnlmError(
            "`method` is 'distil', but the model has no recurrent network. "
            'Use `method="sample"`.'
        )
    else:
        counts = count_ngrams(
            sample(teacher, words, seed=seed, workers=workers), order, _SINGLETON_ORDER
        )
        rng = np.random.default_rng(seed)
        result = estimate_pitman_yor(teacher.vocab, counts, _BURN_IN, _SAMPLES, rng)
    method = "distil" if network else "sample"
    result.settings.update(method=method, words=words, seed=seed)
    return result


@track_inputs("model")
def prune(model: LanguageModel | PathLike, max_ngrams: int) -> NgramModel:
    """Prunes an n-gram by relative entropy, and re-estimates what remains.

    Args:
        model: An n-gram model, or its path.
        max_ngrams: The maximum number of n-grams of all orders, unigrams included.
    """
    return prune_ngram(as_ngram(model, "Pruning"), max_ngrams)
