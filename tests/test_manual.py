"""The manual's samples run, and its generated pages are current."""

import json
import re
import runpy
from pathlib import Path

import pytest

from benchmarks import report

ROOT = Path(__file__).parents[1]
SAMPLES = {
    page.name: samples
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (samples := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", SAMPLES)
def test_a_pages_samples_run_in_order(page, tmp_path, monkeypatch):
    code = "\n".join(SAMPLES[page])
    for module in re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "samples.py"
    script.write_text(code)
    assert "xkern" in code
    runpy.run_path(str(script))


def test_the_reference_and_the_support_table_are_current():
    pytest.importorskip("sklearn")
    for page, make in runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"].items():
        assert (ROOT / "docs" / page).read_text() == make(), "run python docs/generate.py"


def test_the_readme_and_the_source_name_only_pages_that_exist():
    """Sphinx checks the links between the manual's own pages."""
    files = [ROOT / "README.md", *ROOT.glob("xkern/**/*.py"), *ROOT.glob("plugins/**/*.py")]
    named = {name for path in files for name in re.findall(r"docs/[\w/-]+\.\w+", path.read_text())}
    assert len(named) > 10
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_published_figures_are_the_recorded_ones():
    assert report.PAGE.read_text() == report.page()
    recorded = {
        (name, record.get("ratio"))
        for path in report.RESULTS.glob("*.json")
        for name, record in json.loads(path.read_text())["rows"].items()
    }
    quoted = re.findall(r"([\d.]+)× \(([CG][\w-]+)\)", (ROOT / "README.md").read_text())
    assert quoted
    assert {(name, float(ratio)) for ratio, name in quoted} <= recorded
