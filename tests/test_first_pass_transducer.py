"""An ONNX or TorchScript transducer's first pass through LG."""

import json
import wave
from functools import cache

import numpy as np
import pytest
import torch
from acoustic_helpers import save_onnx_transducer, save_torchscript
from graph_helpers import run, write_table

from lwrnnlm_plugin.acoustic.model import AcousticModel
from lwrnnlm_plugin.acoustic.transducer import Joiner
from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.experiments.acoustic_checks import validate_acoustic_model
from lwrnnlm_plugin.fst.k2_files import read_graph
from lwrnnlm_plugin.fst.shortest_path import find_best_arcs
from lwrnnlm_plugin.graphs.compiling import compile_graph
from lwrnnlm_plugin.graphs.lang_building import build_lang
from lwrnnlm_plugin.graphs.weights import GraphWeights, classify_labels
from lwrnnlm_plugin.hypotheses.lattice_store import PARTIAL, read_lattices
from lwrnnlm_plugin.lm.ngram.training import train_ngram
from lwrnnlm_plugin.search.k2_search import Beams, decode_best_path
from lwrnnlm_plugin.search.k2_transducer import TransducerSearch
from lwrnnlm_plugin.text.word_segmentation import segment_words

TOKENS = ["<blk>", *"猫犬です", "<unk>", "<sos/eos>"]
SIZE, UNKNOWN_ID = len(TOKENS), TOKENS.index("<unk>")


class Encoder(torch.nn.Module):
    def forward(self, x: torch.Tensor, x_lens: torch.Tensor):
        return x[:, ::4, :7], (x_lens + 3) // 4


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.context_size, self.vocab_size = 2, SIZE
        self.embedding = torch.nn.Embedding(SIZE, 3)

    def forward(self, y: torch.Tensor, need_pad: bool = True):
        assert not need_pad
        embedded = self.embedding(y.clamp(min=0)) * (y >= 0).unsqueeze(-1)
        return embedded.flatten(1)[:, None]


class UnmaskedDecoder(Decoder):
    def forward(self, y: torch.Tensor, need_pad: bool = True):
        return self.embedding(y).flatten(1)[:, None]


class AdditiveJoiner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder_proj = torch.nn.Identity()
        self.decoder_proj = torch.nn.Linear(6, SIZE)

    def forward(self, a: torch.Tensor, b: torch.Tensor, project_input: bool = True):
        assert not project_input and a.dim() == b.dim() == 4
        return a + b


