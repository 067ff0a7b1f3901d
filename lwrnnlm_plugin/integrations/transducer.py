"""Adapters of LMs to the interfaces of icefall's transducer and CTC beam searches."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_range
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.score_weights import Feature, ScoreWeights
from lwrnnlm_plugin.core.symbols import UNK
from lwrnnlm_plugin.lm.loading import as_scorer
from lwrnnlm_plugin.lm.protocol import (
    LanguageModel,
    State,
    concatenate_states,
    select_states,
)
from lwrnnlm_plugin.scoring.token_scorer import TokenScorer
from lwrnnlm_plugin.scoring.weights import MIN_LOG_PROB
from lwrnnlm_plugin.text.corpus import Corpus

_MAX_CACHED_PREFIXES = 4096
_LM, _OOV = Feature("lm"), Feature("oov")


class _StatePacker:
    """Converts states to rows of bytes, which a search can slice and concatenate."""

    def __init__(self, model: LanguageModel) -> None:
        self._start = model.start()
        self._offsets = np.cumsum([array.nbytes for array in self._start])[:-1]

    def pack(self, state: State) -> np.ndarray:
        pairs = zip(state, self._start, strict=True)
        rows = [
            np.array(x, template.dtype).reshape(len(x), -1) for x, template in pairs
        ]
        return np.concatenate([x.view(np.uint8) for x in rows], axis=1)

    def unpack(self, rows: np.ndarray) -> State:
        pairs = zip(np.split(rows, self._offsets, axis=1), self._start, strict=True)
        return tuple(
            x.copy().view(template.dtype).reshape(len(rows), *template.shape[1:])
            for x, template in pairs
        )


class _PrefixStateCache:
    """A model's states by token prefix, for states that cannot be copied as bytes."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._start = model, model.start()
        self._states: OrderedDict[tuple[int, ...], State] = OrderedDict()

    def compute_states(self, prefixes: list[tuple[int, ...]]) -> State:
        """Returns a state for each prefix of LM ids, from its longest cached prefix."""
        states, lengths = [], []
        for prefix in prefixes:
            while prefix and prefix not in self._states:
                prefix = prefix[:-1]
            if prefix:
                self._states.move_to_end(prefix)
            states.append(self._states.get(prefix, self._start))
            lengths.append(len(prefix))
        while pending := [i for i, x in enumerate(prefixes) if lengths[i] < len(x)]:
            words = np.array([prefixes[i][lengths[i]] for i in pending])
            previous = concatenate_states([states[i] for i in pending])
            advanced = self._model.advance(previous, np.arange(len(pending)), words)
            for row, i in enumerate(pending):
                lengths[i] += 1
                states[i] = select_states(advanced, np.array([row]))
                self._states[prefixes[i][: lengths[i]]] = states[i]
        while len(self._states) > max(_MAX_CACHED_PREFIXES, 2 * len(prefixes)):
            self._states.popitem(last=False)
        return concatenate_states(states)


def _holds_references(model: LanguageModel) -> bool:
    """Returns whether the model's states refer to a key-value cache."""
    return any(array.dtype == object for array in model.start())


