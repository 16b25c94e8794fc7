"""The manual's examples, run as they are written."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tdmjax
from tdmjax.cli import main
from tdmjax.vocabulary import Status

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def run_command(line, monkeypatch):
    monkeypatch.setattr(sys, "argv", shlex.split(line))
    with pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code == 0, line


def test_the_tutorial_works_word_for_word(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, code in blocks("docs/tutorial.md"):
        if language == "text":
            Path("sample.csv").write_text(code)
            assert tdmjax.check("sample.csv", "le2014").passed
        elif language == "toml":
            Path("study.toml").write_text(code)
        elif language == "python":
            exec(code, {})
        else:
            for line in code.splitlines():
                run_command(line, monkeypatch)
    for made in ("results/report.html", "patient.png", "sweep/best.parquet"):
        assert Path(made).exists()
    assert set(tdmjax.load_result("two-models").metrics["model"]) == {"le2014", "le2013"}


def test_the_example_of_an_own_method_is_short_and_is_scored():
    ((_, code),), names = blocks("docs/own-methods.md"), {}
    exec(code, names)
    assert len(code.splitlines()) < 20
    assert (names["result"].comparisons.query("method == 'halfway'")["n"] > 0).all()


def test_the_guide_adds_a_swept_method_with_one_file_and_one_line(tmp_path, example):
    package = shutil.copytree(ROOT / "tdmjax", tmp_path / "tdmjax")
    (_, _), (_, module), (_, line) = blocks("docs/code.md")
    (package / "methods" / "shrunk.py").write_text(module)
    registry = package / "registry.py"
    registry.write_text(registry.read_text().replace("_BUILT_IN = (\n", f"_BUILT_IN = (\n{line}"))
    options = "--model le2014 --methods conventional,shrunk --shares 0,0.5,1 --levels all --out out"
    command = [sys.executable, "-m", "tdmjax", "study", example, *options.split()]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    result = tdmjax.load_result(tmp_path / "out")
    assert result.comparisons.query("share == 1")["rrmse_diff"].item() == pytest.approx(0, abs=1e-6)
    assert result.best["candidates"].tolist() == [3]
    assert (tmp_path / "out" / "figures" / "share_curve.svg").exists()
    assert "The shrunk method multiplied" in (tmp_path / "out" / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/cohorts.md", "docs/kalman.md", "docs/simulation.md", "docs/scoring.md"],
)
def test_python_examples_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = [code for language, code in blocks(page) if language == "python"]
    assert examples
    for code in examples:
        exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_status_is_defined():
    page = (ROOT / "docs" / "results.md").read_text("utf-8")
    internal = (Status.UNFINISHED, Status.FAILED)
    assert [s.label for s in Status if s not in internal and f"`{s.label}`" not in page] == []
