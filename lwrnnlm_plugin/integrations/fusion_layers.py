"""Deep and cold fusion: two layers for any decoder, and their frozen LM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from lwrnnlm_plugin.core.arrays import validate_ids
from lwrnnlm_plugin.core.errors import LwrnnlmError, check_range
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.symbols import EOS, UNK
from lwrnnlm_plugin.lm.protocol import LanguageModel, State
from lwrnnlm_plugin.scoring.token_scorer import TokenScorer

# Converts a batch of LM states to the input of a fusion layer.
View = Callable[[State], torch.Tensor]


class FrozenLm:
    """An LM that reads a decoder's tokens, and returns CPU tensors with no gradient.

    It is no torch module, so no optimizer or ``state_dict`` includes it.

    Args:
        model: An LM of the decoder's characters or pieces, or its path.
        tokens: The decoder's tokens: ``tokens.txt``, a list, or a sentencepiece
            processor. The LM may number them differently.
        end: The decoder's token for the end of a sentence.
    """

    def __init__(self, model: LanguageModel | PathLike, tokens: Any, end: int) -> None:
        self._scorer, self._end = TokenScorer(model, tokens), end
        self.model, labels, ids = (
            self._scorer.model,
            self._scorer.tokens,
            self._scorer.lm_ids,
        )
        check_range("`end`", end, 0, len(labels.symbols) - 1)
        if ids is None or (
            labels.kind == "char"
            and ids[labels.table.ids[labels.table.boundary]] == UNK
        ):
            raise LwrnnlmError(
                "Deep and cold fusion need an LM of the decoder's own tokens. Train it "
                "on characters with the word boundary '|', or on the pieces of the "
                "decoder's bpe.model."
            )
        ids[end] = EOS

    def start(self, size: int) -> State:
        """Returns a batch of states at the start of a sentence.

        Args:
            size: The batch size.
        """
        return self._scorer.start_batch(size)

    def advance(self, state: State, rows: Any, tokens: Any) -> State:
        """Returns a new state for each token.

        Args:
            state: A batch of states.
            rows: The row of ``state`` that each token follows.
            tokens: The decoder's tokens.
        """
        rows = validate_ids(rows, len(state[0]))
        tokens = validate_ids(tokens, len(self._scorer.tokens.symbols), len(rows))
        return self.model.advance(state, rows, self._scorer.encode_tokens(tokens))

    def logits(self, state: State) -> torch.Tensor:
        """Returns finite (batch, decoder's tokens) log probabilities.

        Args:
            state: A batch of states.
        """
        return torch.from_numpy(self._scorer.score_next_tokens(state, self._end))

    def hidden(self, state: State) -> torch.Tensor:
        """Returns the (batch, size) output of an RNN's or LRN's last hidden layer.

        Args:
            state: A batch of states.
        """
        if not hasattr(self.model, "hidden"):
            raise LwrnnlmError(
                "Deep fusion reads a hidden state, which an n-gram, a mixture or an "
                "ensemble lacks. Pass an RNN of one instance, or an LRN."
            )
        return torch.tensor(self.model.hidden(state), dtype=torch.float32)

    def read(self, sentences: Sequence[Sequence[int]], view: View) -> torch.Tensor:
        """Returns the LM's outputs under teacher forcing.

        Args:
            sentences: Tokens, with no start and no end.
            view: :meth:`logits` or :meth:`hidden`.

        Returns:
            (sentences, longest + 1, size), padded with zeros. Position ``t`` depends on
            the first ``t`` tokens.
        """
        lengths = np.array([len(sentence) for sentence in sentences])
        state, active = self.start(len(sentences)), np.arange(len(sentences))
        initial = view(state)
        outputs = initial.new_zeros(len(sentences), lengths.max() + 1, initial.shape[1])
        outputs[:, 0] = initial
        for position in range(lengths.max()):
            rows = np.flatnonzero(lengths[active] > position)
            active = active[rows]
            tokens = [sentences[i][position] for i in active.tolist()]
            state = self.advance(state, rows, tokens)
            outputs[active, position + 1] = view(state)
        return outputs


class DeepFusion(nn.Module):
    """Concatenates a decoder's state and an LM's gated one (Gulcehre et al. 2015).

    With LM state m, it returns ``[state, sigmoid(v·m + b) m]`` for the decoder's
    output layer. Train it and that layer, once both models are trained.

    Args:
        lm_size: The width of :meth:`FrozenLm.hidden`.

    Attributes:
        extra_size: How much wider the output is than the decoder's state.
    """

    def __init__(self, lm_size: int) -> None:
        super().__init__()
        self.extra_size, self.gate = lm_size, nn.Linear(lm_size, 1)
        nn.init.constant_(self.gate.bias, -1.0)

    def forward(self, state: torch.Tensor, lm_hidden: torch.Tensor) -> torch.Tensor:
        """Returns the input of the decoder's output layer.

        Args:
            state: The decoder's (..., state size) state.
            lm_hidden: The LM's (..., LM size) hidden state.
        """
        lm_hidden = lm_hidden.to(state)
        return torch.cat([state, self.gate(lm_hidden).sigmoid() * lm_hidden], -1)


class ColdFusion(nn.Module):
    """Concatenates a decoder's state and an LM's gated logits (Sriram et al. 2018).

    A layer turns the logits, minus their maximum, into m. It returns
    ``[state, sigmoid(W [state, m] + b) m]`` for the decoder's output layers. Train the
    decoder from scratch with it. Any LM of the same tokens can replace the LM.

    Args:
        state_size: The width of the decoder's state.
        num_tokens: The width of :meth:`FrozenLm.logits`.
        extra_size: The width of m.
        depth: Logits are clipped at this far below the maximum. LMs differ most, and
            to least effect, in the scores of unseen events.
    """

    def __init__(
        self, state_size: int, num_tokens: int, extra_size: int, depth: float = 12.0
    ) -> None:
        super().__init__()
        self.extra_size, self.depth = extra_size, depth
        self.project = nn.Linear(num_tokens, extra_size)
        self.gate = nn.Linear(state_size + extra_size, extra_size)

    def forward(self, state: torch.Tensor, lm_logits: torch.Tensor) -> torch.Tensor:
        """Returns the input of the decoder's output layers.

        Args:
            state: The decoder's (..., state size) state.
            lm_logits: The LM's (..., tokens) logits.
        """
        relative = (lm_logits - lm_logits.amax(-1, keepdim=True)).to(state)
        lm = self.project((1 + relative / self.depth).relu()).relu()
        gate = self.gate(torch.cat([state, lm], -1)).sigmoid()
        return torch.cat([state, gate * lm], -1)
