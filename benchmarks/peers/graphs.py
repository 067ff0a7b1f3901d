"""From an ARPA file to a saved decoding graph, with a closed vocabulary."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import corpora
import small_corpora
from harness import HERE, Bench, Result, Row, agree

# The tests hold the usual k2 route, as their oracle.
sys.path.append(str(HERE.parents[1] / "tests"))
_CHECKED_SENTENCES = 8


def _lang(bench: Bench, language: str, graph: str, arpa: Path, out: Path) -> None:
    """English LG is spelled in pieces, as for a transducer; the rest in characters."""
    if (language, graph) == ("en", "LG"):
        option, spelling = "--bpe-model", small_corpora.pieces(bench)
    else:
        option, spelling = "--tokens", bench.scratch / "tokens.txt"
        text = corpora.text(bench, language, "1M").read_text("utf-8")
        tokens = ["<blk>", *"|" * (graph == "HLG"), *sorted(set(text) - set(" \n|"))]
        spelling.write_text(
            "".join(f"{x} {i}\n" for i, x in enumerate(tokens)), "utf-8"
        )
    bench.lwrnnlm(
        "lang", arpa, option, spelling, "--closed-vocabulary", "--out", out, once=True
    )


def _k2_route(arpa: str, lang: str, graph: str, out: str) -> None:
    import torch
    from graph_helpers import compose_reference_hlg, compose_reference_lg, run_kaldilm

    lg = compose_reference_lg(run_kaldilm(arpa, lang), lang)
    torch.save(
        (lg if graph == "LG" else compose_reference_hlg(lg, lang)).as_dict(), out
    )


def _symbols(path: Path) -> dict[str, int]:
    return {x: int(i) for x, i in map(str.split, path.read_text("utf-8").splitlines())}


def _kaldifst_route(arpa: str, lang: str, _: str, out: str) -> None:
    """Leaves the disambiguation labels in, which spares the peer a loop in Python."""
    import kaldifst
    from graph_helpers import run_kaldilm

    words, ids = (_symbols(Path(lang, f"{x}.txt")) for x in ("words", "tokens"))
    # Label 0 is epsilon, so token ids move up by one.
    markers = [i + 1 for x, i in ids.items() if x[0] == "#" and x[1:].isdigit()]
    tokens = range(1, min(markers))
    spelling, states = [f"0 0 {ids['#0'] + 1} {words['#0']}"], 0
    for line in Path(lang, "lexicon_disambig.txt").read_text("utf-8").splitlines():
        word, *said = line.split()
        path = [0, *range(states + 1, states + len(said)), 0]
        states += len(said) - 1
        spelling += [
            f"{path[i]} {path[i + 1]} {ids[x] + 1} {0 if i else words[word]}"
            for i, x in enumerate(said)
        ]
    ctc = [
        f"{a - 1} {b - 1} {b} {b * (b not in (a, 1))}" for a in tokens for b in tokens
    ]
    ctc += [f"{a - 1} {a - 1} {x} {x}" for a in tokens for x in markers]
    graph = kaldifst.compile(run_kaldilm(arpa, lang))
    for lines in [*spelling, "0"], [*ctc, *(str(a - 1) for a in tokens)]:
        left = kaldifst.compile("\n".join(lines))
        kaldifst.arcsort(left, sort_type="olabel")
        kaldifst.arcsort(graph, sort_type="ilabel")
        graph = kaldifst.compose(left, graph)
        kaldifst.determinize_star(graph)
        if lines[0] == spelling[0]:
            kaldifst.minimize_encoded(graph)
    graph.write(out)


def _openfst_facts(path: str, sentences: list[list[int]]) -> tuple[int, list[float]]:
    import kaldifst

    graph, scores = kaldifst.StdVectorFst.read(path), []
    kaldifst.arcsort(graph, sort_type="olabel")
    for words in sentences:
        paths = kaldifst.compose(graph, kaldifst.make_linear_acceptor(words))
        scores.append(
            kaldifst.get_linear_symbol_sequence(kaldifst.shortest_path(paths))[3].value
        )
    return sum(map(graph.num_arcs, range(graph.num_states))), scores


def _k2_facts(path: str, said: list[list[int]]) -> tuple[int, list[float]]:
    import k2
    from graph_helpers import load_fsa

    graph = k2.create_fsa_vec([load_fsa(path)])
    scores = [
        k2.intersect(graph, k2.linear_fsa([x]), treat_epsilons_specially=False)
        .get_tot_scores(True, log_semiring=False)
        .item()
        for x in said
    ]
    return graph.num_arcs, scores


def _facts(path: str, lang_dir: str, text: str, graph: str) -> Any:
    """Returns a graph's arcs, and its best scores for some sentences."""
    from lwrnnlm_plugin.graphs.lang import Lang

    lang = Lang(lang_dir)
    with open(text, encoding="utf-8") as lines:
        short = (x.split()[:6] for x in lines)
        known = (x for x in short if all(word in lang.word_ids for word in x))
        sentences = list(islice(known, _CHECKED_SENTENCES))
    if path.endswith(".fst"):
        return _openfst_facts(path, [[lang.word_ids[w] for w in x] for x in sentences])
    ids = {token: i for i, token in enumerate(lang.tokens)}
    entries = Path(lang_dir, "lexicon.txt").read_text("utf-8").splitlines()
    spelled = {word: said for word, *said in map(str.split, entries)}
    blank = [0] * (graph == "HLG")
    said = [
        [i for word in x for token in spelled[word] for i in (ids[token], *blank)]
        for x in sentences
    ]
    return _k2_facts(path, said)


def _compiling(bench: Bench, language: str, graph: str, ending: str) -> Result:
    bench.need_modules("k2", "kaldilm", "kaldifst")
    arpa = bench.cached(
        f"{language}-graph.arpa",
        lambda out: bench.lwrnnlm(
            *("prune", corpora.arpa(bench, language, "1M", 3)),
            *("--max-ngrams", 400_000, "--out", out),
            once=True,
        ),
    )
    lang = bench.cached(
        f"{language}-{graph}-lang", partial(_lang, bench, language, graph, arpa)
    )
    files = [bench.scratch / f"{side}.{ending}" for side in ("ours", "peer")]
    command = "compile", arpa, "--lang-dir", lang, "--graph", graph, "--out", files[0]
    # The first run may compile kernels.
    bench.lwrnnlm(*command, once=True)
    ours = bench.lwrnnlm(*command)
    route = _kaldifst_route if ending == "fst" else _k2_route
    peer = bench.call(route, arpa, lang, graph, files[1])
    valid = corpora.valid(bench, language)
    (arcs, scores), (peer_arcs, expected) = (
        bench.call(_facts, x, lang, valid, graph, once=True).value for x in files
    )
    gap = max(abs(a - b) for a, b in zip(scores, expected, strict=True))
    agree(gap < 0.05, f"sentences score {scores} and {expected}")
    return Result(
        ours, peer, f"same scores; {arcs / 1e6:.2f}M arcs, peer {peer_arcs / 1e6:.2f}M"
    )


def rows() -> Iterator[Row]:
    for language, graph, ending in (
        ("en", "HLG", "pt"),
        ("en", "HLG", "fst"),
        ("en", "LG", "pt"),
        ("ja", "LG", "pt"),
    ):
        yield Row(
            f"graph/{language}/{graph}.{ending}",
            f"kaldilm, {'kaldifst' if ending == 'fst' else 'k2'}",
            3,
            partial(_compiling, language=language, graph=graph, ending=ending),
        )
