"""icefall's ONNX exports, and the options that each kind of model applies."""

import hashlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from acoustic_helpers import save_onnx, save_onnx_encoder, save_onnx_transducer
from graph_helpers import TOKENS, run
from scipy.special import log_softmax

from lwrnnlm_plugin.acoustic.features import Waveform, compute_fbank
from lwrnnlm_plugin.acoustic.model import AcousticModel, load_hub_tokens
from lwrnnlm_plugin.acoustic.onnx_files import choose_encoder, find_transducer_part
from lwrnnlm_plugin.acoustic.onnx_model import OnnxEncoder
from lwrnnlm_plugin.acoustic.transducer import Joiner
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.experiments.first_pass import decode
from lwrnnlm_plugin.graphs.lang_building import build_lang
from lwrnnlm_plugin.search.k2_search import Beams
from lwrnnlm_plugin.text.transcripts import read_table

soundfile = pytest.importorskip("soundfile")
SIZE = len(TOKENS)
WAVEFORM = Waveform(np.random.default_rng(0).normal(0, 0.1, (1, 16000)), 16000)


def save_transducer(directory, **options):
    random = np.random.default_rng(0)
    shapes = (SIZE, 3), (6, SIZE), (SIZE,)
    weights = [random.normal(0, 1, shape).astype("f4") for shape in shapes]
    return save_onnx_transducer(directory, *weights, **options)


def save_streaming_model(path, output, metadata=None, state_output="new_cached_sum"):
    """Each output frame is the running sum of the chunks' last frames."""
    graph = f"""(float[N, 11, 80] x, float[N, 1, 80] cached_sum, int64[N] count)
        => (float[N, 1, 80] {output}, float[N, 1, 80] {state_output},
            int64[N] new_count)
    {{
        last_frame = Gather<axis = 1>(x, last)
        {output} = Add(cached_sum, last_frame)
        {state_output} = Identity({output})
        new_count = Identity(count)
    }}"""
    defaults = {"model_type": "zipformer", "T": 11, "decode_chunk_len": 4}
    return save_onnx(path, graph, defaults | (metadata or {}), last=np.array([10]))


@pytest.fixture
def decode_arguments(tmp_path):
    (speech := tmp_path / "set").mkdir()
    soundfile.write(speech / "a.wav", WAVEFORM.samples[0], 16000, "FLOAT")
    (speech / "wav.scp").write_text("u a.wav\n")
    lang = build_lang(tmp_path / "lang", ["THE", "CAT"], TOKENS)
    arguments = ["decode", "--speech", speech, "--lang-dir", lang.directory]
    return [*arguments, "--out-dir", tmp_path / "out"]


@pytest.mark.parametrize("bin_count", [80, 23])
def test_ctc_model_gets_as_many_bins_as_it_declares(tmp_path, bin_count):
    shape = f"N, T, {bin_count}"
    name = save_onnx_encoder(tmp_path / "model.onnx", "log_probs", SIZE, shape=shape)
    log_probs, seconds = AcousticModel(name).run(WAVEFORM)
    expected = log_softmax(compute_fbank(WAVEFORM, 16000, bin_count)[::4, :SIZE], -1)
    np.testing.assert_allclose(log_probs, expected, atol=1e-5)
    assert seconds == 1


@pytest.mark.parametrize(
    ("name", "output"), [("encoder.onnx", "encoder_out"), ("ctc-a.onnx", "log_probs")]
)
def test_streaming_model_carries_its_states_across_chunks(tmp_path, name, output):
    model = AcousticModel(save_streaming_model(tmp_path / name, output), pad_frames=6)
    features = np.vstack([compute_fbank(WAVEFORM, 16000), np.full((15, 80), -23.02585)])
    # 106 frames take 27 chunks, of which the last ends at frame 114.
    expected = features[10::4].cumsum(axis=0)
    expected = log_softmax(expected, -1) if output == "log_probs" else expected
    for _ in range(2):
        frames, seconds = model.run(WAVEFORM)
        np.testing.assert_allclose(frames, expected, atol=1e-3)
        assert seconds == pytest.approx(1.08)


