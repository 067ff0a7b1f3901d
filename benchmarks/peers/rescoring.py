"""Scoring N-best lists with one network. Both sides time the scoring alone."""

import json
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import small_corpora
from harness import Bench, MissingError, Result, Row, agree
from networks import for_torch, torch_peer

HYPOTHESES = 4000


def _cut(source: str, length: int, total: int, out: str) -> None:
    """Keeps the first lists that are as long as asked for, cut to that length."""
    from lwrnnlm_plugin.core.files import read_lines

    records = (json.loads(line) for _, line in read_lines(source))
    full = [
        x | {"hyps": x["hyps"][:length]} for x in records if len(x["hyps"]) >= length
    ]
    Path(out).write_text("\n".join(map(json.dumps, full[: total // length])))


def lists(bench: Bench, length: int, total: int = HYPOTHESES) -> Path:
    """Returns lists of one length, with at most ``total`` hypotheses in all."""

    def make(out: Path) -> None:
        if "lists" not in bench.texts:
            raise MissingError("no --lists were given")
        bench.call(_cut, bench.texts["lists"], length, total, out, once=True)
        if not out.stat().st_size:
            raise MissingError(f"none of the --lists has {length} hypotheses")

    return bench.cached(f"{length}-best-{total}.jsonl", make)


def encode_lists(model: str, path: str, out: str) -> None:
    """Writes the lists as JSON of the model's word ids."""
    import lwrnnlm_plugin as lwrnnlm

    vocab, nbest = lwrnnlm.load_model(model).vocab, lwrnnlm.read_nbest(path)
    ids = [
        [vocab.encode([nbest.texts[i]]).tokens.tolist() for i in x]
        for x in nbest.spans()
    ]
    Path(out).write_text(json.dumps(ids))


def score(model: str, path: str) -> tuple[list[float], float]:
    """Returns each hypothesis's score, and the seconds from its text to that."""
    import lwrnnlm_plugin as lwrnnlm
    from lwrnnlm_plugin.rescoring.score_cache import ListScorer

    scorer, nbest = ListScorer(model), lwrnnlm.read_nbest(path)
    scorer.scorer.score(["A"])
    started = time.perf_counter()
    result = scorer(nbest)
    return result.sums(result.scores).tolist(), time.perf_counter() - started


def _rescoring(bench: Bench, kind: str, length: int) -> Result:
    path, ids = lists(bench, length), bench.scratch / "ids"
    model = small_corpora.network(bench, kind)
    bench.call(encode_lists, model, path, ids, once=True)
    ours = bench.call(score, model, path)
    peer = torch_peer(bench, "score", for_torch(bench, model), ids)
    note = "networks of one size"
    if kind == "pieces":
        gap = max(abs(a - b) for a, b in zip(ours.value[0], peer.value[0], strict=True))
        agree(gap < 0.01, f"scores differ by {gap}")
        note = "same network, same scores"
    return Result(ours.only(ours.value[1]), peer.only(peer.value[1]), note)


def rows() -> Iterator[Row]:
    for kind, length in product(("pieces", "words"), (100, 1000)):
        yield Row(
            f"rescore/en/{kind}/{length}-best",
            "padded batches",
            5,
            partial(_rescoring, kind=kind, length=length),
        )
