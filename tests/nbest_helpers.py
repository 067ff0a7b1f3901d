"""A toy language, and N-best lists whose errors an LM of it can correct."""

import json

import numpy as np
from click.testing import CliRunner

from lwrnnlm_plugin.cli.main import main

WORDS = [a + b for a in "BDKMT" for b in ("A", "E", "IX", "OZ")]


def sentences(count, seed, grammar=0):
    """Each word has three likely successors, which ``grammar`` picks."""
    successors = np.random.default_rng(grammar).integers(len(WORDS), size=(20, 3))
    rng, result = np.random.default_rng(seed), []
    for _ in range(count):
        ids = [rng.integers(len(WORDS))]
        for _ in range(rng.integers(4, 9)):
            ids.append(successors[ids[-1], rng.integers(3)])
        result.append(" ".join(WORDS[i] for i in ids))
    return result


def toy_lists(count, seed, size=6):
    rng, records = np.random.default_rng(seed + 1000), []
    for utterance_index, ref in enumerate(sentences(count, seed)):
        hyps = [{"text": ref, "score": rng.normal(0, 1.5)}]
        for _ in range(size - 1):
            words = ref.split()
            indices = rng.choice(len(words), rng.integers(1, 3), replace=False)
            for index in indices:
                words[index] = WORDS[rng.integers(len(WORDS))]
            score = rng.normal(-len(indices), 1.5)
            hyps.append({"text": " ".join(words), "score": score})
        hyps.sort(key=lambda hyp: -hyp["score"])
        records.append({"id": f"s{seed}-{utterance_index}", "ref": ref, "hyps": hyps})
    return records


def record(key, ref, *hyps):
    keys = ("text", "score", "first_pass_lm")
    return {
        "id": key,
        "ref": ref,
        "hyps": [dict(zip(keys, hyp, strict=False)) for hyp in hyps],
    }


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_lists(path, records):
    return write(path, "".join(json.dumps(entry) + "\n" for entry in records))


def run(*arguments, fails=False):
    """Runs a command, and returns its standard output, or all of it if it fails."""
    result = CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False
    )
    assert (result.exit_code != 0) == fails, result.output
    return result.output if fails else result.stdout


def run_json(*arguments):
    return json.loads(run(*arguments, "--json"))
