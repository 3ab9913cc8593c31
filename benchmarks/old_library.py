"""transformers 4.57 in a virtual environment of its own: the reference for the pipelines that version 5 dropped."""

import functools
from pathlib import Path

from tiffin.config.settings import Settings
from tiffin.runner.requirements import overlay

DROPPED_TASKS = (
    "image-to-image",
    "image-to-text",
    "question-answering",
    "summarization",
    "text2text-generation",
    "translation",
    "visual-question-answering",
)


@functools.cache
def old_python() -> str:
    packages = overlay(Path(__file__).with_name("transformers-4.txt"), Settings().cache_dir / "requirements")
    return str(packages.parents[2] / "bin" / "python")
