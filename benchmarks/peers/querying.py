"""Loading an ARPA file, and scoring a large text with it."""

import json
import math
import re
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import corpora
from counting import lmplz_command
from harness import Bench, Result, Row, agree, with_defaults

_SCRIPT = """
import json, sys, lwrnnlm_plugin as lwrnnlm
print(json.dumps(vars(lwrnnlm.perplexity(*sys.argv[1:]))))
"""
_DEFAULTS = (
    "query/*/1M/3-gram query/*/7M/[35]-gram query/en/70M/3-gram query/en/7M/3-gram/* "
    "batch/*/7M/[35]-gram"
)


def _text(bench: Bench, language: str) -> Path:
    return corpora.sampled(bench, language, "7M", seed=1)


def _lmplz_file(bench: Bench, language: str, size: str, order: int) -> Path:
    """Its entries are in another order than ours, so that we have to sort them."""

    def make(out: Path) -> None:
        bench.run(*lmplz_command(bench, language, size, order, out), once=True)

    return bench.cached(f"{language}-{size}-{order}-lmplz.arpa", make)


def _query(bench: Bench, language: str, size: str, order: int, variant: str) -> Result:
    query, text = bench.program("query"), _text(bench, language)
    make = _lmplz_file if variant == "/lmplz-file" else corpora.arpa
    model = make(bench, language, size, order)
    corpora.warm_up(bench, language)
    if variant == "/python":
        ours = bench.python(_SCRIPT, model, text)
    else:
        ours = bench.lwrnnlm("ppl", model, "--text", text, "--json")
    peer = bench.run(query, "-v", "summary", model, stdin=text)
    theirs = float(re.findall(r"excluding OOVs:\s*(\S+)", peer.output)[0])
    ppl = json.loads(ours.output)["ppl"]
    agree(math.isclose(ppl, theirs, rel_tol=1e-5), f"perplexities {ppl} and {theirs}")
    return Result(ours, peer, f"same perplexity, {ppl:.1f}")


def _score_batch(model: str, text: str, ours: bool) -> tuple[float, list[float]]:
    """Returns the seconds for scoring alone, and some of the scores."""
    sentences = Path(text).read_text(encoding="utf-8").split("\n")[:-1]
    if ours:
        import lwrnnlm_plugin as lwrnnlm

        scorer = lwrnnlm.load_model(model)
        scorer.score(sentences[:1])
        started = time.perf_counter()
        scores = scorer.score(sentences)
        return time.perf_counter() - started, (scores[::100] / math.log(10)).tolist()
    import kenlm

    score = kenlm.Model(model).score
    started = time.perf_counter()
    scores = list(map(score, sentences))
    return time.perf_counter() - started, scores[::100]


def _batch(bench: Bench, language: str, size: str, order: int) -> Result:
    bench.need_modules("kenlm")
    model, text = corpora.arpa(bench, language, size, order), _text(bench, language)
    corpora.warm_up(bench, language)
    ours, peer = (bench.call(_score_batch, model, text, x) for x in (True, False))
    pairs = zip(ours.value[1], peer.value[1], strict=True)
    agree(all(math.isclose(*x, rel_tol=1e-5) for x in pairs), "sentence scores")
    note = f"same scores; {ours.wall:.2f} s and {peer.wall:.2f} s with start and load"
    return Result(ours.only(ours.value[0]), peer.only(peer.value[0]), note)


def _all_rows() -> Iterator[Row]:
    for language, size, order in product(corpora.LANGUAGES, corpora.SIZES, (3, 5)):
        name = f"{language}/{size}/{order}-gram"
        case = {"language": language, "size": size, "order": order}
        for variant in "", "/python", "/lmplz-file":
            measure = partial(_query, variant=variant, **case)
            yield Row(f"query/{name}{variant}", "`query`", 2, measure)
        yield Row(f"batch/{name}", "`kenlm` module", 3, partial(_batch, **case))


def rows() -> Iterator[Row]:
    return with_defaults(sorted(_all_rows(), key=lambda row: row.name[0]), _DEFAULTS)
