"""The first pass on stored log-probabilities, and its lattices."""

import json

import numpy as np
import pytest
from graph_helpers import (
    TOKENS,
    create_ctc_log_probs,
    decode_with_k2,
    load_fsa,
    run,
    train_toy_model,
)

from lwrnnlm_plugin.core.arrays import Ragged
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.experiments.first_pass import DEFAULT_WEIGHTS, decode
from lwrnnlm_plugin.fst.fsa import Fsa, pack_arcs
from lwrnnlm_plugin.graphs.compiling import compile_graph
from lwrnnlm_plugin.graphs.lang_building import build_lang
from lwrnnlm_plugin.graphs.weights import GraphWeights
from lwrnnlm_plugin.hypotheses.lattice_store import (
    Lattice,
    read_lattices,
    write_lattices,
)
from lwrnnlm_plugin.search.k2_ctc import select_search_frames
from lwrnnlm_plugin.search.k2_search import Beams
from lwrnnlm_plugin.text.transcripts import read_table


@pytest.fixture
def lang(tmp_path):
    return build_lang(tmp_path / "lang", train_toy_model().vocab.words, TOKENS)


@pytest.fixture
def graph(tmp_path, lang):
    pytest.importorskip("k2")
    compile_graph(train_toy_model(), lang.directory, tmp_path / "HLG.pt")
    return tmp_path / "HLG.pt"


def write_speech_set(directory, utterances):
    """Writes a set from ``{id: (transcript, log-probabilities)}``."""
    directory.mkdir()
    (directory / "text").write_text(
        "".join(f"{key} {text}\n" for key, (text, _) in utterances.items())
    )
    np.savez(
        directory / "logprobs.npz",
        **{key: array for key, (_, array) in utterances.items()},
    )
    return directory


def create_confusable_log_probs(reference, hypothesis, margin):
    """Favors ``hypothesis`` by ``margin`` in the frames where the texts differ."""
    return np.maximum(
        create_ctc_log_probs(hypothesis), create_ctc_log_probs(reference) - margin
    )


def test_search_equals_k2s_unpruned_best_path(tmp_path, lang, graph):
    rng, weights = np.random.default_rng(0), GraphWeights(0.7, 0.5, -1.0)
    noisy = {}
    for i in range(6):
        clean = create_ctc_log_probs("A DOG SEES THE GOAT"[: 3 * i + 4], lead=4)
        noisy[f"u-{i}"] = "A", (clean + rng.normal(0, 1.5, clean.shape)).astype("f4")
    wide_beams = Beams(100, 6, 10000, 100000, np.inf)
    directory = write_speech_set(tmp_path / "set", noisy)
    decode(
        [directory],
        lang.directory,
        graph,
        tmp_path / "out",
        weights=weights,
        beams=wide_beams,
    )
    compile_graph(
        train_toy_model(), lang.directory, tmp_path / "weighted.pt", weights=weights
    )
    stored, weighted_graph = (
        read_lattices(tmp_path / "out/set"),
        load_fsa(tmp_path / "weighted.pt"),
    )
    assert (stored.lm_scale, stored.word_penalty) == (0.7, 0.5)
    assert stored.words == lang.words and stored.references == dict.fromkeys(noisy, "A")
    import k2

    ((ids, lattices),) = stored.batches()
    paths = k2.shortest_path(lattices, use_double_scores=True)
    for i, key in enumerate(ids):
        score, words, _ = decode_with_k2(weighted_graph, noisy[key][1])
        path, labels = paths[i], paths[i].aux_labels.values
        assert labels[labels > 0].tolist() == words
        assert float(path.scores.sum()) == pytest.approx(score, abs=1e-3)
        acoustic = noisy[key][1][stored.frames[key], path.labels[:-1].numpy()]
        np.testing.assert_allclose(
            (path.scores - path.lm_scores)[:-1], acoustic, atol=1e-4
        )


def test_tuning_uses_the_dev_set_alone(tmp_path, lang, graph):
    correctable = (
        "THE CAT SAT",
        create_confusable_log_probs("THE CAT SAT", "THE CAT SOT", 2),
    )
    dev = write_speech_set(
        tmp_path / "dev",
        {"a": correctable, "b": ("A GOAT", create_ctc_log_probs("A GOAT"))},
    )
    options = ["--lang-dir", lang.directory, "--out-dir", tmp_path / "out", "--json"]
    greedy = json.loads(run("decode", "--greedy", "--speech", dev, *options))
    assert greedy["sets"]["dev"]["wer"] == 20
    options += ["--graph", graph, "--tune-on", dev, "--lm-scale", 0.05]
    results = []
    for name, text in (("right", "THE CAT SAT"), ("wrong", "THE CAT SOT")):
        test = write_speech_set(tmp_path / name, {"c": (text, correctable[1])})
        run("decode", "--speech", f"test={test}", *options)
        results.append(json.loads((tmp_path / "out/first-pass.json").read_text()))
    assert results[0]["weights"] == results[1]["weights"]
    assert [round(entry["sets"]["test"]["wer"]) for entry in results] == [0, 33]
    assert (
        results[0]["sets"]["dev"]["wer"],
        results[0]["sets"]["dev"]["oov_rate"],
    ) == (0, 20)
    assert read_table(tmp_path / "out/dev/hyp.txt") == {
        "a": "THE CAT SAT",
        "b": "A GOAT",
    }


