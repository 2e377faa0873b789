import dataclasses
import json
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import pytest

import stablenum as sn

HOSTILE = "<img src=x onerror=alert(1)>"


def step(batch):
    with jax.named_scope(HOSTILE):
        ratio = batch[HOSTILE] / (batch[HOSTILE] * ("<b>" < "a"))
    return {HOSTILE: ratio}


@pytest.fixture(scope="module")
def report():
    return sn.diagnose(step, {HOSTILE: jnp.array([1j, 0j])})


def test_strict_json_round_trip(report):
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["format_version"], data["ok"], data["origins"][0]["index"]) == (1, False, [1])
    again = sn.Report.from_dict(data)
    assert (
        str(again) == str(report)
        and again.origin.operands == (0j, 0j)
        and again.origin.stack == report.origin.stack
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [([], "not a stablenum report"), ({"format_version": 9}, "Upgrade"), ({"format_version": 1}, "damaged")],
)
def test_other_json_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        sn.Report.from_dict(data)


def test_user_text_stays_text_in_html(report):
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), text.append
    parser.feed(report._repr_html_())
    assert not {"img", "b"} & set(tags)
    assert "".join(text).count(HOSTILE) == 4 and report.origin.source in "".join(text)


def test_a_healthy_report_says_so():
    report = sn.diagnose(jnp.sin, 1.0)
    assert report.ok and report.origin is None and str(report) == "no output is NaN or infinite"


def test_user_text_stays_text_in_a_terminal(report):
    text = "é\x1b[2J\x07\x9b\u202e\r\nforged"
    fields = dict.fromkeys(("file", "source", "scope", "cause", "hint", "primitive", "dtype"), text)
    origin = dataclasses.replace(report.origin, **fields, details={text: text}, via=(text,))
    hostile = sn.Report(outputs=(text,), origins=(origin,), masked=(origin,), notes=(text,))
    for shown in (str(hostile), str(origin), hostile._repr_html_()):
        assert shown.replace("\n", "").isprintable() and "\nforged" not in shown and "é\\x1b[2J" in shown
