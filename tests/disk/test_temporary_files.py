"""Temporary files in real runs: what is deleted, what never is, and what is made again."""

import json
import os

import pytest

from dagman.common.problems import InvalidInput
from tests.results.lab import job

LARGE = 5 << 20  # such a file is known by its size and time alone


def temporary(*names):
    return f"dag_temporary_files = {' '.join(names)}"


def left(lab, folder="."):
    return sorted(path.name for path in (lab.folder / folder).glob("*.tmp"))


def fan_out(lab, make="echo made > a.tmp"):
    lab.write("one.txt", "1")
    lab.write(
        "d.dag",
        job("make", make, temporary("a.tmp"))
        + job("one", "cat a.tmp one.txt | cksum > one.out", "dag_outputs = one.out")
        + job("two", "cksum < a.tmp > two.out", "dag_outputs = two.out", "dag_inputs = a.tmp")
        + "PARENT make CHILD one two\n",
    )


@pytest.mark.parametrize("make", ["echo made > a.tmp", f"head -c {LARGE} /dev/zero > a.tmp"])
def test_a_file_is_deleted_and_made_again_only_for_the_reader_that_runs(lab, make):
    fan_out(lab, make)
    assert lab.submit() == "make one two" and not left(lab)
    assert lab.submit() == ""
    for text in ("22", "333"):
        lab.write("one.txt", text)
        assert lab.submit() == "make one" and lab.code == 0 and not left(lab)
        assert "make: one needs the temporary file a.tmp" in lab.said
        assert lab.submit() == ""


def test_a_file_that_comes_out_otherwise_outdates_its_other_readers(lab):
    fan_out(lab, "echo x >> count; cat < count > a.tmp")
    lab.submit()
    lab.write("one.txt", "22")
    assert lab.submit() == "make one two" and not left(lab)
    assert lab.submit() == ""


def test_it_is_not_made_for_a_reader_that_turns_out_to_be_current(lab):
    lab.write("words", "b\na\n")
    lab.write(
        "d.dag",
        job("early", "echo e > e.tmp", temporary("e.tmp"))
        + job("make", "cat e.tmp > a.tmp", temporary("a.tmp"))
        + job("sort", "sort words > sorted", "dag_outputs = sorted")
        + job("join", "cat a.tmp sorted > joined", "dag_outputs = joined")
        + "PARENT early CHILD make\nPARENT make sort CHILD join\n",
    )
    lab.submit()
    lab.write("words", "a\nb\n")
    assert lab.submit() == "sort"
    lab.write("words", "a\nc\n")
    assert lab.submit() == "early join make sort" and lab.read("joined") == "e\na\nc\n"
    assert not left(lab) and lab.submit() == ""


def test_a_failed_reader_keeps_it_and_so_does_one_that_is_left_out(lab):
    fan_out(lab)
    lab.edit("d.dag", "cksum < a.tmp", "test -d mended && cksum < a.tmp")
    assert lab.submit(only=("one",)) == "make one" and left(lab) == ["a.tmp"]
    assert lab.submit() == "two" and lab.code == 1 and left(lab) == ["a.tmp"]
    (lab.folder / "mended").mkdir()
    assert lab.submit() == "two" and lab.code == 0 and not left(lab)


def test_a_file_that_is_asked_for_is_made_and_stays(lab):
    fan_out(lab)
    lab.submit()
    assert lab.submit(only=("a.tmp",)) == "make" and left(lab) == ["a.tmp"]
    assert lab.submit() == ""


def test_nothing_of_the_users_is_deleted(lab):
    for name in ("mine.tmp", "updated.tmp", "data/raw", "folder/mine", "resumed.tmp"):
        lab.write(name, "precious")
    lab.write(
        "d.dag",
        job("over", "echo new > mine.tmp", temporary("mine.tmp"))
        + job("update", "true", "dag_inputs = updated.tmp", temporary("updated.tmp"))
        + job(
            "link", "mkdir parts; ln -s ../data parts/all; ln -s data/raw raw.tmp", temporary("parts raw.tmp")
        )
        + job("fill", "echo new > folder/new", temporary("folder"))
        + job("make", "echo made | tee edited.tmp > linked.tmp", temporary("edited.tmp linked.tmp"))
        + job(
            "use",
            "echo more >> edited.tmp; ln -s linked.tmp result; echo late > folder/late",
            "dag_outputs = result",
        )
        + job("resume", "true", "dag_outputs = resumed.tmp", temporary("resumed.tmp"))
        + "PARENT make fill CHILD use\n",
    )
    lab.submit()
    assert lab.code == 0
    assert left(lab) == ["edited.tmp", "linked.tmp", "resumed.tmp", "updated.tmp"]
    assert lab.read("data/raw") == "precious" and lab.read("result") == "made\n"
    assert [path.name for path in (lab.folder / "folder").iterdir()] == ["late"]
    kept = (lab.folder / "d.files/kept").rglob("mine*")
    assert [path.read_text() for path in kept] == ["precious"] * 2
    assert "edited.tmp has been changed since make made it" in lab.said
    assert lab.submit() == ""