class Transducer(torch.nn.Module):
    """Has the parts and signatures that icefall's export has."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.joiner = Encoder(), Decoder(), AdditiveJoiner()


@pytest.fixture
def network():
    torch.manual_seed(0)
    return Transducer()


@pytest.fixture(params=["torchscript", "onnx"])
def model(request, tmp_path, network):
    if request.param == "torchscript":
        return AcousticModel(save_torchscript(network, tmp_path / "cpu_jit.pt"))
    projection = network.joiner.decoder_proj
    weights = network.decoder.embedding.weight, projection.weight.T, projection.bias
    arrays = [weight.detach().numpy() for weight in weights]
    return AcousticModel(save_onnx_transducer(tmp_path, *arrays))


@pytest.fixture
def ngram():
    return train_ngram(
        ["猫 です", "犬 です", "猫 で す", "犬 猫", "猫犬 です 猫"] * 2, 3
    )


@pytest.fixture
def lang(tmp_path, ngram):
    return build_lang(tmp_path / "lang", ngram.vocab.words, TOKENS)


def create_search(tmp_path, ngram, lang, model, kind="LG", **options):
    pytest.importorskip("k2")
    compile_graph(ngram, lang.directory, tmp_path / f"{kind}.pt", kind, **options)
    return TransducerSearch(tmp_path / f"{kind}.pt", lang, Joiner(model))


def create_frames(labels, margin):
    return margin * np.eye(SIZE, dtype=np.float32)[labels]


def search_exhaustively(network, graph, frames):
    """Returns the best total and its words, by plain recursion over all paths."""

    @cache
    def find_best_suffix(time, state, context):
        rows = np.flatnonzero(graph.arcs[:, 0] == state)
        if time == len(frames):
            ends = [(graph.scores[i], ()) for i in rows if graph.arcs[i, 2] < 0]
            return max(ends, default=(-np.inf, ()))
        prediction = network.decoder(torch.tensor([context]), False)[0, 0]
        logits = torch.tensor(frames[time]) + network.joiner.decoder_proj(prediction)
        scores = logits.log_softmax(0).tolist()
        future_score, words = find_best_suffix(time + 1, state, context)
        choices = [(scores[0] + future_score, words)]
        for i in rows[graph.arcs[rows, 2] > 0]:
            _, target, token, _ = graph.arcs[i].tolist()
            future_score, words = find_best_suffix(
                time + 1, target, (context[1], token)
            )
            arc_words = graph.aux_labels.take(np.array([i])).values.tolist()
            choices.append(
                (scores[token] + graph.scores[i] + future_score, (*arc_words, *words))
            )
        return max(choices)

    return find_best_suffix(0, 0, (0, 0))


def test_search_equals_exhaustive_search(tmp_path, network, model, ngram, lang):
    search, weights = (
        create_search(tmp_path, ngram, lang, model),
        GraphWeights(0.7, 0.5, -1),
    )
    compile_graph(
        ngram, lang.directory, tmp_path / "weighted.pt", "LG", weights=weights
    )
    weighted_graph, rng = (
        read_graph(tmp_path / "weighted.pt")[0],
        np.random.default_rng(0),
    )
    batch = [rng.normal(0, 3, (n, SIZE)).astype("f4") for n in (4, 1, 7, 2, 5)]
    batch.append(create_frames([0, 0, 0], 20))
    beams = Beams(100, 5, 0, 10000, max_contexts=100)
    for frames, result in zip(batch, search.decode(batch, weights, beams), strict=True):
        graph = result.apply_weights(weights, classify_labels(lang.words)).graph
        path = find_best_arcs(graph.arcs, graph.scores.copy())
        total, words = search_exhaustively(network, weighted_graph, frames)
        assert graph.scores[path].sum() == pytest.approx(total, abs=1e-4)
        assert graph.aux_labels.take(path).values.tolist() == [*words, -1]
        assert len(path) == len(frames) + 1 == len(result.frames) + 1
        # Every state lies on a complete path.
        sources, targets = (set(graph.arcs[:, i].tolist()) for i in (0, 1))
        assert sources ^ targets == {0, graph.num_states - 1}


def test_blank_last_gives_the_same_results(tmp_path, network, ngram):
    projection = network.joiner.decoder_proj
    weights = network.decoder.embedding.weight, projection.weight.T, projection.bias
    embedding, matrix, bias = (weight.detach().numpy() for weight in weights)
    frames = np.random.default_rng(0).normal(0, 3, (9, SIZE)).astype("f4")
    results = []
    for order in (np.arange(SIZE), np.roll(np.arange(SIZE), -1)):
        (directory := tmp_path / str(order[0])).mkdir()
        tokens = [TOKENS[i] for i in order]
        lang = build_lang(directory / "lang", ngram.vocab.words, tokens)
        arrays = embedding[order], matrix[:, order], bias[order]
        model = AcousticModel(save_onnx_transducer(directory, *arrays))
        greedy = Joiner(model).decode_greedy(frames[:, order], tokens.index("<blk>"))
        search = create_search(directory, ngram, lang, model)
        (result,) = search.decode([frames[:, order]], GraphWeights(), Beams(100))
        graph = result.apply_weights(GraphWeights(), classify_labels(lang.words)).graph
        path = find_best_arcs(graph.arcs, graph.scores.copy())
        labels = order[graph.arcs[path[:-1], 2]].tolist()
        score = graph.scores[path].sum()
        text = decode_best_path(graph, lang.words)
        results.append((order[greedy].tolist(), labels, text, score))
    assert results[0][:3] == results[1][:3] and all(results[0])
    assert results[0][3] == pytest.approx(results[1][3], abs=1e-4)


def test_speech_that_ends_within_a_word_keeps_its_words(tmp_path, model, lang):
    ngram = train_ngram(["猫 です"] * 3, 2)
    search = create_search(
        tmp_path, ngram, lang, model, open_vocabulary=False, add_missing_words=False
    )
    (result,) = search.decode([create_frames([1, 0, 3], 100)], GraphWeights(), Beams())
    assert result.outcome == PARTIAL
    assert decode_best_path(result.acoustic, lang.words) == "猫 です"


def search_greedily(network, frames, context):
    """Follows icefall's greedy_search_batch, and also counts the skipped <unk>."""
    tokens, unknown_count = list(context), 0
    for frame in frames:
        prediction = network.decoder(torch.tensor([tokens[-2:]]), False)[0, 0]
        logits = torch.tensor(frame) + network.joiner.decoder_proj(prediction)
        token = int(logits.argmax())
        unknown_count += token == UNKNOWN_ID
        tokens += [token] if token not in (0, UNKNOWN_ID) else []
    return tokens[2:], unknown_count


