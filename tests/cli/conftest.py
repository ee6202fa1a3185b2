import sys

import pytest

from twinpass.cli import main


@pytest.fixture
def twinpass(monkeypatch, capsys):
    """`twinpass(*arguments)` runs the command in this process, and returns its exit code, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["twinpass", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return run
