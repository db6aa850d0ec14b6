"""Nothing is written through a link in a run's folder."""

import shutil
from pathlib import Path

import pytest

import oribi
from oribi.experiments.storage.run_folder import RunFolder, append, locked
from stored_runs import HOME


@pytest.fixture(autouse=True)
def gift():
    shutil.copytree(HOME / "1/impala", "gift")


@pytest.mark.parametrize(
    "name",
    ["metrics.jsonl", "changes.jsonl", "episodes", "episodes/host-0.csv", ".lock", "checkpoints", "checkpoints/7"],
)
def test_training_refuses_a_link_that_it_would_write_through(name):
    link = Path("gift", name)
    link.parent.mkdir(exist_ok=True)
    if link.exists():
        link.rename("moved")
    link.symlink_to(Path("outside").resolve())
    with pytest.raises(oribi.OribiError, match=f"{name} is a link"), locked(Path("gift").resolve(), "trainer"):
        pass
    assert not Path("outside").exists()


def test_hard_links_and_links_at_temporary_names_change_nothing_outside():
    Path("thesis").write_text("my thesis")
    Path("gift/data").symlink_to("../other")  # Oribi never writes there.
    Path("gift/settings.json.partial").symlink_to("../thesis")
    Path("gift/changes.jsonl").hardlink_to("thesis")
    folder = RunFolder("gift")
    with locked(folder.path, "trainer"):
        folder.write(folder.read())
        append(folder.path / "changes.jsonl", " and more")
    assert (Path("thesis").read_text(), Path("gift/changes.jsonl").read_text()) == ("my thesis", "my thesis and more")
