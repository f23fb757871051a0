"""The workflow of `test_any_edits`. Jobs import this module, so it loads neither pytest nor dagman."""

import os
import time
from pathlib import Path

SPREAD = 3  # so few different results that a node often makes the same one again


def call(name, number, source, files, values):
    with open("ran", "a") as log:
        print(name, file=log)
    while os.path.exists(f"{name}.waits"):
        time.sleep(0.01)
    if os.path.exists(f"{name}.fails"):
        raise ValueError(name)
    result = (number + sum(int(Path(each).read_text()) for each in (source, *files)) + sum(values)) % SPREAD
    Path(f"out/{name}").write_text(f"{result}\n")
    return result


def fill(wf, nodes):
    """`nodes` are by name, parents first. A call takes the values of calls, and the files of shell nodes."""
    made = {}
    for name, node in nodes.items():
        is_call = node["is call"]
        valued = [each for each in node["parents"] if is_call and nodes[each]["is call"]]
        files = [f"out/{each}" for each in node["parents"] if each not in valued]
        options = {"name": name, "outputs": f"out/{name}", "priority": node["priority"]}
        if is_call:
            arguments = name, node["number"], Path(node["source"]), files, [made[each] for each in valued]
            made[name] = wf.python(call, *arguments, inputs=files, **options)
        else:
            line = f"echo {name} >> ran; while test -e $W.waits; do sleep 0.01; done; test ! -e $W.fails && "
            line += f"sh tool.sh {node['number']} {node['source']} {' '.join(files)} > out/{name}"
            line = line.replace("$W", f"$(echo {name})")  # or the markers would be files that it names
            made[name] = wf.shell(line, inputs=[node["source"], *files], **options)
    return wf
