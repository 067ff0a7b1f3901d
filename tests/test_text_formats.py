"""Structured files are parsed or refused by name, and plain text is read as it is."""

import gzip
import json
import os
import threading

import numpy as np
import pytest
from fixtures import run, run_cli_expecting_error, toy_sentences

from lwrnnlm_plugin import LwrnnlmError, Vocabulary, read_corpus
from lwrnnlm_plugin.text.transcripts import read_table

SENTENCES = ["the cat sat", "a dog ran", "the dog sat"]


def format_lines(template, header=""):
    lines = [template.format(i=i, text=text) for i, text in enumerate(SENTENCES)]
    return header + "\n".join(lines) + "\n"


PARSED = {
    "nemo": format_lines(
        '{{"audio_filepath": "{i}.wav", "duration": 1.5, "text": "{text}"}}'
    ),
    "json lines": format_lines('{{"text":"{text}"}}'),
    "kaldi": format_lines("spk1-utt00{i} {text}"),
    "kaldi, short ids": format_lines("utt{i}\t{text}"),
    "librispeech": format_lines("1272-128104-000{i} {text}"),
    "aishell": format_lines("BAC009S0002W012{i} {text}"),
    "trn": format_lines("{text} (s1-u{i})"),
    "sphinx": format_lines("<s> {text} </s> (an_{i})"),
    "stm": format_lines("rec A spk {i}.5 {i}.9 <o,f0,male> {text}", ";; comment\n")
    + "rec A gap 3.0 4.0 <o,,unknown> ignore_time_segment_in_scoring\n",
    "csv": format_lines('{i},"{text}",1.5', "ID,wrd,duration\n"),
    "csv, semicolons": format_lines("{i}.wav;{text}", "path;Transcript\n"),
    "csv, unknown columns": format_lines("x,{text}", "corpus,text\n"),
    "tsv": format_lines("\t{i}.mp3\t{text}\t", "client_id\tpath\tsentence\tage\n"),
}
REFUSED = [
    ("JSON document", json.dumps([{"text": text} for text in SENTENCES])),
    ("JSON document", json.dumps({"utts": {"a": {"text": "b"}}}, indent=2)),
    ("JSON document", json.dumps(SENTENCES, indent=1)),
    ("JSON document", '{"<pad>":0,"a":1}'),
    ("JSON document", format_lines('{{"body": "{text}"}}')),
    ("no string named 'text'", '{"audio_filepath": "0.wav"}'),
    ("ARPA", "made today\n\\data\\\nngram 1=1\n\n\\1-grams:\n-1\t</s>\n\\end\\\n"),
    ("subtitle", format_lines("{i}\n00:00:0{i},000 --> 00:00:0{i},900\n{text}\n")),
    ("subtitle", format_lines("00:0{i}.000 --> 00:0{i}.900\n{text}\n", "WEBVTT\n\n")),
    ("symbol table", "<eps> 0\nA 1\nB 2\n#0 3\n"),
    ("ctm file", format_lines("rec 1 {i}.10 0.30 cat 0.9")),
    ("CSV or TSV", format_lines("{i},{text}", "number,content\n")),
    ("CSV or TSV", format_lines("LJ001-000{i}|{text}|{text}")),
    ("CSV or TSV", format_lines("utt{i}\t1.5\t{text}")),
    ("CSV or TSV", format_lines("a{i},{text}", "Exported today\nid,text\n")),
    (r"t:4: .*'the'", PARSED["kaldi"] + "the end\n"),
    ("Kaldi table", format_lines("utt{i} /data/{i}.wav")),
    ("Kaldi table", format_lines("utt{i} rec {i}.00 {i}.50")),
    ("lexicon", "CAT  K AE1 T\nTHE  DH AH0\nTHE(2)  DH IY0\n"),
    ("XML", '<?xml version="1.0"?>\n<a>the cat</a>\n'),
    ("TextGrid", 'File type = "ooTextFile"\nObject class = "TextGrid"\n'),
    ("recogs", "u1:\tref=['A']\nu1:\thyp=['A']\n"),
    ("numbered lines .1, 2, 3", "".join(f"{i} the cat\n" for i in range(1, 30))),
    (r"t:31: .*'the'", "".join(f"utt{i} a\n" for i in range(30)) + "the end\n"),
    ("t:4: expected a JSON object", PARSED["nemo"] + '{"text": "cut'),
    ("t:3: this row has 3 columns", "id,text\n1,yes\n2,yes, please\n"),
]
PLAIN = [
    "COVID-19 spread\nH1N1 did too\nB12 helps\n",
    "MP3 players are old\n",
    "1914 was a year\n1918 was another\n1939 too\n",
    "1 2 3 4 5\n2 3 4 5 6\n7 7 1 8 9\n",
    "1.5 2.5 3.5 4.5 5.5\n",
    "1st place\n2nd place\n3rd place\n",
    "Q1 revenue rose\nQ2 revenue fell\nQ3 was flat\n",
    "1,000 people came\n2,500 left\n3,000 stayed\n",
    "".join(f"{i}. Do this\n" for i in range(1, 30)),
    "Alien (1979)\nHeat (1995)\nThe war (1914-1918)\n",
    "yes (laughs)\nno (coughs)\n",
    "{laugh} well\n[noise] yes\n",
    '"Yes," he said\n"No," she said\n',
    "[1] see above\n",
    "<unk> said so\n<noise> yes\n",
    "well, text me\nno, thanks\nyes, please\n",
    "Hello, text\nWell, hello there\nOh, no\n",
    "text\nsentence\nid\n",
    "the\ttext\tends\na\tdog\tran\nthe\tdog\tsat\n",
    "room 101\nfloor 3\ngate 7\n",
    "chapter 0\nchapter 1\nchapter 2\n",
    "P I T T S\nR U B O U T\nS T\nB D F\n",
    "1月に行きました\n2月は 寒い\n3月 です\n",
    "a --> b\n",
]