def test_word_penalty_changes_the_best_path(tmp_path, lang, graph):
    log_probs = create_ctc_log_probs("A CAT")
    log_probs[:11, 0] = 0
    directory, texts = (
        write_speech_set(tmp_path / "set", {"u": ("A CAT", log_probs)}),
        [],
    )
    for penalty in (-2, 2):
        weights = GraphWeights(0.1, penalty)
        decode([directory], lang.directory, graph, tmp_path / "out", weights=weights)
        texts.append(read_table(tmp_path / "out/set/hyp.txt")["u"])
    assert texts == ["A CAT", "CAT"]


def test_every_utterance_gets_a_hypothesis(tmp_path, lang, graph):
    compile_graph(train_toy_model(), lang.directory, graph, open_vocabulary=False)
    truncated = create_ctc_log_probs("THE CAT SEES", lead=500)[:-10]
    utterances = {
        "good": ("A DOG", np.where(create_ctc_log_probs("A DOG") > -1, 0, -np.inf)),
        "empty": ("", np.zeros((0, len(TOKENS)))),
        "cut": ("THE CAT SEES", truncated),
        "rare": ("THE GOAT SAT", create_ctc_log_probs("THE GOAT SAT")),
    }
    directory, beams = (
        write_speech_set(tmp_path / "set", utterances),
        Beams(10, 5, 0, 100),
    )
    result = decode([directory], lang.directory, graph, tmp_path / "out", beams=beams)
    hyps = read_table(tmp_path / "out/set/hyp.txt")
    assert list(hyps) == list(utterances) and result.weights == DEFAULT_WEIGHTS
    assert (hyps["good"], hyps["empty"], hyps["cut"]) == ("A DOG", "", "THE CAT SEES")
    assert hyps["rare"].startswith("THE ") and hyps["rare"].endswith(" SAT")
    assert result.sets["set"].partial == 1 <= result.sets["set"].widened
    ids, lattices = read_lattices(tmp_path / "out/set").batch(0)
    assert ids == list(hyps) and all(len(lattice.lm_scores) for lattice in lattices)
    decode([directory], lang.directory, graph, tmp_path / "out", store_lattices=False)
    with pytest.raises(LwrnnlmError, match="stored its lattices"):
        read_lattices(tmp_path / "out/set")


@pytest.mark.parametrize("blank_id", [5, len(TOKENS) - 1])
@pytest.mark.parametrize("has_graph", [False, True])
def test_any_blank_id_gives_the_same_text(tmp_path, blank_id, has_graph):
    order = list(range(1, len(TOKENS)))
    order.insert(blank_id, 0)
    words = train_toy_model().vocab.words
    lang = build_lang(tmp_path / "lang", words, [TOKENS[i] for i in order])
    texts = {"a": "THE CAT SEES", "b": "A GOAT SAT", "empty": ""}
    arrays = {
        key: create_ctc_log_probs(text)[: 99 * len(text), order]
        for key, text in texts.items()
    }
    directory = write_speech_set(
        tmp_path / "set", {k: (texts[k], arrays[k]) for k in texts}
    )
    graph = tmp_path / "graph.pt" if has_graph else None
    if graph:
        pytest.importorskip("k2")
        compile_graph(train_toy_model(), lang.directory, graph, "LG")
        with pytest.raises(LwrnnlmError, match='graph="HLG"'):
            decode([directory], lang.directory, graph, tmp_path / "out")
        compile_graph(train_toy_model(), lang.directory, graph)
    decode([directory], lang.directory, graph, tmp_path / "out")
    assert read_table(tmp_path / "out/set/hyp.txt") == texts
    if graph:
        assert read_lattices(tmp_path / "out/set").blank_id == blank_id


def test_user_files_are_not_removed(tmp_path, lang):
    directory = write_speech_set(
        tmp_path / "set", {"u": ("A", create_ctc_log_probs("A"))}
    )
    (tmp_path / "out/set").mkdir(parents=True)
    (user_file := tmp_path / "out/set/lattices.npz").write_text("mine")
    decode([directory], lang.directory, None, tmp_path / "out")
    assert user_file.read_text() == "mine"


