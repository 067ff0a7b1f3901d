"""Token tables, their files, and their text, against sentencepiece's."""

import gzip
import io
import json

import numpy as np
import pytest
import sentencepiece
from token_cases import CASES

from lwrnnlm_plugin.core.errors import LwrnnlmError
from lwrnnlm_plugin.text.labels import Labels
from lwrnnlm_plugin.text.speller import Speller, SpellerState
from lwrnnlm_plugin.text.symbol_table import SymbolTable, list_symbols
from lwrnnlm_plugin.text.units import Units


def decode_incrementally(table, ids):
    speller, draft = Speller.of_tokens(table), SpellerState()
    for token_id in ids:
        draft = speller.extend(draft, token_id)
    return " ".join(speller.prefix(draft, ended=True).words)


@pytest.mark.parametrize("name", CASES)
def test_tables_decode_and_encode_their_utterances(tmp_path, name):
    case = CASES[name]
    table = SymbolTable.from_file(case.write_tokens(tmp_path))
    assert (len(table), table.symbols[table.blank_id]) == (len(case.tokens), case.blank)
    separator = "" if name == "japanese" else " "
    for text, tokens in case.utterances.items():
        ids, expected = case.get_ids(tokens), separator.join(text.split())
        padded = [table.blank_id, *ids, *table.sentence_ids]
        assert table.decode(padded) == decode_incrementally(table, padded) == expected
        assert Labels(table).text(tuple(padded)) == expected
        encoded = [i for word in text.split() for i in table.encode_word(word)[0]]
        assert encoded[: len(ids)] == ids and table.decode(encoded) == expected


def test_random_text_decodes_as_in_sentencepiece():
    rng, model = np.random.default_rng(0), io.BytesIO()

    def create_sentence(alphabet):
        return " ".join("".join(rng.choice([*alphabet], 3)) for _ in range(4))

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(create_sentence("abc|") for _ in range(100)),
        model_writer=model,
        vocab_size=275,
        byte_fallback=True,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        **{"unk_id": 2, "bos_id": -1, "eos_id": -1, "minloglevel": 2},
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    table = SymbolTable(list_symbols(processor))
    units, labels = Units("piece", piece_model=model.getvalue()), Labels(processor)
    for _ in range(100):
        text = create_sentence("abc|zé猫😀")
        ids = processor.encode(text)
        assert processor.decode(ids) == text
        assert table.decode(ids) == decode_incrementally(table, ids) == text
        assert labels.text(tuple(ids)) == units.join(units.split([text])[0]) == text


def test_invalid_bytes_and_ids_are_not_silently_dropped():
    case = CASES["byte-fallback"]
    table = SymbolTable(case.tokens)
    ids = case.get_ids("▁ a <0xC3> b")
    assert table.decode(ids) == decode_incrementally(table, ids) == "a\ufffdb"
    for token_id in (-1, len(table)):
        with pytest.raises(LwrnnlmError, match="outside the table"):
            table.decode([token_id])


def test_character_table_may_have_digraphs():
    table = SymbolTable(["[PAD]", "|", "a", "c", "h", "ch", "ng"])
    assert table.encode_word("chang") == [[5, 2, 6, 1]]
    assert table.decode([5, 2, 1, 2]) == "cha a"


def test_icefall_byte_level_bpe_round_trips():
    skipped = {306, 307, 319, 320, 329, 383}
    high_bytes = [
        chr(code_point) for code_point in range(288, 423) if code_point not in skipped
    ]
    table = SymbolTable(["<blk>", "<sos/eos>", "<unk>", "▁", "A", *high_bytes])
    ids = [3, *(5 + byte - 127 for byte in "猫".encode()), 3, 4]
    assert table.decode(ids) == "猫 A" and ids in table.encode_word("猫A")


@pytest.mark.parametrize(
    ("tokens", "blank_id", "sos_id"),
    [
        (["<unk>", "<pad>", "▁a", "<blk>"], 3, 3),
        (["<pad>", "<s>", "</s>", "a"], 0, 1),
        (["<blk>", "猫", "<unk>", "<sos/eos>"], 0, 3),
        (["-", "|", "a"], 0, 0),
    ],
)
def test_blank_and_sentence_ids(tokens, blank_id, sos_id):
    table = SymbolTable(tokens)
    assert (table.blank_id, table.sentence_ids[0]) == (blank_id, sos_id)
    assert table.decode([blank_id, sos_id]) == ""


@pytest.mark.parametrize("name", ["nemo-space", "espnet", "vocab-json"])
def test_format_variants_give_the_same_table(tmp_path, name):
    path = CASES[name].write_tokens(tmp_path)
    expected = SymbolTable.from_file(path).symbols
    text = path.read_text("utf-8").replace("\n", "\r\n\r\n").replace(" ", "\t")
    compressed = path.with_name(f"{path.name}.gz")
    compressed.write_bytes(gzip.compress(text.encode("utf-8-sig")))
    assert SymbolTable.from_file(compressed).symbols == expected


def test_vocab_json_has_as_many_tokens_as_the_model_has_outputs(tmp_path):
    path = tmp_path / "vocab.json"
    path.write_text(json.dumps({"eng": {"a": 0, " ": 1, "[PAD]": 2}}))
    (tmp_path / "added_tokens.json").write_text('{"<s>": 3, "</s>": 4}')
    for size in (3, 5):
        (tmp_path / "config.json").write_text(json.dumps({"vocab_size": size}))
        expected = ("a", "<space>", "[PAD]", "<s>", "</s>")[:size]
        assert SymbolTable.from_file(path).symbols == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 0,\n"b"}', ":2: invalid JSON"),
        ('{"a": 0, "b": 0}', "repeats"),
        ('{"a": 0, "b": -1}', "maps tokens to ids"),
        ('{"eng": {"a": 0}, "fra": {"a": 0}}', "one language"),
        ("{}", "empty"),
    ],
)
def test_invalid_vocab_json_is_refused(tmp_path, text, message):
    (tmp_path / "vocab.json").write_text(text)
    with pytest.raises(LwrnnlmError, match=message):
        SymbolTable.from_file(tmp_path / "vocab.json")
