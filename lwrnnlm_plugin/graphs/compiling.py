"""From an n-gram model and a lang dir to G, LG or HLG."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, check_choice, create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.progress import log
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.storage import check_writable
from lwrnnlm_plugin.core.symbols import BOS, EOS, SPECIAL_WORDS, UNK
from lwrnnlm_plugin.fst.k2_files import write_pt
from lwrnnlm_plugin.fst.openfst_files import is_openfst_name, write_openfst
from lwrnnlm_plugin.graphs.coverage import check_coverage
from lwrnnlm_plugin.graphs.ctc import add_ctc_topology
from lwrnnlm_plugin.graphs.forecast import forecast_arc_count
from lwrnnlm_plugin.graphs.grammar import Grammar, build_grammar
from lwrnnlm_plugin.graphs.lang import BACKOFF, RESERVED_SYMBOLS, Lang
from lwrnnlm_plugin.graphs.limits import SizeLimit
from lwrnnlm_plugin.graphs.prefix_trees import build_lg, expand_pronunciations
from lwrnnlm_plugin.graphs.weights import GraphWeights, classify_labels
from lwrnnlm_plugin.lm.loading import as_ngram
from lwrnnlm_plugin.lm.ngram.model import NgramModel
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.text.symbol_table import is_special_token
from lwrnnlm_plugin.text.word_fragments import is_fragment

GRAPHS = ("G", "LG", "HLG")
# A model trained without <unk> gives it almost no probability, but speech has OOV
# words.
_MIN_OOV_PROBABILITY = 0.05


@dataclass(frozen=True)
class GraphSize:
    """The size of a graph that was written, as k2 counts it."""

    states: int
    arcs: int


def load_compilable_model(model: LanguageModel | PathLike) -> NgramModel:
    """Loads a model, which must be an n-gram that can end a sentence."""
    ngram = as_ngram(model, "A graph")
    if not np.isfinite(ngram.logp[1 + EOS]):
        raise LwrnnlmError("The model cannot end a sentence. Give one that has </s>.")
    return ngram


def _has_longer_units(lang: Lang, model: NgramModel) -> bool:
    words = [
        word
        for word in lang.word_ids
        if word not in RESERVED_SYMBOLS and not is_fragment(word)
    ]
    return (
        sum(len(word) > 1 and word not in model.vocab for word in words)
        > len(words) / 2
    )


def _map_word_labels(model: NgramModel, lang: Lang, lexicon_only: bool) -> np.ndarray:
    """Returns the lang dir's label for each word of the model, or 0."""
    labels = np.array(
        [lang.word_ids.get(word, 0) for word in model.vocab.words], np.int32
    )
    labels[[BOS, EOS, UNK]] = 0, 0, lang.unknown
    if lexicon_only:
        labels *= np.isin(labels, [word for _, word in lang.pronunciations])
    # Single letters are words too, so a character model can have full coverage.
    is_token_model = model.vocab.units.kind != "word" or (
        lexicon_only and set(lang.tokens).issuperset(model.vocab.words[UNK + 1 :])
    )
    if is_token_model and _has_longer_units(lang, model):
        raise LwrnnlmError(
            f"The units do not match: the model predicts tokens, and {lang.directory} "
            "lists words. Train the model on words."
        )
    first = len(SPECIAL_WORDS)
    examples = " ".join(lang.words[len(lang.words) // 2 :][:5])
    check_coverage(
        model.vocab.words[first:],
        labels[first:] != 0,
        "The lang dir",
        "the model's words",
        f"Its own words include {examples!r}. Both need the same case, script and "
        "units (words or tokens); `lwrnnlm lang` builds a matching lang dir.",
        np.exp(model.logp[1 + first : 1 + len(labels)], dtype=np.float64),
    )
    return labels


def _get_unknown_score(model: NgramModel) -> float:
    return max(float(model.logp[1 + UNK]), math.log(_MIN_OOV_PROBABILITY))


def _add_missing_words(
    grammar: Grammar, model: NgramModel, lang: Lang, lexicon_only: bool
) -> Grammar:
    """Adds a unigram for each word of the lang dir that the model lacks.

    They share the probability of ``<unk>``, but none exceeds the median unigram.
    """
    lang_labels = (
        {label for _, label in lang.pronunciations}
        if lexicon_only
        else lang.word_ids.values()
    )
    missing = [
        label
        for label in np.setdiff1d(list(lang_labels), grammar.arcs[:, 2]).tolist()
        if not is_special_token(word := lang.words[label]) and word != "!SIL"
    ]
    if not missing:
        return grammar
    unigrams = model.logp[1 + len(SPECIAL_WORDS) : 1 + len(model.vocab)]
    score = min(
        _get_unknown_score(model) - math.log(len(missing)),
        float(np.median(unigrams[np.isfinite(unigrams)])),
    )
    log.info(
        "Added %d words of the lang dir that the model lacks, such as %r, each with "
        "probability %.2g.",
        *(len(missing), lang.words[missing[0]], math.exp(score)),
    )
    return grammar.add_unigrams(np.array(missing), score)


def _has_open_vocabulary(graph: str, lang: Lang, open_vocabulary: bool | None) -> bool:
    """Returns whether the graph outputs OOV words token by token."""
    if open_vocabulary is False:
        return False
    if graph != "G" and lang.fragments:
        return True
    if open_vocabulary:
        raise LwrnnlmError(
            '`open_vocabulary=True` needs `graph="LG"` or `graph="HLG"`, and a lang '
            "dir that was built with `open_vocabulary=True`."
        )
    return False


@track_inputs("model", "lang_dir")
def compile_graph(
    model: LanguageModel | PathLike,
    lang_dir: PathLike,
    out: PathLike,
    graph: str = "HLG",
    *,
    weights: GraphWeights | None = None,
    open_vocabulary: bool | None = None,
    add_missing_words: bool = True,
    max_arcs: int | None = None,
    encoding: str = "utf-8",
) -> GraphSize:
    """Writes a decoding graph in icefall's conventions.

    Args:
        model: A back-off n-gram, or its directory or ARPA file.
        lang_dir: A directory from :func:`build_lang` or from icefall.
        out: ``*.pt`` for k2, ``*.fst`` for binary OpenFst, or ``*.fst.txt``. In
            OpenFst's formats, HLG's input labels are token ids plus 1.
        graph: ``"G"``, ``"LG"`` or ``"HLG"``.
        weights: Applied to the stored scores, for decoders that have no weights.
        open_vocabulary: Whether LG and HLG output OOV words token by token. By default
            they do if the lang dir has the labels for it.
        add_missing_words: Whether the lang dir's words that the model lacks get a
            unigram, so that they can be recognized.
        max_arcs: The maximum number of arcs. The default depends on the free memory.
        encoding: The encoding of the lang dir's text files.

    Returns:
        The numbers of states and arcs.
    """
    check_choice("`graph`", graph, GRAPHS)
    check_writable(out, is_directory=False)
    ngram, lang = load_compilable_model(model), Lang(lang_dir, encoding)
    labels = _map_word_labels(ngram, lang, lexicon_only=graph != "G")
    limit = SizeLimit(graph, ngram, max_arcs)
    limit.check_model()
    if is_open := _has_open_vocabulary(graph, lang, open_vocabulary):
        labels[UNK] = 0
    grammar = build_grammar(ngram, labels, is_open)
    if (
        weights
        and weights.unk_penalty
        and not is_open
        and not (lang.unknown and lang.unknown in grammar.arcs[:, 2])
    ):
        log.warning("`unk_penalty` changes no score: this graph has no <unk>.")
    if add_missing_words:
        grammar = _add_missing_words(grammar, ngram, lang, lexicon_only=graph != "G")
    attributes: dict[str, object] = {"words_checksum": lang.checksum}
    if graph == "G":
        if BACKOFF not in lang.word_ids:
            raise create_file_error(
                lang.directory / "words.txt",
                None,
                f"{BACKOFF} is missing, and G's back-off arcs need it. Add it after "
                "the last word.",
            )
        limit.check_forecast(len(grammar.arcs) + len(grammar.backoff_states) - 1)
        result = grammar.to_fsa(lang.word_ids[BACKOFF])
    else:
        unknown_score = _get_unknown_score(ngram) if is_open else None
        arcs = expand_pronunciations(grammar, lang)
        limit.check_forecast(
            forecast_arc_count(grammar, lang, arcs, is_open, graph == "HLG")
        )
        result = build_lg(grammar, lang, arcs, unknown_score)
        del arcs
    del grammar
    limit.check(len(result.arcs))
    if weights and weights != GraphWeights():
        label_classes = classify_labels(lang.words)
        result.scores[:] = weights.apply(
            result.scores, result.aux_labels, label_classes
        )
    if graph == "HLG":
        result, attributes["tokens"] = add_ctc_topology(
            result, limit.check, lang.symbol_table.blank_id
        )
    if is_openfst_name(out):
        write_openfst(out, result, label_shift=int(graph == "HLG"))
    else:
        write_pt(out, result, ragged=graph != "G", **attributes)
    return GraphSize(result.num_states, len(result.arcs))
