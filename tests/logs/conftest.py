import pytest
from typer.testing import CliRunner

from monitor.cli.app import app


@pytest.fixture
def cli():
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
