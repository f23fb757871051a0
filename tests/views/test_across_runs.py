"""`dag status --state`, and `dag report` over several runs."""

import json


def test_every_failed_node_is_listed_with_its_variables_but_no_secret(project):
    project.write("f.sub", "shell = exit 3\nqueue\n")
    project.write("inner.dag", 'JOB I f.sub\nVARS I sample="in side"\n')
    secrets = (
        'api_token="hunter2" url="https://ana:hunter2@example.org/x?sig=hunter2" args="-v --password hunter2"'
    )
    nodes = (f'JOB n{n} f.sub\nVARS n{n} sample="{n}" {secrets}' for n in range(8))
    project.dag("", *nodes, "SUBDAG EXTERNAL S inner.dag")
    project.submit(exits=1)
    said = project.run("status", "--state", "failed")
    assert [line.split("\t")[0] for line in said.splitlines()] == [*(f"n{n}" for n in range(8)), "S", "S/I"]
    assert "n7\texit 3\tsample=7 api_token=..." in said and "sample='in side'" in said
    listed = project.run("status", "--state", "failed", "--json")
    assert json.loads(listed)["nodes"][0]["variables"]["args"] == "-v --password ..."
    assert "hunter2" not in said + listed
    assert "No node is held" in project.run("status", "--state", "held")
    assert "is not a state" in project.run("status", "--state", "faild", exits=2)


def test_a_report_has_each_nodes_latest_result_or_one_run(project):
    def report(*flags):
        return json.loads(project.run("report", "--json", *flags))

    project.write("inner.dag", "JOB I gate.sub\n")
    project.dag("AB", "SUBDAG EXTERNAL S inner.dag", "PARENT A CHILD S", "PARENT S CHILD B")
    project.open("all")
    project.write("B.fails")
    project.submit(exits=1)
    (project.folder / "B.fails").unlink()
    project.submit()
    first, second = (record["run_id"] for record in project.records("RunStarted"))
    latest, earlier = report(), report("--run", "1")
    rows = {row["node"]: row for row in latest["nodes"]}
    assert {name: row["run_id"] for name, row in rows.items()} == {
        "A": first,
        "S": first,
        "S/I": first,
        "B": second,
    }
    assert abs(rows["A"]["started"] - earlier["nodes"][0]["started"]) < 1e-3
    assert (latest["critical_path"], latest["usage"][0]["starts"]) == (["A", "S", "B"], 3)
    assert (earlier["summary"]["run_id"], earlier["nodes"][1]["state"]) == (first, "failed")
    assert report("--run", first[:8]) == earlier
    assert [row["attempts"] for row in report("--run", "-1")["nodes"]] == [0, 1, 0]
    assert f"2  {second}" in project.run("report", "--run", "3", exits=1)
    project.run("report")
    assert "the results of 1 earlier run" in (project.folder / "d.dag.html").read_text()
