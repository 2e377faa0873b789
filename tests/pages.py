"""Runs the code blocks of a page of the manual. `python -m tests.pages PAGE...` updates what they print."""

import contextlib
import io
import pathlib
import re
import sys
import tempfile

BLOCK = re.compile(r"^```(python|text)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def outputs(text):
    """Returns what was printed before each text block, and then what was printed after the last.

    The code runs as one script named train.py, in a folder of its own.
    """
    blocks, found, lines, names = BLOCK.findall(text), [io.StringIO()], 0, {"__name__": "train"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        script = pathlib.Path("train.py").resolve()
        script.write_text("\n".join(code for language, code in blocks if language == "python"))
        for language, code in blocks:
            if language == "text":
                found.append(io.StringIO())
            elif language == "python":
                with contextlib.redirect_stdout(found[-1]):
                    exec(compile("\n" * lines + code, str(script), "exec"), names)
                lines += code.count("\n") + 1
    return [printed.getvalue() for printed in found]


def shown(text):
    return [code for language, code in BLOCK.findall(text) if language == "text"]


def update(page):
    text = page.read_text()
    printed = iter(outputs(text))
    page.write_text(BLOCK.sub(lambda m: f"```text\n{next(printed)}```" if m[1] == "text" else m[0], text))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        update(pathlib.Path(name))
