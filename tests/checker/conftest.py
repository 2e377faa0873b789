import pytest

from stablenum._replay.host.operations import Unsuited
from stablenum._replay.search import OriginSearch


@pytest.fixture
def replays(monkeypatch):
    """Gets an entry for each search for an origin."""
    calls, run = [], OriginSearch.run
    monkeypatch.setattr(OriginSearch, "run", lambda self: calls.append(1) or run(self))
    return calls


@pytest.fixture(params=["host", pytest.param("compiled", marks=pytest.mark.slow)])
def driver(request, monkeypatch):
    """Leaves one way to replay, so that the other cannot cover for it."""

    def refuse(self, finds_masked=None, from_host=OriginSearch._from_host):
        if finds_masked:
            return from_host(self, finds_masked)
        if self.options.coarse:
            pytest.fail(f"The {request.param} replay found nothing: {self.notes}")
        raise Unsuited("this test is of the other")

    monkeypatch.setattr(OriginSearch, "_from_host" if request.param == "compiled" else "_compiled", refuse)
