"""Real JupyterLab in headless Chromium: run a lesson, move every control, and see it redraw.

`make test-browser` does lesson 02. With LESSONS=all it does each lesson in both themes, and leaves
a picture of every output in results/browser. CHROMIUM names the browser, if it is not on the PATH.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from tests.support import NOTEBOOKS, ROOT, cells, eventually

playwright = pytest.importorskip("playwright.sync_api", reason="make test-browser installs it")

EVERYTHING = os.environ.get("LESSONS") == "all"
BROWSERS = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
OUTPUTS = ".jp-CodeCell .jp-OutputArea"


@pytest.fixture(params=["Light", "Dark"] if EVERYTHING else ["Light"])
def lab(request, tmp_path):
    """The address of a student edition, served by `python -m course_lib lab`; and its theme."""
    for name, values in {
        "apputils-extension/themes": {"theme": f"JupyterLab {request.param}"},
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        path = tmp_path / "SETTINGS" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    private = {
        f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("RUNTIME", "CONFIG", "DATA")
    }
    private |= {f"JUPYTERLAB_{n}_DIR": str(tmp_path / n) for n in ("SETTINGS", "WORKSPACES")}
    command = [sys.executable, "-m", "course_lib", "lab", tmp_path / "lessons", "--no-solutions"]
    with socket.create_server(("127.0.0.1", 0)) as free:  # two servers would race for 8888
        port = free.getsockname()[1]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    server = subprocess.Popen(
        command + options, env=os.environ | private, stderr=subprocess.DEVNULL
    )
    try:
        assert eventually(lambda: list(tmp_path.glob("RUNTIME/jpserver-*-open.html")), 120)
        info = json.loads(next(tmp_path.glob("RUNTIME/jpserver-*.json")).read_text())
        yield f"{info['url']}lab/tree/{{}}?token={info['token']}", request.param
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture
def page():
    browser_path = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert browser_path, "Install Chromium, or set CHROMIUM to its path."
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = driver.chromium.launch(executable_path=browser_path, args=quiet)
        page = browser.new_page(viewport={"width": 1300, "height": 1200})
        page.set_default_timeout(120_000)
        yield page
        browser.close()


def run_all(page, notebook):
    page.locator(".jp-StatusBar-Widget, #jp-main-statusbar").get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator('.lm-Menu-itemLabel:text-is("Run All Cells")').click()
    page.locator('.jp-InputPrompt:has-text("*")').first.wait_for()
    last = sum(cell.cell_type == "code" for cell in cells(notebook))
    page.locator(f'.jp-InputPrompt:text-is("[{last}]:")').wait_for(timeout=300_000)


def redraws(widget, move):
    """The seconds until the picture changed, or None if it did not."""
    canvas = widget.locator(".widget-html-content")
    before, started = canvas.inner_html(), time.monotonic()
    move()
    return (
        time.monotonic() - started if eventually(lambda: canvas.inner_html() != before, 3) else None
    )


@pytest.mark.parametrize(
    "notebook", NOTEBOOKS if EVERYTHING else NOTEBOOKS[2:3], ids=lambda p: p.stem
)
def test_a_lesson_runs_and_its_widgets_redraw(lab, page, notebook):
    address, theme = lab
    page.goto(address.format(notebook.name))
    run_all(page, notebook)
    assert page.locator('[data-mime-type="application/vnd.jupyter.stderr"]').count() == 0
    assert page.locator("mjx-merror").count() == 0

    stored = [str(cell.get("outputs")) for cell in cells(notebook)]
    widgets = page.locator(OUTPUTS).filter(has=page.locator(".widget-html-content"))
    playwright.expect(widgets).to_have_count(sum("to get the controls" in text for text in stored))
    for number, output in enumerate(page.locator(OUTPUTS).all() if EVERYTHING else ()):
        if output.locator("table, img").count():
            output.screenshot(
                path=ROOT / "results" / "browser" / f"{notebook.stem}_{theme}_{number:02}.png"
            )

    for widget in widgets.all():
        times = []
        for handle in widget.locator(".noUi-handle").all():
            key = (
                "ArrowRight"
                if handle.get_attribute("aria-valuenow") != handle.get_attribute("aria-valuemax")
                else "ArrowLeft"
            )
            times.append(redraws(widget, lambda handle=handle, key=key: handle.press(key)))
        assert any(times)  # one control may have no effect at the others' settings
        print(f"{notebook.stem}: the slowest redraw took {max(filter(None, times)):.2f} s")
