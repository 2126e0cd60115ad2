import re
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

TOUR = Path(__file__).parents[1] / "experiments/solver/tour.ipynb"


@pytest.mark.slow
def test_the_solver_tour_runs(tmp_path, monkeypatch):
    if not (TOUR.parents[3] / "shared/data/pass_rates").is_dir():
        rng = np.random.default_rng(0)
        rows = [f"{s},50" for s in rng.binomial(50, rng.beta(0.4, 0.7, size=2000))]
        (tmp_path / "drawn.csv").write_text("\n".join(["successes,attempts", *rows]))
        monkeypatch.setenv("ADAROLL_PASS_RATES", str(tmp_path / "drawn.csv"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbclient.execute(nbformat.read(TOUR, 4), cwd=TOUR.parent)

    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    text = "\n".join(data.get("text/plain", "") for data in shown)
    assert "[4, 12]" in text
    assert sum("image/png" in data for data in shown) == 2
    policy, uniform = map(float, re.findall(r"([\d.]+)% of groups with a gradient", text))
    assert policy > uniform + 8
