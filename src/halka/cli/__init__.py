"""The `halka` command."""

from halka.cli.app import app


def main() -> None:
    app(prog_name="halka", windows_expand_args=False)  # which would rewrite `*`, `$$` and `%%` in a text
