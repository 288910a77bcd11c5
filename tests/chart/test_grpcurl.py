"""The docs' grpcurl line. It is here since the deployment tests install that program."""

import json
import os
import subprocess

from tests.chart.tools import program
from tests.scripted.scheduler import expected_tokens
from tests.scripted.server import ScriptedServer
from tests.support.docs import example


def test_the_documented_line(tmp_path):
    with ScriptedServer(tmp_path) as server:
        line = example("docs/api.md", "grpcurl").replace(
            "127.0.0.1:30000", server.wait_ready().address
        )
        # The scripted model has a small vocabulary.
        line = line.replace("464, 3616, 286, 1204, 318", "464, 286")
        path = f"{os.path.dirname(program('grpcurl'))}:{os.environ['PATH']}"
        output = subprocess.check_output(line, shell=True, env={"PATH": path}, text=True)
    assert json.loads(output)["complete"]["output_ids"] == expected_tokens([464, 286], 8)
