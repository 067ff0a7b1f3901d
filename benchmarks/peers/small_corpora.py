"""What the rows of networks and latent words share."""

from collections import Counter
from pathlib import Path

import corpora
from harness import Bench

VOCABULARY = 10_000
_WARM: set[Path] = set()


def _close(train: Path, valid: Path, out: Path) -> None:
    texts = [x.read_text("utf-8").splitlines() for x in (train, valid)]
    counts = Counter(word for line in texts[0] for word in line.split())
    # Some training words must be rare too, or no model would learn the stand-in.
    size = min(VOCABULARY, len(counts) * 9 // 10) - 1
    known = {word for word, _ in counts.most_common(size)}
    out.mkdir()
    for name, lines in zip(("train", "valid"), texts, strict=True):
        closed = (" ".join(x if x in known else "_" for x in y.split()) for y in lines)
        (out / name).write_text("\n".join(closed) + "\n", "utf-8")


def closed(bench: Bench, language: str, size: str) -> tuple[Path, Path]:
    """Returns training and validation text, in which rare words are all ``_``.

    So every toolkit counts the same tokens.
    """
    warm_up(bench)
    directory = bench.cached(
        f"{language}-{size}-closed",
        lambda out: _close(
            corpora.text(bench, language, size), corpora.valid(bench, language), out
        ),
    )
    return directory / "train", directory / "valid"


def _train_pieces(text: str, out: str) -> None:
    import sentencepiece

    with open(out, "wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            input=text,
            model_writer=stream,
            vocab_size=500,
            user_defined_symbols=["<blk>", "<sos/eos>"],
            unk_id=2,
            bos_id=-1,
            eos_id=-1,
            character_coverage=1.0,
        )


def pieces(bench: Bench) -> Path:
    """Returns an English sentencepiece model of 500 pieces, laid out as icefall's."""
    text = corpora.text(bench, "en", "1M")
    return bench.cached(
        "bpe.model", lambda out: bench.call(_train_pieces, text, out, once=True)
    )


def network(bench: Bench, kind: str) -> Path:
    """Returns an English LSTM of 256 units on ``words``, or 512 on ``pieces``."""

    def make(out: Path) -> None:
        size = "1M" if kind == "words" else "100K"
        train, valid = corpora.text(bench, "en", size), corpora.valid(bench, "en")
        units = (
            ("--vocab-size", VOCABULARY)
            if kind == "words"
            else ("--bpe-model", pieces(bench))
        )
        bench.lwrnnlm(
            *("train", "rnn", "--text", train, "--valid", valid, *units),
            *(
                "--hidden-size",
                256 if kind == "words" else 512,
                "--epochs",
                1,
                "--out",
                out,
            ),
            once=True,
        )

    warm_up(bench)
    return bench.cached(f"lstm-{kind}", make)


def warm_up(bench: Bench) -> None:
    """Compiles the kernels of networks and LW, so that no row is timed with that."""
    if bench.work in _WARM:
        return
    text, rnn, lw = (bench.scratch / f"toy-{x}" for x in ("text", "rnn", "lw"))
    text.write_text("a b c\nb c d\nd a\n" * 20)
    for command in (
        (
            "train",
            "rnn",
            "--text",
            text,
            "--valid",
            text,
            "--classes",
            2,
            "--epochs",
            1,
            "--out",
            rnn,
        ),
        ("sample", rnn, "--words", 10, "--out", bench.scratch / "toy-sample"),
        ("train", "lw", "--text", text, "--instances", 1, "--out", lw),
    ):
        bench.lwrnnlm(*command, once=True)
    _WARM.add(bench.work)
