"""The `tiffin` command."""

import argparse
import sqlite3
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tiffin import __version__
from tiffin.bench.own_server import OwnServer
from tiffin.bench.server import RunningServer
from tiffin.bench.trial import Trial
from tiffin.config.prompts import PromptTemplate, read_templates, text_template
from tiffin.config.settings import Settings, given_api_key, offline_settings
from tiffin.errors import StartupError, TiffinError, quoted
from tiffin.formats.jsons import json_object
from tiffin.jobs.cluster import RayAnswerer
from tiffin.jobs.export import export, unpublished_rows
from tiffin.jobs.job import Job, LocalAnswerer
from tiffin.jobs.row_requests import RowRequestBuilder
from tiffin.jobs.sinks import sink_for
from tiffin.serving import launch

_SOME_FAILED, _NOT_FINISHED, _INTERRUPTED = 1, 2, 130
_INPUTS = ".jsonl, .csv, .tsv, .txt, .xlsx, .parquet, or a folder of media"
_COLUMN = "the column of inputs; repeat it for an object of several"


def _parser() -> argparse.ArgumentParser:
    about = "Serves Hugging Face models, runs them over a file, or times a server. `tiffin COMMAND --help` says more."
    parser = argparse.ArgumentParser(prog="tiffin", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, dest="command")
    _declare_serve(commands)
    _declare_batch(commands)
    _declare_bench(commands)
    return parser


def _declare_serve(commands: Any) -> None:
    serve = commands.add_parser(
        "serve",
        allow_abbrev=False,
        help="serve a model over HTTP",
        description="Serves a model. Arguments outrank environment variables, and those outrank the file.",
        epilog="Example: tiffin serve sentence-transformers/all-MiniLM-L6-v2 --port 8080",
    )
    serve.set_defaults(run=_serve)
    add = serve.add_argument
    add("model", nargs="?", metavar="MODEL", help="a model on the Hub, a folder or a GGUF file (default: HF_MODEL_ID)")
    add("--task", help="as HF_TASK (default: inferred)")
    add("--port", type=int, help="(default: PORT, or 3000)")
    add("--host", help="the address to listen on (default: loopback; all in our images and on the clouds)")
    add("--env-file", metavar="FILE", help=f"NAME=value lines, or one of the presets: {', '.join(launch.presets())}")


def _declare_batch(commands: Any) -> None:
    batch = commands.add_parser(
        "batch",
        allow_abbrev=False,
        help="answer every row of a file, with no server",
        description="Answers every row of a file. If it is stopped, the same command resumes.",
        epilog="Exit codes: 0, all rows answered; 1, finished, and some rows failed; 2, not finished.",
    )
    batch.set_defaults(run=_batch)
    add = batch.add_argument
    add("--model", help="a model on the Hub, or a folder (default: HF_MODEL_ID)")
    add("--task", help="as HF_TASK (default: inferred)")
    add("-i", "--input", required=True, type=Path, help=_INPUTS)
    add("-o", "--output", required=True, type=Path, help=".jsonl, .csv, .xlsx or .parquet")
    source = batch.add_mutually_exclusive_group().add_argument
    source("--column", action="append", default=[], help=_COLUMN)
    source("--template", help="a text with {column} places, to fill from each row")
    source("--prompt", metavar="NAME", help="a template of the file that TIFFIN_PROMPTS names")
    _declare_row_options(batch)
    add("--sheet", metavar="NAME", help="of an .xlsx input (default: the only one that has the column)")
    add("--replace", action="store_true", help="discard earlier work, if the input, options or model have changed")
    add("--export", type=Path, metavar="FILE", help="only write out the finished rows of a job that cannot go on")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster; `local` starts one")
    add("--actors", type=int, metavar="N", help="copies of the model on Ray (default: one for each GPU, or node)")


def _declare_bench(commands: Any) -> None:
    bench = commands.add_parser(
        "bench",
        allow_abbrev=False,
        help="time a server of yours or a model, and see whether it batches",
        description="Loads a Tiffin server of yours for a bounded time. Its key is read from TIFFIN_API_KEY.",
        epilog="Exit codes: 0, all requests answered; 1, some failed; 2, nothing was measured.",
    )
    bench.set_defaults(run=_bench)
    add = bench.add_argument
    add("url", nargs="?", metavar="URL", help="the server's address, such as localhost:3000 (default: start --model)")
    add("--clients", type=int, nargs="+", default=[8, 64], metavar="N", help="after a lone one (default: 8 64)")
    add("--seconds", type=float, default=5, help="for each count of clients (default: 5)")
    add("--model", help="with a URL, one of TIFFIN_MODELS; without, a model on the Hub or a folder to serve")
    add("-i", "--input", type=Path, help=f"{_INPUTS} (default: samples)")
    add("--column", action="append", default=[], help=_COLUMN)
    _declare_row_options(bench)


def _declare_row_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--chat", action="store_true", help="send each text as a user's message")
    add("--parameters", default="{}", metavar="JSON", help="the task's, for every row")
    add("--encoding", help="of the input (default: UTF-8, or what its byte order mark says)")


