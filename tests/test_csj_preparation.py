"""Preparing CSJ, on a miniature in its layout: model-written text, synthetic sound."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
from click.testing import CliRunner

from lwrnnlm_plugin.acoustic.features import Waveform, compute_fbank
from lwrnnlm_plugin.acoustic.model import AcousticModel
from lwrnnlm_plugin.acoustic.speech import read_speech
from lwrnnlm_plugin.acoustic.transducer import Joiner
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.graphs.lang_building import build_lang
from lwrnnlm_plugin.text.transcripts import read_table

lhotse = pytest.importorskip("lhotse")
from lwrnnlm_plugin.experiments.recipes.tools import (  # noqa: E402
    csj_manifests,
    csj_segment,
    csj_sets,
    csj_stand_in,
)

# Start, end, and the words of each unit.
UNITS = [
    (0, 1, "(F えっと)|(D ね)|猫|(D2 が)|は"),
    (1.5, 2, "(A 三十|五;３５)|匹<H>|です"),
    (3.5, 4, "(F えー)"),
    (5.5, 6, "<雑音>"),
    (7, 8, "(R ××)|さん"),
    (9, 10, "(A シー|ディー;ＣＤ)|(? と,を)|(K あ(F あ)め;雨)|〜"),
    (11, 12, "(M 犬"),
    (13, 14, "です)"),
    (15, 16, "(L 鳥"),
    (17, 18, "です)"),
]
DISFLUENT = [
    "えっと ね 猫 が は 三十 五 匹 です",
    "えー",
    "ＣＤ と 雨 〜",
    "犬",
    "です",
    "鳥 です",
]
FLUENT = ["猫 は 三十 五 匹 です", "", *DISFLUENT[2:]]
# One evaluation talk and one training talk contain UNITS. Their ids sort first.
EVAL_TALK, TRAIN_TALK = "A01F0001", "A00M0001"


def format_sdb(talk, units=UNITS):
    rows = []
    for number, (start, end, words) in enumerate(units, 1):
        unit = f"{number:04} {start:09.3f}-{end:09.3f} L:-001-001"
        for word in words.split("|"):
            reading = "" if word == "<雑音>" else "ア<P:00001.000-00001.200>ア"
            row = ["0", "0", talk, unit, "", word, *[""] * 4, reading, "名詞　一般"]
            rows.append("\t".join(row) + "\n")
    return "".join(rows)


def find_sdb_file(corpus, talk):
    return next(corpus.glob(f"MORPH/SDB/*/{talk}.sdb"))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    corpus = tmp_path_factory.mktemp("csj") / "my CSJ"
    csj_stand_in.write_corpus(corpus, 1)
    (corpus / f"MORPH/SDB/core/{TRAIN_TALK}.sdb").touch()
    for talk in (EVAL_TALK, TRAIN_TALK):
        file = find_sdb_file(corpus, talk)
        file.write_text(format_sdb(talk), "shift_jis")
        synthesizer = csj_stand_in.RecordingSynthesizer(Random(0))
        synthesizer.append_silence(18)
        synthesizer.save(corpus / "WAV" / file.parent.name / f"{talk}.wav")
    return corpus


@pytest.fixture
def corpus_copy(corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "CSJ")
    return tmp_path / "CSJ"


@pytest.fixture(scope="module")
def manifests(corpus):
    csj_manifests.write_manifests(corpus, corpus.parent / "manifests")
    return corpus.parent / "manifests"


def prepare_sets(manifests, out, mode="disfluent", valid_utterances=0):
    """Returns the training lines, and the evaluation talk's references."""
    csj_sets.write_sets(manifests, mode, valid_utterances, out)
    table = read_table(out / "eval2.jsonl.gz")
    references = [text for key, text in table.items() if key.startswith(EVAL_TALK)]
    return (out / "train.txt").read_text("utf-8").splitlines(), references


def prepare_corpus(corpus, tmp_path):
    csj_manifests.write_manifests(corpus, tmp_path / "manifests")
    return prepare_sets(tmp_path / "manifests", tmp_path / "sets")


