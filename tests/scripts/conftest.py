import importlib
import sys

import pytest


@pytest.fixture
def script(monkeypatch, tmp_path, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        importlib.import_module(name).main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run
