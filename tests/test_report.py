"""The results table and the HTML report."""

import json
import random
import re
from html.parser import HTMLParser

import pytest
from nbest_helpers import record, run, run_json, write, write_lists

from lwrnnlm_plugin import Weights, read_results
from lwrnnlm_plugin.experiments.tables import escape_paragraph, format_markdown_table

MARKUP = "<script>alert(1)</script>"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def render_markdown(text):
    parser = pytest.importorskip("markdown_it").MarkdownIt()
    return ParsedPage(parser.enable(["table", "strikethrough"]).render(text))


def format_transcripts(texts):
    return "".join(f"u{i} {text}\n" for i, text in enumerate(texts))


@pytest.fixture
def command(tmp_path):
    systems = {
        "old": ["A X"] * 10 + ["A B"] * 10,
        "<i>new": [f"A {MARKUP}"] + ["A B"] * 19,
    }
    for system, hyps in systems.items():
        directory = tmp_path / system / "評価"
        write(directory / "ref.txt", format_transcripts(["A B"] * 20))
        write(directory / "hyp.txt", format_transcripts(hyps))
        ppl = {"ppl": 80.5, "tokens": 57, "oovs": 3, "is_probability": system == "old"}
        write(directory / "ppl.json", json.dumps(ppl))
    names = "--system", "old", "--system", "<i>new", "--set", "評価"
    return "report", "--results", tmp_path, *names, "--out-dir", tmp_path / "out"


def test_table_is_aligned_and_marks_joint_perplexities(command, tmp_path):
    output = run(*command, "--note", "The speech is synthetic.")
    assert output.splitlines()[:4] == [
        "| system       | 評価 PPL | 評価 WER |",
        "| ------------ | -------: | -------: |",
        "| old          |    80.50 |    25.00 |",
        "| &lt;i&gt;new |   †80.50 |     2.50 |",
    ]
    assert "synthetic" in output and "† Not a true perplexity" in output
    assert "評価 5.00%" in output
    assert (tmp_path / "out/table.md").read_text("utf-8") == output
    summary = json.loads((tmp_path / "out/results.json").read_text())
    change = summary["systems"]["<i>new"]["評価"]["against_baseline"]
    assert change["low"] < change["change"] == -22.5 < change["high"] < 0
    interval = f"-22.50 [{change['low']:+.2f}, {change['high']:+.2f}]"
    assert interval in (tmp_path / "out/changes.md").read_text("utf-8")


def test_page_is_self_contained_and_escapes_text(command, tmp_path):
    run(*command, "--title", MARKUP, "--note", MARKUP)
    html = (tmp_path / "out/report.html").read_text("utf-8")
    page = ParsedPage(html)
    assert "script" not in page.tags and "<i>new" not in html
    assert not {"src", "href"} & page.attributes and not re.search(
        r"url\(|@import", html
    )
    assert page.text.count(MARKUP) == 4
    assert page.tags.count("svg") == 2 and page.tags.count("dl") == 10
    assert "10 changed, 9 better, 0 worse" in page.text
    assert "<dd>A <mark>X</mark></dd>" in html and "errors 1 → 0" in page.text


def test_missing_parts_are_shown_as_missing(command, tmp_path):
    (tmp_path / "old/評価/ppl.json").unlink()
    write(tmp_path / "old/評価/hyp.txt", format_transcripts(["A B"] * 15))
    write(tmp_path / "text/評価/ppl.json", '{"ppl": 9, "tokens": 60, "oovs": 0}')
    output = run(*command, "--system", "text", "--cer", "--baseline", "<i>new")
    assert re.search(r"\| old +\| +- \| +25.00 \| +25.00 \|", output)
    assert re.search(r"\| text +\| +9.00 \| +- \| +- \|", output)
    assert "no hypothesis for 5 utterances" in output and "not comparable" in output


