"""The manual: its code blocks run, its links resolve, and its reference is current.

A page's `sh` and `python` blocks run in order, in one directory of toy files. A comment
on the line above a block can say `<!-- needs MODULE -->` or `<!-- not run: REASON -->`.
In all other blocks, `lwrnnlm` commands are checked for their options, and scripts for
their paths.
"""

import re
import runpy
import shlex
import shutil
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
import sentencepiece
from fixtures import run
from graph_helpers import write_table
from workspace import command, make, write_inputs

from lwrnnlm_plugin.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/**/*.md", "recipes/*/*.md", "benchmarks/*.md")
    for path in sorted(ROOT.glob(pattern))
]
BLOCK = re.compile(r"^(?:<!-- (.*) -->\n+)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)")
SCRIPT = re.compile(r"^(?:python )?((?:recipes|local|benchmarks|docs|\.ci)/\S+)", re.M)
# Other names that the pages use for the toy files.
FILE_COPIES = {
    "lm.arpa": "3gram.arpa",
    "lm.txt": "train.txt",
    "dev.txt": "valid.txt",
    "more.jsonl": "test.jsonl",
    "ref.txt": "rescored/test/ref.txt",
    "hyp.txt": "rescored/test/hyp.txt",
    "bpe.model": "data/lang_bpe_500/bpe.model",
}


@cache
def read_page(page):
    return (ROOT / page).read_text("utf-8")


def list_runnable_blocks(page):
    """Returns the language and code of each block that can run in this environment."""
    return [
        (language, code)
        for note, language, code in BLOCK.findall(read_page(page))
        if language in ("sh", "python") and not note.startswith("not run")
        if not note.startswith("needs ") or find_spec(note.split()[1])
    ]


def split_commands(code):
    """Returns the arguments of each command in a shell block."""
    lines = code.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def list_links(page):
    """Returns the target path and anchor of each relative link."""
    source = ROOT / page
    links = RELATIVE_LINK.findall(BLOCK.sub("", read_page(page)))
    return [((source.parent / x).resolve() if x else source, y) for x, y in links]


@cache
def list_anchors(path):
    """Returns the anchors that GitHub derives from a page's headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read_page(path)), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


@pytest.fixture(scope="module")
def toy_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("toy_files")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        write_inputs(directory)
        make("3gram.arpa", "rescored", "1gram", "lang")
        (lang_dir := Path("data/lang_bpe_500")).mkdir()
        sentencepiece.SentencePieceTrainer.train(
            input="train.txt",
            model_prefix=lang_dir / "bpe",
            vocab_size=24,
            model_type="bpe",
            user_defined_symbols=["<blk>", "<sos/eos>"],
            unk_id=2,
            bos_id=-1,
            eos_id=-1,
            minloglevel=2,
        )
        pieces = (lang_dir / "bpe.vocab").read_text("utf-8").split()[::2]
        write_table(lang_dir / "tokens.txt", pieces)
        for name, source in FILE_COPIES.items():
            shutil.copy(source, name)
    return directory


@pytest.fixture
def page_inputs(page, request, tmp_path, monkeypatch):
    """Enters a directory with the files that ``page`` assumes to exist."""
    if page == "docs/tutorial.md":
        penn = request.getfixturevalue("penn")
        excerpts = {name: "\n".join(lines[:100]) for name, lines in penn.items()}
        monkeypatch.setitem(sys.modules, "treebank", SimpleNamespace(penn=excerpts))
        monkeypatch.chdir(tmp_path)
        return
    toy_directory = request.getfixturevalue("toy_directory")
    monkeypatch.chdir(shutil.copytree(toy_directory, tmp_path / "work"))
    if page == "docs/rescoring.md":
        make("rnn")
        for output_directory in ("exp/3gram", "exp/rnn"):
            run(*command("rescored", output_directory), "--nbest", "dev.jsonl")
    elif page == "docs/decoding.md":
        make("HLG.pt")
    elif page == "docs/graphs.md":
        shutil.rmtree("lang")
    elif page == "docs/lattices.md":
        pytest.importorskip("k2")
        make("HLG.pt")
        run(*command("first-pass", "exp/first-pass"))
        run(*command("rnn", "exp/rnn"))
        run(*shlex.split("train ngram --text train.txt --order 4 --out exp/4gram.arpa"))


@pytest.mark.parametrize("page", [x for x in PAGES if list_runnable_blocks(x)])
def test_code_blocks_run(page, page_inputs):
    namespace = {}
    for language, code in list_runnable_blocks(page):
        if language == "python":
            exec(code, namespace)
            continue
        # Sampling millions of words would make the test slow.
        code = re.sub(r"--words \d{5,}", "--words 2000", code)
        for program, *arguments in split_commands(code):
            assert program == "lwrnnlm", f"Mark the block that calls {program}."
            run(*arguments)


@pytest.mark.parametrize("page", PAGES)
def test_commands_have_valid_options_and_scripts_exist(page):
    for _, _, code in BLOCK.findall(read_page(page)):
        for script in SCRIPT.findall(code):
            assert (ROOT / script).exists()
        for line in re.findall(r"^lwrnnlm .*", code.replace("\\\n", " "), re.MULTILINE):
            arguments, selected = shlex.split(line, comments=True)[1:], main
            for argument in arguments:
                if isinstance(selected, click.Group):
                    selected = selected.get_command(None, argument) or selected
            assert selected is not main, line
            parameters = [*main.params, *selected.params]
            options = {name for x in parameters for name in x.opts + x.secondary_opts}
            assert {x for x in arguments if x.startswith("--")} <= options, line


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for target, anchor in list_links(page):
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), f"{target}#{anchor}"


def test_readme_links_to_every_page_of_the_manual():
    linked = {target for target, _ in list_links("README.md")}
    assert {x.resolve() for x in ROOT.glob("docs/**/*.md")} <= linked


def test_generated_reference_is_current():
    pages = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["generate_pages"]()
    outdated = [x.name for x, text in pages.items() if x.read_text("utf-8") != text]
    assert len(pages) == 2
    assert not outdated, "Run: python docs/generate_reference.py"
