"""Entropy pruning of a 3-gram.

The peer prunes by a threshold, which is its quickest way. We then keep no more
n-grams than it did, and must reach its perplexity.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import corpora
from harness import Bench, Cost, Result, Row, agree, with_defaults

_SCRIPT = """
import sys, lwrnnlm_plugin as lwrnnlm
lwrnnlm.prune(sys.argv[1], int(sys.argv[2])).save(sys.argv[3])
"""
_SAVE = "import sys, lwrnnlm_plugin as x; x.load_model(sys.argv[1]).save(sys.argv[2])"
_READ = 'ngramread --ARPA "$1"'
_SHRINK = 'ngramshrink --method=relative_entropy --theta="$3"'
_PRINT = 'ngramprint --ARPA - "$2"'
_DEFAULTS = (
    "prune/*/1M/ngramshrink prune/*/7M/ngramshrink prune/en/1M/ngramshrink/* "
    "prune/*/1M/kaldingram"
)


def _threshold(size: str) -> float:
    return 1 / corpora.words_in(size)


def _compared(
    bench: Bench, language: str, model: Path, peer: Cost, python: bool = False
) -> Result:
    theirs, valid = bench.scratch / "peer.arpa", corpora.valid(bench, language)
    budget = sum(corpora.ngram_counts(theirs))
    out = bench.scratch / ("ours" if model.is_dir() else "ours.arpa")
    corpora.warm_up(bench, language)
    if python:
        ours = bench.python(_SCRIPT, model, budget, out)
    else:
        ours = bench.lwrnnlm("prune", model, "--max-ngrams", budget, "--out", out)
    ppls = [bench.perplexity(path, valid) for path in (out, theirs)]
    agree(ppls[0] <= ppls[1], f"perplexities {ppls}")
    note = f"{budget:,} n-grams; perplexity {ppls[0]:.1f} against {ppls[1]:.1f}"
    return Result(ours, peer, note)


def _opengrm(bench: Bench, language: str, size: str, variant: str) -> Result:
    for name in "ngramread", "ngramshrink", "ngramprint":
        bench.program(name)
    model, out = corpora.arpa(bench, language, size, 3), bench.scratch / "peer.arpa"

    def shell(line: str, source: Path, target: Path, once: bool = False) -> Cost:
        words = "bash", "-o", "pipefail", "-c", line, "-", source, target
        return bench.run(*words, _threshold(size), once=once)

    if variant != "/binary":
        peer = shell(f"{_READ} | {_SHRINK} | {_PRINT}", model, out)
        return _compared(bench, language, model, peer, variant == "/python")
    whole = bench.cached(
        f"{model.stem}.fst", lambda x: shell(f'{_READ} "$2"', model, x, once=True)
    )
    directory = bench.cached(
        model.stem, lambda x: bench.python(_SAVE, model, x, once=True)
    )
    peer = shell(f'{_SHRINK} "$1" "$2"', whole, bench.scratch / "peer.fst")
    shell(f'{_PRINT} < "$1"', bench.scratch / "peer.fst", out, once=True)
    return _compared(bench, language, directory, peer)


def _kaldingram(bench: Bench, language: str, size: str) -> Result:
    program, model = bench.program("kaldingram"), corpora.arpa(bench, language, size, 3)
    peer = bench.run(
        *(program, "prune", "--threshold", _threshold(size), "--lm", model),
        *("--write-lm", bench.scratch / "peer.arpa"),
    )
    return _compared(bench, language, model, peer)


def _all_rows() -> Iterator[Row]:
    for language, size in product(corpora.LANGUAGES, corpora.SIZES):
        name, case = f"prune/{language}/{size}", {"language": language, "size": size}
        for variant in "", "/python", "/binary":
            measure = partial(_opengrm, variant=variant, **case)
            yield Row(f"{name}/ngramshrink{variant}", "`ngramshrink`", 2, measure)
        yield Row(
            f"{name}/kaldingram", "`kaldingram`", 50, partial(_kaldingram, **case)
        )


def rows() -> Iterator[Row]:
    return with_defaults(_all_rows(), _DEFAULTS)
