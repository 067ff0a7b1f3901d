"""From text to a Kneser-Ney ARPA file."""

import filecmp
import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import corpora
from harness import Bench, Cost, Result, Row, agree, with_defaults

_SCRIPT = """
import sys, lwrnnlm_plugin as lwrnnlm
lwrnnlm.train_ngram(sys.argv[1], int(sys.argv[2])).save(sys.argv[3])
"""
# For 3-grams and 5-grams. Its default, 80% of all memory, is slower.
_LMPLZ_MEMORY = {
    "1M": {3: "100M", 5: "200M"},
    "7M": {3: "300M", 5: "1500M"},
    "70M": {3: "3G", 5: "8G"},
}
_BUDGETS = {"7M": "64M", "70M": "512M"}
_DEFAULTS = (
    "count/*/1M/3-gram count/*/7M/[35]-gram count/*/70M/3-gram "
    "count/*/7M/3-gram/python spill/en/7M/5-gram scale/en/3-gram"
)


def lmplz_command(
    bench: Bench, language: str, size: str, order: int, out: Path, memory: str = ""
) -> tuple[object, ...]:
    """Returns the command that has lmplz train on :func:`corpora.text`."""
    memory = memory or _LMPLZ_MEMORY[size][order]
    return (
        *(bench.program("lmplz"), "-o", order, "-S", memory),
        *("-T", bench.scratch, "--vocab_estimate", 150_000, "--discount_fallback"),
        *("--text", corpora.text(bench, language, size), "--arpa", out),
    )


def _train(bench: Bench, text: Path, order: int, out: Path, *options: str) -> Cost:
    arguments = "--text", text, "--order", order, "--out", out, *options
    return bench.lwrnnlm("train", "ngram", *arguments, env={"TMPDIR": str(out.parent)})


def _count(bench: Bench, language: str, size: str, order: int, python: bool) -> Result:
    models = bench.scratch / "ours.arpa", bench.scratch / "peer.arpa"
    command = lmplz_command(bench, language, size, order, models[1])
    text, valid = corpora.text(bench, language, size), corpora.valid(bench, language)
    corpora.warm_up(bench, language)
    if python:
        ours = bench.python(_SCRIPT, text, order, models[0])
    else:
        ours = _train(bench, text, order, models[0])
    peer = bench.run(*command)
    counts = [corpora.ngram_counts(model) for model in models]
    agree(counts[0] == counts[1], f"numbers of n-grams {counts}")
    ppls = [bench.perplexity(model, valid) for model in models]
    agree(math.isclose(*ppls, rel_tol=1e-4), f"perplexities {ppls}")
    words = corpora.count_words(text) / 1e6
    note = f"{words:.1f}M words; same counts and perplexity, {ppls[0]:.1f}"
    return Result(ours, peer, note)


def _spill(bench: Bench, language: str, size: str, order: int) -> Result:
    models = [bench.scratch / f"{name}.arpa" for name in ("spilled", "whole", "peer")]
    command = lmplz_command(bench, language, size, order, models[2], _BUDGETS[size])
    text = corpora.text(bench, language, size)
    corpora.warm_up(bench, language)
    ours = _train(bench, text, order, models[0], "--memory", _BUDGETS[size])
    _train(bench, text, order, models[1])
    agree(filecmp.cmp(*models[:2], shallow=False), "the budget changes the file")
    note = f"both given {_BUDGETS[size]}; the same file as with no budget"
    return Result(ours, bench.run(*command), note)


def _scale(bench: Bench, language: str, order: int) -> Result:
    large = corpora.sampled(bench, language, "70M")
    small = corpora.sampled(bench, language, "7M", seed=1)
    corpora.warm_up(bench, language)
    ours, tenth = (
        _train(bench, x, order, bench.scratch / "m.arpa") for x in (large, small)
    )
    times = ours.wall / tenth.wall
    peer = Cost(10 * tenth.wall, 10 * tenth.cpu, 10 * tenth.megabytes)
    return Result(ours, peer, f"ten times the text takes {times:.1f} times as long")


def _all_rows() -> Iterator[Row]:
    cases = list(product(corpora.LANGUAGES, corpora.SIZES, (3, 5)))
    for (language, size, order), python in product(cases, (False, True)):
        name = f"count/{language}/{size}/{order}-gram{'/python' * python}"
        case = {"language": language, "size": size, "order": order, "python": python}
        yield Row(name, "`lmplz`", None if size == "1M" else 2, partial(_count, **case))
    for language, size, order in product(corpora.LANGUAGES, _BUDGETS, (3, 5)):
        measure = partial(_spill, language=language, size=size, order=order)
        yield Row(f"spill/{language}/{size}/{order}-gram", "`lmplz`", None, measure)
    for language, order in product(corpora.LANGUAGES, (3, 5)):
        measure = partial(_scale, language=language, order=order)
        name = f"scale/{language}/{order}-gram"
        yield Row(name, "ten times ours on a tenth", 10 / 12, measure)


def rows() -> Iterator[Row]:
    return with_defaults(_all_rows(), _DEFAULTS)
