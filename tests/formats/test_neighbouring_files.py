import pytest
import torch

import dlprof_jupyter as dl


@pytest.mark.parametrize(("name", "mine"), [("run.csv", "run-steps.csv"), ("", "steps.csv")])
def test_a_csv_export_spares_a_file_that_was_not_named(tmp_path, profile, name, mine):
    (tmp_path / mine).write_text("my own log")
    with pytest.raises(dl.DlprofError, match=mine):
        profile.export(tmp_path / name, "csv")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {mine: "my own log"}


def test_a_csv_export_replaces_an_earlier_one_until_that_is_edited(tmp_path, profile):
    with dl.record() as recording:
        torch.nn.Linear(2, 2)(torch.ones(2))
    (tmp_path / "run.csv").write_text("named, so replaced")
    recording.profile.export(tmp_path / "run.csv")
    profile.export(tmp_path / "run.csv")
    modules = tmp_path / "run-modules.csv"
    assert len(modules.read_text().splitlines()) == len(profile.modules) + 1
    modules.write_text(edited := modules.read_text() + "my note\n")
    with pytest.raises(dl.DlprofError, match=r"run-modules\.csv"):
        profile.export(tmp_path / "run.csv")
    assert modules.read_text() == edited


def test_a_benchdnn_export_replaces_only_its_own_files(tmp_path, profile):
    folder = tmp_path / "cases"
    written = profile.export(folder, "benchdnn")
    assert profile.export(folder, "benchdnn") == written
    (folder / "conv.txt").write_text("my own cases")
    with pytest.raises(dl.DlprofError, match=r"conv\.txt"):
        profile.export(folder, "benchdnn")
    assert (folder / "conv.txt").read_text() == "my own cases"
