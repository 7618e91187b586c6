"""Headless Chromium on the UI that `eblock ui` serves. All tests share one store, one server and one tab."""

import io
import re
import shutil
from contextlib import redirect_stderr
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urljoin

import numpy as np
import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect, sync_playwright

from pipeline import steps
from pipeline.data import prepare
from pipeline.settings import DataSettings
from pipeline.storage.history import read_history
from tests.support import EBLOCK, Command, find_free_port, make_small_settings

CHROMIUM = shutil.which("chromium")
CHROMIUM_ARGUMENTS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
CLASSES = ["<script>", "=1+1", "a'b", "[x](y)"]
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


def write_dataset(path):
    """Write the first digits under the names in `CLASSES`."""
    images, labels = map(np.array, prepare("digits", DataSettings()).split("train"))
    is_kept = labels < len(CLASSES)
    np.savez(path, x=images[is_kept], y=np.array(CLASSES)[labels[is_kept]])


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    """A search, then a `run` that resumes it while `eblock ui` serves on a free port."""
    directory, port = tmp_path_factory.mktemp("browser"), find_free_port()
    uri = f"sqlite:///{directory}/mlflow.db"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
        write_dataset("odd.npz")
        first = steps.run(data="odd.npz", set=make_small_settings("finalists.steps=20 retrain.baselines=[]"))
        with Command(*EBLOCK, "ui", "--port", str(port), "--no-browser") as server:
            home = next(line for line in server.process.stderr if line.startswith("MLflow UI")).split()[-1]
            with redirect_stderr(io.StringIO()) as stream:
                result = steps.run(resume="latest", set="search.generations=5")
            leaderboard, report = re.findall(r"http://\S+", stream.getvalue())
            history_path = MlflowClient(uri).download_artifacts(result["search_run_id"], "history.parquet")
            urls = {"home": home, "leaderboard": leaderboard, "report": report}
            state = read_history(Path(history_path))
            yield SimpleNamespace(port=port, first=first, result=result, state=state, output=stream.getvalue(), **urls)


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_ARGUMENTS)
        page = browser.new_page(viewport={"width": 1920, "height": 1000})
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), lambda route: route.abort())
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        yield page


def follow_link(page, title):
    """A description's links open new tabs, each of which would load the whole application again."""
    link = page.locator("a[target=_blank]").and_(page.get_by_role("link", name=title, exact=True))
    page.goto(urljoin(page.url, link.get_attribute("href")))


def expect_run(page, run_id):
    expect(page.get_by_role("heading", name=f"({run_id[:6]})")).to_be_visible()


def open_step_run(page, ui, run_id):
    page.goto(ui.home)
    page.get_by_role("link", name=re.compile(rf"^(run|search|retrain) .*\({run_id[:6]}\)")).click()
    expect_run(page, run_id)


def expect_leaderboard(page, ui):
    """The grid reorders its rows by position, and not in the DOM."""
    links = page.get_by_role("link", name=re.compile(r"^#\d+ "))
    expect(links).to_have_count(len(ui.state.history))
    names = [link.inner_text() for link in sorted(links.all(), key=lambda link: link.bounding_box()["y"])]
    assert [name.split()[0] for name in names] == [f"#{child.birth}" for child in ui.state.rank_children()]
    assert [name for name in names if "winner" in name] == names[:1]


def test_the_printed_leaderboard_has_the_winner_first_though_another_child_has_higher_fitness(page, ui):
    assert ui.result["fitness"] < max(child.fitness for child in ui.state.history)
    assert f"(after `eblock ui --port {ui.port}`): http://127.0.0.1:{ui.port}/" in ui.output
    page.goto(ui.leaderboard)
    expect_leaderboard(page, ui)
    expect(page.get_by_role("columnheader", name="finalist_accuracy").first).to_be_visible()


def test_the_leaderboard_that_a_run_links_to_keeps_its_order_after_a_reload(page, ui):
    open_step_run(page, ui, ui.result["run_id"])
    follow_link(page, "Leaderboard")
    page.wait_for_url(re.compile("sort_key"))
    page.reload()
    expect_leaderboard(page, ui)


def test_the_printed_report_shows_the_terminals_winner_and_class_names_as_text(page, ui):
    birth, accuracy = re.search(
        r"Winner: child (\d+), chosen by successive halving, with finalist accuracy (\S+%)", ui.output
    ).groups()
    page.goto(ui.report)
    report = page.frame_locator("iframe")
    expect(report.get_by_role("row", name=f"{birth}, winner").first).to_contain_text(accuracy)
    for name in CLASSES:
        expect(report.get_by_text(name).first).to_be_attached()


@pytest.mark.slow
def test_the_landing_table_shows_the_accuracy_and_the_data_run_shows_class_names_as_text(page, ui):
    page.goto(ui.home)
    expect(page.get_by_role("columnheader", name="test_accuracy").first).to_be_visible()
    name = f"run odd.npz: {ui.result['test_accuracy']:.2%} ({ui.result['run_id'][:6]})"
    expect(page.get_by_role("link", name=name)).to_be_visible()
    page.get_by_role("link", name="data odd.npz").click()
    for name in CLASSES:
        expect(page.get_by_role("cell", name=name, exact=True)).to_be_visible()


def test_links_lead_from_a_search_through_its_resume_and_its_winner_to_the_model(page, ui):
    open_step_run(page, ui, ui.first["search_run_id"])
    follow_link(page, "Resumed as")
    expect_run(page, ui.result["search_run_id"])
    follow_link(page, "Winner")
    expect(page.get_by_role("heading", name=f"#{ui.state.winner} winner")).to_be_visible()
    follow_link(page, "Retraining")
    expect_run(page, ui.result["retrain_run_id"])
    follow_link(page, "Model")
    expect(page.get_by_role("heading", name=f"model, {ui.result['param_count']:,} parameters")).to_be_visible()
    expect(page.get_by_role("row", name=re.compile("^test_accuracy "))).to_contain_text(
        f"{ui.result['test_accuracy']:.16g}"[:6]
    )


def test_a_search_links_to_all_searches(page, ui):
    open_step_run(page, ui, ui.result["search_run_id"])
    follow_link(page, "All searches")
    expect(page.get_by_text("2 matching runs")).to_be_visible()


def test_the_parallel_coordinates_plot_opens_on_fitness_and_names_operations(page, ui):
    open_step_run(page, ui, ui.result["search_run_id"])
    follow_link(page, "Compare the top ten")
    expect(page.get_by_text("Comparing 10 Runs")).to_be_visible()
    expect(page.locator(".parcoords .axis-title").last).to_have_text("fitness")
    expect(page.locator(".parcoords .tick").filter(has_text=re.compile(r"\dx\d")).first).to_be_attached()
