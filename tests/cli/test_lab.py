import http.client
import json
import os
import subprocess
import sys

from course_lib.cli import main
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


def test_jupyterlab_serves_the_lessons_behind_its_token(tmp_path):
    private = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("RUNTIME", "CONFIG")}
    command = [sys.executable, "-m", "course_lib", "lab", "--no-browser", "--allow-root"]
    server = subprocess.Popen(command, env={**os.environ, **private}, stderr=subprocess.DEVNULL)

    def details():
        return [path for path in tmp_path.glob("RUNTIME/jpserver-*.json") if path.stat().st_size]

    def get(path):
        connection = http.client.HTTPConnection("localhost", info["port"], timeout=60)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except ConnectionRefusedError:
            return None, ""
        finally:
            connection.close()

    try:
        assert eventually(details, 120)
        info = json.loads(details()[0].read_text())
        assert eventually(lambda: get("/api/contents")[0] == 403)
        status, listing = get(f"/api/contents?token={info['token']}")
        assert status == 200 and all(notebook.name in listing for notebook in NOTEBOOKS)
    finally:
        server.terminate()
        server.wait(60)


def test_a_student_edition_names_the_kept_lessons_that_have_solutions(tmp_path, capsys):
    (tmp_path / NOTEBOOKS[1].name).write_bytes(NOTEBOOKS[1].read_bytes())
    for _ in range(2):
        assert main(["lab", str(tmp_path), "--no-solutions", "--no-open"]) == 0
        assert f"their solutions: {NOTEBOOKS[1].name}.\n" in capsys.readouterr().out
