"""Mixing models with weights fitted on validation text."""

from collections.abc import Sequence

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.symbols import UNK
from lwrnnlm_plugin.lm.loading import as_model
from lwrnnlm_plugin.lm.mixture import (
    Mixture,
    fit_mixture_weights,
    interpolate_log_probs,
    normalize_weights,
)
from lwrnnlm_plugin.lm.ngram.builder import remap_vocabulary
from lwrnnlm_plugin.lm.ngram.merging import merge_ngram_models
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.text.corpus import Corpus
from lwrnnlm_plugin.text.reading import Text, as_corpus, remap_corpus_ids
from lwrnnlm_plugin.text.units import Units
from lwrnnlm_plugin.text.vocabulary import Vocabulary


def _has_units(vocab: Vocabulary, units: Units) -> bool:
    """Returns whether a vocabulary's entries are tokens of ``units``."""
    if vocab.units.kind != "word" or units.kind == "word":
        return vocab.units == units
    # An ARPA file does not store its units, so they are inferred from its entries.
    words = vocab.words[UNK + 1 :]
    if units.kind == "piece":
        return set(words) <= set(units.pieces())
    return all(len(word) == 1 or word == units.boundary for word in words)


def merge_vocabularies(models: Sequence[LanguageModel]) -> Vocabulary:
    """Returns the vocabulary of the models' mixture.

    N-grams alone take the union of theirs. Other models must share one that includes
    the n-grams' words.
    """
    if not models:
        raise LwrnnlmError("`models` is empty. Pass at least one model to mix.")
    fixed_vocabs = [
        model.vocab for model in models if not isinstance(model, NgramModel)
    ]
    all_units = [model.vocab.units for model in models]
    units = max(all_units, key=lambda units: units.kind != "word")
    if not all(_has_units(model.vocab, units) for model in models):
        kinds = ", ".join(units.kind for units in all_units)
        raise LwrnnlmError(
            f"The models' units differ ({kinds}). Train them with the same unit, word "
            "boundary and BPE model."
        )
    union = Vocabulary((word for model in models for word in model.vocab.words), units)
    vocab = fixed_vocabs[0] if fixed_vocabs else union
    if len(union) > len(vocab) or any(other != vocab for other in fixed_vocabs):
        sizes = ", ".join(f"{len(model.vocab):,}" for model in models)
        raise LwrnnlmError(
            f"The models' vocabularies differ (sizes {sizes}). Train them on the same "
            "text, or with the same vocabulary file."
        )
    return vocab


def _align_vocabularies(models: Sequence[LanguageModel]) -> list[LanguageModel]:
    """Renumbers the words of the n-grams among ``models`` to match the others.

    A word that an n-gram lacks gets no probability from it.
    """
    vocab = merge_vocabularies(models)
    return [
        remap_vocabulary(member, vocab) if isinstance(member, NgramModel) else member
        for member in models
    ]


def _compute_perplexity(scores: np.ndarray) -> float:
    return float(np.exp(-scores.mean(dtype=np.float64)))


def _log_perplexities(
    models: Sequence[LanguageModel],
    corpus: Corpus,
    member_scores: Sequence[np.ndarray],
    weights: np.ndarray,
) -> None:
    """Logs each model's perplexity and the mixture's, all over the same tokens.

    Args:
        models: The models with their own vocabularies.
        corpus: The validation text, in the mixture's vocabulary.
        member_scores: Each model's score for every token, as a member of the mixture.
        weights: The mixture's weights.
    """
    is_shared, own_scores = corpus.known, list(member_scores)
    for index, model in enumerate(models):
        if len(model.vocab) < len(corpus.vocab):
            # On its own, as in `ppl`, a model scores a word that it lacks as <unk>.
            own_corpus = remap_corpus_ids(corpus, model.vocab)
            own_scores[index] = model.token_scores(own_corpus)
            is_shared = is_shared & own_corpus.known
    mixed = interpolate_log_probs(member_scores, weights)
    shared_count, known_count = is_shared.sum(), corpus.known.sum()
    log.info(
        "Weights %s. Validation perplexity: %s alone, %.2f mixed, on the %s tokens "
        "that every model knows.",
        " ".join(f"{weight:.3f}" for weight in weights),
        " ".join(f"{_compute_perplexity(row[is_shared]):.2f}" for row in own_scores),
        _compute_perplexity(mixed[is_shared]),
        f"{shared_count:,}",
    )
    if shared_count < known_count:
        log.info(
            "On the %s tokens that any model knows: %.2f mixed.",
            *(f"{known_count:,}", _compute_perplexity(mixed[corpus.known])),
        )


@track_inputs("models", "valid")
def mix(
    models: Sequence[LanguageModel | PathLike],
    valid: Text | None = None,
    *,
    weights: Sequence[float] | None = None,
    static: bool | None = None,
    scoring: str = "marginal",
) -> LanguageModel:
    """Interpolates models linearly.

    Args:
        models: Models, or their paths.
        valid: The text on which EM fits the weights.
        weights: Fixed weights, instead of fitted ones.
        static: Whether to make one back-off n-gram, which is exact only on the
            n-grams that it lists. By default, whenever all the models are n-grams.
        scoring: How latent words are scored while the weights are fitted.
    """
    loaded = [as_model(model) for model in models]
    members = _align_vocabularies(loaded)
    ngrams = [member for member in members if isinstance(member, NgramModel)]
    if static and len(ngrams) < len(members):
        raise LwrnnlmError(
            "Only n-grams can be mixed into one n-gram. Run 'lwrnnlm approximate' on "
            "the other models first, or pass `static=False`."
        )
    if valid is None and weights is None:
        raise LwrnnlmError("Pass `valid` to fit the weights on, or fixed `weights`.")
    mixture_weights = normalize_weights(weights, len(members))
    if valid is not None:
        corpus = as_corpus(valid, members[0].vocab)
        scores = [
            member.with_scoring(scoring).token_scores(corpus) for member in members
        ]
        if weights is None:
            mixture_weights = fit_mixture_weights([row[corpus.known] for row in scores])
        _log_perplexities(loaded, corpus, scores, mixture_weights)
    if static is False or len(ngrams) < len(members):
        return Mixture(members, mixture_weights)
    merged = merge_ngram_models(ngrams, mixture_weights)
    if valid is not None:
        merged_scores = merged.token_scores(corpus)[corpus.known]
        log.info("As one n-gram: %.2f.", _compute_perplexity(merged_scores))
    return merged
