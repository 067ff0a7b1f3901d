"""Made-up text, and plain slow readers to check the fast ones against."""

import math
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from lwrnnlm_plugin.cli.main import main


def toy_sentences(rng, count, words):
    """Draws from a fixed bigram grammar whose words come in interchangeable pairs."""
    groups = (words + 1) // 2
    grammar = np.random.default_rng(words).dirichlet([0.4] * groups, groups)
    sentences = []
    for _ in range(count):
        group, sentence = 0, []
        for _ in range(rng.integers(1, 9)):
            group = rng.choice(groups, p=grammar[group])
            sentence.append(f"w{min(words - 1, 2 * group + (rng.random() < 0.3))}")
        sentences.append(" ".join(sentence))
    return sentences


class PlainArpa:
    """An ARPA file in a dictionary, scored straight from the format's definition."""

    def __init__(self, path):
        self.entries, order = {}, 0
        for line in Path(path).read_text().splitlines():
            fields = line.split()
            if line.endswith("-grams:"):
                order = int(line[1])
            elif order and len(fields) > order:
                backoff = float(fields[order + 1]) if len(fields) > order + 1 else 0.0
                self.entries[tuple(fields[1 : order + 1])] = float(fields[0]), backoff
        self.order = order
        self.words = [gram[0] for gram in self.entries if len(gram) == 1]

    def log10(self, history, word):
        history = tuple(history)[max(0, len(history) - self.order + 1) :]
        if (*history, word) in self.entries:
            return self.entries[(*history, word)][0]
        return self.entries.get(history, (0, 0))[1] + self.log10(history[1:], word)

    def score(self, sentence):
        words = ["<s>", *sentence.split(), "</s>"]
        total = sum(self.log10(words[:i], words[i]) for i in range(1, len(words)))
        return total * math.log(10)

    def history_sums(self):
        histories = [(), *(gram for gram in self.entries if len(gram) < self.order)]
        return [sum(10 ** self.log10(x, w) for w in self.words) for x in histories]


def run(*arguments):
    """Runs a command that must succeed, and returns its standard output."""
    result = CliRunner().invoke(
        main, [str(x) for x in arguments], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def run_cli_expecting_error(*arguments):
    """Runs a command that must fail with no traceback, and returns its message."""
    result = CliRunner().invoke(
        main, [str(x) for x in arguments], catch_exceptions=False
    )
    assert result.exit_code in (1, 2), result.output
    return result.stderr
