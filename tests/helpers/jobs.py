"""These run `tiffin batch` with a model that costs nothing, and read its files."""

import csv
import json
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import openpyxl

from benchmarks.servers import ROOT

HANDLER = """
import os, time

class EndpointHandler:
    def __init__(self, path):
        pass

    def __call__(self, data):
        inputs = data["inputs"]
        if inputs == "crash":
            os._exit(1)
        if inputs == "bad":
            raise ValueError("a bad row")
        time.sleep(data.get("parameters", {}).get("pause", 0))
        if log := data.get("parameters", {}).get("log"):
            with open(log, "a") as file:
                print(inputs, file=file)
        return {"echo": inputs}
"""


def echo_model(folder):
    folder.mkdir(exist_ok=True)
    (folder / "handler.py").write_text(HANDLER)
    return folder


def start(*arguments, **options):
    command = [sys.executable, "-m", "tiffin.cli", "batch", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, **options)


def saved_rows(output):
    path = output.with_name(output.name + ".tiffin") / "job.sqlite"
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as sql:
        return sql.execute("SELECT count(*) FROM answers").fetchone()[0]
    return 0


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read_jsonl(text):
    return [json.loads(line) for line in text.split("\n") if line]


def request_line(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def sheet_rows(path):
    header, *rows = openpyxl.load_workbook(path).active.values
    return [dict(zip(header, row, strict=True)) for row in rows]
