"""Tiny acoustic models in the formats and with the names of icefall's exports."""

import warnings

import numpy as np
import pytest

from lwrnnlm_plugin.acoustic.torch_model import find_jit_function

# Keeps every fourth frame of x, and its first `width` bins.
_SUBSAMPLE = """
    starts = Constant<value_ints = [0, 0]>()
    ends = Constant<value_ints = [1000000, {width}]>()
    axes = Constant<value_ints = [1, 2]>()
    steps = Constant<value_ints = [4, 1]>()
    {output} = Slice(x, starts, ends, axes, steps)
"""


def save_torchscript(network, path):
    """Scripts `network`, and returns the file's name."""
    script = find_jit_function("script", "_script")
    if script is None:
        pytest.skip("This torch cannot write TorchScript.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        script(network).save(str(path))
    return str(path)


def save_onnx(path, graph, metadata=None, **weights):
    """Writes a graph in ONNX's text syntax, and returns the file's name."""
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    header = '<ir_version: 7, opset_import: ["" : 13]>'
    model = onnx.parser.parse_model(f"{header} model {graph}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.helper.set_model_props(model, {k: str(v) for k, v in (metadata or {}).items()})
    onnx.save(model, path)
    return str(path)


def save_onnx_encoder(path, output, width, metadata=None, shape="N, T, 80"):
    """Writes a non-streaming model whose output is x[:, ::4, :width]."""
    graph = f"""(float[{shape}] x, int64[N] x_lens)
        => (float[N, U, {width}] {output}, int64[N] output_lens) {{
        {_SUBSAMPLE.format(width=width, output=output)}
        sum = Add(x_lens, three)
        output_lens = Div(sum, four)
    }}"""
    metadata = {"model_type": "zipformer2", **(metadata or {})}
    return save_onnx(path, graph, metadata, three=np.array(3), four=np.array(4))


def save_onnx_transducer(
    directory, embedding, projection, bias, masks_padding=True, batch="N", int_type=64
):
    """Writes a transducer whose joiner adds its inputs, and returns its encoder."""
    size, suffix = len(embedding), "epoch-99-avg-1.onnx"
    if masks_padding:
        # Gather reads the index -1 as the last row.
        embedding = np.vstack([embedding, 0 * embedding[:1]])
    save_onnx(
        directory / f"decoder-{suffix}",
        f"""(int{int_type}[{batch}, 2] y) => (float[{batch}, {size}] decoder_out) {{
            embedded = Gather(embedding, y)
            flat = Flatten(embedded)
            product = MatMul(flat, projection)
            decoder_out = Add(product, bias)
        }}""",
        {"context_size": 2, "vocab_size": size},
        embedding=embedding,
        projection=projection,
        bias=bias,
    )
    tensor = f"float[{batch}, {size}]"
    save_onnx(
        directory / f"joiner-{suffix}",
        f"""({tensor} encoder_out, {tensor} decoder_out) => ({tensor} logit) {{
            logit = Add(encoder_out, decoder_out)
        }}""",
        {"joiner_dim": size},
    )
    return save_onnx_encoder(directory / f"encoder-{suffix}", "encoder_out", size)
