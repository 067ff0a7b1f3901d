"""Mutated inputs for every reader. Each must give a result or a message.

.ci/slow runs this with Numba's bounds checks on, so that a read outside an array is
an IndexError. FUZZ_CASES and FUZZ_SEED set the case count and the seed.
"""

import faulthandler
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from workspace import write_lines

from lwrnnlm_plugin.acoustic.speech import read_speech
from lwrnnlm_plugin.cli.main import main
from lwrnnlm_plugin.core.errors import LwrnnlmError

CASES = int(os.environ.get("FUZZ_CASES", "1000"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))
FIELDS = [
    *[
        "<s>",
        "</s>",
        "<unk>",
        "<UNK>",
        "<eps>",
        "#0",
        "#1",
        "<+A>",
        "<blk>",
        "|",
        "THE",
        "A",
        "\\end\\",
        "\\2-grams:",
        "²",
        "猫",
    ],
    *[
        "0",
        "-0",
        "1",
        "-1",
        "7",
        "99",
        "-99",
        "1e308",
        "-1e308",
        "1e999",
        "1e-999",
        "1e",
        ".",
        "-",
        "nan",
        "inf",
        "NaN",
        "Infinity",
    ],
    *["null", "true", "[]", "{}", '""', '"x"', '"\\ud800"', "2147483648"],
    "9" * 30,
    "9" * 5000,
    "[" * 3000,
    "",
]
_FIELD = re.compile(rb'[^\s,:={}\[\]"]+|"[^"]*"')
_RESCORE = "rescore --lm 3gram.arpa --out-dir {out}"
_WEIGHTS = "--weights rescored/weights.json"
_COMPILE = "compile 3gram.arpa --lang-dir {} --out {out}.fst"
# A file or directory to mutate, and the commands that read it in turn.
TARGETS = {
    "3gram.arpa": [
        "ppl {} --text test.txt --json",
        "sample {} --words 30 --out {out}.txt",
        "prune {} --max-ngrams 30 --out {out}.arpa",
        "mix {} 3gram.arpa --valid valid.txt --out {out}.arpa",
        "compile {} --lang-dir lang --out {out}.fst",
    ],
    "test.txt": [
        "train ngram --text {} --order 6 --out {out}.arpa",
        "train ngram --text {} --order 3 --smoothing hpy --unit char --out {out}",
        "train lw --text {} --instances 1 --sweeps 1 --out {out}",
        "ppl lrn --text {} --json",
        "score mixture --text {}",
    ],
    "lang/words.txt": ["train ngram --text test.txt --order 2 --vocab {} --out {out}"],
    "lang/lexicon.txt": ["lang --lexicon {} --out {out}"],
    "tokens.txt": ["lang 1gram --tokens {} --out {out}"],
    "lang": [_COMPILE],
    "data/test/text": ["wer --ref {} --hyp rescored/test/hyp.txt --out-dir {out}"],
    "test.jsonl": [
        f"{_RESCORE} {_WEIGHTS} --nbest {{}}",
        f"{_RESCORE} --tune-on {{}} --nbest dev.jsonl",
    ],
    "kaldi-lists": [f"{_RESCORE} {_WEIGHTS} --nbest {{}}"],
    "rescored/weights.json": [f"{_RESCORE} --weights {{}} --nbest test.jsonl"],
    "lrn": ["ppl {} --text test.txt --json"],
    "data/test": ["decode --greedy --speech {} --lang-dir lang --out-dir {out}"],
    "HLG.pt": ["decode --graph {} --speech data/test --lang-dir lang --out-dir {out}"],
    "first-pass/test/lattices.npz": ["nbest --lattices {parent} --out {out}.jsonl"],
}


def mutate_bytes(data, rng):
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        lines, fields = data.splitlines(True), list(_FIELD.finditer(data))
        if not fields:
            break
        offset, mutation = rng.integers(len(data)), rng.integers(8)
        i, j = rng.integers(len(lines), size=2)
        field, other_field = (
            fields[index] for index in rng.integers(len(fields), size=2)
        )
        if mutation < 4:
            replacement = (
                other_field[0]
                if mutation == 0
                else FIELDS[rng.integers(len(FIELDS))].encode()
            )
            data = data[: field.start()] + replacement + data[field.end() :]
        elif mutation == 4:
            data = data[:offset] + rng.bytes(1) + data[offset + 1 :]
        elif mutation == 5:
            data = data[:offset] + data[offset + rng.choice([1, 9, len(data)]) :]
        else:
            lines[i : i + 1] = [lines[j], lines[i]][: rng.integers(3)]
            data = b"".join(lines)
    return data


def iterate_mutations(source, copy, cases):
    """Yields each case's number, once one file in ``copy`` has been changed."""
    rng = np.random.default_rng([SEED, *str(source).encode()])
    (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
    files = sorted(path for path in copy.rglob("*") if path.is_file()) or [copy]
    for case in range(cases):
        file = files[rng.integers(len(files))]
        file.write_bytes(mutate_bytes(original := file.read_bytes(), rng))
        faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
        try:
            yield case
        finally:
            faulthandler.cancel_dump_traceback_later()
        file.write_bytes(original)


def _write_kaldi_lists():
    keys = [f"u{i}-{rank}" for i in range(3) for rank in (1, 2)]
    write_lines("kaldi-lists/words_text", [f"{key} THE CAT" for key in keys])
    for name in ("acwt", "lmwt.withlm", "lmwt.nolm"):
        write_lines(f"kaldi-lists/{name}", [f"{key} {key[-1]}.5" for key in keys])
    write_lines("kaldi-lists/ref.txt", [f"u{i} THE CAT" for i in range(3)])


@pytest.mark.parametrize("name", TARGETS)
def test_commands_succeed_or_report_an_error(work, tmp_path, name):
    _write_kaldi_lists()
    if not Path(name).exists():
        pytest.skip("needs k2")
    copy, commands, error_count = tmp_path / Path(name).name, TARGETS[name], 0
    for case in iterate_mutations(Path(name), copy, CASES * len(commands)):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        arguments = [
            argument.format(copy, out=tmp_path / "out/x", parent=tmp_path)
            for argument in shlex.split(commands[case % len(commands)])
        ]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code in (0, 1), result.output
        assert not re.search(r"(: |^)(nan|NaN)\b", result.stdout), arguments
        assert result.exit_code == 0 or "Error: " in result.stderr
        error_count += result.exit_code
    assert error_count


def test_kaldi_directories_are_read_or_refused(tmp_path):
    directory, error_count = tmp_path / "clean", 0
    write_lines(directory / "wav.scp", ["r1 text", "r2 segments"])
    write_lines(directory / "segments", ["a r1 0 1.5", "b r1 1.5 -1", "c r2 0.25 3"])
    write_lines(directory / "text", ["a THE CAT", "b A BAT", "c"])
    for _ in iterate_mutations(directory, tmp_path / "copy", CASES):
        try:
            speech = read_speech(tmp_path / "copy")
            assert speech.order_ids(list(speech.audio()), "directory")
        except (LwrnnlmError, OSError):  # Commands print either as a message.
            error_count += 1
    assert 0 < error_count < CASES