def test_readers_by_folder_pattern_and_descent_are_waited_for(lab):
    lab.write("count.sh", '#!/bin/sh\ncat "$1"/* | wc -l\n')
    lab.write("hidden.sh", "#!/bin/sh\ncat b.tmp.index\n")
    lab.write(
        "d.dag",
        job("split", "mkdir parts; seq 3 | split -l1 - parts/", temporary("parts"))
        + job("a", "mkdir -p t; echo a > t/a.tmp", temporary("t/a.tmp"))
        + job("b", "echo b | tee b.tmp > b.tmp.index", temporary("b.tmp b.tmp.index"))
        + job("first", "cat parts/aa t/a.tmp b.tmp > first.out")
        + job("between", "true")
        + job("by_folder", "./count.sh t > folder.out; ./count.sh parts >> folder.out")
        + job("by_pattern", "cat t/*.tmp > pattern.out")
        + job("hidden", "./hidden.sh > hidden.out")
        + "PARENT split a b CHILD first\nPARENT first CHILD between\nPARENT between CHILD by_folder\n"
        + "PARENT by_folder CHILD by_pattern\nPARENT b by_pattern CHILD hidden\n",
    )
    lab.submit(overrides={"max_disk": 1 << 20})
    assert lab.code == 0 and lab.read("folder.out").split() == ["1", "3"] and lab.read("pattern.out") == "a\n"
    assert not (left(lab) or left(lab, "t") or (lab.folder / "parts").exists())
    assert lab.submit() == ""
    lab.edit("d.dag", "cat t/*.tmp >", "cat t/*.tmp t/*.tmp >")
    lab.submit()
    assert lab.read("pattern.out") == "a\na\n"
    assert lab.code == 0 and lab.submit() == ""


def test_sub_dags_read_and_make_them_also_when_written_by_a_node(lab):
    lab.write("static.dag", job("in", "cat a.tmp > s.tmp", temporary("s.tmp")))
    lab.write("template", job("in", "cat a.tmp s.tmp > written.out", "dag_outputs = written.out"))
    lab.write(
        "d.dag",
        job("make", "echo made > a.tmp", temporary("a.tmp"))
        + job("write", "cp template written.dag", "dag_outputs = written.dag")
        + "SUBDAG EXTERNAL static static.dag\nSUBDAG EXTERNAL written written.dag\n"
        + "PARENT make CHILD static\nPARENT static CHILD write\nPARENT write CHILD written\n",
    )
    assert lab.submit() == "make static/in write written/in" and lab.read("written.out") == "made\nmade\n"
    assert not left(lab) and lab.submit() == ""
    lab.edit("template", "s.tmp >", "s.tmp s.tmp >")
    lab.submit()
    assert lab.code == 0 and lab.read("written.out") == "made\n" * 3
    assert not left(lab) and lab.submit() == ""


def test_the_journal_has_the_deletion_and_the_sync_before_the_file_goes(lab, monkeypatch):
    from dagman.disk.deleting import Deleter

    def carry_out(self, deletion):
        records = [json.loads(line) for line in lab.read("d.dag.run/journal").splitlines()]
        kinds = [record["e"] for record in records]
        last_end = len(kinds) - kinds[::-1].index("Ended")
        assert "FilesSynced" in kinds[last_end:] and records[kinds.index("FilesChanged")]["temporary"]
        raise KeyboardInterrupt

    fan_out(lab)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Deleter, "carry_out", carry_out)
        lab.submit()
    assert left(lab) == ["a.tmp"]
    assert lab.submit() == "" and lab.code == 0 and not left(lab)


def chains(lab, count, *commands):
    lab.write(
        "make.sub",
        "\n".join(
            [
                "shell = head -c 10240 /dev/zero > $(JOB).tmp; ls | grep -c tmp >> counts",
                temporary("$(JOB).tmp"),
                *commands,
                "queue",
            ]
        ),
    )
    lab.write("use.sub", "shell = test -s $(file) && ! test -d broken\nqueue")
    lines = 'JOB make_{0} make.sub\nJOB use_{0} use.sub\nVARS use_{0} file="make_{0}.tmp"\n'
    lines += "PARENT make_{0} CHILD use_{0}\n"
    lab.write("d.dag", "".join(map(lines.format, range(count))))


def test_a_limit_holds_with_no_size_declared_and_failures_end_the_run_with_the_reason(lab):
    chains(lab, 6)
    (lab.folder / "broken").mkdir()
    lab.submit(overrides={"max_disk": 25 << 10})
    assert lab.code == 1 and len(left(lab)) == 2
    assert "20.0 KiB of temporary files are kept for another try" in lab.read(
        f"d.dag.run/private.{os.geteuid()}"
    )
    (lab.folder / "broken").rmdir()
    lab.submit()
    assert lab.code == 0 and not left(lab) and "--max-disk 25.0KiB" in lab.said
    assert len(counts := lab.read("counts").split()) == 6 and max(counts) == "2"


def test_a_limit_that_is_too_small_is_refused_before_anything_runs(lab):
    chains(lab, 3, "request_disk = 10K")
    lab.write("d.dag", lab.read("d.dag") + job("all", "cat *.tmp") + "PARENT use_0 use_1 use_2 CHILD all\n")
    lab.write("dagman.toml", '[dag]\nmax_disk = "29 KB"\n')
    with pytest.raises(InvalidInput, match="the least that would do is 30 KiB"):
        lab.submit()
    assert not left(lab)
    lab.submit(overrides={"max_disk": 30 << 10})
    assert lab.code == 0 and not left(lab)


@pytest.mark.parametrize("commands", [[], ["request_disk = 10K", "dag_temporary_files ="]])
def test_without_a_limit_the_free_space_is_the_limit(lab, monkeypatch, commands):
    for module in ("keeper", "free_space"):
        monkeypatch.setattr(f"dagman.run.disk.{module}.free_bytes", lambda _: 15 << 10)
    chains(lab, 3, "request_disk = 10K", *commands)
    lab.edit("make.sub", "shell = ", "shell = mkdir alone || exit 1; sleep 0.05; rmdir alone; ")
    lab.submit()
    assert lab.code == 0 and "waits for disk space" in lab.read("d.dag.run/journal")
