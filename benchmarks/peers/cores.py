"""Two workers against one."""

from collections.abc import Callable, Iterator
from functools import partial

import corpora
import rescoring
import small_corpora
from harness import Bench, Cost, Result, Row, agree

Job = Callable[[Bench, dict[str, str]], tuple[Cost, object]]


def _lw(bench: Bench, env: dict[str, str]) -> tuple[Cost, object]:
    text, out = corpora.text(bench, "en", "1M"), bench.scratch / "lw"
    options = "--instances", 2, "--sweeps", 3, "--out", out
    cost = bench.lwrnnlm("train", "lw", "--text", text, *options, env=env)
    return cost, (out / "model.json").read_bytes()


def _sampling(bench: Bench, env: dict[str, str]) -> tuple[Cost, object]:
    model, out = small_corpora.network(bench, "words"), bench.scratch / "text"
    cost = bench.lwrnnlm("sample", model, "--words", 2_000_000, "--out", out, env=env)
    return cost, out.read_bytes()


def _rescoring(bench: Bench, env: dict[str, str]) -> tuple[Cost, object]:
    model = small_corpora.network(bench, "words")
    lists = rescoring.lists(bench, 100, 10 * rescoring.HYPOTHESES)
    cost = bench.call(rescoring.score, model, lists, env=env)
    return cost.only(cost.value[1]), [round(x, 1) for x in cost.value[0][:100]]


def _two_against_one(bench: Bench, job: Job) -> Result:
    small_corpora.warm_up(bench)
    (two, found), (one, expected) = (job(bench, {"LWRNNLM_WORKERS": x}) for x in "21")
    agree(found == expected, "two workers give another result")
    return Result(two, one, "same result")


def rows() -> Iterator[Row]:
    for name, job in ("lw", _lw), ("sample", _sampling), ("rescore", _rescoring):
        yield Row(
            f"cores/{name}", "one worker", 1.7, partial(_two_against_one, job=job)
        )
