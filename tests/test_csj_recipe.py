"""The CSJ recipe, on its stand-in: model-written text and synthetic speech."""

import filecmp
import json
import shutil

import pytest
from recipe_helpers import run_recipe

from lwrnnlm_plugin.text.transcripts import read_table

RESCORED_SYSTEM = "ALL3g+RNN+LW+LRN"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--stand-in true "),
        ("--stand-in true --corpus-dir .", "exactly one source"),
        ("--stand-in yes", "use one of: true false"),
        ("--corpus-dir nowhere", "nowhere does not exist"),
        ("--corpus-dir . --transcript-mode symbol", "use one of: disfluent fluent"),
        ("--corpus-dir . --eval-sets core", "use one of: eval1"),
        ("--corpus-dir . --table all", "use one of: full short"),
        ("--corpus-dir . --test eval1=.", "another name"),
        ("--corpus-dir . --acoustic-model cpu_jit.pt", "does not exist"),
        ("--corpus-dir . --acoustic-model /bin/sh", "give --tokens"),
        ("--lm-text /bin/sh", "--valid-set go together"),
        ("--corpus-dir . --acoustic-model encoder.onnx", "does not exist"),
        ("--corpus-dir . --device gpu", "use cpu, cuda or cuda:N"),
        ("--corpus-dir . --head ctc", "need an --acoustic-model"),
        ("--corpus-dir . --stand-in-format onnx", "need --stand-in true"),
        ("--stand-in true --test shop=.", "another name"),
        ("--stand-in true --stand-in-size 1e3", "must be an integer"),
        ("--lm-text /bin/sh --eval-sets eval1", "no effect with --lm-text"),
    ],
)
def test_invalid_options_are_refused_before_any_work(tmp_path, arguments, message):
    assert message in run_recipe(
        "csj", "--exp-dir", tmp_path / "exp", *arguments.split(), exit_code=2
    )
    assert not (tmp_path / "exp").exists()


def check_cer(report, directory):
    """icefall's CSJ recipe aligns the characters of each text, without spaces."""
    kaldialign = pytest.importorskip("kaldialign")
    references, hypotheses = (
        {
            key: list(text.replace(" ", ""))
            for key, text in read_table(directory / "shop" / name).items()
        }
        for name in ("ref.txt", "hyp.txt")
    )
    error_count = sum(
        kaldialign.edit_distance(text, hypotheses[key])["total"]
        for key, text in references.items()
    )
    expected = 100 * error_count / sum(map(len, references.values()))
    assert report["systems"][RESCORED_SYSTEM]["shop"]["cer"] == pytest.approx(
        expected, abs=0.01
    )


def test_stand_in_runs_every_stage(tmp_path):
    for module in ("k2", "lhotse", "fugashi", "onnx", "onnxruntime"):
        pytest.importorskip(module)
    exp_dir = tmp_path / "my exp"

    def run_and_read_report(*arguments):
        log = run_recipe(
            "csj", "--exp-dir", exp_dir, "--preset", "tiny", "--nj", 2, *arguments
        )
        return log, json.loads((exp_dir / "report/results.json").read_text("utf-8"))

    def check_speech_results(report, graph, rescored):
        rows = report["systems"]
        assert [*rows] == ["greedy", "MKN3g", "ALL3g", *rescored]
        assert report["sets"] == ["valid", "eval1", "shop"]
        assert "not CSJ's" in report["notes"][0]
        assert f"through {graph}," in " ".join(report["notes"])
        for name in [*rows][1:]:
            assert rows[name]["eval1"]["cer"] < 0.7 * rows["greedy"]["eval1"]["cer"]
            assert rows[name]["eval1"]["wer"] < 20
            assert rows[name]["eval1"]["ppl"] < rows[name]["shop"]["ppl"]
        assert rows[RESCORED_SYSTEM]["valid"]["ppl"] < rows["MKN3g"]["valid"]["ppl"]

    _, first_report = run_and_read_report("--stand-in", "true")
    check_speech_results(
        first_report, "LG", [RESCORED_SYSTEM, f"{RESCORED_SYSTEM}@lattice"]
    )
    assert "tuned for CER on valid" in " ".join(first_report["notes"])
    check_cer(first_report, exp_dir / "results" / RESCORED_SYSTEM)
    costs = (exp_dir / "report/costs.md").read_text().splitlines()[2:]
    assert [int(row.split()[1]) for row in costs] == list(range(11))

    log, report = run_and_read_report(
        *("--stand-in", "true", "--head", "ctc", "--lattice-rescoring", "false"),
        *("--decode-options", "--workers 1 --search-beam 13 --head ctc"),
        *("--stand-in-format", "torchscript", "--device", "cpu"),
    )
    check_speech_results(report, "HLG", [RESCORED_SYSTEM])
    assert "Made lm/" not in log

    # Without audio, the text stages run even if an acoustic model is given.
    corpus, model = tmp_path / "CSJ", exp_dir / "stand-in/onnx"
    shutil.copytree(exp_dir / "stand-in/data/CSJ/MORPH", corpus / "MORPH")
    text_only = tmp_path / "text-only"
    run_recipe(
        "csj",
        *("--corpus-dir", corpus, "--exp-dir", text_only, "--stop-stage", 0),
        *("--acoustic-model", model, "--tokens", model / "tokens.txt"),
    )
    assert filecmp.cmp(text_only / "data/train.txt", exp_dir / "data/train.txt", False)

    # icefall's manifests, a set of plain text, and no acoustic model.
    (tmp_path / "typed.txt").write_text("朝は、山で猫を見ました。\n", "utf-8")
    log, report = run_and_read_report(
        *("--manifest-dir", exp_dir / "manifests", "--test", tmp_path / "typed.txt")
    )
    assert "Made lm/" not in log and "Made graphs/ALL3g/LG.pt" in log
    assert [*report["systems"]] == ["MKN3g", "ALL3g", RESCORED_SYSTEM]
    for name, row in report["systems"].items():
        assert "wer" not in row["eval1"]
        assert row["eval1"]["ppl"] == first_report["systems"][name]["eval1"]["ppl"]
        assert (row["typed"]["tokens"], row["typed"]["oovs"]) == (10, 0)
