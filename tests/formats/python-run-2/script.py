from pathlib import Path

from dagman import Workflow


def shout(path):
    return {"text": Path(path).read_text().upper()}


def refuse():
    raise KeyError("on purpose")


wf = Workflow("sample")
said = wf.shell("tee copy.txt < input.txt", name="copy", inputs="input.txt", outputs="copy.txt")
wf.python(len, said, name="Length")
wf.python(shout, "copy.txt", inputs="copy.txt", name="shout")
wf.python(refuse)
run = wf.run(quiet=True)
