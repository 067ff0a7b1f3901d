"""LW training, beside the same sampler when it weighs the whole vocabulary."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import small_corpora
from harness import Bench, Cost, Result, Row, RowError

_SENTENCES, _SWEEPS = 800, 4
# Two seeds of one sampler differ by about this much on so little text.
_TOLERANCE = 1.01


def _training(bench: Bench, language: str) -> Result:
    whole, valid = small_corpora.closed(bench, language, "1M")
    text, words, out = (bench.scratch / x for x in ("text", "words", "lw"))
    with open(whole, encoding="utf-8") as lines:
        text.write_text("".join(islice(lines, 0, 50 * _SENTENCES, 50)), "utf-8")
    words.write_text("\n".join(sorted(set(whole.read_text("utf-8").split()))), "utf-8")

    def train(sweeps: int, *options: object) -> tuple[Cost, float]:
        cost = bench.lwrnnlm(
            *("train", "lw", "--text", text, "--vocab", words, "--instances", 2),
            *("--sweeps", sweeps, *options, "--out", out),
        )
        return cost, bench.perplexity(out, valid)

    peer, target = train(_SWEEPS, "--draws", 0)
    for sweeps in _SWEEPS, 2 * _SWEEPS, 4 * _SWEEPS, 8 * _SWEEPS:
        ours, ppl = train(sweeps)
        if ppl <= _TOLERANCE * target:
            return Result(ours, peer, f"perplexity {ppl:.1f}, peer {target:.1f}")
    raise RowError(f"perplexity {ppl:.1f} never reached the peer's {target:.1f}")


def rows() -> Iterator[Row]:
    for language in "en", "ja":
        yield Row(
            f"lw/{language}",
            "`--draws 0`",
            50,
            partial(_training, language=language),
            default=language == "en",
        )