def test_training_text_overlap_is_noted(tmp_path):
    for name in "ref.txt", "hyp.txt":
        write(tmp_path / "a/b" / name, "u1 A B C D E F G\n")
    text = write(tmp_path / "train", "A B C D E F G\n")
    command = "report", "--results", tmp_path, "--system", "a", "--set", "b"
    output = run(*command, "--train-text", text, "--out-dir", tmp_path)
    assert "b: 1 of 1 references long enough to check are in the training" in output


@pytest.mark.parametrize(
    ("file", "text", "options", "message"),
    [
        (
            "ref.txt",
            format_transcripts(["A C"] * 20),
            [],
            "is not that of the systems before",
        ),
        ("ppl.json", '{"ppl": NaN, "tokens": 1, "oovs": 0}', [], "finite numbers"),
        ("other", "", ["--system", "typo"], "Check --system and --set"),
        ("other", "", ["--baseline", "typo"], "The baseline is 'typo'"),
    ],
)
def test_bad_results_are_refused(command, tmp_path, file, text, options, message):
    write(tmp_path / "old/評価" / file, text)
    assert message in run(*command, *options, fails=True)
    assert not (tmp_path / "out").exists()


def test_random_markup_renders_as_the_same_text():
    rng = random.Random(0)
    parts = [*"<>&\\`*_~|[]()!#-+=:.1a", "<b>", "&lt;", "[a](b)", "1. a", "- a", "**"]
    for _ in range(500):
        text = "".join(rng.choices(parts, k=rng.randint(1, 6)))
        paragraph = render_markdown(escape_paragraph(text))
        assert (paragraph.tags, paragraph.text.strip()) == (["p"], text)
        cell = render_markdown(format_markdown_table([[text]]))
        assert (cell.tags, cell.text.strip()) == (["table", "thead", "tr", "th"], text)


def test_notes_and_baseline_names_are_escaped_in_markdown(command, tmp_path):
    run(*command, "--note", f"# A\n\n{MARKUP}", "--baseline", "<i>new")
    for name in "table.md", "changes.md":
        text = (tmp_path / "out" / name).read_text("utf-8")
        page = render_markdown(text)
        assert not {"i", "script", "h1"} & set(page.tags) and "<i>new" in page.text


def test_rescoring_outputs_get_first_pass_and_oracle_rows(tmp_path):
    records = [
        record("a", "A", ("A X", 0), ("A", -1)),
        record("b", "A IT'S", ("A X X", 0), ("A IT'S", -3)),
        record("c", "A", ("X", 0), ("Y", -1)),
    ]
    lists = write_lists(tmp_path / "test.jsonl", records)
    for system, penalty in ("low", 0.5), ("high", 2.0):
        Weights(word_penalty=penalty).save(tmp_path / "w.json")
        inputs = "--nbest", lists, "--weights", tmp_path / "w.json"
        run_json("rescore", *inputs, "--out-dir", tmp_path / system)
    names = "--system", "low", "--system", "high", "--set", "test"
    run("report", "--results", tmp_path, *names, "--out-dir", tmp_path / "out")
    summary = json.loads((tmp_path / "out/results.json").read_text())
    wers = [(name, sets["test"]["wer"]) for name, sets in summary["systems"].items()]
    assert wers == [("first pass", 100), ("low", 100), ("high", 75), ("oracle", 25)]
    assert summary["baseline"] == "first pass"
    assert "oracle" not in (tmp_path / "out/changes.md").read_text()
    assert "<b>75.00</b>" in (tmp_path / "out/report.html").read_text("utf-8")

    write(tmp_path / "decoded/test/hyp.txt", "a A X\nb A X X\nc X\n")
    write(tmp_path / "decoded/test/ref.txt", "a A\nb A IT'S\nc A\n")
    systems = ["decoded", "high"]
    assert read_results(tmp_path, systems, ["test"]).systems == systems
    write(tmp_path / "high/test/hyp.txt", "a A\nb A\nc A\n")
    assert read_results(tmp_path, ["high"], ["test"]).systems == ["high"]
