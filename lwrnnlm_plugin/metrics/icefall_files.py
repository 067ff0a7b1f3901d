"""Result files in icefall's layouts: ``recogs-``, ``errs-`` and ``wer-summary-``."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from lwrnnlm_plugin.core.files import PathLike, atomic_write
from lwrnnlm_plugin.metrics.alignment import Pair, align_words
from lwrnnlm_plugin.metrics.wer import Errors, Transcripts, count_errors, split_tokens


def _format_alignment(pairs: Sequence[Pair]) -> Iterator[str]:
    """Yields correct words as they are, and each run of errors as (ref->hyp)."""
    for is_correct, run in groupby(pairs, lambda pair: pair[0] == pair[1]):
        sides = zip(*run, strict=True)
        ref, hyp = (" ".join(filter(None, side)) or "*" for side in sides)
        yield ref if is_correct else f"({ref}->{hyp})"


def _format_details(
    errors: Errors, alignments: Mapping[str, list[Pair]]
) -> Iterator[str]:
    substitutions, deletions, insertions = errors.edits.sum(axis=0)
    word_count = errors.lengths.sum()
    yield f"%WER = {errors.rate:.2f}"
    yield (
        f"Errors: {insertions} insertions, {deletions} deletions, {substitutions} "
        f"substitutions, over {word_count} reference words "
        f"({word_count - substitutions - deletions} correct)"
    )
    yield "\nPER-UTT DETAILS: corr or (ref->hyp)"
    for key, pairs in alignments.items():
        yield f"{key}:\t{' '.join(_format_alignment(pairs))}"
    counts = Counter(pair for pairs in alignments.values() for pair in pairs)
    mismatches = [
        (count, *pair) for pair, count in counts.most_common() if pair[0] != pair[1]
    ]
    yield "\nSUBSTITUTIONS: count ref -> hyp"
    yield from (
        f"{count}   {ref} -> {hyp}" for count, ref, hyp in mismatches if ref and hyp
    )
    yield "\nDELETIONS: count ref"
    yield from (f"{count}   {ref}" for count, ref, hyp in mismatches if not hyp)
    yield "\nINSERTIONS: count hyp"
    yield from (f"{count}   {hyp}" for count, ref, hyp in mismatches if not ref)
    yield "\nPER-WORD STATS: word  corr tot_errs count_in_ref count_in_hyp"
    ref_counts: Counter[str | None] = Counter()
    hyp_counts: Counter[str | None] = Counter()
    for (ref, hyp), count in counts.items():
        ref_counts[ref] += count
        hyp_counts[hyp] += count
    error_counts = {
        word: count - 2 * counts[word, word]
        for word, count in (ref_counts + hyp_counts).items()
        if word
    }
    for word in sorted(error_counts, key=lambda word: (-error_counts[word], word)):
        yield (
            f"{word}   {counts[word, word]} {error_counts[word]} "
            f"{ref_counts[word]} {hyp_counts[word]}"
        )


def write_icefall_files(
    directory: PathLike,
    set_name: str,
    refs: Transcripts,
    systems: Mapping[str, Transcripts],
    unit: str = "word",
) -> None:
    """Writes ``recogs-SET-KEY.txt``, ``errs-SET-KEY.txt`` and ``wer-summary-SET.txt``.

    Args:
        directory: The output directory.
        set_name: The value of SET.
        refs: The references, by id.
        systems: Hypotheses by id, under each KEY.
        unit: ``"word"``, ``"char"`` or ``"mixed"``.
    """
    rates = {}
    for system, hyps in systems.items():
        errors, alignments = count_errors(refs, hyps, unit), {}
        with atomic_write(
            Path(directory) / f"recogs-{set_name}-{system}.txt"
        ) as stream:
            for key in sorted(refs):
                ref, hyp = (
                    split_tokens(texts.get(key, ""), unit) for texts in (refs, hyps)
                )
                stream.write(f"{key}:\tref={ref}\n{key}:\thyp={hyp}\n")
                alignments[key] = align_words(ref, hyp)
        with atomic_write(Path(directory) / f"errs-{set_name}-{system}.txt") as stream:
            stream.write("\n".join(_format_details(errors, alignments)) + "\n")
        rates[system] = errors.rate
    with atomic_write(Path(directory) / f"wer-summary-{set_name}.txt") as stream:
        stream.write("settings\tWER\n")
        for system in sorted(rates, key=rates.__getitem__):
            stream.write(f"{system}\t{rates[system]:.2f}\n")