def test_fixed_batch_size_and_int32_inputs_change_nothing(tmp_path):
    contexts, frames = np.array([[1, 2], [0, 0], [5, 3]]), np.eye(3, SIZE, dtype="f4")
    results = []
    for options in ({}, {"batch": 1, "int_type": 32}):
        joiner = Joiner(AcousticModel(save_transducer(tmp_path, **options)))
        results.append(joiner.log_probs(frames, joiner.predict(contexts)))
    np.testing.assert_allclose(*results, atol=1e-5)


def test_files_are_found_by_icefalls_names(tmp_path):
    names = ["encoder-a.int8", "encoder-a", "decoder-a", "joiner-a", "joiner-a.int8"]
    for name in [*names, "model.int8", "with-state-a"]:
        (tmp_path / f"{name}.onnx").touch()
    assert choose_encoder(tmp_path, "transducer").name == "encoder-a.onnx"
    assert choose_encoder(tmp_path, "ctc").name == "model.int8.onnx"
    assert AcousticModel(str(tmp_path)).with_head().head == "ctc"
    encoder = tmp_path / "encoder-a.int8.onnx"
    assert find_transducer_part(encoder, "joiner").name == "joiner-a.int8.onnx"
    assert find_transducer_part(encoder, "decoder").name == "decoder-a.onnx"
    (tmp_path / "encoder-b.onnx").touch()
    with pytest.raises(LwrnnlmError, match=r"encoder-a\.onnx.*encoder-b\.onnx"):
        choose_encoder(tmp_path, "transducer")
    with pytest.raises(LwrnnlmError, match=r"decoder-b\.onnx: this decoder .* missing"):
        Joiner(AcousticModel(str(tmp_path / "encoder-b.onnx")))
    with pytest.raises(LwrnnlmError, match="no CTC model or encoder"):
        AcousticModel(str(tmp_path / "joiner-a.onnx")).with_head()
    with pytest.raises(LwrnnlmError, match="onnxruntime cannot load"):
        AcousticModel(str(encoder)).run(WAVEFORM)
    with pytest.raises(LwrnnlmError, match="no such file"):
        AcousticModel(str(tmp_path / "absent.onnx")).with_head()
    with pytest.raises(LwrnnlmError, match="as `tokens`"):
        load_hub_tokens(str(tmp_path))


@pytest.mark.parametrize(
    ("save", "arguments", "message"),
    [
        (save_onnx_encoder, ("log_probs", 9, {"model_type": "wenet_ctc"}), "wenet_ctc"),
        (save_onnx_encoder, ("log_probs", 9, {}, "1, 300, 80"), "exactly 300 frames"),
        (save_onnx_encoder, ("encoder_out", 9), "first output is encoder_out"),
        (save_streaming_model, ("log_probs", {"feature": "whisper"}), "whisper feat"),
        (save_streaming_model, ("log_probs", {"model_type": "zapformer"}), "zapformer"),
        (save_streaming_model, ("log_probs", {"T": ""}), "metadata's T"),
        (save_streaming_model, ("log_probs", {}, "other"), "no output new_cached_sum"),
        (
            save_onnx,
            ("(float[N] audio) => (float[N] y) { y = Identity(audio) }",),
            "inputs are audio",
        ),
    ],
)
def test_unsupported_exports_are_refused_by_name(tmp_path, save, arguments, message):
    model = AcousticModel(save(tmp_path / "model.onnx", *arguments))
    with pytest.raises(LwrnnlmError, match=rf"model\.onnx: .*{message}"):
        model.run(WAVEFORM)


@pytest.mark.parametrize("head", ["ctc", "transducer"])
def test_greedy_decoding_imports_no_torch(tmp_path, decode_arguments, head):
    save_transducer(tmp_path)
    save_onnx_encoder(tmp_path / "model.onnx", "log_probs", SIZE)
    arguments = [*decode_arguments, "--greedy", "--acoustic-model", tmp_path]
    command = [sys.executable, "-X", "importtime", "-m", "lwrnnlm_plugin"]
    result = subprocess.run(
        [*command, *map(str, arguments), "--head", head], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-500:]
    modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime.capi" in modules and not modules & {"torch", "torch._C"}
    assert read_table(tmp_path / "out/set/hyp.txt")["u"]