class TransducerLm:
    """The ``LM`` of icefall's ``modified_beam_search_lm_*`` and ``_LODR``.

    Shallow fusion needs an LM of the acoustic model's tokens. Rescoring also takes a
    word LM, and Viterbi scoring. Scores are natural logs and always finite. The LM
    runs where it was loaded, and results go to the device of the input.

    Args:
        model: A model or its path.
        tokens: The acoustic model's sentencepiece processor, ``k2.SymbolTable`` or
            ``tokens.txt``.
        lm_scale: The weight that shallow fusion reads.
        scoring: For rescoring with latent words: ``"marginal"`` or ``"viterbi"``.
        oov_penalty: In rescoring, subtracted for each OOV token.
        sos_id: The token that icefall starts and ends a sentence with. By default,
            the table's ``<sos/eos>`` or ``<s>``, or else its blank.
    """

    # icefall carries a state for "rnn", and passes whole prefixes for other types.
    lm_type = "rnn"

    def __init__(
        self,
        model: LanguageModel | PathLike,
        tokens: Any,
        lm_scale: float = 0.3,
        *,
        scoring: str = "marginal",
        oov_penalty: float = 0.0,
        sos_id: int | None = None,
    ) -> None:
        self.lm_scale, self._scorer = lm_scale, TokenScorer(model, tokens)
        self._weights = ScoreWeights({_LM: 1.0, _OOV: -oov_penalty})
        model, table = self._scorer.model, self._scorer.tokens.table
        self.sos_id = table.sentence_ids[0] if sos_id is None else sos_id
        check_range("`sos_id`", self.sos_id, 0, len(table) - 1)
        if table.texts[self.sos_id]:
            raise LwrnnlmError(
                f"`sos_id` is {self.sos_id}, which is the ordinary token "
                f"{table.symbols[self.sos_id]!r}. Omit it to use the table's own."
            )
        self._sentence_scorer = as_scorer(model, scoring)
        self._packer, self._prefix_states = (
            _StatePacker(model),
            _PrefixStateCache(model),
        )
        if _holds_references(model):
            self.lm_type = "transformer"

    def lm(self, x: torch.Tensor, y: torch.Tensor, lengths: torch.Tensor) -> Any:
        """Returns (batch, length) negative log-likelihoods of ``y``, 0 on padding.

        Args:
            x: Unused. It is ``y`` shifted right by one token.
            y: Padded tokens. Each row ends with the sentence end.
            lengths: The length of each row, including the sentence end.

        Returns:
            The tensor. For a word LM, the first column holds the total.
        """
        scorer, sizes = self._scorer, lengths.tolist()
        vocab, is_word_lm = scorer.model.vocab, scorer.lm_ids is None
        rows = [row[: size - 1] for row, size in zip(y.tolist(), sizes, strict=True)]
        if is_word_lm:
            spellings = [tuple(scorer.validate_tokens(row)) for row in rows]
            corpus = vocab.encode(map(scorer.tokens.text, spellings))
        else:
            ids = [scorer.encode_tokens(row).tolist() for row in rows]
            corpus = Corpus.from_ids(vocab, ids)
        log_probs = np.fmax(self._sentence_scorer.token_scores(corpus), MIN_LOG_PROB)
        scores = self._weights.compute_total(
            {_LM: log_probs, _OOV: corpus.tokens == UNK}
        )
        losses = np.zeros(tuple(y.shape), np.float32)
        if is_word_lm:
            losses[:, 0] = -corpus.sentence_sums(scores)
        else:
            losses[np.arange(y.shape[1]) < np.array(sizes)[:, None]] = -scores
        return torch.from_numpy(losses).to(y.device)

    def score_token(
        self,
        x: torch.Tensor,
        x_lens: torch.Tensor,
        state: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor] | None]:
        """Reads one token for each hypothesis, and scores all that may follow.

        Args:
            x: (batch, 1) tokens. With no ``state``, they start the sentence.
                If ``lm_type`` is ``"transformer"``, padded prefixes from ``sos_id`` on.
            x_lens: The lengths of those prefixes.
            state: As returned here, sliced and concatenated on axis 1.

        Returns:
            (batch, tokens) log probabilities, with the sentence end at ``sos_id``,
            and the new state: two tensors of shape (1, batch, size), or None for
            ``"transformer"``.
        """
        scorer = self._scorer
        scorer.check_token_level("shallow fusion")
        if self.lm_type == "transformer":
            rows = zip(x.tolist(), x_lens.tolist(), strict=True)
            next_state = self._prefix_states.compute_states(
                [tuple(scorer.encode_tokens(row[1:n]).tolist()) for row, n in rows]
            )
        elif state is None:
            next_state = scorer.start_batch(len(x))
        else:
            previous = self._packer.unpack(state[0][0].cpu().numpy())
            ids = scorer.encode_tokens(x[:, -1].tolist())
            next_state = scorer.model.advance(previous, np.arange(len(x)), ids)
        scores = scorer.score_next_tokens(next_state, self.sos_id)
        log_probs = torch.from_numpy(scores).to(x.device)
        if self.lm_type == "transformer":
            return log_probs, None
        packed = torch.from_numpy(self._packer.pack(next_state))[None].to(x.device)
        return log_probs, (packed, packed[:, :, :1])


class LodrLm:
    """The ``LODR_lm`` of ``modified_beam_search_LODR`` and ``_lm_rescore_LODR``.

    It needs no FST and no back-off id, backs off exactly, and gives tokens that it
    has never seen the finite score of ``<unk>``.

    Args:
        model: An LM of the acoustic model's tokens, usually a bigram, or its path.
        tokens: As for :class:`TransducerLm`.
    """

    # icefall checks the start state here, and otherwise only passes states back.
    lm = SimpleNamespace(start=0)

    def __init__(self, model: LanguageModel | PathLike, tokens: Any) -> None:
        self._scorer = TokenScorer(model, tokens)
        self._scorer.check_token_level("LODR")
        if _holds_references(self._scorer.model):
            raise LwrnnlmError(
                "`model` is a Transformer, but LODR subtracts a low-order LM. Pass a "
                "bigram of the acoustic model's tokens."
            )
        self._packer = _StatePacker(self._scorer.model)
        self._start = self._packer.pack(self._scorer.start()).tobytes()
        # A search repeats the same few steps at consecutive frames.
        cache_size = (1 << 22) // (64 + len(self._start))
        self._get_step = lru_cache(maxsize=cache_size)(self._compute_step)

    def _compute_step(self, state: bytes, label: int) -> tuple[bytes, float]:
        previous = self._packer.unpack(np.frombuffer(state, np.uint8)[None])
        ids = self._scorer.encode_tokens([label])
        values, next_state = self._scorer.step(previous, np.array([0]), ids)
        return self._packer.pack(next_state).tobytes(), -min(float(values[0, 0]), 0.0)

    def get_next_state_and_cost(
        self, state: Hashable, label: int
    ) -> tuple[list[Hashable], list[float]]:
        """Returns the one state after a token, and its negative natural-log score.

        Args:
            state: ``lm.start``, or a state that this method returned.
            label: The acoustic model's token.
        """
        next_state, cost = self._get_step(state or self._start, label)
        return [next_state], [cost]

    def score(self, sentence: str) -> float:
        """Returns a sentence's log10 probability, as KenLM does.

        Args:
            sentence: Space-separated tokens.
        """
        model = self._scorer.model
        ids = np.maximum(model.vocab.ids(sentence.split()), UNK).tolist()
        scores = model.token_scores(Corpus.from_ids(model.vocab, [ids]))
        return float(np.fmax(scores, MIN_LOG_PROB).sum(dtype=np.float64)) / math.log(10)
