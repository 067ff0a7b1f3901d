"""Training, scoring and sampling an LSTM of 1,024 units on a GPU, beside cuDNN's."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import corpora
import rescoring
import small_corpora
from harness import Bench, MissingError, Result, Row
from networks import for_torch, match_perplexity

_HIDDEN_SIZE = 1024
# Neither side's settings are tuned yet. Choose both on the validation text.
_OUR_OPTIONS = ("--batch-tokens", 4096)
_PEER_SETTINGS = {"dropout": 0.25, "rate": 0.002, "batch_tokens": 8192, "epochs": 12}
_SAMPLED_WORDS = 30_000_000
_HYPOTHESIS_COUNT = 100_000


def _call_peer(name: str, *arguments: Any) -> Any:
    import _cudnn_lstm

    return getattr(_cudnn_lstm, name)(*arguments)


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _prepare_texts(bench: Bench) -> tuple[Path, Path]:
    """Returns 7M words, and the validation sentences that hold no other words."""

    def write_valid(out: Path) -> None:
        known = set(train.read_text("utf-8").split())
        lines = corpora.valid(bench, "en").read_text("utf-8").splitlines(keepends=True)
        out.write_text("".join(x for x in lines if known >= set(x.split())), "utf-8")

    if not bench.call(_count_gpus, once=True).value:
        raise MissingError("torch sees no GPU")
    small_corpora.warm_up(bench)
    train = corpora.text(bench, "en", "7M")
    return train, bench.cached("en-7M-known-valid.txt", write_valid)


def _prepare_network(bench: Bench) -> Path:
    train, valid = _prepare_texts(bench)
    return bench.cached(
        "lstm-gpu",
        lambda out: bench.lwrnnlm(
            *("train", "rnn", "--text", train, "--valid", valid, "--out", out),
            *("--hidden-size", _HIDDEN_SIZE, "--epochs", 1, "--device", "cuda"),
            *_OUR_OPTIONS,
            once=True,
        ),
    )


def _measure_training(bench: Bench) -> Result:
    texts, settings = _prepare_texts(bench), _PEER_SETTINGS | {"size": _HIDDEN_SIZE}
    peer = bench.call(_call_peer, "train", *texts, settings, time.time(), once=True)
    options = "--hidden-size", _HIDDEN_SIZE, *_OUR_OPTIONS
    return match_perplexity(bench, texts, options, peer, peer.value, "cuda")


def _sample(path: str, word_count: int) -> tuple[int, float]:
    """Returns the number of tokens drawn, and the seconds taken after a warm-up."""
    import lwrnnlm_plugin as lwrnnlm

    model = lwrnnlm.load_model(path).to("cuda")
    lwrnnlm.sample(model, 1000)
    started = time.perf_counter()
    return len(lwrnnlm.sample(model, word_count).tokens), time.perf_counter() - started


def _measure_sampling(bench: Bench) -> Result:
    model = _prepare_network(bench)
    ours = bench.call(_sample, model, _SAMPLED_WORDS, once=True)
    token_count, seconds = ours.value
    weights = for_torch(bench, model)
    peer = bench.call(_call_peer, "sample", weights, token_count, once=True)
    note = f"{token_count / 1e6:.0f}M tokens from networks of one size"
    return Result(ours.only(seconds), peer.only(peer.value), note)


def _score(model_path: str, lists_path: str) -> float:
    """Scores lists twice, from their text, and returns the second run's seconds."""
    import lwrnnlm_plugin as lwrnnlm

    model = lwrnnlm.load_model(model_path).to("cuda")
    for _ in ("warm-up", "timed"):
        lists, started = lwrnnlm.read_nbest(lists_path), time.perf_counter()
        lwrnnlm.ListScorer(model)(lists)
    return time.perf_counter() - started


def _measure_scoring(bench: Bench, length: int) -> Result:
    model, ids = _prepare_network(bench), bench.scratch / "ids"
    path = rescoring.lists(bench, length, _HYPOTHESIS_COUNT)
    bench.call(rescoring.encode_lists, model, path, ids, once=True)
    ours = bench.call(_score, model, path, once=True)
    peer = bench.call(_call_peer, "score", for_torch(bench, model), ids, once=True)
    note = f"{len(peer.value[0]):,} hypotheses; ours in float32"
    return Result(ours.only(ours.value), peer.only(peer.value[1]), note)


def rows() -> Iterator[Row]:
    peer = "cuDNN LSTM"
    yield Row("gpu/train", peer, 2, _measure_training, default=False)
    yield Row("gpu/sample", peer, 10, _measure_sampling, default=False)
    for length in 10, 100:
        measure = partial(_measure_scoring, length=length)
        yield Row(f"gpu/rescore/{length}-best", peer, 3, measure, default=False)
