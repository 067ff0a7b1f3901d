"""Audio in Kaldi directories and lhotse cuts, through each kind of acoustic model."""

import json
import wave

import numpy as np
import pytest
import torch
from acoustic_helpers import save_torchscript
from graph_helpers import TOKENS, create_ctc_log_probs, run

from lwrnnlm_plugin.acoustic.features import compute_fbank, load_samples
from lwrnnlm_plugin.acoustic.model import AcousticModel
from lwrnnlm_plugin.acoustic.outputs import find_outputs, load_outputs, read_frame_shift
from lwrnnlm_plugin.acoustic.speech import read_speech
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.experiments.first_pass import decode
from lwrnnlm_plugin.graphs.lang import Lang
from lwrnnlm_plugin.graphs.lang_building import build_lang
from lwrnnlm_plugin.text.transcripts import read_table

lhotse = pytest.importorskip("lhotse")
soundfile = pytest.importorskip("soundfile")


class AmplitudeModel(torch.nn.Module):
    """Outputs token ``i`` for each 20 ms whose amplitude is ``i / 32``."""

    def forward(self, samples: torch.Tensor):
        levels = samples.unfold(1, 320, 320).mean(2, keepdim=True) * 32
        return -10 * (levels - torch.arange(13)).abs(), samples


class Encoder(torch.nn.Module):
    def forward(self, features: torch.Tensor, lengths: torch.Tensor):
        return features[:, : lengths[0] : 4], lengths // 4


class Zipformer(torch.nn.Module):
    """Has the parts that icefall's export has."""

    def __init__(self):
        super().__init__()
        self.encoder, self.ctc_output = Encoder(), torch.nn.Linear(80, 13)


class Conformer(torch.nn.Module):
    """Has the parts of icefall's conformer_ctc, whose encoder takes embedded frames."""

    def __init__(self):
        super().__init__()
        self.encoder_embed, self.encoder = torch.nn.Linear(80, 8), torch.nn.Linear(8, 8)
        self.encoder_output_layer = torch.nn.Linear(8, 13)

    def forward(self, x: torch.Tensor, supervision: bool = False):
        memory = self.encoder(self.embed(x))
        return self.ctc_output(memory), memory

    def embed(self, x: torch.Tensor):
        return self.encoder_embed(x[:, ::4])

    def ctc_output(self, x: torch.Tensor):
        return self.encoder_output_layer(x)


class Conformer3(torch.nn.Module):
    """Has the parts of icefall's conformer_ctc3, whose forward needs lengths."""

    def __init__(self):
        super().__init__()
        self.encoder, self.ctc_output_module = Encoder(), torch.nn.Linear(80, 13)

    def forward(self, x: torch.Tensor, x_lens: torch.Tensor):
        x, x_lens = self.encoder(x, x_lens)
        return self.ctc_output_module(x), x_lens


class StatefulEncoder(torch.nn.Module):
    def forward(self, x: torch.Tensor, x_lens: torch.Tensor, states: torch.Tensor):
        return x, x_lens, states


def write_audio(path, text):
    """Writes audio that AmplitudeModel maps to ``text``, and returns its duration."""
    samples = np.repeat(create_ctc_log_probs(text).argmax(axis=1) * 1024, 320).astype(
        "<i2"
    )
    with wave.open(str(path), "wb") as stream:
        stream.setparams((1, 2, 16000, 0, "NONE", ""))
        stream.writeframes(samples.tobytes())
    return len(samples) / 16000


@pytest.fixture
def speech_directory(tmp_path):
    speech_directory = tmp_path / "set"
    (speech_directory / "audio").mkdir(parents=True)
    write_audio(speech_directory / "audio/a b.wav", "THE CAT")
    (speech_directory / "wav.scp").write_text("rec audio/a b.wav\n")
    return speech_directory


@pytest.fixture
def transcribe(tmp_path):
    save_torchscript(AmplitudeModel(), tmp_path / "model.pt")
    lang = build_lang(tmp_path / "lang", ["THE", "CAT"], TOKENS)

    def transcribe(speech, **options):
        options |= {"acoustic_model": str(tmp_path / "model.pt"), "workers": 1}
        decode([f"x={speech}"], lang.directory, None, tmp_path / "out", **options)
        return read_table(tmp_path / "out/x/hyp.txt")

    return transcribe