def main(given: list[str] | None = None) -> int:
    arguments = _parser().parse_args(given)
    return arguments.run(arguments)


def _serve(arguments: argparse.Namespace) -> int:
    try:
        launch.serve(arguments.model, arguments.task, arguments.port, arguments.host, arguments.env_file)
    except StartupError as error:
        return _say(f"Tiffin cannot start: {error}", 1)


def _bench(arguments: argparse.Namespace) -> int:
    try:
        parameters = json_object(arguments.parameters, "--parameters")
        builder = RowRequestBuilder(tuple(arguments.column), None, arguments.chat, parameters)
        with ExitStack() as stack:
            trial = Trial(_server_to_time(arguments, stack), arguments.clients, arguments.seconds)
            return _SOME_FAILED if trial.run(arguments.input, arguments.encoding, builder, _show) else 0
    except TiffinError as error:
        return _say(f"tiffin: {error}", _NOT_FINISHED)
    except KeyboardInterrupt:
        return _say("tiffin: stopped.", _INTERRUPTED)


def _server_to_time(arguments: argparse.Namespace, stack: ExitStack) -> RunningServer:
    if arguments.url is not None:
        return RunningServer(arguments.url, given_api_key(), arguments.model)
    if not arguments.model:
        raise StartupError("give a server's address, or a model to start with --model")
    return OwnServer(arguments.model, given_api_key(), _show, stack)


def _batch(arguments: argparse.Namespace) -> int:
    try:
        if arguments.export:
            count = export(arguments.output, arguments.export)
            return _say(f"{arguments.export} has the job's {count} finished rows, each with its number.", 0)
        summary = _run_job(arguments)
    except TiffinError as error:
        return _say(f"tiffin: {error}", _NOT_FINISHED)
    except (OSError, sqlite3.Error) as error:
        return _say(f"tiffin: {error}. Finished rows are kept, and the same command resumes.", _NOT_FINISHED)
    except Exception:  # Python's own exit code, 1, would say that the job finished.
        traceback.print_exc()
        return _NOT_FINISHED
    except KeyboardInterrupt:
        return _say("tiffin: stopped. Finished rows are kept, and the same command resumes.", _INTERRUPTED)
    done, failed, truncated = (summary[name] for name in ("done", "failed", "truncated"))
    lines = [f"{arguments.output} has {done} rows: {done - failed} answered, {failed} failed, {truncated} truncated."]
    lines += [f"The first failure is {summary['first_error']}"] * bool(failed)
    if too_long := summary.get("too_long"):
        lines.append(
            f"{too_long} of the rows failed as too long for the model. To answer from the start of each, run to another"
            """ -o with --parameters '{"truncation": true}', or with TIFFIN_AUTO_TRUNCATE=1."""
        )
    return _say("\n".join(lines), _SOME_FAILED if failed else 0)


def _run_job(arguments: argparse.Namespace) -> dict[str, Any]:
    chosen = {"hf_model_id": arguments.model, "hf_model_dir": None} if arguments.model else {}
    settings = offline_settings(**chosen, **({"hf_task": arguments.task} if arguments.task else {}))
    if not settings.hf_model_id and not settings.hf_model_dir:
        raise StartupError("name a model with --model")
    sink_for(arguments.output)
    if arguments.actors is not None and (arguments.actors < 1 or not arguments.ray):
        raise StartupError("--actors needs --ray, and must be at least 1")
    parameters = json_object(arguments.parameters, "--parameters")
    chat = arguments.chat or bool(arguments.prompt)
    builder = RowRequestBuilder(tuple(arguments.column), _template(arguments, settings), chat, parameters)
    answer = RayAnswerer(settings, arguments.ray, arguments.actors) if arguments.ray else LocalAnswerer(settings)
    try:
        job = Job(arguments.input, arguments.encoding, builder, arguments.sheet)
    except StartupError as error:
        if count := unpublished_rows(arguments.output):
            advice = "To write them out, add --export FILE to this command"
            raise StartupError(f"{error}\nAn earlier run finished {count} rows, which are kept. {advice}.") from None
        raise
    return job.run(arguments.output, answer, arguments.replace)


def _template(arguments: argparse.Namespace, settings: Settings) -> PromptTemplate | None:
    if arguments.template is not None:
        return text_template(arguments.template)
    if not arguments.prompt:
        return None
    templates = read_templates(settings.tiffin_prompts)
    if arguments.prompt not in templates:
        known = f"the file has {', '.join(templates)}" if templates else "TIFFIN_PROMPTS is not set"
        raise StartupError(f"there is no prompt {quoted(arguments.prompt)}; {known}")
    return templates[arguments.prompt]


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # Unlike stderr, stdout raises on a character that it cannot encode.
    print(_printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _say(text: str, code: int) -> int:
    print(_printable(text), file=sys.stderr)
    return code


def _printable(text: str) -> str:
    """Replaces control characters, because an error may quote a row, and a row must not control the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)


if __name__ == "__main__":
    sys.exit(main())
