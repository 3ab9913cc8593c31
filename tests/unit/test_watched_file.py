"""A changed file is adopted once it is whole and valid, and by every worker alike."""

import asyncio
from functools import partial

import pytest

from tiffin.config.catalog import catalog_entries
from tiffin.config.prompts import read_templates
from tiffin.config.settings import Settings
from tiffin.config.watched_file import WatchedFile
from tiffin.errors import StartupError


def watched(path, run_dir=None):
    """Returns the watcher, and the prompts' names in each version that it has adopted."""
    versions = []
    parse = partial(read_templates, path)
    return WatchedFile("TIFFIN_PROMPTS", path, parse, lambda x: versions.append(list(x)), run_dir), versions


def poll(file, times):
    for _ in range(times):
        asyncio.run(file.look())


def test_a_file_that_is_still_growing_is_not_adopted(tmp_path):
    (path := tmp_path / "prompts.yaml").write_text("a: {}\n")
    file, versions = watched(path)
    for text in ("", "b: {}\n", "b: {}\nc: {}\n"):
        path.write_text(text)
        poll(file, 1)
    poll(file, 3)
    assert versions == [["a"], ["b", "c"]]


@pytest.mark.parametrize("text", ["a: [", "", "a: {colour: 1}", None])
def test_a_bad_file_is_reported_once_and_the_old_one_stays(tmp_path, text):
    (path := tmp_path / "prompts.yaml").write_text("a: {}")
    file, versions = watched(path, tmp_path)
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(StartupError, match="TIFFIN_PROMPTS"):
        poll(file, 2)
    poll(file, 3)
    assert versions == watched(path, tmp_path)[1] == [["a"]]
    path.write_text("b: {}")
    poll(file, 2)
    assert versions == [["a"], ["b"]]


def test_other_workers_get_every_version_in_order(tmp_path):
    (path := tmp_path / "prompts.yaml").write_text("a: {}")
    (leader, _), (follower, versions) = watched(path, tmp_path), watched(path, tmp_path)
    for name in "bc":
        path.write_text(f"{name}: {{}}")
        poll(leader, 2)
    follower.catch_up()
    assert versions == [["a"], ["b"], ["c"]]


def test_only_a_changed_entry_gets_a_new_key():
    def keys(text):
        return {each.name: each.key for each in catalog_entries(Settings(tiffin_models="m.yaml"), text.encode())}

    old, new = keys("a: x/y\nb: x/z"), keys("b: {HF_MODEL_ID: x/z}  # moved\na: {HF_MODEL_ID: x/y, HF_REVISION: v2}")
    assert (old["a"] == new["a"], old["b"] == new["b"]) == (False, True)
