"""`dag check` names a plug-in that a transfer would need, before anything runs."""

import os
import subprocess
import sys

# `dag`, on a machine that has no plug-in.
DAG = "import sys; sys.modules['pelicanfs'] = None; from dagman.cli.main import main; main()"


def check(folder):
    command = [sys.executable, "-c", DAG, "check", "a.dag"]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env={**os.environ, "COLUMNS": "200"}
    )
    return done.returncode, done.stdout + done.stderr


def test_a_data_node(tmp_path):
    (tmp_path / "a.dag").write_text("DATA a a.stork\n")
    (tmp_path / "a.stork").write_text('[ dap_type = transfer; src_url = "osdf:///ospool/a"; dest_url = "a" ]')
    code, said = check(tmp_path)
    assert code and "a.stork:1" in said and "pip install 'dagman[pelican]'" in said


def test_the_inputs_and_outputs_of_a_job(tmp_path):
    (tmp_path / "a.dag").write_text("JOB a a.sub\n")
    (tmp_path / "a.sub").write_text(
        "executable = /bin/true\ntransfer_input_files = zip://a::osdf:///ospool/all.zip\n"
        "output_destination = sfpt://host/out/\nqueue\n"
    )
    code, said = check(tmp_path)
    assert code and "pip install 'dagman[pelican]'" in said and "Did you mean sftp://" in said
