import gzip
import importlib.metadata
import json
import os
import subprocess
import sys
import unicodedata
from pathlib import Path
from typing import NamedTuple

import pytest

from colplug import Collection, Passage
from colplug.cli import main
from colplug.ingest import watching
from colplug.ingest.splitting import split_text
from tests import checkpoints, documents
from tests.documents import write

TEXT = "# Café\n\nCrème brûlée costs €5 – it’s “naïve”.\nA second line."


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Run(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def index(run, tiny_model):
    return lambda *arguments: run("index", "kb", *arguments, "--model", tiny_model)


def stored(uri="kb"):
    return {passage.id: passage.text for passage in Collection(uri, create=False).find()}


def test_a_second_run_encodes_only_what_changed(index, encoded):
    write({"docs/a.md": "apple banana cherry\n\ndelta eagle forest\n\ntiger zebra violet"})
    write({"docs/b.txt": "river"})
    assert "2 indexed" in index("docs", "--chunk-size", 20).out
    assert list(stored()) == ["a.md", "a.md#2", "a.md#3", "b.txt"]
    encoded.clear()
    assert "0 indexed, 2 unchanged" in index("docs", "--chunk-size", 20).out
    write({"docs/a.md": "walnut pepper nickel\n\ndelta eagle forest"})
    assert "1 indexed, 1 unchanged" in index("docs", "--chunk-size", 20).out
    assert encoded == ["walnut pepper nickel"]
    assert sorted(stored().values()) == ["delta eagle forest", "river", "walnut pepper nickel"]
    index("docs")
    assert len(stored()) == 2


def test_deleted_emptied_and_renamed_files(index, encoded):
    write(
        {"docs/a.md": "apple", "docs/b.md": "banana", "docs/c.md": "cherry", "docs2/d.md": "delta"}
    )
    index("docs", "docs2")
    theirs = Passage(id="x", text="xenon", source=Path("docs/x.md").resolve().as_uri())
    Collection("kb").add_passages([theirs])
    encoded.clear()
    write({"docs/b.md": "\n"})
    Path("docs/a.md").unlink()
    Path("docs2/d.md").unlink()
    index("docs", "--prune", "none")
    assert set(stored()) == {"a.md", "c.md", "d.md", "x"}
    Path("docs/c.md").rename("docs/moved.md")
    assert "2 removed" in index("docs").out
    assert stored() == {"d.md": "delta", "x": "xenon", "moved.md": "cherry"}
    assert encoded == []
    Path("docs2").rmdir()
    assert index("docs2").status == 1 and "d.md" in stored()
    index("docs", "--prune", "all")
    assert set(stored()) == {"x", "moved.md"}


def test_each_file_is_indexed_once_and_clutter_is_not(run, tiny_model):
    write({"docs/a.md": "apple", "docs/sub/a.md": "banana", "docs/c#1 é.TXT": "cherry"})
    write({"docs/.git/x.md": "x", "docs/.env.txt": "x", "docs/node_modules/x.md": "x"})
    write({"docs/env/pyvenv.cfg": "", "docs/env/x.txt": "x", "docs/x.png": b"PNG"})
    Path("docs/link.md").symlink_to("a.md")
    Path("docs/loop").symlink_to(".")
    paths = "docs", "docs/sub/../a.md", Path("docs").resolve()
    for counts in ("0 unreadable, 4 skipped", "0 indexed, 3 unchanged"):
        done = run("index", "docs/kb", *paths, "--model", tiny_model)
        assert done.status == 0 and counts in done.out
        assert sorted(stored("docs/kb").values()) == ["apple", "banana", "cherry"]


def test_files_as_people_save_them_index_alike(index):
    windows = TEXT.replace("\n", "\r\n")
    forms = [windows.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")]
    forms += [b"\xfe\xff" + TEXT.encode("utf-16-be"), f"\n\n{TEXT}\n\n", TEXT.replace("\n", "\r")]
    forms += [unicodedata.normalize("NFD", TEXT), TEXT.replace("\n", " \n")]
    write({f"docs/{i}.md": form for i, form in enumerate(forms)})
    done = index("docs")
    assert list(stored().values()) == [TEXT] * len(forms)
    assert done.status == 0 and "3.md is not UTF-8, so it was read as cp1252" in done.err


def test_another_code_page_leaves_unicode_files_alone(index):
    write({"docs/a.txt": "Возврат".encode("cp1251"), "docs/b.txt": "Возврат"})
    assert index("docs", "--encoding", "klingon").status == 2
    index("docs", "--encoding", "cp1251")
    assert stored() == {"a.txt": "Возврат", "b.txt": "Возврат"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("bad.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        ("bad.txt", "ok\n“quoted”".encode() + b" it\x92s", "nor cp1252. Check line 2"),
        ("bad.txt", "返品は三十日以内です。".encode("shift_jis") * 9, "--encoding"),
        ("bad.jsonl", [{"text": 0}], 'a string under "text"'),
        ("bad.pdf", b"%PDF", "damaged"),
        ("bad.exe", b"PNG", "format is not one"),
        ("bad.png", b"PNG", "it is an image"),
        ("bad.jsonl.gz", gzip.compress(b"{}")[:-5], "gzip"),
        ("bad.jsonl", '{"text": "a"}\n{"text": ', "line 2: it is not JSON"),
        ("bad.jsonl", "[1]", "line 1: expected a JSON object"),
        ("bad.jsonl", [{"body": "a"}], "--text-key"),
        ("bad.jsonl", [{"id": 1, "text": "a"}, {"id": 1, "text": "b"}], "line 2: the id '1'"),
        ("bad.jsonl", [{"text": "a", "id": "\ud800"}], "line 1"),
    ],
)
def test_an_unreadable_file_is_named_and_the_rest_go_on(index, name, content, cause):
    write({name: content, "good.md": "apple"})
    done = index(name, "good.md")
    assert done.status == 1 and name in done.err and cause in done.err
    assert stored() == {"good.md": "apple"}


def test_bad_pdfs_among_good_ones_are_named_and_a_hit_cites_its_page(run, index):
    pages = [documents.lines("apple"), documents.lines("tiger")]
    files = {
        "docs/damaged.pdf": documents.pdf(pages)[:100],
        "docs/good.pdf": documents.pdf(pages),
        "docs/locked.pdf": documents.pdf(pages, password=True),
        "docs/scan.pdf": documents.pdf([documents.PICTURE]),
    }
    write(files)
    done = index("docs")
    assert done.status == 1 and "1 indexed, 0 unchanged, 0 removed, 3 unreadable" in done.out
    assert "damaged.pdf: it is damaged" in done.err
    assert "locked.pdf: it is protected by a password" in done.err
    assert "scan.pdf: it has no text. If it is scanned" in done.err
    assert "good.pdf, page 2" in run("search", "kb", "tiger", "-k", 1).out


def test_watch_starts_on_an_empty_folder_and_stops_at_an_interrupt(index, monkeypatch):
    changes = [{"docs/a.md": "apple"}, {"docs/a.md": "banana"}]
    next_change = watching._next_change

    def change_or_interrupt(paths, indexed):
        if not changes:
            raise KeyboardInterrupt
        write(changes.pop(0))
        return next_change(paths, indexed)

    monkeypatch.setattr(watching, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(watching, "_next_change", change_or_interrupt)
    Path("docs").mkdir()
    done = index("docs", "--watch")
    assert done.status == 0 and done.out.count("1 indexed") == 2
    assert stored() == {"a.md": "banana"}


def test_a_file_that_turns_unreadable_keeps_its_passages(index):
    write({"docs/a.md": "apple"})
    index("docs")
    write({"docs/a.md": b"\0\0"})
    os.mkfifo("docs/pipe.txt")
    assert "2 unreadable" in index("docs").out
    assert stored() == {"a.md": "apple"}


def test_records_keep_their_ids_and_metadata(index, encoded):
    first = {"_id": 7, "title": "Fruit", "text": "apple", "metadata": {"year": 2020}, "tags": ["a"]}
    others = [{"id": "b", "content": "banana", "source": "wiki"}, {"text": "cherry"}, {"text": ""}]
    write({"a.jsonl": [first, *others]})
    assert index("a.jsonl").status == 0
    seven, b = Collection("kb").get(["7", "b"])
    assert (seven.text, seven.encoded_text, b.metadata["source"]) == (
        "apple",
        "Fruit\napple",
        "wiki",
    )
    assert seven.metadata == {
        "year": 2020,
        "_id": 7,
        "title": "Fruit",
        "tags": ["a"],
        "source": str(Path("a.jsonl").resolve()),
    }
    encoded.clear()
    write({"a.jsonl": [{"text": "cherry"}, first | {"tags": []}]})
    index("a.jsonl")
    assert sorted(stored().values()) == ["apple", "cherry"] and encoded == []
    assert Collection("kb").get(["7"])[0].metadata["tags"] == []


def test_an_id_never_replaces_a_passage_from_elsewhere(index, tiny_model):
    Collection("kb", model=tiny_model).add(["mine"], ids=["2"])
    write({"a.jsonl": [{"id": 1, "q": "apple"}, {"id": 2, "q": "banana"}]})
    write({"b.jsonl.gz": gzip.compress(b'\n{"id": 1, "q": "cherry"}\r\n\r\n')})
    for _ in range(2):
        assert index("a.jsonl", "b.jsonl.gz", "--text-key", "q").status == 0
        assert sorted(stored().values()) == ["apple", "banana", "cherry", "mine"]
    assert (stored()["1"], stored()["2"]) == ("apple", "mine")


def test_a_slip_makes_no_table(run):
    write({"a.md": "apple", "empty/config.json": "{}"})
    for arguments, cause in [
        (("index", "kb", "nowhere"), "nowhere: there is no such file"),
        (("index", "kb", "a.md", "--model", "./empty"), "empty"),
        (("index", "kb", "a.md", "--pool-factor", 0), "pool_factor: "),
        (("search", "kb", "apple"), "kb"),
        (("info", "kb"), "kb"),
        (("mcp", "kb"), "kb"),
    ]:
        done = run(*arguments)
        assert (done.status, done.out) == (1, "") and cause in done.err
        assert not Path("kb").exists()


@pytest.mark.parametrize("scope", ["", "null", "{}", "tenant=one", '{"a": {"$near": 1}}'])
def test_a_scope_that_restricts_nothing_is_refused(run, kb, scope):
    done = run("mcp", kb.uri, "--scope", scope)
    assert done.status in (1, 2) and done.out == "" and done.err


def test_search_prints_json(run, kb):
    kb.add(
        ["apple river", "tiger", "apple"], ids="a b c".split(), metadatas=[{"n": 1}, {"n": 1}, {}]
    )
    done = run("search", kb.uri, "apple", "--filter", '{"n": 1}', "--json", "--explain")
    first, second = json.loads(done.out)
    assert (first["id"], first["metadata"], second["id"]) == ("a", {"n": 1}, "b")
    assert [(h["start"], h["end"]) for h in first["highlights"]] == [(0, 5)]
    assert first["explanation"]["score"] == pytest.approx(first["score"], abs=1e-3)
    assert run("search", kb.uri, "zebra", "--mode", "text", "--json").out.strip() == "[]"
    assert "No passage" in run("search", kb.uri, "zebra", "--mode", "text").err


def test_search_highlights_the_best_part(run, kb, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    kb.add(["river " * 300 + "quartz " + "river " * 300])
    out = run("search", kb.uri, "quartz", "--size", 100).out
    assert "43mquartz\x1b[0m" in out and out.count("river") < 20


@pytest.mark.parametrize("options", [[], ["--json"], ["--explain"]])
def test_control_characters_never_reach_the_terminal(run, kb, options):
    bad = "\x1b]0;x\x07\x9b2J\x7f\r\u202e[/red]"
    kb.add([f"apple {bad}"], ids=[bad], metadatas=[{"source": bad}])
    out = run("search", kb.uri, f"apple {bad}", *options).out
    assert "apple" in out and "[/red]" in out
    assert not set(out) & set("\x1b\x07\x9b\x7f\r\u202e")


def test_nor_do_those_in_a_file_name(index):
    write({"docs/\x1b[2J.md": b"\0", os.fsdecode(b"docs/caf\xe9.md"): "apple"})
    done = index("docs")
    assert "[2J.md" in done.err and "\x1b" not in done.err
    assert list(stored().values()) == ["apple"]


def test_info(run, kb, tiny_model):
    kb.add(["apple river", "tiger"])
    assert json.loads(run("info", kb.uri, "--json").out) == kb.info().model_dump()
    lines = [line.split() for line in run("info", kb.uri).out.splitlines()]
    assert ["model", str(tiny_model)] in lines and ["passages", "2"] in lines


@pytest.mark.parametrize(("command", "shown"), [("--help", "Commands"), ("info", "int4")])
def test_info_and_help_do_not_load_torch(kb, command, shown):
    kb.add(["apple"])
    line = [sys.executable, "-X", "importtime", "-m", "colplug", command, kb.uri]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert shown in done.stdout and "typer" in imported and "torch" not in imported


@pytest.mark.parametrize("form", [None, "utf-8-sig", "utf-16", "utf-32"])
def test_an_empty_file_has_no_passages(index, caplog, form):
    write({"docs/a.md": "apple", "docs/b.jsonl": [{"text": "banana"}]})
    index("docs")
    caplog.clear()
    write(dict.fromkeys(["docs/a.md", "docs/b.jsonl"], "".encode(form) if form else b""))
    assert (index("docs").status, stored(), caplog.text) == (0, {}, "")


def test_no_record_vanishes_in_silence(index):
    records = [{"id": 4, "text": None, "content": "apple"}, {"id": 1, "title": "tiger", "text": ""}]
    write({"a.jsonl": [*records, {"id": 2, "text": " "}]})
    done = index("a.jsonl")
    assert stored() == {"4": "apple", "1": "tiger"}
    assert done.status == 0 and "1 record(s) with no text or title, the first on line 3" in done.err


def test_a_linked_file_goes_with_its_link(index):
    write({"docs/a.md": "apple", "other/b.md": "banana"})
    for name in ("link.md", "twin.md"):
        Path("docs", name).symlink_to("../other/b.md")
    index("docs")
    index("docs/link.md")
    assert stored() == {"a.md": "apple", "link.md": "banana"}
    Path("docs/link.md").unlink()
    index("docs")
    assert stored() == {"a.md": "apple", "twin.md": "banana"}
    Path("other/b.md").write_bytes(b"\0")
    index("docs", "other")
    assert stored() == {"a.md": "apple", "twin.md": "banana"}
    write({"other/b.md": "banana"})
    index("docs", "other")
    assert stored() == {"a.md": "apple", "b.md": "banana"}


LINE = "Crème apple banana cherry delta eagle."


@pytest.mark.parametrize(
    "passages",
    [
        [f"# Title\n\n### What differs\n\n{LINE}", f"{LINE}\n\n## The end"],
        [f"---\ntitle: Fruit\ntags: [a, b]\n---\n\n# Title\n\n{LINE}", LINE],
        [f"Title\n=====\n\n{LINE}", LINE],
        [f"```python\n{LINE}\n```", f"```\n{LINE}\n```", LINE],
        ["# Only a title"],
    ],
)
def test_headings_front_matter_and_fences_stay_with_their_text(passages):
    assert split_text("\n\n".join(passages), chunk_size=40, markdown=True) == passages


def test_a_long_list_of_headings_is_still_split():
    text = "\n".join(f"# Heading {i}" for i in range(100))
    passages = split_text(text, chunk_size=40, markdown=True)
    assert "\n".join(passages) == text and max(map(len, passages)) < 200


def test_version(run):
    assert run("--version")[:2] == (0, f"colplug {importlib.metadata.version('colplug')}\n")


def test_search_under_an_ascii_locale(kb):
    kb.add(["apple café"], metadatas=[{"by": "Zoë"}])
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    line = [sys.executable, "-m", "colplug", "search", kb.uri, "café", "--filter", '{"by": "Zoë"}']
    done = subprocess.run(line, env=os.environ | locale, capture_output=True, check=True)
    assert b"apple caf?" in done.stdout


def test_a_floor_and_a_cap_narrow_the_hits(run, index):
    write({"a.md": "apple banana\n\napple cherry\n\napple delta", "b.md": "apple tiger river"})
    index(".", "--chunk-size", 20)

    def hits(*options):
        return json.loads(run("search", "kb", "apple banana", "--json", *options).out)

    best, second, *_ = hits()
    assert hits("--min-score", (best["score"] + second["score"]) / 2) == [best]
    assert [hit["id"] for hit in hits("--per-source", 1)] == ["a.md", "b.md"]
    assert "score of 2 or more" in run("search", "kb", "apple", "--min-score", 2).err


def test_a_model_with_code_of_its_own_needs_the_flag_each_time(run, tmp_path):
    model = checkpoints.stanford(tmp_path / "model")
    (model / "own.py").write_text("from transformers import BertModel\nclass Own(BertModel): ...")
    checkpoints.update_json(model / "config.json", auto_map={"AutoModel": "own.Own"})
    write({"a.md": "apple"})
    for command in (["index", "kb", "a.md", "--model", model], ["search", "kb", "apple"]):
        refused = run(*command)
        assert (refused.status, "--trust-remote-code" in refused.err) == (1, True)
        assert run(*command, "--trust-remote-code").status == 0
