"""The texts and models that rows share, each made once from the user's text."""

from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from harness import Bench, MissingError

LANGUAGES = {"en": "--english", "ja": "--japanese"}
SIZES = ("1M", "7M", "70M")
_HELD_OUT_EVERY = 200
# A text with this share of a size's words may stand for that size.
_NEAR_ENOUGH = 0.75


def words_in(size: str) -> int:
    """Reads a size such as ``100K`` or ``7M``."""
    return int(size[:-1]) * {"K": 1000, "M": 1_000_000}[size[-1]]


def count_words(path: Path) -> int:
    """Returns how many words a text of this module has."""
    with open(path, "rb") as stream:
        return sum(line.count(b" ") + 1 for line in stream)


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with open(path, "w", encoding="utf-8") as stream:
        stream.writelines(lines)


def _clean(source: str, out: str) -> None:
    """Leaves out empty sentences and ``<unk>``, which some peers refuse."""
    from lwrnnlm_plugin.core.files import read_lines

    lines = (line.replace("<unk>", "").split() for _, line in read_lines(source))
    _write_lines(Path(out), (" ".join(words) + "\n" for words in lines if words))


def _part(bench: Bench, language: str, held_out: bool) -> Path:
    def clean(out: Path) -> None:
        if language not in bench.texts:
            raise MissingError(f"no {LANGUAGES[language]} text was given")
        bench.call(_clean, bench.texts[language], out, once=True)

    def make(out: Path) -> None:
        with open(
            bench.cached(f"{language}-all.txt", clean), encoding="utf-8"
        ) as lines:
            numbered = enumerate(lines, 1)
            chosen = (x for i, x in numbered if (i % _HELD_OUT_EVERY == 0) == held_out)
            _write_lines(out, chosen)

    return bench.cached(f"{language}-{'valid' if held_out else 'train'}.txt", make)


def valid(bench: Bench, language: str) -> Path:
    """Returns every 200th sentence of the user's text. No other text has these."""
    return _part(bench, language, held_out=True)


def _thin(source: Path, words: int, out: Path) -> None:
    """Takes evenly spaced sentences, with about ``words`` words in all."""
    share = min(1, words / count_words(source))
    with open(source, encoding="utf-8") as lines:
        numbered = enumerate(lines)
        _write_lines(out, (x for i, x in numbered if int((i + 1) * share) > i * share))


def _sample(train: str, words: int, seed: int, out: str) -> None:
    import lwrnnlm_plugin as lwrnnlm

    model = lwrnnlm.train_ngram(train, 3)
    lwrnnlm.write_text(lwrnnlm.sample(model, words, seed=seed), f"{out}.raw")
    _clean(f"{out}.raw", out)


def sampled(bench: Bench, language: str, size: str, seed: int = 0) -> Path:
    """Returns model-written text, from a 3-gram of the user's."""

    def make(out: Path) -> None:
        train = _part(bench, language, held_out=False)
        bench.call(_sample, train, words_in(size), seed, out, once=True)

    return bench.cached(f"{language}-{size}-sampled-{seed}.txt", make)


def text(bench: Bench, language: str, size: str) -> Path:
    """Returns training text of a size: the user's if there is enough, else sampled."""
    train = _part(bench, language, held_out=False)
    if count_words(train) < _NEAR_ENOUGH * words_in(size):
        return sampled(bench, language, size)
    return bench.cached(
        f"{language}-{size}.txt", lambda out: _thin(train, words_in(size), out)
    )


def arpa(bench: Bench, language: str, size: str, order: int) -> Path:
    """Returns the Kneser-Ney model of :func:`text`."""

    def make(out: Path) -> None:
        options = "--text", text(bench, language, size), "--order", order, "--out", out
        bench.lwrnnlm("train", "ngram", *options, once=True)

    return bench.cached(f"{language}-{size}-{order}.arpa", make)


def ngram_counts(model: Path) -> list[int]:
    """Returns the counts in an ARPA file's header."""
    with open(model, encoding="utf-8") as lines:
        header = takewhile(lambda line: "-grams:" not in line, lines)
        return [int(line.split("=")[1]) for line in header if "=" in line]


def _use_ngram_kernels(text: str, out: str) -> None:
    import lwrnnlm_plugin as lwrnnlm
    from lwrnnlm_plugin.lm.ngram.pruning import prune_ngram

    lwrnnlm.train_ngram(text, 3, "hpy", burn_in=0, samples=1)
    lwrnnlm.train_ngram(text, 3).save(out)
    model = lwrnnlm.load_model(out)
    lwrnnlm.perplexity(prune_ngram(model, sum(model.counts) - 1), text)


def warm_up(bench: Bench, language: str) -> None:
    """Has the n-gram kernels compiled, which happens once after an installation."""
    out = bench.scratch / "warm-up.arpa"
    bench.call(_use_ngram_kernels, valid(bench, language), out, once=True)
