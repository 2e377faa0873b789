"""A dump for a reader, as text, HTML or JSON."""

from __future__ import annotations

import json
from typing import Any

import jax.numpy as jnp
import numpy as np

from stablenum._dump import arrays, read, tree_json
from stablenum._report import render
from stablenum._report.page import Page, Rows, Table

_COLUMNS = ("Array", "Type", "Min", "Max", "Non-finite")


def measure(opened: read.Opened) -> list[dict[str, Any]]:
    """Returns each array's finite range and non-finite count. A complex array has the range of its moduli."""
    stored = opened.stored_arrays()
    with read.refusing_damage(opened.folder):
        return [_measure(entry, stored) for entry in tree_json.array_entries(opened.contents["inputs"])]


def _measure(entry: dict[str, Any], stored: dict[str, np.ndarray]) -> dict[str, Any]:
    row = {"name": entry.get("name", entry["path"]), "path": entry["path"], "min": None, "max": None}
    if "objects" in entry:
        return row | {"dtype": "object", "shape": entry["shape"], "nonfinite": None}
    x = arrays.on_host(entry, stored)
    row |= {"dtype": x.dtype.name, "shape": list(x.shape), "nonfinite": None}
    if "prng" in entry:
        return row | {"dtype": f"key<{entry['prng']}>", "shape": list(x.shape[:-1])}
    if x.dtype.kind == "m" or not (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.number)):
        return row
    whole = not jnp.issubdtype(x.dtype, jnp.inexact)
    x = x.astype(np.float32) if x.dtype.itemsize <= 2 else x  # NumPy cannot reduce all of JAX's small types.
    finite = x[np.isfinite(x)]
    if np.iscomplexobj(finite):
        with np.errstate(over="ignore"):
            finite = np.minimum(abs(finite.astype(np.complex128)), np.finfo(np.float64).max)
    if finite.size:
        plain = int if whole else float
        row |= {"min": plain(finite.min()), "max": plain(finite.max())}
    return row | {"nonfinite": x.size - finite.size}


def pairs(mapping: dict[str, Any], between: str) -> str:
    return ", ".join(f"{key}{between}{value}" for key, value in mapping.items())


def software_and_devices(about: dict[str, Any]) -> list[tuple[str, str]]:
    devices = ", ".join(f"{count} x {kind}" for kind, count in about["devices"].items())
    return [
        ("Versions", pairs(about["versions"], " ")),
        ("Devices", f"{devices} in {about['processes']} process{'es' * (about['processes'] > 1)}"),
    ]


def _facts(opened: read.Opened) -> list[tuple[str, str]]:
    facts = [("Dump", str(opened.folder))]
    if about := opened.about:
        facts += [
            ("Step", about["step_name"]),
            ("Options", pairs(about["options"] | about["jax_options"], "=")),
            *software_and_devices(about),
            *(("Mesh", pairs(mesh, "=")) for mesh in about["meshes"] if mesh),
        ]
    else:
        facts.append(("Versions", "not recorded"))
    if opened.contents["inputs"] is None:
        facts.append(("Inputs", "none: the step donated them, with keep_inputs=False"))
    return facts


def _page(opened: read.Opened, rows: list[dict[str, Any]]) -> Page:
    def cells(row: dict[str, Any]) -> tuple[str, ...]:
        numbers = (
            "-" if row[key] is None else render.number(row[key]) for key in ("min", "max", "nonfinite")
        )
        return row["name"], row["dtype"] + render.subscript(row["shape"]), *numbers

    page = opened.report.page()
    return Page([*page.parts, Rows(_facts(opened)), Table(_COLUMNS, list(map(cells, rows)))], page.tone)


def as_text(opened: read.Opened, rows: list[dict[str, Any]]) -> str:
    return _page(opened, rows).text()


def as_html(opened: read.Opened, rows: list[dict[str, Any]]) -> str:
    document = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>stablenum dump</title>'
        "<style>:root{color-scheme:light dark;font-family:system-ui}</style>"
        f"<body>{_page(opened, rows).html()}</body></html>"
    )
    return document.encode("ascii", "xmlcharrefreplace").decode()


def as_json(opened: read.Opened, rows: list[dict[str, Any]]) -> str:
    data = {
        "dump": str(opened.folder),
        "complete": opened.complete,
        "report": opened.report.to_dict(),
        "about": opened.about,
        "arrays": rows,
    }
    return json.dumps(data, allow_nan=False, indent=1)
