"""Confidence intervals on sets that are too small to have one."""

import pytest
from nbest_helpers import record, run, run_json, write, write_lists

from lwrnnlm_plugin import Weights
from lwrnnlm_plugin.metrics.bootstrap import paired_bootstrap
from lwrnnlm_plugin.metrics.wer import count_errors


@pytest.mark.parametrize(
    ("utterance_count", "hypothesis", "expected"),
    [
        (1, "A B", None),
        (1, "A X", None),
        (2, "A B", None),
        (2, "A X", (0, 0)),
        (6, "A B", (-50, -50)),
    ],
)
def test_few_equal_changes_give_no_interval(utterance_count, hypothesis, expected):
    refs = {f"u{i}": "A B" for i in range(utterance_count)}
    system, baseline = (
        count_errors(refs, dict.fromkeys(refs, text)) for text in (hypothesis, "A X")
    )
    difference = paired_bootstrap(system, baseline)
    assert difference.interval == expected
    assert difference.significant == (expected == (-50, -50))
    assert ("[" in str(difference)) == (expected is not None)


def test_commands_print_no_interval_for_one_utterance(tmp_path):
    for system, text in ("old", "A X"), ("new", "A B"):
        write(tmp_path / system / "test/ref.txt", "u1 A B\n")
        write(tmp_path / system / "test/hyp.txt", f"u1 {text}\n")
    old, new = tmp_path / "old/test", tmp_path / "new/test"
    wer = "wer", "--ref", old / "ref.txt", "--hyp", new / "hyp.txt"
    wer += "--baseline", old / "hyp.txt"
    assert "[" not in run(*wer) and "-50.00" in run(*wer)
    assert run_json(*wer)["against_baseline"]["low"] is None

    report = "report", "--results", tmp_path, "--system", "old", "--system", "new"
    run(*report, "--set", "test", "--out-dir", tmp_path / "report")
    assert "too few utterances" in (tmp_path / "report/changes.md").read_text()
    assert 'class="range"' not in (tmp_path / "report/report.html").read_text("utf-8")

    lists = write_lists(tmp_path / "one", [record("u", "A", ("A B", 0), ("A", -1))])
    Weights(word_penalty=2.0).save(tmp_path / "given.json")
    rescore = "rescore", "--nbest", lists, "--weights", tmp_path / "given.json"
    rescore += "--out-dir", tmp_path / "out"
    assert run_json(*rescore)["wer_change_interval"] is None
    assert " to " not in run(*rescore)
