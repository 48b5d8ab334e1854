"""The `halka` command."""

from halka.cli.app import app


def main() -> None:
    app(prog_name="halka")
