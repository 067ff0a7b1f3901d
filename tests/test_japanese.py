"""Normalization and segmentation of Japanese. The text is model-written."""

import random

import pytest

from lwrnnlm_plugin.text.normalization.japanese import Segmenter, normalize


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("はい、そうです！😊", "はい そうです"),
        ("CDとＤＶＤとﾃﾚﾋﾞ", "ＣＤとＤＶＤとテレビ"),
        ("30匹と１０００円と12,010円", "三十匹と千円と一万二千十円"),
        ("100000000人の3.05%", "一億人の三．ゼロ五％"),
        ("03番のMP3．", "ゼロ三番のＭＰ３"),
        ("今日 は　晴れ New York", "今日は晴れ Ｎｅｗ Ｙｏｒｋ"),
        ("<noise> ええ [laugh] まあ", "ええ まあ"),
        ("……", ""),
    ],
)
def test_normalize_gives_the_spoken_form(written, spoken):
    assert normalize(written) == spoken


def test_numerals_keep_their_value():
    rng = random.Random(0)
    for _ in range(300):
        number = int("1" + "".join(rng.choices("00012789", k=rng.randrange(16))))
        total = group = digit = 0
        for character in normalize(str(number)):
            if character in "万億兆":
                total += (group + digit) * 10 ** (4 + 4 * "万億兆".index(character))
                group = digit = 0
            elif character in "十百千":
                group, digit = (
                    group + (digit or 1) * 10 ** (1 + "十百千".index(character)),
                    0,
                )
            else:
                digit = 1 + "一二三四五六七八九".index(character)
        assert total + group + digit == number


def test_segmentation_adapts_to_the_examples():
    pytest.importorskip("fugashi")
    examples = [
        "雨 が 降る でしょ う",
        "東京都 に 住む",
        "東京都 は 広い",
        "東京 都 の 雨",
    ]
    default, adjusted = Segmenter(), Segmenter(examples)
    text = "東京都は、晴れるでしょう。"
    assert default(text) == "東京 都 は 晴れる でしょう"
    assert adjusted(text) == "東京都 は 晴れる でしょ う"
    assert default.agreement(examples[:1]) == 3 / 5
    assert adjusted.agreement(examples[:3]) == 1
    # A segmentation that is not the majority in the examples creates no rule.
    assert Segmenter(examples[2:])(text).startswith("東京 都 ")
