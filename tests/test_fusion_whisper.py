"""Whisper's text and scores, against Hugging Face's forward pass on a random model."""

import json
import math
from itertools import product

import numpy as np
import pytest
import torch
from fixtures import run, run_cli_expecting_error
from workspace import write_lines

import lwrnnlm_plugin as lwrnnlm
from lwrnnlm_plugin.acoustic import whisper
from lwrnnlm_plugin.acoustic.whisper import WhisperDecoder
from lwrnnlm_plugin.experiments.recognizers import split_at_pauses
from lwrnnlm_plugin.text.normalization.english import normalize_english
from lwrnnlm_plugin.text.transcripts import read_table

TEXTS = [" The", " cat", "s", ",", " 2", "-", "("]
SPECIAL = ["endoftext", "startoftranscript", "en", "transcribe", "notimestamps"]
END, PROMPT, SUPPRESSED = 7, [8, 9, 10, 11], [6]


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("Mr. O’Neil's café, 1890", "MISTER O'NEIL'S CAFE EIGHTEEN NINETY"),
        ("'Well--no,' said well-to-do Dr. X.", "WELL NO SAID WELL TO DO DOCTOR X"),
        ("1,200 or 105", "ONE THOUSAND TWO HUNDRED OR ONE HUNDRED AND FIVE"),
        ("the 21st, 3.05%", "THE TWENTY FIRST THREE POINT ZERO FIVE PERCENT"),
        ("$1 £2.50 $3.00", "ONE DOLLAR TWO POUNDS FIFTY THREE DOLLARS"),
        ("1980s 6's 10:30 007", "NINETEEN EIGHTIES SIXES TEN THIRTY ZERO ZERO SEVEN"),
        ("9" * 400, "NINE " * 400),
        ("... !", ""),
    ],
    ids=range(8),
)
def test_normalization_is_equal_for_sentences_and_single_words(written, spoken):
    assert normalize_english(written) == tuple(spoken.split())
    parts = [
        word for part in written.split() for word in normalize_english(part, False)
    ]
    assert parts == spoken.lower().split()


def test_long_audio_is_split_at_pauses_without_loss():
    samples = np.random.default_rng(0).normal(size=2500)
    samples[800:830] = samples[1600:1630] = 0
    parts = split_at_pauses(samples, 1000, 30)
    assert list(map(len, parts)) == [815, 800, 885]
    assert np.array_equal(np.concatenate(parts), samples)


@pytest.fixture(scope="module")
def network():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{
            f"{part}_{key}": sizes[key]
            for part in ("encoder", "decoder")
            for key in sizes
        },
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], END),
        **{"vocab_size": 12, "d_model": 16, "init_std": 0.5},
        **{"max_source_positions": 50, "max_target_positions": 7},
        decoder_start_token_id=PROMPT[0],
        begin_suppress_tokens=None,
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


@torch.no_grad()
def test_search_equals_enumeration_with_hugging_face_scores(network, monkeypatch):
    monkeypatch.setattr(whisper, "_QUERY_BLOCK_SIZE", 16)
    features = torch.randn(2, 80, 100, generator=torch.Generator().manual_seed(1))
    model = lwrnnlm.train_ngram(["THE CATS", "TWO CATS", "THE CAT", "THE TWO"] * 3, 2)
    weights = [
        lwrnnlm.FusionWeights((scale,), bonus)
        for scale, bonus in [(0, 0), (0, 4), (1, 6)]
    ]
    results = lwrnnlm.beam_search(
        WhisperDecoder(network, features, PROMPT, [9, 2], SUPPRESSED),
        lwrnnlm.Speller(TEXTS, normalize_english),
        [lwrnnlm.PrefixScorer(model, 1000)],
        weights,
        lwrnnlm.FusionBeam(1000, math.inf),
    )
    for utterance, limit in enumerate([3, 2]):
        sequences = [
            ids for n in range(limit + 1) for ids in product(range(6), repeat=n)
        ]
        padded = torch.tensor(
            [[*PROMPT, *ids, *[END] * (4 - len(ids))] for ids in sequences]
        )
        audio = features[utterance].expand(len(sequences), -1, -1)
        logits = network(audio, decoder_input_ids=padded[:, :-1]).logits[:, 3:]
        logits[..., [*SUPPRESSED, *PROMPT]] = -math.inf
        scores = logits.log_softmax(-1).gather(2, padded[:, 4:, None])[..., 0].cumsum(1)
        acoustic = scores[range(len(sequences)), list(map(len, sequences))].numpy()
        words = [normalize_english("".join(TEXTS[i] for i in ids)) for ids in sequences]
        known = [all(word in model.vocab for word in line) for line in words]
        lm = np.where(known, model.score(map(" ".join, words)), -1000)
        for best, point in zip(results, weights, strict=True):
            bonus = point.length_bonus * np.array(list(map(len, words)))
            totals = acoustic + point.lm_scales[0] * lm + bonus
            assert best[utterance].score == pytest.approx(totals.max(), abs=1e-3)
            assert best[utterance].text == " ".join(words[totals.argmax()])
    assert len({best[0].text for best in results}) > 1


def test_the_command_decodes_audio_of_any_length(network, tmp_path, monkeypatch):
    import transformers

    pytest.importorskip("lhotse")
    soundfile = pytest.importorskip("soundfile")
    monkeypatch.chdir(tmp_path)
    tokens = [
        *(text.replace(" ", "Ġ") for text in TEXTS),
        *(f"<|{text}|>" for text in SPECIAL),
    ]
    network.save_pretrained("model")
    write_lines(
        "model/vocab.json", [json.dumps({token: i for i, token in enumerate(tokens)})]
    )
    write_lines("model/merges.txt", ["#version: 0.2"])
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained("model")
    noise = np.random.default_rng(0).normal(0, 0.1, 20000)
    soundfile.write("long.wav", noise, 8000)
    soundfile.write("short.wav", noise[:100], 16000)
    write_lines("set/wav.scp", ["long ../long.wav", "short ../short.wav"])
    write_lines("lm.txt", ["the cat", "two cats"] * 3)
    run("train", "ngram", "--text", "lm.txt", "--order", 2, "--out", "lm")
    command = "fuse", "--speech", "set", "--out-dir", "out", "--whisper"
    weights = "--lm", "lm", "--lm-scale", 1, "--length-bonus", 50
    for precision in (), ("--bfloat16",):
        run(*command, "model", *weights, *precision)
        hyps = {
            key: text.split() for key, text in read_table("out/lm/set/hyp.txt").items()
        }
        assert len(hyps["long"]) >= 9 and len(hyps["short"]) == 3
        assert set(hyps["long"]) <= {"the", "cat", "two"}
    write_lines("short.wav", ["no sound"])
    assert "audio of short" in run_cli_expecting_error(*command, "model")
    assert "Give a Whisper model" in run_cli_expecting_error(*command, tmp_path / "set")
