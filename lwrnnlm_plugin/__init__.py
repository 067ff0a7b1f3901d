"""Latent words recurrent neural network language models for k2 and icefall.

Names are imported on first use, so that n-gram work never waits for torch or k2.
"""

from importlib import import_module
from typing import Any

from lwrnnlm_plugin.core.errors import explain_missing_extra

__version__ = "0.2.0"

_HOMES = {
    "Corpus": "text.corpus",
    "LanguageModel": "lm.protocol",
    "LwrnnlmError": "core.errors",
    "Segmenter": "text.normalization.japanese",
    "SymbolTable": "text.symbol_table",
    "Units": "text.units",
    "Vocabulary": "text.vocabulary",
    "load_model": "lm.loading",
    "read_corpus": "text.reading",
    "LwSettings": "lm.latent.settings",
    "NetworkSettings": "neural.settings",
    "Mixture": "lm.mixture",
    "train_ngram": "lm.ngram.training",
    "train_rnn": "lm.ensemble_training",
    "train_lw": "lm.latent.lw_training",
    "train_lwrnn": "lm.latent.lrn_training",
    "perplexity": "lm.perplexity",
    "sentence_scores": "lm.perplexity",
    "score_words": "lm.perplexity",
    "WordScore": "lm.perplexity",
    "describe": "lm.inspection",
    "latent_words": "lm.inspection",
    "substitutes": "lm.inspection",
    "sample": "lm.sampling",
    "write_text": "lm.sampling",
    "approximate": "lm.approximation",
    "prune": "lm.approximation",
    "mix": "lm.mixing",
    "build_lang": "graphs.lang_building",
    "compile_graph": "graphs.compiling",
    "GraphWeights": "graphs.weights",
    "export_lodr": "integrations.lodr",
    "join_spelled": "text.word_fragments",
    "decode": "experiments.first_pass",
    "Beams": "search.k2_search",
    "AcousticModel": "acoustic.model",
    "read_lattices": "hypotheses.lattice_store",
    "read_nbest": "hypotheses.nbest",
    "NBestLists": "hypotheses.nbest",
    "tune_nbest": "tuning.nbest",
    "rescore_nbest": "rescoring.nbest",
    "rescore_sets": "experiments.nbest_sets",
    "ListScorer": "rescoring.score_cache",
    "Weights": "scoring.weights",
    "count_errors": "metrics.wer",
    "score_files": "experiments.file_scoring",
    "paired_bootstrap": "metrics.bootstrap",
    "find_leaks": "metrics.coverage",
    "read_results": "experiments.results",
    "write_report": "experiments.report",
    "write_ctm": "metrics.ctm",
    "Rescorer": "integrations.icefall",
    "top_n": "integrations.icefall",
    "TransducerLm": "integrations.transducer",
    "LodrLm": "integrations.transducer",
    "Pruning": "rescoring.lattices",
    "tune_lattices": "experiments.lattice_sets",
    "rescore_lattices": "experiments.lattice_sets",
    "rescore_lattice_sets": "experiments.lattice_sets",
    "draw_nbest": "hypotheses.top_n",
    "write_nbest": "hypotheses.top_n",
    "fuse": "experiments.shallow_fusion",
    "FusionGrid": "experiments.shallow_fusion",
    "Whisper": "experiments.recognizers",
    "Ctc": "experiments.recognizers",
    "Las": "experiments.las_recognizer",
    "beam_search": "search.label_synchronous",
    "FusionWeights": "search.label_synchronous",
    "FusionBeam": "search.label_synchronous",
    "CtcDecoder": "acoustic.ctc_decoder",
    "Speller": "text.speller",
    "PrefixScorer": "scoring.prefix_scores",
    "FrozenLm": "integrations.fusion_layers",
    "DeepFusion": "integrations.fusion_layers",
    "ColdFusion": "integrations.fusion_layers",
    "LasSettings": "experiments.las_settings",
    "train_las": "experiments.las_training",
    "load_las": "experiments.las",
    "export_onnx": "integrations.onnx_export",
    "check_installation": "experiments.doctor",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explain_missing_extra(name):
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
