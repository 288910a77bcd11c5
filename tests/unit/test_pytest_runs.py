import os
import subprocess
import sys

import pytest

from tests.support.server import ROOT


@pytest.mark.parametrize(
    ("selection", "status"),
    [("-k first", 0), ("-k second", 0), ("-k typo", 5), ("-k broken", 1)],
)
def test_a_selection_has_to_match_in_one_of_a_targets_runs(tmp_path, selection, status):
    (tmp_path / "test_a.py").write_text("def test_first(): pass\ndef test_broken(): assert False")
    (tmp_path / "test_b.py").write_text("def test_second(): pass")
    runs = [sys.executable, ROOT / "scripts" / "pytest_runs.py", "-q test_a.py", "test_b.py"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run([*runs, "--", *selection.split()], cwd=tmp_path, env=env)
    assert result.returncode == status
