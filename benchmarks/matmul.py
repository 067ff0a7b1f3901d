"""Compares the package's matrix product with BLAS, alone and in training, on one core.

    OPENBLAS_NUM_THREADS=1 python benchmarks/matmul.py TEXT

In training, only the encoder's products are exchanged. The output layer's are called
from within a kernel, and are the package's in both runs.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from unittest.mock import patch

import numpy as np

from lwrnnlm_plugin import NetworkSettings, read_corpus, train_rnn
from lwrnnlm_plugin.neural import recurrent
from lwrnnlm_plugin.neural.matmul import matmul, matmul_for_training
from lwrnnlm_plugin.text.reading import iterate_sentences

SHAPES = (1, 256, 1024), (48, 256, 1024), (48, 512, 2048), (1024, 256, 1024)
SENTENCE_COUNT = 5000


def measure_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Returns the least CPU time of ``repeat_count`` calls."""
    times = []
    for _ in range(repeat_count):
        started = time.process_time()
        function()
        times.append(time.process_time() - started)
    return min(times)


def main(path: str) -> None:
    print("| Work | Speed over BLAS |\n|---|--:|")
    rng = np.random.default_rng(0)
    for m, k, n in SHAPES:
        a, b = rng.random((m, k), np.float32), rng.random((k, n), np.float32)
        ours, blas = (
            measure_seconds(partial(multiply, a, b), 50)
            for multiply in (matmul, matmul_for_training)
        )
        print(f"| {m} × {k} × {n} | {blas / ours:.2f}× |")
    sentences = list(islice(iterate_sentences(path), SENTENCE_COUNT))
    corpus = read_corpus(sentences)
    for size in 256, 512:
        settings = NetworkSettings(hidden_size=size, epochs=1)
        seconds = []
        for multiply in matmul, matmul_for_training:
            with patch.multiple(recurrent, matmul_for_training=multiply):
                settings = replace(settings, mixed_precision=multiply is matmul)
                train = partial(train_rnn, corpus, sentences[:10], settings)
                seconds.append(measure_seconds(train, 2))
        ours, blas = seconds
        print(f"| Training an LSTM of {size} units | {blas / ours:.2f}× |")


if __name__ == "__main__":
    main(sys.argv[1])