@pytest.mark.parametrize(
    ("mode", "expected"), [("disfluent", DISFLUENT), ("fluent", FLUENT)]
)
def test_each_mode_gives_expected_words(manifests, tmp_path, mode, expected):
    """Covers joining, order, tags, pause marks, withheld names and emptied units."""
    train, references = prepare_sets(manifests, tmp_path / "sets", mode)
    assert references == expected
    assert train[: len(expected) - expected.count("")] == list(filter(None, expected))
    assert all(train) and not set("×(<_;+P") & set("".join(train))
    first = next(iter(lhotse.load_manifest(tmp_path / "sets/eval2.jsonl.gz")))
    assert (first.id, first.start, first.duration) == (f"{EVAL_TALK}_0001", 0, 2)
    assert first.load_audio().shape == (1, 32000)


def test_manifests_equal_those_of_lhotse(corpus, manifests, tmp_path):
    expected = lhotse.recipes.prepare_csj(corpus, tmp_path / "transcripts", nj=1)
    talks = {}
    for part, pair in expected.items():
        for kind in ("recordings", "supervisions"):
            actual = lhotse.load_manifest(manifests / f"csj_{kind}_{part}.jsonl.gz")
            assert {item.id: item for item in actual} == {
                item.id: item for item in pair[kind]
            }
        talks[part] = {item.id for item in pair["recordings"]}
    assert {"D01F9003-L", "D01F9003-R", TRAIN_TALK} <= talks["core"] | talks["noncore"]
    assert len(talks["core"] | talks["noncore"]) == 8
    assert not list(manifests.glob("*cuts*"))


def test_disfluent_tokens_cover_both_modes(manifests, tmp_path):
    train, _ = prepare_sets(manifests, tmp_path / "disfluent")
    tokens = ["<blk>", *sorted(set("".join(train)) - {" "}), "<unk>", "<sos/eos>"]
    words = set(
        " ".join(train + prepare_sets(manifests, tmp_path / "f", "fluent")[0]).split()
    )
    assert words <= set(build_lang(tmp_path / "lang", words, tokens).words)


def test_unknown_mode_is_refused(manifests, tmp_path):
    arguments = [str(manifests), "--mode", "symbol.ini", "--out", str(tmp_path / "x")]
    assert "is not one of" in CliRunner().invoke(csj_sets.main, arguments).output


def test_icefall_cuts_give_the_same_sets(manifests, tmp_path):
    """icefall shuffles three copies of each training cut, and leaves out `text`."""
    source = csj_sets.Manifests(manifests)
    parts = {part: source.read_cuts(part) for part in csj_sets.HELD_OUT_PARTS}
    train = lhotse.CutSet.from_cuts(
        source.read_cuts("core") + source.read_cuts("noncore")
    )
    parts["train"] = [*train, *train.perturb_speed(0.9), *train.perturb_speed(1.1)]
    for part, cuts in parts.items():
        assert not any(cut.supervisions[0].text for cut in cuts)
        lhotse.CutSet.from_cuts(cuts[::-1]).to_file(
            tmp_path / f"csj_cuts_{part}.jsonl.gz"
        )
    assert prepare_sets(tmp_path, tmp_path / "a") == prepare_sets(
        manifests, tmp_path / "b"
    )


def test_validation_set_is_subsampled(manifests, tmp_path):
    prepare_sets(manifests, tmp_path / "sets", valid_utterances=10)
    talks = {key[:8] for key in read_table(tmp_path / "sets/valid.jsonl.gz")}
    assert len(talks) == 10 and {talk[0] for talk in talks} >= {"A", "S"}


def test_manifests_that_mix_evaluation_into_training_are_refused(manifests, tmp_path):
    directory = shutil.copytree(manifests, tmp_path / "manifests")
    core, eval1 = (
        directory / f"csj_supervisions_{part}.jsonl.gz" for part in ("core", "eval1")
    )
    core.write_bytes(core.read_bytes() + eval1.read_bytes())
    with pytest.raises(LwrnnlmError, match="in both a held-out set and the training"):
        prepare_sets(directory, tmp_path / "sets")
    eval1.unlink()
    with pytest.raises(LwrnnlmError, match="run it with -t"):
        prepare_sets(directory, tmp_path / "sets")
    assert not (tmp_path / "sets").exists()