def test_outputs_are_cached_until_the_audio_changes(
    tmp_path, speech_directory, transcribe, monkeypatch
):
    before = sorted(speech_directory.rglob("*"))
    assert transcribe(speech_directory, cache_dir=tmp_path / "cache") == {
        "rec": "THE CAT"
    }
    with monkeypatch.context() as patch:
        patch.delattr(AcousticModel, "run")
        assert transcribe(speech_directory, cache_dir=tmp_path / "cache") == {
            "rec": "THE CAT"
        }
    write_audio(speech_directory / "audio/a b.wav", "A DOG")
    assert transcribe(speech_directory, cache_dir=tmp_path / "cache") == {
        "rec": "A DOG"
    }
    assert sorted(speech_directory.rglob("*")) == before


def test_segments(speech_directory, transcribe):
    (speech_directory / "segments").write_text(
        "u-1 rec 0 0.42\nu-2 rec 0.42 -1\nu-3 rec 0 0.01\n"
    )
    assert transcribe(speech_directory) == {"u-1": "THE", "u-2": "CAT", "u-3": ""}
    (speech_directory / "segments").write_text("u-1 rec 0 0.42\nu-2 other 0 1\n")
    with pytest.raises(LwrnnlmError, match="segments:2: expected"):
        transcribe(speech_directory)


def test_commands_run_only_when_allowed(speech_directory, transcribe):
    (speech_directory / "wav.scp").write_text("rec touch ran; cat 'audio/a b.wav' |\n")
    with pytest.raises(LwrnnlmError, match="allow_commands=True"):
        transcribe(speech_directory)
    assert not (speech_directory / "ran").exists()
    assert transcribe(speech_directory, allow_commands=True) == {"rec": "THE CAT"}


def test_commands_in_cuts_run_only_when_allowed(speech_directory, transcribe):
    import lhotse

    recording = lhotse.Recording.from_file(speech_directory / "audio/a b.wav", "rec")
    source = recording.sources[0]
    source.type = "command"
    source.source = f"touch {speech_directory}/ran; cat '{source.source}'"
    cut = recording.to_cut().pad(duration=recording.duration + 0.01, preserve_id=True)
    lhotse.CutSet.from_cuts([cut]).to_file(speech_directory / "cuts.jsonl")
    with pytest.raises(LwrnnlmError, match=r"cuts.jsonl:1: .*allow_commands=True"):
        transcribe(speech_directory / "cuts.jsonl")
    assert not (speech_directory / "ran").exists()
    assert transcribe(speech_directory / "cuts.jsonl", allow_commands=True) == {
        "rec": "THE CAT"
    }


def test_missing_and_damaged_audio_is_named(speech_directory, transcribe):
    (speech_directory / "audio/a b.wav").write_text("no sound")
    with pytest.raises(LwrnnlmError, match="could not process rec"):
        transcribe(speech_directory)
    (speech_directory / "audio/a b.wav").unlink()
    with pytest.raises(LwrnnlmError, match=r"wav\.scp: rec: .* is not a file"):
        transcribe(speech_directory)


def test_cuts(tmp_path, speech_directory, transcribe):
    cut = lhotse.Recording.from_file(speech_directory / "audio/a b.wav", "c-1").to_cut()
    cut.supervisions = [lhotse.SupervisionSegment("s", "c-1", 0, 0.8, text="A CAT")]
    lhotse.CutSet.from_cuts([cut]).to_file(tmp_path / "cuts.jsonl.gz")
    assert transcribe(tmp_path / "cuts.jsonl.gz") == {"c-1": "THE CAT"}
    assert read_table(tmp_path / "out/x/ref.txt") == {"c-1": "A CAT"}
    with pytest.raises(LwrnnlmError, match=":1: expected a lhotse cut"):
        transcribe(speech_directory / "wav.scp")
    (speech_directory / "audio/a b.wav").unlink()
    assert read_speech(tmp_path / "cuts.jsonl.gz").references == {"c-1": "A CAT"}
    with pytest.raises(LwrnnlmError, match=r":1: the audio file .*a b\.wav is missing"):
        transcribe(tmp_path / "cuts.jsonl.gz")


@pytest.mark.parametrize(
    ("network_class", "compute_logits"),
    [
        (Zipformer, lambda network, x: network.ctc_output(x[::4])),
        (Conformer, lambda network, x: network(x[None])[0][0]),
        (Conformer3, lambda network, x: network.ctc_output_module(x[::4])),
    ],
)
def test_icefall_export_gets_fbank_features(
    tmp_path, speech_directory, network_class, compute_logits
):
    network = network_class()
    samples = np.random.default_rng(0).normal(0, 0.1, 16000)
    soundfile.write(speech_directory / "audio/a b.wav", samples, 16000)
    save_torchscript(network, tmp_path / "jit_script.pt")
    model = AcousticModel(str(tmp_path / "jit_script.pt"))
    outputs_by_set = find_outputs(
        {"x": read_speech(speech_directory)}, model, tmp_path, 1
    )
    outputs = list(outputs_by_set["x"].values())
    cut = lhotse.Recording.from_file(speech_directory / "audio/a b.wav").to_cut()
    features = torch.from_numpy(cut.compute_features(lhotse.Fbank()))
    expected = compute_logits(network, features).log_softmax(-1).detach()
    np.testing.assert_allclose(load_outputs(outputs, 13)[0], expected, 2e-3, 1e-3)
    assert read_frame_shift(outputs) == 0.04


