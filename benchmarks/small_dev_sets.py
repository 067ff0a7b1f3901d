"""Measures how tuning on a few utterances changes the WER of other utterances.

    python benchmarks/small_dev_sets.py --dev dev-clean.jsonl.xz \\
        --test test-clean.jsonl.xz --lm books-3gram

Each draw tunes on a random subset of --dev. It is evaluated on --test or, without one,
on the rest of --dev. The last row tunes on all of --dev, and without --test is
evaluated on it too.
"""

import logging
import time
from dataclasses import replace

import click
import numpy as np

from lwrnnlm_plugin.cli import options
from lwrnnlm_plugin.experiments.tables import format_markdown_table
from lwrnnlm_plugin.hypotheses.nbest import NBestLists, read_nbest
from lwrnnlm_plugin.rescoring.nbest import compute_total_scores
from lwrnnlm_plugin.rescoring.score_cache import ListScorer, TokenScores
from lwrnnlm_plugin.tuning.tuner import tune


def select_utterances(
    lists: NBestLists, scores: list[TokenScores], utterances: np.ndarray
) -> tuple[NBestLists, list[TokenScores]]:
    """Returns the lists and LM scores of the utterances with these sorted indices."""
    hyps = np.flatnonzero(np.isin(lists.owners, utterances))
    ids = [lists.ids[i] for i in utterances]
    subset = NBestLists(
        lists.name,
        ids,
        np.append(0, np.cumsum(np.diff(lists.offsets)[utterances])),
        [lists.texts[i] for i in hyps],
        lists.score[hyps],
        lists.first_pass_lm[hyps],
        {name: values[hyps] for name, values in lists.extra.items()},
        {key: lists.refs[key] for key in ids if key in lists.refs},
    )
    return subset, [x.select_hypotheses(hyps) for x in scores]


def shuffle_scores(scores: TokenScores, rng: np.random.Generator) -> TokenScores:
    """Returns an uninformative LM: the same token scores, in random order."""
    return replace(scores, scores=rng.permutation(scores.scores))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--dev", type=options.EXISTING_PATH, required=True)
@click.option("--test", type=options.EXISTING_PATH)
@click.option("--lm", type=options.EXISTING_PATH, multiple=True, required=True)
@click.option("--subtract-lm", type=options.EXISTING_PATH, multiple=True)
@click.option("--shuffle", is_flag=True, help="Shuffle the LMs' scores.")
@click.option(
    "--size", type=options.POSITIVE_INTEGER, multiple=True, default=(10, 50, 200)
)
@click.option("--draws", type=options.POSITIVE_INTEGER, default=20)
@click.option("--cache-dir", type=click.Path(), help="Caches the LMs' scores.")
@options.seed
def main(
    dev: str,
    test: str | None,
    lm: tuple[str, ...],
    subtract_lm: tuple[str, ...],
    shuffle: bool,
    size: tuple[int, ...],
    draws: int,
    cache_dir: str | None,
    seed: int,
) -> None:
    scorers = [ListScorer(x, cache_dir=cache_dir) for x in (*lm, *subtract_lm)]

    def read_scored_lists(path: str) -> tuple[NBestLists, list[TokenScores]]:
        lists, rng = read_nbest(path), np.random.default_rng(seed)
        scores = [scorer(lists) for scorer in scorers]
        return lists, [shuffle_scores(x, rng) if shuffle else x for x in scores]

    dev_lists, dev_scores = read_scored_lists(dev)
    lists, scores = read_scored_lists(test) if test else (dev_lists, dev_scores)
    dev_size, errors = len(dev_lists.ids), lists.errors()
    if max(size) >= dev_size:
        raise click.UsageError(f"--size must be below {dev_size}, the size of --dev.")
    lengths = np.array([len(lists.refs.get(key, "").split()) for key in lists.ids])
    first_pass = errors[lists.best(lists.score)]
    click.echo(f"First-pass WER: {100 * first_pass.sum() / lengths.sum():.2f}\n")
    rows = [["utterances", "mean change", "worst", "better", "worse", "CPU seconds"]]
    for count in (*size, dev_size):
        changes, seconds = [], []
        for draw in range(draws if count < dev_size else 1):
            rng = np.random.default_rng([seed, count, draw])
            sampled = np.sort(rng.choice(dev_size, count, replace=False))
            subset = select_utterances(dev_lists, dev_scores, sampled)
            start = time.process_time()
            weights = tune(*subset, subtracted=len(subtract_lm)).weights
            seconds.append(time.process_time() - start)
            is_evaluated = np.ones(len(lengths), bool)
            if not test and count < dev_size:
                is_evaluated[sampled] = False
            rescored = errors[lists.best(compute_total_scores(lists, weights, scores))]
            change = (rescored - first_pass)[is_evaluated].sum()
            changes.append(100 * change / lengths[is_evaluated].sum())
        statistics = f"{np.mean(changes):+.2f}", f"{max(changes):+.2f}"
        counts = sum(x < 0 for x in changes), sum(x > 0 for x in changes)
        rows.append(
            [str(count), *statistics, *map(str, counts), f"{np.median(seconds):.3f}"]
        )
    click.echo(format_markdown_table(rows))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
