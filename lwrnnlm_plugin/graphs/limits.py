"""The limit on a graph's size, which is checked before the graph is built."""

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_range
from lwrnnlm_plugin.core.memory import get_usable_memory
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.lm.ngram.model import NgramModel

# k2 indexes the four numbers of every arc with an int32.
MAX_ARCS = 500_000_000
# Peak memory while compiling: for the libraries, and for each arc.
_BASE_BYTES = 400_000_000
_BYTES_PER_ARC = {"G": 110, "LG": 110, "HLG": 80}
# Typical values, for a model that is too large for a forecast.
_ARCS_PER_NGRAM = {"G": 1, "LG": 3, "HLG": 10}


class SizeLimit:
    """The maximum number of arcs of one graph of one model."""

    def __init__(self, graph: str, model: NgramModel, max_arcs: int | None) -> None:
        if max_arcs is not None:
            check_range("`max_arcs`", max_arcs, 1, MAX_ARCS)
        self._graph, self._model = graph, model
        memory_arcs = (
            max(get_usable_memory() - _BASE_BYTES, 10**7) // _BYTES_PER_ARC[graph]
        )
        self._memory_arcs = min(MAX_ARCS, memory_arcs)
        self._max_arcs = max_arcs or self._memory_arcs

    def _describe(self, arc_count: int) -> str:
        gigabytes = (_BASE_BYTES + arc_count * _BYTES_PER_ARC[self._graph]) / 1e9
        return f"about {arc_count:,} arcs, and up to {gigabytes:.1f} GB to compile"

    def check_model(self) -> None:
        """Rejects a model whose G, which precedes the forecast, would exceed memory."""
        if (ngram_count := sum(self._model.counts)) > self._memory_arcs:
            self.check(ngram_count * _ARCS_PER_NGRAM[self._graph])

    def check_forecast(self, arc_count: int) -> None:
        """Reports an estimated number of arcs, and checks it."""
        forecast = int(float(f"{arc_count:.2g}"))
        log.info("%s will take %s.", self._graph, self._describe(forecast))
        self.check(arc_count)

    def check(self, arc_count: int) -> None:
        """Raises on too many arcs, and suggests an n-gram count that would fit."""
        if arc_count > self._max_arcs:
            # Pruning keeps the unigrams, which need more arcs than other n-grams.
            budget = int(0.7 * sum(self._model.counts) * self._max_arcs / arc_count)
            remedy = f"Prune the model first: lwrnnlm prune MODEL --max-ngrams {budget}"
            if budget < len(self._model.vocab):
                remedy = "Train the model with a smaller vocabulary"
            raise LwrnnlmError(
                f"{self._graph} would take {self._describe(arc_count)}, and the limit "
                f"(memory, or `max_arcs`) is {self._max_arcs:,} arcs. {remedy}"
            )
