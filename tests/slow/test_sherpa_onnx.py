"""Exported LMs inside sherpa-onnx, with acoustic models that output fixed scores.

The acoustic model offers two transcripts, and prefers the one that the LM does not. If
sherpa-onnx applies the LM's exact scores, its result changes at a predictable margin.
"""

import numpy as np
import pytest
from acoustic_helpers import save_onnx
from graph_helpers import run, run_line, write_table
from token_cases import CASES, save_constant_encoder

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.neural.training import train_network

sherpa_onnx = pytest.importorskip("sherpa_onnx")

TOKENS = ["<blk>", "<sos/eos>", "<unk>", "▁A", "▁B", "▁C", "▁D"]
SIZE = len(TOKENS)
LIKELY, UNLIKELY = "▁A ▁B ▁D ▁A ▁D", "▁A ▁C ▁D ▁A ▁D"
TEXT = [LIKELY] * 60 + [UNLIKELY] * 5 + ["▁D ▁A"] * 10
LM_SCALE, TOLERANCE = 0.5, 0.02
SAMPLES = np.zeros(16000, np.float32)


@pytest.fixture(scope="module", params=["lstm", "elman"])
def network(request):
    settings = lwrnnlm.NetworkSettings(
        architecture=request.param, hidden_size=16, layers=2, epochs=8
    )
    return train_network(TEXT, TEXT, settings)


def save_streaming_encoder(path, frames):
    """Outputs two frames for each chunk. Its state counts the chunks."""
    graph = f"""(float[N, 9, 80] x, float[1, N, 1] h, float[1, N, 1] c)
        => (float[N, 2, {SIZE}] y, float[1, N, 1] next_h, float[1, N, 1] next_c) {{
        count = Reshape(h, shape)
        index = Cast<to = 7>(count)
        y = Gather(chunks, index)
        next_h = Add(h, one)
        next_c = Identity(c)
    }}"""
    metadata = {"model_type": "lstm", "T": 9, "decode_chunk_len": 8}
    metadata |= dict.fromkeys(["num_encoder_layers", "rnn_hidden_size", "d_model"], 1)
    chunks = frames.reshape(-1, 2, SIZE)
    one, shape = np.ones(1, np.float32), np.array([1])
    return save_onnx(path, graph, metadata, chunks=chunks, one=one, shape=shape)


def save_transducer(directory, margin, is_streaming):
    """Writes a transducer that prefers UNLIKELY to LIKELY by `margin`."""
    frames = np.full((32, SIZE), -40, np.float32)
    frames[len(LIKELY.split()) :, 0] = 0
    for text, score in ((LIKELY, 0), (UNLIKELY, margin)):
        for frame, token in zip(frames, text.split(), strict=False):
            frame[TOKENS.index(token)] = score
    decoder = f"""(int64[N, 2] y) => (float[N, {SIZE}] decoder_out) {{
        values = Cast<to = 1>(y)
        decoder_out = MatMul(values, zeros)
    }}"""
    tensor = f"float[N, {SIZE}]"
    joiner = f"({tensor} a, {tensor} b) => ({tensor} logit) {{ logit = Add(a, b) }}"
    save_encoder = save_streaming_encoder if is_streaming else save_constant_encoder
    return {
        "encoder": save_encoder(directory / "encoder.onnx", frames),
        "decoder": save_onnx(
            directory / "decoder.onnx",
            decoder,
            {"context_size": 2, "vocab_size": SIZE},
            zeros=np.zeros((2, SIZE), np.float32),
        ),
        "joiner": save_onnx(directory / "joiner.onnx", joiner),
        "tokens": str(write_table(directory / "tokens.txt", TOKENS)),
    }


def recognize_offline(recognizer):
    stream = recognizer.create_stream()
    stream.accept_waveform(16000, SAMPLES)
    recognizer.decode_stream(stream)
    return stream.result


