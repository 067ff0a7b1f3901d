"""Writes the stand-in's acoustic model with the files and names of icefall's export.

The graphs are in ONNX's text syntax, as torch's exporters differ between its versions.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

_HEADER = '<ir_version: 7, opset_import: ["" : 13]> model '
_ENCODER = """(float[N, T, {bin_count}] x, int64[N] x_lens)
    => (float[N, U, {size}] {output}, int64[N] {lengths})
{{
    centered = Sub(x, encoder_mean)
    rectified = Relu(centered)
    channels = Transpose<perm = [0, 2, 1]>(rectified)
    first = Conv<strides = [{stride}], pads = [{padding}, {padding}]>(
        channels, encoder_layers_0_weight, encoder_layers_0_bias)
    hidden = Relu(first)
    second = Conv<pads = [1, 1]>(hidden, encoder_layers_2_weight, encoder_layers_2_bias)
    activated = Relu(second)
    encoded = Transpose<perm = [0, 2, 1]>(activated)
    matrix = Transpose({layer}_weight)
    product = MatMul(encoded, matrix)
    projected = Add(product, {layer}_bias)
    {output} = {activation}(projected)
    stride = Constant<value_int = {stride}>()
    {lengths} = Div(x_lens, stride)
}}"""
_DECODER = """(int64[N, 2] y) => (float[N, {width}] decoder_out)
{{
    embedded = Gather(decoder_embedding_weight, y)
    joined = Flatten(embedded)
    decoder_out = Gemm<transB = 1>(
        joined, joiner_decoder_proj_weight, joiner_decoder_proj_bias)
}}"""
_JOINER = """(float[N, {width}] encoder_out, float[N, {width}] decoder_out)
    => (float[N, {vocab_size}] logit)
{{
    sum = Add(encoder_out, decoder_out)
    activated = Tanh(sum)
    logit = Gemm<transB = 1>(
        activated, joiner_output_linear_weight, joiner_output_linear_bias)
}}"""


def export_onnx(state: Mapping[str, np.ndarray], stride: int, directory: Path) -> None:
    """Writes ``model.onnx`` for CTC, and ``{encoder,decoder,joiner}.onnx``.

    Args:
        state: The ``state_dict`` of ``csj_stand_in_model.Model``.
        stride: Its subsampling factor.
        directory: An existing output directory.
    """
    weights = {name.replace(".", "_"): array for name, array in state.items()}
    vocab_size, width = weights["ctc_output_weight"].shape
    sizes = {
        "vocab_size": vocab_size,
        "width": width,
        "bin_count": len(weights["encoder_mean"]),
        "stride": stride,
        "padding": stride // 2,
    }

    def save_graph(name: str, template: str, metadata: dict, **fields: object) -> None:
        model = onnx.parser.parse_model(_HEADER + template.format(**sizes, **fields))
        used_names = {key for node in model.graph.node for key in node.input}
        for key in sorted(used_names.intersection(weights)):
            tensor = onnx.numpy_helper.from_array(weights[key], key)
            model.graph.initializer.append(tensor)
        onnx.helper.set_model_props(
            model, {key: str(value) for key, value in metadata.items()}
        )
        onnx.save(model, directory / f"{name}.onnx")

    for name, layer, size, activation, output, lengths in (
        ("model", "ctc_output", vocab_size, "LogSoftmax", "log_probs", "len"),
        ("encoder", "joiner_encoder_proj", width, "Identity", "encoder_out", "lens"),
    ):
        fields = {"layer": layer, "size": size, "activation": activation}
        fields |= {"output": output, "lengths": f"{output}_{lengths}"}
        save_graph(name, _ENCODER, {"model_type": "tdnn"}, **fields)
    save_graph("decoder", _DECODER, {"context_size": 2, "vocab_size": vocab_size})
    save_graph("joiner", _JOINER, {"joiner_dim": width})
