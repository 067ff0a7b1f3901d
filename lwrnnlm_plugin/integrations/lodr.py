"""The token n-gram that LODR subtracts, as icefall and sherpa-onnx read it."""

import numpy as np

from lwrnnlm_plugin.core.errors import create_file_error
from lwrnnlm_plugin.core.files import PathLike
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.storage import check_writable
from lwrnnlm_plugin.fst.fsa import pack_arcs
from lwrnnlm_plugin.fst.openfst_files import is_openfst_name, write_openfst
from lwrnnlm_plugin.graphs.compiling import load_compilable_model
from lwrnnlm_plugin.graphs.coverage import check_token_coverage
from lwrnnlm_plugin.graphs.grammar import build_grammar
from lwrnnlm_plugin.graphs.lang import BACKOFF, index_symbols
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.text.symbol_table import SymbolTable, list_symbols


@track_inputs("model", "tokens")
def export_lodr(
    model: LanguageModel | PathLike,
    out: PathLike,
    tokens: PathLike,
    encoding: str = "utf-8",
) -> int:
    """Writes a token n-gram as an FST that starts at state 0 and scores every token.

    A token that the model lacks gets the score of its least likely one.

    Args:
        model: An n-gram, usually a bigram, of the acoustic model's transcripts.
        out: ``*.fst`` for the binary format, or ``*.fst.txt``.
        tokens: The acoustic model's ``tokens.txt``.
        encoding: That table's encoding.

    Returns:
        The back-off id: that of ``#0``, or else the first after the tokens.
    """
    if not is_openfst_name(out):
        raise create_file_error(
            out, None, "LODR reads OpenFst. Use the suffix .fst or .fst.txt."
        )
    check_writable(out, is_directory=False)
    ngram, table = load_compilable_model(model), SymbolTable.from_file(tokens, encoding)
    table.check_blank_first(tokens, "LODR")
    backoff_id = index_symbols(list_symbols(tokens, encoding)).get(BACKOFF, len(table))
    symbols = table.get_lm_symbols(ngram.vocab.units.boundary)
    token_ids = index_symbols(symbols)
    labels = np.array([token_ids.get(word, 0) for word in ngram.vocab.words], np.int32)
    check_token_coverage(ngram.vocab, symbols, tokens)
    grammar = build_grammar(ngram, labels)
    unigrams = grammar.arcs[grammar.arcs[:, 0] == grammar.root]
    unseen = np.setdiff1d(np.arange(1, len(table)), unigrams[:, 2])
    log_probs = ngram.logp[1 : 1 + len(labels)]
    unseen_arcs = pack_arcs(
        grammar.root, grammar.root, unseen, log_probs[log_probs > -99].min()
    )
    grammar = grammar._replace(arcs=np.concatenate([grammar.arcs, unseen_arcs]))
    write_openfst(out, grammar.to_fsa(backoff_id))
    return backoff_id