@pytest.mark.parametrize("file_rate", [8000, 16000, 22050])
def test_features_equal_lhotses(speech_directory, file_rate):
    samples = np.random.default_rng(0).normal(0, 0.1, (2 * file_rate, 2))
    soundfile.write(speech_directory / "audio/a b.wav", samples, file_rate)
    (speech_directory / "segments").write_text("u rec 0.5 1.5\n")
    waveform = read_speech(speech_directory).audio()["u"].open_cut()
    expected_samples = soundfile.read(
        speech_directory / "audio/a b.wav", dtype="float32"
    )[0]
    np.testing.assert_array_equal(
        load_samples(waveform, file_rate),
        expected_samples[file_rate // 2 :, 0][:file_rate],
    )
    resampled = load_samples(waveform, 16000)
    assert len(resampled) == 16000
    expected = lhotse.Fbank().extract(resampled, 16000)
    np.testing.assert_allclose(compute_fbank(waveform, 16000), expected, atol=5e-3)


def test_unusable_torchscript_names_the_onnx_export(tmp_path, monkeypatch):
    network = Zipformer()
    torch.save(network.state_dict(), tmp_path / "checkpoint.pt")
    network.encoder = StatefulEncoder()
    save_torchscript(network, tmp_path / "streaming.pt")
    for name, cause in (("checkpoint", "as TorchScript"), ("streaming", "states")):
        with pytest.raises(LwrnnlmError, match=f"{name}.pt: .*{cause}.*export-onnx.py"):
            AcousticModel(str(tmp_path / f"{name}.pt")).with_head()
    save_torchscript(Zipformer(), tmp_path / "valid.pt")
    monkeypatch.delattr(torch.jit, "load", raising=False)
    monkeypatch.delattr(torch.jit._serialization, "load")
    with pytest.raises(LwrnnlmError, match=r"cannot load TorchScript.*export-onnx\.py"):
        AcousticModel(str(tmp_path / "valid.pt")).with_head()


def test_hugging_face_blank_becomes_token_0(tmp_path, speech_directory):
    transformers = pytest.importorskip("transformers")
    model_directory = tmp_path / "model"
    vocab = {"A": 0, "|": 1, "[UNK]": 2, "[PAD]": 3}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    transformers.Wav2Vec2CTCTokenizer(
        str(tmp_path / "vocab.json"), unk_token="[UNK]", pad_token="[PAD]"
    ).save_pretrained(model_directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(model_directory)
    config = transformers.Wav2Vec2Config(
        **{"vocab_size": 4, "pad_token_id": 3, "hidden_size": 16, "conv_dim": [4] * 7},
        **{"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4},
    )
    network = transformers.Wav2Vec2ForCTC(config)
    network.lm_head.bias.data[0] = 50
    network.save_pretrained(model_directory)
    (tmp_path / "words").write_text("A\n")
    lang, model = tmp_path / "lang", ["--acoustic-model", model_directory]
    run("lang", "--words", tmp_path / "words", *model, "--out", lang)
    assert Lang(lang).tokens == ["[PAD]", "|", "[UNK]", "A"]
    command = [
        "decode",
        "--greedy",
        "--speech",
        speech_directory,
        *model,
        "--lang-dir",
        lang,
    ]
    run(*command, "--out-dir", tmp_path / "out")
    assert read_table(tmp_path / "out/set/hyp.txt") == {"rec": "A"}
    # The model's own order works too, as its vocab.json gives it.
    build_lang(lang, ["A"], list(vocab))
    run(*command, "--out-dir", tmp_path / "out")
    assert read_table(tmp_path / "out/set/hyp.txt") == {"rec": "A"}
    rate_option = ["--sampling-rate", 8000, "--out-dir", tmp_path / "out"]
    assert "--sampling-rate has no effect" in run(*command, *rate_option, fails=True)
    build_lang(lang, ["A"], ["[PAD]", "A", "|", "[UNK]"])
    assert "not the tokens" in run(*command, "--out-dir", tmp_path / "out", fails=True)
