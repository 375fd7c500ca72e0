import subprocess
import sys
import zipfile
from pathlib import Path

from support.files import LOG


def test_the_wheel_holds_the_extension_and_works_outside_the_checkout(tmp_path):
    project = Path(__file__).parents[1]
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, project], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    (extension,) = tmp_path.glob("site/*.data/data/share/jupyter/labextensions/dlprof-jupyter")
    assert list(extension.glob("static/remoteEntry*.js"))
    assert (extension / "schemas/dlprof-jupyter/plugin.json").exists()

    (tmp_path / "run.log").write_text(LOG)
    script = """
import sys; sys.path.insert(0, "site")
import dlprof_jupyter as dl
assert "/site/" in dl.__file__
dl.load("run.log").export("report.html")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env={"PATH": ""}, check=True)
    assert "convolution" in (tmp_path / "report.html").read_text()
