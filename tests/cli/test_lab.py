import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import closing

import pytest
import websocket

from course_lib.cli import lab, main
from course_lib.cli.lessons import copy_lessons
from tests.support import NOTEBOOKS, eventually


def test_edited_lessons_are_never_overwritten(tmp_path):
    edited = tmp_path / NOTEBOOKS[0].name
    edited.write_text("my own work")
    copy_lessons(tmp_path)
    assert edited.read_text() == "my own work"
    assert (tmp_path / NOTEBOOKS[1].name).read_bytes() == NOTEBOOKS[1].read_bytes()


def test_a_file_is_no_folder(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["lab", str(tmp_path / "file")]) == 2
    assert "need a folder" in capsys.readouterr().err


@pytest.fixture(scope="module")
def jupyterlab(tmp_path_factory):
    """Its port and its token. The start-up file of its terminals puts another Python first."""
    home = tmp_path_factory.mktemp("home")
    (home / "python").write_text("#!/bin/sh\necho No module named torch; exit 1\n")
    (home / "python").chmod(0o755)
    (home / ".bash_profile").write_text('PATH="$HOME:$PATH"\n')
    shell = {"HOME": str(home), "SHELL": shutil.which("bash") or ""}
    private = {f"JUPYTER_{name}_DIR": str(home / name) for name in ("RUNTIME", "CONFIG")}
    command = [sys.executable, "-m", "course_lib", "lab", "--no-browser", "--allow-root"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(command, env={**os.environ, **private, **shell}, **quiet)

    def details():
        return [path for path in home.glob("RUNTIME/jpserver-*.json") if path.stat().st_size]

    try:
        assert eventually(details, 120)
        info = json.loads(details()[0].read_text())
        assert eventually(lambda: request(info["port"], "/api/contents")[0] == 403)
        yield info["port"], info["token"]
    finally:
        server.terminate()
        server.wait(60)


def request(port, path, method="GET"):
    connection = http.client.HTTPConnection("localhost", port, timeout=60)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionRefusedError:
        return None, ""
    finally:
        connection.close()


@pytest.mark.slow
def test_jupyterlab_serves_the_lessons_behind_its_token(jupyterlab):
    port, token = jupyterlab
    assert request(port, "/api/contents")[0] == 403
    status, listing = request(port, f"/api/contents?token={token}")
    assert status == 200 and all(notebook.name in listing for notebook in NOTEBOOKS)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_course_runs_in_a_terminal_whose_start_up_files_choose_another_python(jupyterlab):
    port, token = jupyterlab
    name = json.loads(request(port, f"/api/terminals?token={token}", "POST")[1])["name"]
    address = f"ws://localhost:{port}/terminals/websocket/{name}?token={token}"
    direct = socket.create_connection(("localhost", port), timeout=200)  # past any proxy
    with closing(websocket.create_connection(address, socket=direct)) as terminal:
        terminal.send(json.dumps(["stdin", "python -m course_lib --help; echo code=$?\n"]))
        screen = ""
        while not re.search(r"code=\d", screen):
            kind, text, *_ = json.loads(terminal.recv())
            screen += text if kind == "stdout" else ""
    assert "Rank by Rank" in screen and "code=0" in screen, screen


def test_jupyterlab_gets_this_python_first_on_its_path(monkeypatch):
    monkeypatch.setenv("PATH", "elsewhere")
    monkeypatch.setenv("PROMPT_COMMAND", "history -a")
    monkeypatch.setattr(lab, "_run_module", lambda *arguments: 0)
    assert main(["lab"]) == 0
    assert os.get_exec_path() == [os.path.dirname(sys.executable), "elsewhere"]
    assert os.environ["PROMPT_COMMAND"].endswith("\nhistory -a")


def test_a_student_edition_names_the_kept_lessons_that_have_solutions(tmp_path, capsys):
    (tmp_path / NOTEBOOKS[1].name).write_bytes(NOTEBOOKS[1].read_bytes())
    for _ in range(2):
        assert main(["lab", str(tmp_path), "--no-solutions", "--no-open"]) == 0
        assert f"their solutions: {NOTEBOOKS[1].name}.\n" in capsys.readouterr().out
