"""Runs the cells of docs/walkthrough.md in a kernel, and writes their output into the page."""

import os
import re
import tempfile
from pathlib import Path

from jupyter_client.manager import run_kernel

PAGE = Path(__file__).parents[1] / "docs/walkthrough.md"
CELL = re.compile(r"(```python\n(?P<code>.*?)```\n)(?P<output>\n```text\n.*?```\n)?", re.S)
PROGRESS_BAR = re.compile(r"\r[^\r\n]*")


def output_of(kernel, code):
    shown = []

    def collect(message):
        content = message["content"]
        if content.get("name") == "stdout":
            shown.append(PROGRESS_BAR.sub("", content["text"]))
        elif "data" in content:
            shown.append(content["data"]["text/plain"] + "\n\n")

    reply = kernel.execute_interactive(code, output_hook=collect)["content"]
    if reply["status"] != "ok":
        raise SystemExit(f"{code}\n{reply['ename']}: {reply['evalue']}")
    return "\n".join(line.rstrip() for line in "".join(shown).strip("\n").splitlines())


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        run_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": folder}) as kernel,
    ):

        def refreshed(cell):
            output = output_of(kernel, cell["code"])
            return f"{cell[1]}\n```text\n{output}\n```\n" if cell["output"] else cell[0]

        PAGE.write_text(CELL.sub(refreshed, PAGE.read_text()))


if __name__ == "__main__":
    main()
