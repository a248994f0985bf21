"""Shares the selected tests among separate pytest processes. A test goes to the first that reaches it."""

import hashlib
from pathlib import Path

import pytest

TAKEN = "another shard has taken it"


class Shard:
    """A pytest plugin for shard `number` of `count`. All of them leave their claims in one folder, at first empty."""

    def __init__(self, number, count, claims):
        self._number = number
        self._count = count
        self._claims = Path(claims).absolute()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """Long tests come first, so that none is left for the end.

        Neighbouring tests use the same kernels and ranks. So each shard begins the others at another place.
        """
        long = [item for item in items if item.get_closest_marker("long")]
        others = [item for item in items if not item.get_closest_marker("long")]
        first = len(others) * (self._number - 1) // self._count
        items[:] = long + others[first:] + others[:first]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        claim = self._claims / hashlib.sha256(item.nodeid.encode()).hexdigest()
        try:
            claim.touch(exist_ok=False)
        except FileExistsError:
            pytest.skip(TAKEN)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        """Leaves the other shards' tests out of this one's output and counts."""
        if report.skipped and TAKEN in str(report.longrepr):
            return "", "", ""
        return None
