"""Training a Pitman-Yor 3-gram, and measuring its perplexity.

We run with our defaults. cpyp gets enough sweeps to resample its hyperparameters once,
and must not have passed our perplexity by then, so the ratio is a lower bound.
"""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import product

import corpora
from harness import Bench, Cost, Result, Row, agree, with_defaults

_SIZES = ("100K", "300K", "1M")
_SWEEPS = 35
_SCRIPT = """
import sys, lwrnnlm_plugin as lwrnnlm
print(lwrnnlm.perplexity(lwrnnlm.train_ngram(sys.argv[1], 3, "hpy"), sys.argv[2]).ppl)
"""


def _train(bench: Bench, language: str, size: str, python: bool) -> Result:
    program, out = bench.program("hpyplm"), bench.scratch / "ours"
    text, valid = corpora.text(bench, language, size), corpora.valid(bench, language)
    corpora.warm_up(bench, language)
    if python:
        ours = bench.python(_SCRIPT, text, valid)
        ppl = float(ours.output)
    else:
        options = "--text", text, "--order", 3, "--smoothing", "hpy", "--out", out
        first = bench.lwrnnlm("train", "ngram", *options)
        second = bench.lwrnnlm("ppl", out, "--text", valid, "--json")
        ours = Cost(first.wall + second.wall, first.cpu + second.cpu, first.megabytes)
        ppl = json.loads(second.output)["ppl"]
    peer = bench.run(program, text, valid, _SWEEPS)
    theirs = float(re.findall(r"Perplexity: (\S+)", peer.messages)[-1])
    agree(ppl <= theirs, f"perplexities {ppl} and {theirs}")
    return Result(ours, peer, f"perplexity {ppl:.1f} against {theirs:.1f}")


def _all_rows() -> Iterator[Row]:
    for language, size, python in product(corpora.LANGUAGES, _SIZES, (0, 1)):
        measure = partial(_train, language=language, size=size, python=python)
        yield Row(f"hpy/{language}/{size}{'/python' * python}", "cpyp", 2, measure)


def rows() -> Iterator[Row]:
    return with_defaults(_all_rows(), "hpy/en/100K hpy/ja/100K/python")