def test_no_unit_is_lost_to_line_ends_or_an_open_tag(corpus_copy, tmp_path, caplog):
    text = format_sdb(EVAL_TALK).replace("\n", "\r\n\r\n").strip()
    find_sdb_file(corpus_copy, EVAL_TALK).write_bytes(text.encode("shift_jis"))
    find_sdb_file(corpus_copy, TRAIN_TALK).write_text(
        format_sdb(TRAIN_TALK).replace("猫", "(笑 猫"), "shift_jis"
    )
    train, references = prepare_corpus(corpus_copy, tmp_path)
    assert train[:6] == references == DISFLUENT
    assert f"{TRAIN_TALK}.sdb:3: this tag is never closed" in caplog.text


def test_text_dropped_by_lhotse_is_reported(corpus_copy, tmp_path, caplog):
    units = [(0, 1, "猫|の|CD"), (30, 31, "犬")]
    find_sdb_file(corpus_copy, EVAL_TALK).write_text(
        format_sdb(EVAL_TALK, units), "shift_jis"
    )
    assert prepare_corpus(corpus_copy, tmp_path)[1] == ["猫 の"]
    assert f"{EVAL_TALK}.sdb:3: lhotse drops ASCII" in caplog.text
    assert "Removed 1 supervisions starting after the end" in caplog.text


def test_rerun_reads_changes_and_does_not_modify_corpus(
    corpus_copy, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    before = sorted(corpus_copy.rglob("*"))
    prepare_corpus(Path("CSJ"), tmp_path)
    find_sdb_file(corpus_copy, EVAL_TALK).write_text(
        format_sdb(EVAL_TALK, [(0, 1, "犬")]), "shift_jis"
    )
    assert prepare_corpus(Path("CSJ"), tmp_path)[1] == ["犬"]
    assert sorted(corpus_copy.rglob("*")) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "CSJ",
        "manifests",
        "sets",
    ]
    monkeypatch.chdir(corpus_copy)
    for audio in read_speech(tmp_path / "sets/eval1.jsonl.gz").audio().values():
        assert audio.open_cut().load_audio().any()


