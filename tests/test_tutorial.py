"""Follow docs/tutorial.md, and check that each command prints what the page shows."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from tests.support import CHECKOUT, ORDSWEEP, free_port, is_listening, wait_until

PAGE = (CHECKOUT / "docs/tutorial.md").read_text()
# The block that installs ordsweep is marked `console`, and is left out.
BLOCKS = re.findall(r"^```(yaml|sh|text)\n(.*?)^```", PAGE, re.M | re.S)


def wording(text):
    """Leave out the spacing and the numbers, whose last digits differ between processors."""
    return re.sub(r"\d+(\.\d+)?", "#", "".join(text.split()))


@pytest.mark.slow
def test_the_tutorial_works_as_written(real_data, model_hub):
    shutil.copytree(real_data / "idrid", "B. Disease Grading")
    environment = os.environ | {"PATH": f"{Path(ORDSWEEP).parent}{os.pathsep}{os.environ['PATH']}"}
    sweep, port, printed = Path("idrid.yaml"), free_port(), ""
    for language, block in BLOCKS:
        if language == "yaml":
            sweep.write_text(
                sweep.read_text().replace("size: 448\n", f"size: 448\n{block}") if sweep.exists() else block
            )
        elif language == "sh":
            script = block.replace("5001", str(port))
            done = subprocess.run(["bash", "-ec", script], env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            printed = done.stdout
        else:
            for piece in block.split("…"):
                assert wording(piece) in wording(printed), printed
    wait_until(lambda: not is_listening(port))
    assert len(list(Path("explanations").glob("*.png"))) == 1

    shown = {method: float(value) for method, value in re.findall(r"^  (\w+) +([\d.]+) \(", PAGE, re.M)}
    estimates = pd.read_csv("ordsweep-runs/reports/tutorial/estimates.csv").query("metric == 'qwk'")
    assert estimates.set_index("method").value.to_dict() == pytest.approx(shown, abs=0.01)
