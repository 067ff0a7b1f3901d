"""Training a network to a peer's perplexity, and sampling from one."""

import math
import os
import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import small_corpora
from harness import Bench, Cost, Result, Row, RowError, agree

# A peer's clock stops at its first epoch that is this close to its best.
_NEAR_BEST = 1.02
_SAMPLED = 1_000_000


def _peer(name: str, *arguments: Any) -> Any:
    import _torch_lstm

    return getattr(_torch_lstm, name)(*arguments)


def torch_peer(bench: Bench, name: str, *arguments: object) -> Cost:
    """Times a function of the usual torch LSTM."""
    return bench.call(_peer, name, *arguments)


def _convert(directory: str, out: str) -> None:
    """Saves our LSTM for torch, with one softmax over all words.

    With one class, that is the same model. With more, it only has the same size.
    """
    import torch

    import lwrnnlm_plugin as lwrnnlm

    model: Any = lwrnnlm.load_model(directory)
    weights, layout = model.weights, model.layout
    table, rows = weights["output"], layout.rows
    arrays = {
        "embedding.weight": table[rows] + table[layout.class_rows[rows]],
        "output.weight": table[rows],
        "output.bias": weights["output_bias"][rows] + layout.log_shares,
        "lstm.weight_ih_l0": weights["input0"].T,
        "lstm.weight_hh_l0": weights["recurrent0"].T,
        "lstm.bias_ih_l0": weights["bias0"],
        "lstm.bias_hh_l0": 0 * weights["bias0"],
    }
    torch.save({name: torch.tensor(x).contiguous() for name, x in arrays.items()}, out)


def for_torch(bench: Bench, model: Path) -> Path:
    """Returns a network's weights as the peer loads them."""
    return bench.cached(
        f"{model.name}.pt", lambda out: bench.call(_convert, model, out, once=True)
    )


def match_perplexity(
    bench: Bench,
    texts: tuple[Path, Path],
    options: tuple[object, ...],
    peer: Cost,
    history: Any,
    device: str = "cpu",
) -> Result:
    """Trains ours afresh for more and more epochs, until it does as well."""
    best = min(ppl for ppl, _ in history)
    target, seconds = next(x for x in history if x[0] <= _NEAR_BEST * best)
    out = bench.scratch / "ours"
    for epochs in 1, 2, 3, 4, 6, 8, 12:
        ours = bench.lwrnnlm(
            *("train", "rnn", "--text", texts[0], "--valid", texts[1]),
            *(*options, "--epochs", epochs, "--device", device, "--out", out),
        )
        if (ppl := bench.perplexity(out, texts[1], "--device", device)) <= target:
            return Result(
                ours, peer.only(seconds), f"perplexity {ppl:.1f}, peer {target:.1f}"
            )
    raise RowError(f"perplexity {ppl:.1f} never reached the peer's {target:.1f}")


def _against_torch(bench: Bench, language: str) -> Result:
    texts = small_corpora.closed(bench, language, "100K")
    peer = bench.call(_peer, "train", *texts, 256, 5, time.time(), once=True)
    return match_perplexity(bench, texts, ("--hidden-size", 256), peer, peer.value)


def _against_faster_rnnlm(bench: Bench, language: str) -> Result:
    """The peer has its README's settings, less NCE, which is not normalised."""
    texts = small_corpora.closed(bench, language, "1M")
    peer = bench.run(
        *(bench.program("rnnlm"), "-rnnlm", bench.scratch / "peer"),
        *("-train", texts[0], "-valid", texts[1], "-hidden", 128),
        *("-threads", len(os.sched_getaffinity(0)), "-show-progress", 0),
        once=True,
    )
    bits = re.findall(r"entropy \(bits\) valid: *([\d.]+)", peer.messages, re.I)[1:]
    history = [
        (2 ** float(x), peer.wall * i / len(bits)) for i, x in enumerate(bits, 1)
    ]
    return match_perplexity(bench, texts, ("--hidden-size", 128), peer, history)


def _sampling(bench: Bench) -> Result:
    model, out = small_corpora.network(bench, "words"), bench.scratch / "text"
    ours = bench.lwrnnlm("sample", model, "--words", _SAMPLED, "--out", out)
    tokens = sum(len(x.split()) + 1 for x in out.read_text("utf-8").splitlines())
    peer = torch_peer(bench, "sample", for_torch(bench, model), tokens)
    agree(math.isfinite(peer.value), "the peer drew an impossible word")
    return Result(ours, peer, f"{tokens / 1e6:.1f}M tokens from networks of one size")


def rows() -> Iterator[Row]:
    for language in "en", "ja":
        yield Row(
            f"rnn/{language}/100K/torch",
            "padded LSTM",
            5,
            partial(_against_torch, language=language),
        )
        yield Row(
            f"rnn/{language}/1M/faster-rnnlm",
            "faster-rnnlm",
            2,
            partial(_against_faster_rnnlm, language=language),
        )
    yield Row("sample/en/rnn", "full-softmax loop", 10, _sampling)
