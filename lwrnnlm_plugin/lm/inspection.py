"""A model's settings and size, and its latent words."""

from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.core.symbols import UNK
from lwrnnlm_plugin.lm.latent.model import LatentModel
from lwrnnlm_plugin.lm.latent.settings import ViterbiSettings
from lwrnnlm_plugin.lm.latent.viterbi import ViterbiScorer
from lwrnnlm_plugin.lm.loading import as_model
from lwrnnlm_plugin.lm.protocol import LanguageModel


def _summarize_record(record: Record) -> dict[str, Any]:
    parts = {name: _summarize_record(part) for name, part in record.parts.items()}
    byte_count = sum(array.nbytes for array in record.arrays.values())
    byte_count += sum(part["bytes"] for part in parts.values())
    summary = {"kind": record.kind, "bytes": byte_count, "settings": record.settings}
    if record.kind == "ngram":
        summary["ngrams"] = np.diff(record.arrays["levels"][1:]).tolist()
    return summary | {"parts": parts}


def describe(model: LanguageModel | PathLike) -> dict[str, Any]:
    """Returns a model's kind, vocabulary, size and settings, and those of its parts.

    Args:
        model: Any model, or its path.
    """
    loaded = as_model(model)
    vocabulary = {"vocabulary": len(loaded.vocab), "unit": loaded.vocab.units.kind}
    return vocabulary | _summarize_record(loaded.to_record())


def _load_latent_model(model: LanguageModel | PathLike) -> LatentModel:
    loaded = as_model(model)
    if not isinstance(loaded, LatentModel):
        raise LwrnnlmError("The model has no latent words. Use an LW or LRN model.")
    return loaded


def latent_words(model: LanguageModel | PathLike, sentence: str) -> list[list[str]]:
    """Returns the sentence's tokens, its Viterbi path, then each instance's path.

    Args:
        model: An LW or LRN model, or its path.
        sentence: The observed text.
    """
    latent = _load_latent_model(model)
    corpus = latent.vocab.encode([sentence])
    settings = ViterbiSettings(len(latent.instances), sweeps=16)
    scorer = ViterbiScorer(latent, latent.instances, settings)
    observed, *paths = scorer.sample_candidate_paths(corpus)
    best = scorer.select_best_paths(corpus, [observed, *paths])[0]
    words = latent.vocab.words
    return [[words[i] for i in path[:-1]] for path in (observed, best, *paths)]


def substitutes(
    model: LanguageModel | PathLike, word: str, count: int = 10
) -> list[tuple[str, float]]:
    """Returns the other words most often emitted by the latent words of ``word``.

    Args:
        model: An LW or LRN model, or its path.
        word: A word of the model's training text.
        count: The maximum number of words to return.

    Returns:
        Each word with sum_h P(h | word) P(other | h), averaged over the instances.
    """
    latent = _load_latent_model(model)
    index, total = latent.vocab.ids([word], missing=-1)[0], np.zeros(len(latent.vocab))
    for instance in latent.instances:
        emission = instance.emission
        is_word = emission.words == index
        if not is_word.any():
            raise LwrnnlmError(
                f"{word!r} is not in the model's training text. Try another."
            )
        counts = np.bincount(
            emission.latent[is_word], emission.counts[is_word], len(total)
        )
        total += emission.marginalize(counts / counts.sum()) / len(latent.instances)
    # Probability times log lift keeps frequent words from always ranking first.
    lift = total * np.log(total.clip(1e-30) / emission.prior.unigram.clip(1e-30))
    ranked = [i for i in np.argsort(-lift)[: count + 3] if i >= UNK and i != index]
    return [(latent.vocab.words[i], float(total[i])) for i in ranked[:count]]
