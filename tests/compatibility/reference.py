"""Write docs/api.md from the docstrings: `python -m tests.compatibility.reference`."""

import inspect
import re
import textwrap

from tests.compatibility.surface import parameters, public
from tests.support.programs import ROOT

PAGE = ROOT / "docs/api.md"
HEAD = """# API reference

This page is generated from the docstrings, so `help(...)` shows the same. Names are in
`paimon_video`, imported as `pv`. A program written against them keeps working in later releases.
All else in the package is private. Warnings go to the logger `paimon_video`.

In the examples, `table` is `lake/default.db/clips`. It holds a.mp4 and b.mp4, which each have 60
frames of 96×64 at 30 fps. `my_dataset` is a LeRobot dataset of three episodes.
"""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)


def sections(value):
    """Return the parts of a docstring by their titles. The first has none."""
    text, *rest = _SECTION.split(inspect.getdoc(value) or "")
    return {"": text.strip()} | {
        title: textwrap.dedent(body).strip()
        for title, body in zip(rest[::2], rest[1::2], strict=True)
    }


def entries(body):
    """Return what a section such as `Args` says of each name."""
    pairs = (entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", body) if entry)
    return {name: " ".join(text.split()) for name, text in pairs}


def _signature(name, value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return name
    bare = [p.replace(annotation=p.empty) for p in parameters(value)]
    text = name + str(inspect.Signature(bare))
    return "\n".join(textwrap.wrap(text, 96, subsequent_indent="    ", break_long_words=False))


def _entry(name, value):
    is_method = "." in name and not name.startswith("integrations")
    yield f"{'###' if is_method else '##'} `{name}`"
    yield f"```text\n{_signature(name, value)}\n```"
    for title, body in sections(value).items():
        if title in ("Args", "Attributes", "Raises"):
            head = {"Args": "argument", "Attributes": "attribute", "Raises": "raises"}[title]
            rows = (f"| `{key}` | {text} |" for key, text in entries(body).items())
            yield "\n".join([f"| {head} | |", "| --- | --- |", *rows])
        elif title == "Example":
            yield f"```pycon\n{body}\n```"
        else:
            yield f"**{title}** {body}" if title else body


def _link(name):
    return f"[`{name}`](#{name.lower().replace('.', '')})"


def page():
    names = [name for name, _ in public() if "." not in name or name.startswith("integrations")]
    links = ", ".join(map(_link, names))
    parts, first_with = [], {}
    for name, value in public():
        first = first_with.setdefault(inspect.getdoc(value), name)
        same = f"### `{name}`", f"As {_link(first)}."
        parts += filter(None, _entry(name, value) if first == name else same)
    return "\n\n".join([HEAD.strip(), links, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