def test_results_are_independent_of_worker_count(tmp_path, lang, graph):
    texts = ["THE CAT", "A GOAT SAT", "A DOG SEES"] * 20
    directory = write_speech_set(
        tmp_path / "set",
        {f"u{i}": (text, create_ctc_log_probs(text)) for i, text in enumerate(texts)},
    )
    for workers in (1, 2):
        decode(
            [directory], lang.directory, graph, tmp_path / str(workers), workers=workers
        )
        assert list(read_table(tmp_path / f"{workers}/set/hyp.txt").values()) == texts
    serial, parallel = (
        read_lattices(tmp_path / f"{i}/set").batch(1)[1][0] for i in (1, 2)
    )
    np.testing.assert_array_equal(serial.graph.arcs, parallel.graph.arcs)


def test_only_confident_repeated_frames_are_skipped():
    log_probs = np.array(
        [[0, -9], [0, -9], [0, -1], [0, -9], [-9, 0], [-9, 0], [0, -9]]
    )
    assert select_search_frames(log_probs, 5).tolist() == [0, 2, 3, 4, 6]
    assert len(select_search_frames(log_probs, np.inf)) == 7


def test_the_wrong_graph_is_refused(tmp_path, lang, graph):
    directory = write_speech_set(
        tmp_path / "set", {"u": ("A", create_ctc_log_probs("A"))}
    )
    words = [word.replace("BAT", "HAT") for word in train_toy_model().vocab.words]
    other = build_lang(tmp_path / "other", words, TOKENS)
    with pytest.raises(LwrnnlmError, match="not compiled with the tables"):
        decode([directory], other.directory, graph, tmp_path / "out")
    compile_graph(train_toy_model(), lang.directory, graph, "LG")
    with pytest.raises(LwrnnlmError, match='graph="HLG"'):
        decode([directory], lang.directory, graph, tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*.*"))


@pytest.mark.parametrize(
    ("text", "array", "message"),
    [
        ("A", create_ctc_log_probs("A")[:, :-1], "tokens.txt has 13 tokens"),
        ("A", create_ctc_log_probs("A") * np.nan, "NaN"),
        ("A", np.exp(create_ctc_log_probs("A")), "plain probabilities"),
        ("A", np.array([{}]), "archive of numbers"),
        ("A\nother B", create_ctc_log_probs("A"), "missing here: other"),
        ("a cat " * 50, create_ctc_log_probs("A"), r"covers only 0\.0%"),
    ],
)
def test_invalid_speech_is_reported(tmp_path, lang, text, array, message):
    directory = write_speech_set(tmp_path / "set", {"u": (text, array)})
    with pytest.raises(LwrnnlmError, match=message):
        decode([directory], lang.directory, None, tmp_path / "out")


def test_sets_need_distinct_directories(tmp_path, lang):
    directory = write_speech_set(
        tmp_path / "set", {"u": ("A", create_ctc_log_probs("A"))}
    )
    with pytest.raises(LwrnnlmError, match="Two sets"):
        decode(
            [directory, f"set={lang.directory}"], lang.directory, None, tmp_path / "out"
        )
    with pytest.raises(LwrnnlmError, match="this is an input"):
        decode([directory], lang.directory, None, tmp_path)


def test_store_preserves_the_indices_of_empty_lattices(tmp_path):
    arcs = pack_arcs([0, 0, 1], [1, 1, 2], [3, 200, -1], [-1.5, -2, 0])
    words = Ragged.from_rows([[1, 70000], [], [-1]])
    lattice = Lattice(Fsa(arcs, words), np.float32([1, 2, 3]), np.int32([128]))
    empty_fsa = Fsa(arcs[:0], Ragged.from_rows([]))
    empty = Lattice(empty_fsa, lattice.lm_scores[:0], lattice.frames[:0])
    with write_lattices(tmp_path, ["<eps>", "語"], 0.5, 0.0) as add:
        add(["a", "b", "c"], [lattice, empty, lattice])
        add(["d"], [empty])
    stored = read_lattices(tmp_path)
    assert stored.ids == list("abcd") and stored.references is None
    np.testing.assert_equal(stored.batch(0)[1], [lattice, empty, lattice])
    file = tmp_path / "lattices.npz"
    content = file.read_bytes()
    file.write_bytes(content[:-50])
    with pytest.raises(LwrnnlmError, match="Decode again"):
        read_lattices(tmp_path)
    file.write_bytes(content)
    pytest.importorskip("k2")
    assert [(fsas.shape[0], fsas.num_arcs) for _, fsas in stored.batches()] == [
        (3, 6),
        (1, 0),
    ]