def test_each_head_and_precision_has_its_own_cache(tmp_path):
    save_transducer(tmp_path)
    names = [
        save_onnx_encoder(tmp_path / name, "log_probs", SIZE)
        for name in ("model.onnx", "model.int8.onnx")
    ]
    models = [
        *map(AcousticModel, names),
        AcousticModel(str(tmp_path), head="transducer"),
    ]
    assert len({model.compute_cache_key() for model in models}) == 3


def test_cache_keys_are_stable(tmp_path):
    """A changed key would make users compute all their cached outputs again."""
    for name, suffix in (("model.pt", ""), ("model.onnx", ", 30")):
        (file := tmp_path.resolve() / name).write_text("weights")
        os.utime(file, ns=(5, 5))
        text = f"([('{file}', 7, 5)], 'auto', 16000{suffix})"
        expected = hashlib.sha256(text.encode()).hexdigest()[:16]
        assert AcousticModel(str(file)).compute_cache_key() == expected


def test_two_models_stay_loaded_until_their_last_copy_is_freed(tmp_path, monkeypatch):
    loaded_files = []

    def load_encoder(file, *arguments):
        loaded_files.append(file.stem)
        return OnnxEncoder(file, *arguments)

    monkeypatch.setattr("lwrnnlm_plugin.acoustic.onnx_model.OnnxEncoder", load_encoder)
    names = [
        save_onnx_encoder(tmp_path / f"{stem}.onnx", "log_probs", SIZE) for stem in "ab"
    ]
    first, second = map(AcousticModel, names)
    for model in (first, second, first.with_head(), pickle.loads(pickle.dumps(second))):
        model.run(WAVEFORM)
    assert loaded_files == ["a", "b"]
    first.unload()
    del model, second
    first.run(WAVEFORM)
    AcousticModel(names[1]).run(WAVEFORM)
    assert loaded_files == ["a", "b", "a", "b"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (None, "--greedy --tune-on set", "--tune-on has no effect with --greedy"),
        (None, "--greedy --lm-scale 0.4", "--lm-scale has no effect with --greedy"),
        (None, "--greedy --search-beam 9", "--search-beam has no effect with --greedy"),
        (None, "--greedy --lattices", "--no-lattices has no effect with --greedy"),
        (None, "--greedy --device cuda", "--device has no effect without"),
        (None, "--greedy --cache-dir cache", "--cache-dir has no effect without"),
        (None, "--greedy --sampling-rate 8000", "--sampling-rate has no effect"),
        (None, "--max-contexts 4", "--max-contexts has no effect with a CTC"),
        ("ctc", "--pad-frames 30", "--pad-frames has no effect with a non-streaming"),
        ("ctc", "--model-input waveform", "--model-input has no effect"),
        ("ctc", "--device gpu", "use cpu, cuda or cuda:N"),
        ("transducer", "--skip-margin 2", "--skip-margin has no effect with a trans"),
        ("transducer", "--min-active-states 2", "--min-active-states has no effect"),
    ],
)
def test_unused_options_are_refused(
    tmp_path, decode_arguments, model, options, message
):
    save_transducer(tmp_path)
    graph = save_onnx_encoder(tmp_path / "model.onnx", "log_probs", SIZE)
    arguments = [*decode_arguments, *options.split()]
    arguments += [] if "--greedy" in options else ["--graph", graph]
    arguments += ["--acoustic-model", tmp_path, "--head", model] if model else []
    assert message in run(*arguments, fails=True)
    assert not (tmp_path / "out").exists()


def test_unused_arguments_are_refused_in_python(tmp_path):
    with pytest.raises(LwrnnlmError, match="`output_beam` has no effect"):
        decode(["set"], Path("lang"), None, tmp_path, beams=Beams(output_beam=3))


def test_missing_cuda_provider_is_not_replaced_by_the_cpu(tmp_path, monkeypatch):
    name = save_onnx_encoder(tmp_path / "model.onnx", "log_probs", SIZE)
    monkeypatch.setattr("onnxruntime.get_available_providers", list)
    with pytest.raises(LwrnnlmError, match="onnxruntime-gpu"):
        AcousticModel(name, device="cuda").run(WAVEFORM)
