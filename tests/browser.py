"""Headless Chromium, for the tests of pages."""

import os
import shutil
import subprocess

import pytest


def find_chromium():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("there is no chromium on PATH")
    return program


def chromium(address, profile):
    """Open a page. Its stdout is the DOM once the page has loaded, and its stderr has the console."""
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    options = [f"--{flag}" for flag in (*quiet.split(), "disable-component-update")]
    options += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    options += [f"--user-data-dir={profile}", "--dump-dom", "--enable-logging=stderr"]
    command = [find_chromium(), *options, address]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120)