def recognize(directory, mode, margin, **options):
    """Returns the space-separated tokens of sherpa-onnx's modified beam search."""
    options |= save_transducer(directory, margin, mode != "offline")
    options |= {"decoding_method": "modified_beam_search", "lm_scale": LM_SCALE}
    if mode == "offline":
        recognizer = sherpa_onnx.OfflineRecognizer.from_transducer(**options)
        text = recognize_offline(recognizer).text
    else:
        recognizer = sherpa_onnx.OnlineRecognizer.from_transducer(
            lm_shallow_fusion=mode == "shallow-fusion", **options
        )
        stream = recognizer.create_stream()
        stream.accept_waveform(16000, SAMPLES)
        stream.input_finished()
        while recognizer.is_ready(stream):
            recognizer.decode_stream(stream)
        text = recognizer.get_result(stream)
    return " ".join(f"▁{word}" for word in text.split())


def compute_advantage(model, token_count=None):
    """Returns LIKELY's score minus UNLIKELY's, over the first `token_count` tokens."""
    scores = model.token_scores(model.vocab.encode([LIKELY, UNLIKELY])).reshape(2, -1)
    return float(np.subtract(*scores[:, :token_count].sum(axis=1)))


def assert_decision_threshold(directory, mode, margin, **options):
    assert recognize(directory, mode, margin - TOLERANCE, **options) == LIKELY
    assert recognize(directory, mode, margin + TOLERANCE, **options) == UNLIKELY


def export_lm(directory, network, mode):
    tokens = write_table(directory / "tokens.txt", TOKENS)
    lwrnnlm.export_onnx(network, directory / "lm.onnx", tokens, mode != "offline")
    return str(directory / "lm.onnx")


# Streaming modes score no sentence end, and rescoring also omits the last token.
TOKEN_COUNTS = {"offline": None, "shallow-fusion": 5, "rescoring": 4}


@pytest.mark.parametrize("mode", TOKEN_COUNTS)
def test_neural_lm_has_its_exact_effect(tmp_path, network, mode):
    margin = LM_SCALE * compute_advantage(network, TOKEN_COUNTS[mode])
    assert margin > 5 * TOLERANCE
    assert recognize(tmp_path, mode, TOLERANCE) == UNLIKELY
    assert_decision_threshold(
        tmp_path, mode, margin, lm=export_lm(tmp_path, network, mode)
    )


@pytest.mark.parametrize("mode", ["offline", "shallow-fusion"])
def test_lodr_bigram_has_its_exact_effect(tmp_path, network, mode):
    lm, bigram = export_lm(tmp_path, network, mode), lwrnnlm.train_ngram(TEXT, 2)
    lwrnnlm.export_lodr(bigram, tmp_path / "2gram.fst", tmp_path / "tokens.txt")
    # Only the offline recognizer multiplies lodr_scale by lm_scale.
    subtracted = (
        0.3 * compute_advantage(bigram) * (LM_SCALE if mode == "offline" else 1)
    )
    assert subtracted > 5 * TOLERANCE
    margin = LM_SCALE * compute_advantage(network, TOKEN_COUNTS[mode]) - subtracted
    options = {"lm": lm, "lodr_fst": str(tmp_path / "2gram.fst"), "lodr_scale": -0.3}
    assert_decision_threshold(tmp_path, mode, margin, **options)


@pytest.mark.parametrize("name", ["bracketed-tokens", "byte-fallback"])
def test_hlg_outputs_known_and_unknown_words(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    case = CASES[name]
    # The LM has the first utterance, so the second is two adjacent unknown words.
    lwrnnlm.train_ngram(list(case.utterances)[:1], 2).save("lm")
    run("lang", "lm", "--tokens", case.write_tokens(tmp_path), "--out", "lang")
    run_line("compile lm --lang-dir lang --lm-scale 0.3 --out HLG.fst")
    for text, tokens in case.utterances.items():
        recognizer = sherpa_onnx.OfflineRecognizer.from_zipformer_ctc(
            save_constant_encoder(tmp_path / "ctc.onnx", case.create_log_probs(tokens)),
            "tokens.txt",
            ctc_graph="HLG.fst",
        )
        labels = recognize_offline(recognizer).words
        assert (
            lwrnnlm.join_spelled(Lang("lang").words[i] for i in labels) == text.split()
        )
