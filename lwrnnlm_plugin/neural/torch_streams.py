"""Scoring and sampling whole sentences, with the states kept on a torch device.

The ``LanguageModel`` protocol passes NumPy states, which would cross the bus twice for
each token.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lwrnnlm_plugin.core.symbols import BOS
from lwrnnlm_plugin.lm.streams import iterate_prefix_levels, sample_streams
from lwrnnlm_plugin.neural.torch_device import copy_indices, report_out_of_memory
from lwrnnlm_plugin.neural.torch_encoders import DeviceState, Tensors
from lwrnnlm_plugin.neural.torch_network import TorchNetwork
from lwrnnlm_plugin.text.corpus import Corpus

# The output layer runs once for this many hidden values, of any number of levels.
_MAX_PENDING_VALUES = {"cuda": 1 << 26, "cpu": 1 << 22}


def _compute_start(
    network: TorchNetwork, weights: Tensors, dtype: torch.dtype
) -> DeviceState:
    """Returns the one state after ``<s>``."""
    initial = network.encoder.create_initial_state(network.settings)
    state = tuple(
        x if x.dtype == object else network.to_device(x).to(dtype) for x in initial
    )
    inputs = copy_indices(network.layout.rows[[BOS]], network.device)
    return network.advance_on_device(weights, state, inputs)


def _iterate_hidden(
    network: TorchNetwork, corpus: Corpus
) -> Iterator[tuple[np.ndarray, np.ndarray, Tensor, Tensor]]:
    """Yields, for each level of the corpus's prefix tree, what the output layer needs.

    Those are the tokens' positions, each token's arc, and each arc's hidden vector and
    target row.
    """
    state = _compute_start(network, network.weights, torch.float32)
    for level in iterate_prefix_levels(corpus, 0, len(corpus)):
        host_indices = np.stack([level.parents, network.layout.rows[level.words]])
        parents, targets = copy_indices(host_indices, network.device)
        state = tuple(
            x[parents] if isinstance(x, Tensor) else x[level.parents] for x in state
        )
        yield level.positions, level.arcs, state[-1], targets
        state = network.advance_on_device(network.weights, state, targets)


@report_out_of_memory()
def score_sentences(network: TorchNetwork, corpus: Corpus) -> np.ndarray:
    """Returns a float32 score for each token. Equal prefixes are evaluated once."""
    scores = network.layout.log_shares[corpus.tokens]
    limit = _MAX_PENDING_VALUES[network.device.type] // network.settings.hidden_size
    pending: list[tuple[np.ndarray, np.ndarray, Tensor, Tensor]] = []

    def score_pending() -> None:
        positions, arcs, hidden, targets = zip(*pending, strict=True)
        rows = torch.arange(arc_count, device=network.device)
        found = network.output.score_targets(
            torch.cat(hidden), rows, torch.cat(targets)
        )
        scores[np.concatenate(positions)] += network.to_numpy(found)[
            np.concatenate(arcs)
        ]
        pending.clear()

    arc_count = 0
    with network.lock:
        for positions, arcs, hidden, targets in _iterate_hidden(network, corpus):
            if arc_count >= limit:
                score_pending()
                arc_count = 0
            pending.append((positions, arcs + arc_count, hidden, targets))
            arc_count += len(targets)
        if pending:
            score_pending()
    return scores


@report_out_of_memory()
def sample_sentences(
    network: TorchNetwork,
    word_count: int,
    stream_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Returns what ``LanguageModel.sample`` does, in up to ``stream_count`` streams."""
    # Activations fit float16, whose rounding error is an eighth of bfloat16's.
    dtype = torch.float16 if network.use_half_precision else torch.float32
    weights = network.cast_encoder_weights(dtype)
    generator = network.create_generator(rng.integers(2**63))

    def emit_words(state: DeviceState) -> tuple[np.ndarray, DeviceState]:
        targets = network.output.draw_targets(state[-1], generator)
        rows = network.to_numpy(targets)
        # The device takes this step while the host picks the rows' words.
        state = network.advance_on_device(weights, state, targets)
        return network.layout.draw_words(rows, rng), state

    with network.lock:
        start = _compute_start(network, weights, dtype)
        return sample_streams(start, emit_words, word_count, stream_count)
