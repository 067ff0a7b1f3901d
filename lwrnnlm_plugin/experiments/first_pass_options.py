"""Which parameters of the first pass apply to a given acoustic model and search."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from lwrnnlm_plugin.acoustic.model import AcousticModel
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.graphs.weights import GraphWeights
from lwrnnlm_plugin.search.k2_search import Beams

_MODEL_PARAMETERS = (
    "input",
    "sampling_rate",
    "device",
    "pad_frames",
    "cache_dir",
    "allow_commands",
)
_GRAPH_PARAMETERS = (
    "tune_on",
    *(field.name for field in (*fields(GraphWeights), *fields(Beams))),
)
# The options of ``lwrnnlm decode`` that need a graph.
GRAPH_OPTIONS = (
    "--lattices",
    *(f"--{name}".replace("_", "-") for name in _GRAPH_PARAMETERS),
)


def list_changed_fields(settings: Any, defaults: Any) -> list[str]:
    """Returns the names of the dataclass fields that differ from ``defaults``."""
    return [
        field.name
        for field in fields(settings)
        if getattr(settings, field.name) != getattr(defaults, field.name)
    ]


def check_parameters(
    names: Iterable[str], model: AcousticModel | None, has_graph: bool
) -> None:
    """Refuses the first of ``names`` that would have no effect.

    Args:
        names: The parameters and fields that were set, such as ``"search_beam"``.
        model: The acoustic model, or None for stored log probabilities.
        has_graph: Whether the search uses a graph, or is greedy.
    """
    if model is None:
        reasons = dict.fromkeys(_MODEL_PARAMETERS, "without `acoustic_model`")
    else:
        reasons = dict(model.get_unused_parameters())
    if not has_graph:
        reasons |= dict.fromkeys(_GRAPH_PARAMETERS, "without `graph`")
    elif model and model.with_head().head == "transducer":
        ctc_parameters = "min_active_states", "skip_margin"
        reasons |= dict.fromkeys(ctc_parameters, "with a transducer")
    else:
        reasons["max_contexts"] = "with a CTC model"
    for name in names:
        # The command's `model_input` is the field `input` of AcousticModel.
        if reason := reasons.get("input" if name == "model_input" else name):
            raise LwrnnlmError(f"`{name}` has no effect {reason}. Remove it.")
