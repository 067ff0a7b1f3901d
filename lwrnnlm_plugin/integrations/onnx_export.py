"""Networks as ONNX files for sherpa-onnx's ``--lm`` option.

The graph is written directly, so it is the same under every torch version.
"""

from typing import Any

import numpy as np

from lwrnnlm_plugin.core.errors import LwrnnlmError, import_optional
from lwrnnlm_plugin.core.files import PathLike, atomic_write
from lwrnnlm_plugin.core.provenance import track_inputs
from lwrnnlm_plugin.core.symbols import EOS
from lwrnnlm_plugin.graphs.coverage import check_token_coverage
from lwrnnlm_plugin.lm.protocol import LanguageModel
from lwrnnlm_plugin.neural.encoder import get_layer_names
from lwrnnlm_plugin.neural.model import NeuralModel
from lwrnnlm_plugin.text.symbol_table import SymbolTable

_OPSET = 13
_IR_VERSION = 7
# Two sentencepiece models of one language can share most pieces, and sherpa-onnx would
# score all others as <unk>.
_MIN_COVERAGE = 0.9
# The indices of ONNX's input, output, forget and cell gates in our weights.
_GATE_ORDER = {"lstm": [0, 3, 1, 2], "elman": [0]}


class _GraphBuilder:
    """Collects ONNX nodes. Values are names, and arrays become constants."""

    def __init__(self) -> None:
        self.onnx = import_optional("onnx", "Exporting a network")
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def _get_name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        name = f"constant{len(self._constants)}"
        self._constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def add_node(
        self, op_type: str, count: int, *inputs: Any, **attributes: Any
    ) -> list[str]:
        """Adds a node with ``count`` outputs, and returns their names."""
        results = [f"{op_type}{len(self._nodes)}_{i}" for i in range(count)]
        names = [self._get_name(value) for value in inputs]
        node = self.onnx.helper.make_node(op_type, names, results, **attributes)
        self._nodes.append(node)
        return results

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        return self.add_node(op_type, 1, *inputs, **attributes)[0]

    def serialize(
        self,
        shapes: dict[str, list[Any]],
        outputs: dict[str, str],
        metadata: dict[str, int],
    ) -> bytes:
        """Returns the file's bytes. ``shapes`` lists both inputs and outputs."""
        helper, types = self.onnx.helper, self.onnx.TensorProto
        value_infos = {
            name: helper.make_tensor_value_info(
                name, types.INT64 if name in ("x", "x_lens") else types.FLOAT, shape
            )
            for name, shape in shapes.items()
        }
        output_nodes = [
            helper.make_node("Identity", [value], [name])
            for name, value in outputs.items()
        ]
        results = [value_infos.pop(name) for name in outputs]
        graph = helper.make_graph(
            self._nodes + output_nodes,
            "lm",
            list(value_infos.values()),
            results,
            self._constants,
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        helper.set_model_props(
            model, {name: str(value) for name, value in metadata.items()}
        )
        return bytes(model.SerializeToString())


def _add_recurrent_layers(
    op: _GraphBuilder,
    model: NeuralModel,
    words: np.ndarray,
    tokens: str,
    initial_states: list[str],
) -> tuple[str, list[list[str]]]:
    """Runs the layers over (N, L) indices into ``words``.

    Returns:
        The (L, N, hidden) outputs, and each layer's final hidden and cell states.
    """
    settings, rows = model.settings, model.layout.rows[words]
    table = model.weights["output" if settings.tied else "embedding"]
    vectors = table[rows] + table[model.layout.class_rows[rows]]
    values, final_states = op("Gather", vectors, op("Transpose", tokens)), []
    size, order = settings.hidden_size, _GATE_ORDER[settings.architecture]
    columns = np.arange(len(order) * size).reshape(-1, size)[order].ravel()
    for layer in range(settings.layers):
        input_weights, recurrent_weights, bias = (
            model.weights[name].T[None, columns] for name in get_layer_names(layer)
        )
        inputs = [
            values,
            input_weights,
            recurrent_weights,
            np.concatenate([bias, 0 * bias], axis=1),
            "",
        ]
        inputs += [op("Gather", state, [layer]) for state in initial_states]
        if settings.architecture == "lstm":
            values, *final_state = op.add_node("LSTM", 3, *inputs, hidden_size=size)
        else:
            values, *final_state = op.add_node("RNN", 2, *inputs[:6], hidden_size=size)
        values = op("Squeeze", values, [1])
        final_states.append(final_state)
    return values, final_states


def _add_output_layer(
    op: _GraphBuilder, model: NeuralModel, words: np.ndarray, hidden: str
) -> str:
    """Turns the last axis of ``hidden`` into the log probabilities of ``words``."""
    layout, rows = model.layout, model.layout.rows[words]
    logits = op("MatMul", hidden, model.weights["output"].T)
    logits = op("Add", logits, model.weights["output_bias"])
    sizes = np.diff(layout.starts)
    blocks = op.add_node("Split", len(sizes), logits, sizes, axis=-1)
    log_probs = op(
        "Concat", *(op("LogSoftmax", block, axis=-1) for block in blocks), axis=-1
    )
    terms = (
        op("Gather", log_probs, indices, axis=-1)
        for indices in (rows, layout.class_rows[rows])
    )
    return op("Sum", *terms, layout.log_shares[words])


def _build_streaming_model(
    model: NeuralModel, words: np.ndarray, metadata: dict[str, int]
) -> bytes:
    """Returns one file for both of sherpa-onnx's streaming modes.

    Shallow fusion reads the next token's column of the first output, and never the
    blank's. Rescoring reads only the blank's, as the negative log-likelihood of the
    whole hypothesis. So that column holds the total, which the states accumulate in
    one more layer: ``h0`` holds the total, and ``c0`` is 1 once a token has been read.
    """
    op, layers = _GraphBuilder(), model.settings.layers
    outputs, final_states = _add_recurrent_layers(op, model, words, "x", ["h0", "c0"])
    # Row t of the (L + 1, N, tokens) result predicts token t of x.
    hidden = op("Concat", op("Gather", "h0", [layers - 1]), outputs, axis=0)
    predictions = _add_output_layer(op, model, words, hidden)
    targets = op("Unsqueeze", op("Transpose", "x"), [2])
    scores = op("GatherElements", op("Slice", predictions, [0], [-1]), targets, axis=2)
    total, started = (op("Gather", name, [layers]) for name in ("h0", "c0"))
    # The first token of all is the sentence start, which has no score.
    first_score = op("Gather", scores, [0])
    total = op("Sub", total, op("ReduceSum", scores, [0]))
    total = op("Add", total, op("Mul", first_score, op("Sub", 1.0, started)))
    nll = op("Gather", op("Squeeze", total, [0]), [0], axis=1)
    is_blank = op("Equal", np.arange(len(words)), 0)
    hidden_states, *cells = zip(*final_states, strict=True)
    # An Elman network has no cells, so it returns the ones that it was given.
    cell_states = cells[0] if cells else [op("Slice", "c0", [0], [layers])]
    results = {
        "log_softmax": op("Where", is_blank, nll, op("Gather", predictions, -1)),
        "next_h0": op("Concat", *hidden_states, total, axis=0),
        "next_c0": op("Concat", *cell_states, op("Max", started, 1.0), axis=0),
    }
    state = [layers + 1, "N", model.settings.hidden_size]
    shapes: dict[str, list[Any]] = {"x": ["N", "L"], "log_softmax": ["N", len(words)]}
    shapes |= dict.fromkeys(["h0", "c0", "next_h0", "next_c0"], state)
    return op.serialize(shapes, results, metadata | {"num_layers": layers + 1})


def _build_offline_model(
    model: NeuralModel, words: np.ndarray, metadata: dict[str, int]
) -> bytes:
    op, boundary_id, words = _GraphBuilder(), len(words), np.append(words, EOS)
    hidden, _ = _add_recurrent_layers(
        op, model, words, op("Pad", "x", [0, 1, 0, 0], boundary_id), []
    )
    padded = op("Transpose", op("Pad", "x", [0, 0, 0, 1]))
    steps = op("Range", 0, op("Gather", op("Shape", padded), 0), 1)
    steps = op("Unsqueeze", steps, [1])
    targets = op("Where", op("Less", steps, "x_lens"), padded, boundary_id)
    log_probs = _add_output_layer(op, model, words, hidden)
    scores = op("GatherElements", log_probs, op("Unsqueeze", targets, [2]), axis=2)
    scores = op(
        "Where", op("Greater", steps, "x_lens"), 0.0, op("Squeeze", scores, [2])
    )
    nll = op("Neg", op("ReduceSum", scores, [0], keepdims=0))
    shapes = {"x": ["N", "L"], "x_lens": ["N"], "nll": ["N"]}
    return op.serialize(shapes, {"nll": nll}, metadata)


@track_inputs("model", "tokens")
def export_onnx(
    model: LanguageModel,
    path: PathLike,
    tokens: PathLike,
    streaming: bool = False,
    encoding: str = "utf-8",
) -> None:
    """Writes a token-level network for sherpa-onnx's transducer beam search.

    Offline, it takes ``x`` (N, L) and ``x_lens`` and gives each sentence's negative
    log probability ``nll``, its end included. Streaming, it takes ``x`` and the
    states ``h0`` and ``c0``, and gives the next token's ``log_softmax`` and states.
    Column 0, the blank's, is the negative log probability of all tokens read so far.

    Args:
        model: One network, trained on the acoustic model's tokens.
        path: The file to write.
        tokens: The acoustic model's ``tokens.txt``, whose ids the file uses. Tokens
            that the network lacks, such as the blank, score as ``<unk>``.
        streaming: Whether the file is for a streaming recognizer.
        encoding: The encoding of ``tokens``.
    """
    if not isinstance(model, NeuralModel):
        raise LwrnnlmError(
            "Only a single network can be exported to ONNX. Train one on the acoustic "
            "model's tokens, with `lwrnnlm train rnn --instances 1`."
        )
    if model.settings.architecture not in _GATE_ORDER:
        raise LwrnnlmError(
            "sherpa-onnx takes recurrent networks only, and this one's architecture is "
            f"{model.settings.architecture!r}. Train an LSTM."
        )
    table = SymbolTable.from_file(tokens, encoding)
    table.check_blank_first(tokens, "a neural LM")
    symbols = table.get_lm_symbols(model.vocab.units.boundary)
    check_token_coverage(model.vocab, symbols, tokens, _MIN_COVERAGE)
    words = model.vocab.ids(symbols)
    words[table.sentence_ids] = EOS
    metadata = {
        "num_layers": model.settings.layers,
        "hidden_size": model.settings.hidden_size,
        "sos_id": table.sentence_ids[0],
        "vocab_size": len(table),
    }
    data = (_build_streaming_model if streaming else _build_offline_model)(
        model, words, metadata
    )
    with atomic_write(path, "wb") as stream:
        stream.write(data)