@pytest.mark.parametrize(
    ("old", "new", "encoding", "message"),
    [
        ("猫", "(Z 猫)", "shift_jis", ":3: lhotse knows no tag Z"),
        ("猫", "猫)", "shift_jis", r":3: this \) closes no tag"),
        ("猫", "①", "cp932", ":3: this is not Shift-JIS"),
        ("", "", "utf-8", ":1: this is not Shift-JIS"),
        ("0002 ", "", "shift_jis", ":6: expected tab-separated columns"),
    ],
)
def test_damaged_files_are_named(corpus_copy, tmp_path, old, new, encoding, message):
    find_sdb_file(corpus_copy, TRAIN_TALK).write_text(
        format_sdb(TRAIN_TALK).replace(old, new), encoding
    )
    with pytest.raises(LwrnnlmError, match=rf"{TRAIN_TALK}\.sdb{message}"):
        prepare_corpus(corpus_copy, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["CSJ"]


def test_text_needs_no_audio(corpus_copy, manifests, tmp_path):
    (corpus_copy / "WAV").rename(tmp_path / "WAV")
    assert prepare_corpus(corpus_copy, tmp_path) == prepare_sets(
        manifests, tmp_path / "expected"
    )
    assert f"{EVAL_TALK}.wav" in (tmp_path / "sets/eval2.missing").read_text()
    assert not list(tmp_path.glob("expected/*.missing"))
    with pytest.raises(LwrnnlmError, match=rf"{EVAL_TALK}\.wav is missing"):
        read_speech(tmp_path / "sets/eval2.jsonl.gz").audio()
    # The same cuts can be decoded once the audio is there.
    (tmp_path / "WAV").rename(corpus_copy / "WAV")
    actual, expected = (
        read_speech(tmp_path / name / "eval2.jsonl.gz")
        .audio()[f"{EVAL_TALK}_0003"]
        .open_cut()
        for name in ("sets", "expected")
    )
    assert actual.load_audio().tolist() == expected.load_audio().tolist()


def test_stand_in_onnx_equals_its_network(tmp_path):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    import torch

    from lwrnnlm_plugin.experiments.recipes.tools.csj_stand_in_model import (
        STRIDE,
        Model,
    )
    from lwrnnlm_plugin.experiments.recipes.tools.csj_stand_in_onnx import export_onnx

    torch.manual_seed(0)
    network = Model(9, torch.full((80,), -5.0)).requires_grad_(False)
    state = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    export_onnx(state, STRIDE, tmp_path)
    waveform = Waveform(0.1 * torch.randn(1, 8100).numpy(), 16000)
    features = torch.from_numpy(compute_fbank(waveform, 16000))
    encoded = network.encoder(features[None], torch.tensor([len(features)]))[0][0]
    expected = network.ctc_output(encoded).log_softmax(-1).numpy()
    actual = AcousticModel(str(tmp_path)).run(waveform)[0]
    assert actual == pytest.approx(expected, abs=1e-4)
    model = AcousticModel(str(tmp_path), head="transducer", pad_frames=0)
    joiner, contexts = Joiner(model), torch.randint(9, (len(encoded), 2))
    expected = network.joiner(encoded, network.decoder(contexts)[:, 0]).log_softmax(-1)
    actual = joiner.log_probs(model.run(waveform)[0], joiner.predict(contexts.numpy()))
    assert actual == pytest.approx(expected.numpy(), abs=1e-4)


def test_missing_files_are_named(corpus_copy, tmp_path):
    find_sdb_file(corpus_copy, EVAL_TALK).unlink()
    with pytest.raises(LwrnnlmError, match=f"1 of the 75 .* missing: .?{EVAL_TALK}"):
        prepare_corpus(corpus_copy, tmp_path)
    with pytest.raises(LwrnnlmError, match="holds MORPH"):
        prepare_corpus(corpus_copy / "WAV", tmp_path)


def test_other_sets_are_segmented_like_training_text(tmp_path):
    pytest.importorskip("fugashi")
    unsegmented, words = "雨でしょう、2日は。", "雨 でしょ う 二 日 は"
    (tmp_path / "train.txt").write_text("雨 でしょ う\n" * 4, "utf-8")
    csj_stand_in.write_shop_set(kaldi := tmp_path / "kaldi", 2)
    (kaldi / "wav.scp").write_text("a shop-000.wav\nb cat shop-001.wav |\n")
    (kaldi / "segments").write_text("a-1 a 0 0.5\nb-1 b 0.25 0.75\n")
    (kaldi / "text").write_text(f"a-1 {unsegmented}\nb-1 。\n", "utf-8-sig")
    (tmp_path / "plain.txt").write_text(f"{unsegmented}\r\n\r\n！\r\n", "utf-8")
    recording = lhotse.Recording.from_file(kaldi / "shop-000.wav", "a")
    segment = lhotse.SupervisionSegment("a-1", "a", 0.25, 0.5, text=unsegmented)
    cut = replace(recording.to_cut(), id="a-1", supervisions=[segment])
    files = {"cuts": cut, "x_recordings": recording, "x_supervisions": segment}
    for name, item in (files | {"alone": segment}).items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(item.to_dict()))
    names = ["kaldi", "plain.txt", "cuts.jsonl", "x_supervisions.jsonl", "alone.jsonl"]
    arguments = [f"{name.split('.')[0]}={tmp_path / name}" for name in names]
    arguments += ["--like", str(tmp_path / "train.txt"), "--out", str(tmp_path / "out")]
    result = CliRunner().invoke(csj_segment.main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    out = tmp_path / "out"
    for name in ("plain", "alone"):
        assert (out / f"{name}.txt").read_text("utf-8") == f"{words}\n"
    assert read_table(out / "cuts.jsonl.gz") == {"a-1": words}
    for name, other_references in (
        ("x_supervisions.jsonl.gz", {}),
        ("kaldi", {"b-1": ""}),
    ):
        speech = read_speech(out / name, allow_commands=True)
        assert speech.references == {"a-1": words, **other_references}
        for audio in speech.audio().values():
            assert audio.open_cut().load_audio().shape == (1, 8000)
