import json

import pytest

import torchclinic as tc
from torchclinic._text import format_bytes

NOTE = tc.Finding("note", "info", "All is well.")
DOUBT = tc.Finding("doubt", "warning", "One layer is shared.")
FAULT = tc.Finding("stale", "error", "It cannot learn.", "Call `rebind`.", tuple("abcdefgh"))


def test_only_errors_fail_a_report():
    assert tc.Report().ok and tc.Report([NOTE, DOUBT]).ok
    tc.Report([DOUBT]).raise_if_failed()
    assert not tc.Report([NOTE, FAULT]).ok
    with pytest.raises(tc.ClinicError, match="It cannot learn"):
        tc.Report([FAULT]).raise_if_failed()


def test_the_printed_report_ranks_findings_and_shortens_names():
    assert str(tc.Report([NOTE, DOUBT, FAULT], title="Audit")).splitlines() == [
        "Audit: 1 error, 1 warning",
        "",
        "ERROR [stale]",
        "  It cannot learn.",
        "  Concerns: a, b, c, d, e, f and 2 more",
        "  Fix: Call `rebind`.",
        "",
        "WARNING [doubt]",
        "  One layer is shared.",
        "",
        "INFO [note]",
        "  All is well.",
    ]


def test_to_dict_is_json_and_keeps_every_name():
    data = tc.Report([FAULT]).to_dict()
    assert json.loads(json.dumps(data)) == data
    assert data["ok"] is False and data["findings"][0]["names"] == list("abcdefgh")


def test_names_stay_text():
    nasty = "<script>\x1b[2J\n$x$"
    report = tc.Report([tc.Finding(nasty, "info", nasty, f"`{nasty}`", (nasty,))], title=nasty)
    html = report._repr_html_()
    assert "<script>" not in html and "$x$" not in html and html.count("&lt;script&gt;") == 5
    assert "\x1b" not in str(report) and str(report).count("\\x1b[2J\\n") == 5


def test_an_unknown_severity_is_refused():
    with pytest.raises(tc.ClinicError, match="not a severity"):
        tc.Finding("code", "fatal", "message")


@pytest.mark.parametrize(
    ("n_bytes", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1536, "1.5 KiB"), (2**30, "1.0 GiB"), (2**50, "1024.0 TiB")],
)
def test_format_bytes(n_bytes, text):
    assert format_bytes(n_bytes) == text
