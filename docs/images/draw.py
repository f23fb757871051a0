#!/usr/bin/env python3
"""Draw the pictures in this folder again. Needs Chromium and the test dependencies.

The report is of a made-up run of 1,000 nodes. The live view is of a real one whose jobs sleep.
"""

import io
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from dagman.cli.live import render  # noqa: E402
from dagman.folder.layout import RunFolder  # noqa: E402
from dagman.views.status import read_status  # noqa: E402
from tests.views.browser import chromium  # noqa: E402
from tests.views.recorded import survey  # noqa: E402

TERMINAL = """<pre style="display:inline-block; margin:0; padding:18px 22px; border-radius:10px; color:#e6eaf0;
background:#0c0c0c; font:14px/1.45 'DejaVu Sans Mono', monospace">$ dag submit survey.dag\n{code}</pre>"""
STEP = """#!/bin/sh
[ "$1" != align_3 ] || { echo "error: unexpected end of file in reads/3.fq.gz" >&2; exit 1; }
sleep "$2"
"""


class SlowArchive(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", "60000000")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        with suppress(OSError):
            for _ in range(600):
                self.wfile.write(bytes(100_000))
                time.sleep(0.04)

    def log_message(self, *_):
        pass


def draw_report(browser, folder):
    survey(folder, 332)
    subprocess.run(["dag", "report"], check=True)
    page = browser.new_page(viewport={"width": 1180, "height": 900}, color_scheme="light")
    page.set_content((folder / "d.dag.html").read_text().replace("d.dag", "survey.dag"))
    clip = {"x": 0, "y": 0, "width": 1180, "height": page.locator("#slots").bounding_box()["y"] - 2}
    page.screenshot(path=HERE / "report.png", full_page=True, clip=clip)


def draw_live_view(browser, folder):
    server = ThreadingHTTPServer(("127.0.0.1", 0), SlowArchive)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    source = f"http://127.0.0.1:{server.server_port}/panel.vcf"
    (folder / "f.stork").write_text(
        f'[ dap_type = "transfer"; src_url = "{source}"; dest_url = "file:panel"; ]'
    )
    (folder / "step.sh").write_text(STEP)
    (folder / "j.sub").write_text(
        "executable = step.sh\narguments = $(JOB) $(seconds:2)\nerror = $(JOB).err\nqueue\n"
    )
    lines = [
        "DATA fetch_panel f.stork",
        "JOB merge j.sub",
        "PARENT fetch_panel CHILD merge",
        "MAXJOBS heavy 3",
    ]
    for n in range(24):
        lines += [
            f"JOB align_{n} j.sub",
            f'VARS align_{n} seconds="{2 + n % 3 * 0.7}"',
            f"CATEGORY align_{n} heavy",
        ]
        lines += [f"JOB call_{n} j.sub", f"PARENT align_{n} CHILD call_{n}", f"PARENT call_{n} CHILD merge"]
    (folder / "survey.dag").write_text("\n".join(lines))
    subprocess.run(["dag", "submit", "--detach", "--cpus", "8", "survey.dag"], check=True)
    time.sleep(15)
    console = Console(
        record=True, width=104, file=io.StringIO(), force_terminal=True, color_system="truecolor"
    )
    console.print(render(read_status(RunFolder(str(folder / "survey.dag")))))
    subprocess.run(["dag", "stop", "survey.dag"], check=True)
    page = browser.new_page(device_scale_factor=1.5)
    page.set_content(console.export_html(theme=MONOKAI, inline_styles=True, code_format=TERMINAL))
    page.locator("pre").screenshot(path=HERE / "live.png", omit_background=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        os.environ["XDG_STATE_HOME"] = scratch
        os.chdir(scratch)
        draw_report(browser, Path(scratch))
        draw_live_view(browser, Path(scratch))