def read_text(path, **settings):
    return [" ".join(words) for words in read_corpus(path, **settings).sentences()]


@pytest.mark.parametrize("name", PARSED)
def test_transcripts_are_extracted_whatever_the_file_name(tmp_path, name):
    (tmp_path / "t.txt").write_text(PARSED[name])
    saved = "\ufeff\r\n" + PARSED[name].replace("\n", "\r\n\r\n")
    (tmp_path / "t.gz").write_bytes(gzip.compress(saved.encode()))
    assert read_text(tmp_path / "t.txt") == read_text(tmp_path / "t.gz") == SENTENCES


@pytest.mark.parametrize(("message", "content"), REFUSED)
def test_other_structured_files_are_refused_by_name(tmp_path, message, content):
    (tmp_path / "t").write_text(content)
    with pytest.raises(LwrnnlmError, match=message):
        read_corpus(tmp_path / "t")
    assert read_text(tmp_path / "t", text_format="plain")


@pytest.mark.parametrize("content", PLAIN)
def test_plain_text_is_neither_refused_nor_stripped(tmp_path, content):
    (tmp_path / "text").write_bytes(content.encode())
    expected = [" ".join(line.split()) for line in content.splitlines()]
    assert read_text(tmp_path / "text") == expected


@pytest.mark.parametrize("line_count", [1, 2, 3, 5, 12, 300])
def test_words_with_digits_are_not_ids(tmp_path, line_count):
    rng = np.random.default_rng(line_count)
    for _ in range(20):
        lines = [
            " ".join(
                f"w{index}" for index in rng.integers(5000, size=rng.integers(1, 6))
            )
            for _ in range(line_count)
        ]
        for expected in lines, toy_sentences(rng, line_count, 12):
            (tmp_path / "t").write_text("\n".join(expected))
            assert read_text(tmp_path / "t") == expected


def test_quoted_cells_are_parsed(tmp_path):
    (tmp_path / "t.csv").write_text('text,id\n"yes, ""he""\nsaid",a\n,\nno,b\n')
    assert read_table(tmp_path / "t.csv") == {"a": 'yes, "he"\nsaid', "b": "no"}
    (tmp_path / "t.tsv").write_text('path\tsentence\nx/a.mp3\t"yes\nx/b.mp3\t"no"\n')
    assert read_table(tmp_path / "t.tsv") == {"a": '"yes', "b": "no"}


def test_pipe_is_detected_and_read_completely(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_text, args=[PARSED["nemo"]])
    writer.start()
    assert read_text(pipe) == SENTENCES
    writer.join()


def test_commands_train_on_and_score_the_transcripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain").write_text("\n".join(SENTENCES * 2))
    (tmp_path / "manifest.json").write_text(PARSED["nemo"])
    (tmp_path / "text").write_text(PARSED["kaldi"])
    texts = "--text", "manifest.json", "--text", "text"
    run("train", "ngram", *texts, "--order", 2, "--out", "a.arpa")
    run("train", "ngram", "--text", "plain", "--order", 2, "--out", "b.arpa")
    assert (tmp_path / "a.arpa").read_text() == (tmp_path / "b.arpa").read_text()
    assert run("score", "a.arpa", *texts) == run("score", "a.arpa", "--text", "plain")
    assert "ARPA language model" in run_cli_expecting_error(
        "ppl", "a.arpa", "--text", "b.arpa"
    )


def test_json_file_is_refused_as_a_vocabulary(tmp_path):
    (tmp_path / "vocab").write_text('{"<pad>":0,"a":1}')
    with pytest.raises(LwrnnlmError, match="JSON document"):
        Vocabulary.from_file(tmp_path / "vocab")
