"""The package's own measurements open, and its table serves."""

import pytest

from tilewright.results.home import SHIPPED
from tilewright.results.inventory import IN_USE, examine

pytestmark = [
    pytest.mark.skipif(not SHIPPED.store.path.exists(), reason="No measurements are shipped."),
    pytest.mark.filterwarnings("error::tilewright.results.files.StoreWarning"),
]


def test_every_line_of_the_shipped_table_serves():
    findings = examine(SHIPPED.store.lines())
    assert findings
    assert [(found.line.number, found.status, found.reason) for found in findings if found.status not in IN_USE] == []


def test_a_new_user_s_dashboard_shows_them(command, tmp_path):
    status, _, err = command("dashboard", "-o", tmp_path / "page.html")
    assert (status, "shows the shipped ones" in err) == (0, True)
