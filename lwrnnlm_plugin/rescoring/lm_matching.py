"""Matching saved weights to LMs by content, whatever their paths and order."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_choice
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.storage import Record
from lwrnnlm_plugin.lm.protocol import Scorer
from lwrnnlm_plugin.scoring.weights import Weights

if TYPE_CHECKING:
    from lwrnnlm_plugin.rescoring.score_cache import ListScorer

MATCHING_MODES = ("content", "position")
# These kinds' settings are parameters. The others' describe the training run.
_KINDS_WITH_PARAMETERS = ("mixture", "emission", "vocabulary")


def _hash_record(record: Record) -> str:
    """Hashes a record. Saved weights hold the result, so it must never change."""
    settings = record.settings if record.kind in _KINDS_WITH_PARAMETERS else {}
    contents = {
        "kind": record.kind,
        "settings": settings,
        "arrays": {
            name: hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
            for name, array in record.arrays.items()
        },
        "files": {k: hashlib.sha256(x).hexdigest() for k, x in record.files.items()},
        "parts": {name: _hash_record(part) for name, part in record.parts.items()},
    }
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def compute_model_fingerprint(model: Scorer) -> str:
    """Hashes a model's parameters, vocabulary and units.

    Returns:
        The hash, or ``""`` for a model that cannot be saved.
    """
    try:
        record = model.to_record()
    except NotImplementedError:
        return ""
    parts = {**record.parts, "vocabulary": model.vocab.to_record()}
    return _hash_record(replace(record, parts=parts))[:16]


def _pair_keys(saved: Sequence[object], given: Sequence[object]) -> dict[int, int]:
    """Maps saved indices to distinct given indices that have an equal key."""
    indices: dict[int, int] = {}
    for saved_index, key in enumerate(saved):
        for index, other in enumerate(given):
            if other == key and index not in indices.values():
                indices[saved_index] = index
                break
    return indices


def match_weights(
    weights: Weights,
    lms: Sequence[ListScorer],
    subtract: Sequence[ListScorer] = (),
    match_lms: str = "content",
) -> Weights:
    """Returns the weights with the names, fingerprints and order of the given LMs.

    Args:
        weights: If they have no fingerprints, LMs are matched by path if all of their
            paths are the saved ones, and otherwise by position.
        lms: The LMs to add.
        subtract: The LMs to subtract.
        match_lms: ``"content"`` refuses any LM that the weights were not tuned for.
            ``"position"`` gives the n-th LM the n-th saved weight, unchecked.
    """
    check_choice("`match_lms`", match_lms, MATCHING_MODES)
    expected_count = len(weights.lms) - weights.subtracted
    if (len(lms), len(subtract)) != (expected_count, weights.subtracted):
        raise LwrnnlmError(
            f"The weights are for {expected_count} `lms` and {weights.subtracted} "
            f"`subtract` ({', '.join(weights.lms)}), but {len(lms)} and "
            f"{len(subtract)} were given. Pass the same models, or tune again."
        )
    scorers = [*lms, *subtract]
    names = tuple(scorer.name for scorer in scorers)
    fingerprints = tuple(x.fingerprint for x in scorers if weights.lm_fingerprints)
    indices = {index: index for index in range(len(scorers))}
    if match_lms == "content":
        saved, given = (
            [(key, index < len(lms)) for index, key in enumerate(keys)]
            for keys in (
                weights.lm_fingerprints or map(os.path.abspath, weights.lms),
                fingerprints or map(os.path.abspath, names),
            )
        )
        if len(pairs := _pair_keys(saved, given)) == len(scorers):
            indices = pairs
        elif fingerprints:
            extra, missing = (min(indices.keys() - x) for x in (pairs.values(), pairs))
            extra_parameter, missing_parameter = (
                "`lms`" if x < len(lms) else "`subtract`" for x in (extra, missing)
            )
            raise LwrnnlmError(
                f"The weights were not tuned for {extra_parameter} {names[extra]}: its "
                "parameters, vocabulary or units differ from those that "
                f"{missing_parameter} {weights.lms[missing]} had in tuning. Pass "
                'that model, tune again, or pass `match_lms="position"` to apply the '
                "saved weights to the given LMs in order."
            )
        else:
            log.warning(
                "The weights hold no LM fingerprints, so those of %s are applied to "
                "%s, in that order.",
                *(", ".join(weights.lms), ", ".join(names)),
            )
    terms = tuple(
        replace(term, members=tuple(indices[index] for index in term.members))
        for term in weights.terms
    )
    return replace(weights, lms=names, terms=terms, lm_fingerprints=fingerprints)
