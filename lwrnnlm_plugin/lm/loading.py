"""Loading any model by its path."""

import os
from importlib import import_module
from pathlib import Path

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_choice
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.storage import Record, read_record
from lwrnnlm_plugin.lm.mixture import Mixture
from lwrnnlm_plugin.lm.ngram.arpa_reader import read_arpa
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.protocol import SCORINGS, LanguageModel, Scorer
from lwrnnlm_plugin.text.units import Units
from lwrnnlm_plugin.text.vocabulary import Vocabulary

# Imported by name, so that opening an n-gram does not load torch.
_CLASSES = {
    "ngram": ("lm.ngram.model", "NgramModel"),
    "neural": ("neural.model", "NeuralModel"),
    "latent": ("lm.latent.model", "LatentModel"),
}


def deserialize_model(record: Record, vocab: Vocabulary) -> LanguageModel:
    """Builds the model that a record describes."""
    if record.kind == "mixture":
        return Mixture.from_record(record, lambda part: deserialize_model(part, vocab))
    if record.kind not in _CLASSES:
        raise LwrnnlmError(
            f"This version has no {record.kind!r} models. Upgrade lwrnnlm_plugin."
        )
    module, name = _CLASSES[record.kind]
    cls = getattr(import_module(f"lwrnnlm_plugin.{module}"), name)
    return cls.from_record(record, vocab)


@track_inputs("path")
def load_model(
    path: PathLike, *, units: Units | None = None, encoding: str = "utf-8"
) -> LanguageModel:
    """Loads a model directory, or a plain or compressed ARPA file.

    Args:
        path: The directory or file.
        units: The tokenization of an ARPA file of characters or pieces. A model
            directory stores its own.
        encoding: The ARPA file's encoding.
    """
    if not Path(path).is_dir():
        return read_arpa(path, units, encoding)
    record = read_record(path)
    if "vocabulary" not in record.parts:
        raise LwrnnlmError(f"{path}: this directory contains no model. Check the path.")
    return deserialize_model(record, Vocabulary.from_record(record.parts["vocabulary"]))


def as_model(model: LanguageModel | PathLike) -> LanguageModel:
    """Returns a model unchanged, or loads one from a path."""
    return load_model(model) if isinstance(model, str | os.PathLike) else model


def as_scorer(model: Scorer | PathLike, scoring: str = "marginal") -> Scorer:
    """Like :func:`as_model`, with ``"marginal"`` or ``"viterbi"`` scoring."""
    check_choice("`scoring`", scoring, SCORINGS)
    scorer = model if isinstance(model, Scorer) else load_model(model)
    return scorer.with_scoring(scoring)


def collect_model_kinds(model: Scorer) -> set[str]:
    """Returns the kinds of a model and of its parts, such as ``"neural"``."""

    def collect_kinds(record: Record) -> set[str]:
        return {record.kind}.union(*map(collect_kinds, record.parts.values()))

    return collect_kinds(model.to_record())


def as_ngram(model: LanguageModel | PathLike, purpose: str) -> NgramModel:
    """Like :func:`as_model`, but raises an error naming ``purpose`` for other kinds."""
    loaded = as_model(model)
    if not isinstance(loaded, NgramModel):
        raise LwrnnlmError(
            f"{purpose} needs an n-gram. Run 'lwrnnlm approximate' on this model first."
        )
    return loaded
