import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.files import LOG

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[1]


def test_the_extension_admits_the_oldest_jupyterlab_that_the_package_does():
    (oldest,) = re.findall(r'"jupyterlab>=([\d.]+),', (PROJECT / "pyproject.toml").read_text())
    needs = json.loads((PROJECT / "package.json").read_text())["dependencies"]
    assert needs["@jupyterlab/application"] == needs["@jupyterlab/notebook"] == f"^{oldest}.0"


def test_the_wheel_holds_the_extension_and_works_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    already_built = os.environ | {"HATCH_JUPYTER_BUILDER_SKIP_NPM": "1"}
    subprocess.run([*build, PROJECT], env=already_built, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    (extension,) = tmp_path.glob("site/*.data/data/share/jupyter/labextensions/dlprof-jupyter")
    assert list(extension.glob("static/remoteEntry*.js"))
    assert (extension / "schemas/dlprof-jupyter/plugin.json").exists()
    assert not list(tmp_path.glob("site/**/.*"))
    assert (tmp_path / "site/dlprof_jupyter/native/cpp/executor.cpp").exists()

    (tmp_path / "run.log").write_text(LOG)
    script = """
import sys; sys.path.insert(0, "site")
import dlprof_jupyter as dl
assert "/site/" in dl.__file__
dl.load("run.log").export("report.html")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env={"PATH": ""}, check=True)
    assert "convolution" in (tmp_path / "report.html").read_text()