def test_greedy_search_equals_icefalls(network, model):
    joiner, random = Joiner(model), np.random.default_rng(1)
    start_matters, total_unknown_count = False, 0
    for frames in random.normal(0, 1, (20, 8, SIZE)).astype("f4"):
        expected, unknown_count = search_greedily(network, frames, [-1, 0])
        assert joiner.decode_greedy(frames, 0, [UNKNOWN_ID]) == expected
        start_matters |= search_greedily(network, frames, [0, 0])[0] != expected
        total_unknown_count += unknown_count
    assert start_matters and total_unknown_count


def test_decoder_without_masking_starts_from_blanks(tmp_path, network):
    network.decoder = UnmaskedDecoder()
    projection = network.joiner.decoder_proj
    weights = network.decoder.embedding.weight, projection.weight.T, projection.bias
    arrays = [weight.detach().numpy() for weight in weights]
    for name in (
        save_torchscript(network, tmp_path / "old.pt"),
        save_onnx_transducer(tmp_path, *arrays, masks_padding=False),
    ):
        joiner = Joiner(AcousticModel(name))
        for frames in np.random.default_rng(1).normal(0, 1, (20, 4, SIZE)).astype("f4"):
            expected = search_greedily(network, frames, [0, 0])[0]
            assert joiner.decode_greedy(frames, 0, [UNKNOWN_ID]) == expected


def test_text_without_spaces_is_segmented_into_words():
    words = {"東", "東京", "京都", "都", "東京都", "に", "には", "はい", "る", "いる"}
    assert segment_words("東京都に", words) == ["東京都", "に"]
    assert segment_words("東京猫には", words) == ["東京", "猫", "には"]
    assert segment_words("にはい", words) == ["に", "はい"]
    assert segment_words("", words) == []


def test_mismatches_are_refused(tmp_path, network, model, ngram, lang):
    tokens = lang.directory / "tokens.txt"
    assert validate_acoustic_model(model, tokens).head == "transducer"
    with pytest.raises(LwrnnlmError, match="has no ctc head"):
        validate_acoustic_model(AcousticModel(model.name, head="ctc"), tokens)
    with pytest.raises(LwrnnlmError, match=r"6 tokens here, and .* has 7"):
        validate_acoustic_model(
            model, write_table(tmp_path / "tokens.txt", TOKENS[:-1])
        )
    network.ctc_output = torch.nn.Identity()
    save_torchscript(network, tmp_path / "both.pt")
    assert validate_acoustic_model(str(tmp_path / "both.pt"), tokens).head == "ctc"
    with pytest.raises(LwrnnlmError, match='Compile with `graph="LG"`'):
        create_search(tmp_path, ngram, lang, model, "HLG")


def test_command_pads_the_features(tmp_path, model, ngram, lang):
    pytest.importorskip("lhotse")
    create_search(tmp_path, ngram, lang, model)
    (directory := tmp_path / "set").mkdir()
    with wave.open(str(directory / "a.wav"), "wb") as stream:
        stream.setparams((1, 2, 16000, 0, "NONE", ""))
        stream.writeframes(np.random.default_rng(0).bytes(2 * 16000))
    (directory / "wav.scp").write_text("u-1 a.wav\n")
    (directory / "text").write_text("u-1 猫 です\n", "utf-8")
    command = [
        "decode",
        "--speech",
        directory,
        "--acoustic-model",
        model.name,
        "--json",
    ]
    command += ["--lang-dir", lang.directory, "--out-dir", tmp_path / "out"]
    for padding, frames in ((30, 33), (0, 25)):
        output = run(*command, "--graph", tmp_path / "LG.pt", "--pad-frames", padding)
        assert json.loads(output)["sets"]["set"]["utterances"] == 1
        stored = read_lattices(tmp_path / "out/set")
        assert (len(stored.frames["u-1"]), stored.frame_shift) == (frames, 0.04)
        ((_, lattices),) = stored.batches()
        assert lattices.get_tot_scores(True, False).isfinite().all()
