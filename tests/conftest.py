import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / os.environ.get("BERTH_BUILD", "build/test")


class Command:
    """Runs the built programs. With `stand_in`, CUDA is the stand-in driver."""

    root = ROOT
    build = BUILD

    def __init__(self, folder):
        self.folder = folder

    def run(self, *words, stand_in=None, **options):
        environment = dict(os.environ)
        if stand_in is not None:
            environment.update(stand_in, LD_LIBRARY_PATH=str(BUILD / "tests/stand_in"))
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [str(word) for word in words]
        return subprocess.run(
            command, env=environment, cwd=self.folder, text=True, timeout=280, **options
        )

    def __call__(self, *words, **options):
        return self.run(BUILD / "berth", *words, **options)

    def replay(self, *words, **options):
        done = self("replay", *words, "--json", **options)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    def write(self, content, name="trace.csv"):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name


@pytest.fixture
def berth(tmp_path):
    return Command(tmp_path)
