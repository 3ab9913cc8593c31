"""Starts one runner's process, talks to it, and ends it."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import psutil

from tiffin.config.settings import Settings
from tiffin.engines.neuron.cores import own_cores
from tiffin.messages import LENGTH
from tiffin.runner.heartbeat import Heartbeat
from tiffin.runner.wire import FromRunner, Load, ToRunner, frame
from tiffin.system import child
from tiffin.system.cpus import compute_threads


class Runner:
    def __init__(
        self,
        process: subprocess.Popen[bytes],
        heartbeat: Heartbeat,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.heartbeat = heartbeat
        self.lost_replies = False  # This is set if its socket broke before all of its replies were read.
        self._process = process
        self._usage = psutil.Process(process.pid)
        self._reader = reader
        self._writer = writer
        self._hang: str | None = None

    def send(self, message: ToRunner) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> FromRunner | None:
        """Returns the next message, or None once the process has ended."""
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            self.lost_replies = isinstance(error, BrokenPipeError) or bool(getattr(error, "partial", None))
            for _ in range(100):  # It gets a second to exit, so that the exit code is not that of our kill.
                if self._process.poll() is None:
                    await asyncio.sleep(0.01)
            return None

    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return self._usage.memory_info().rss
        return 0

    def kill(self) -> None:
        """Kills the runner and whatever it has started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    @property
    def fate(self) -> str:
        code = self._process.returncode
        ending = "was killed, probably for lack of memory" if code == -signal.SIGKILL else f"ended with code {code}"
        return self._hang or ending

    @property
    def was_terminated(self) -> bool:
        """Says whether the server's own SIGTERM ended it, in the moment before it could ignore that signal."""
        return self._process.returncode == -signal.SIGTERM

    async def watch(self, timeout: float, is_wanted: Callable[[int], bool]) -> None:
        """Kills a runner that hangs. Ticks are counted, not time, so that a paused machine is no hang."""
        tick = min(1, timeout / 4 or 1)
        silent = stuck = 0.0
        life = turn = None
        while self._process.poll() is None:
            await asyncio.sleep(tick)
            # Compiled code can keep the interpreter from beating, but then it uses the CPU.
            last_life, life = life, (self.heartbeat.beats, self._cpu_seconds())
            last_turn, turn, numbers = turn, self.heartbeat.turn, self.heartbeat.numbers
            silent = silent + tick if life == last_life else 0
            stuck = stuck + tick if turn == last_turn and numbers and not any(map(is_wanted, numbers)) else 0
            if timeout and max(silent, stuck) >= timeout:
                fault = "showed no sign of life" if silent >= timeout else "stayed in work that nobody waited for"
                self._hang = f"{fault} for {timeout:g} s (TIMEOUT)"
                break
        self.kill()  # One of its children may hold the socket open.

    def _cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return sum(self._usage.cpu_times()[:2])
        return 0


def _environment(settings: Settings, worker: int) -> dict[str, str]:
    own = {"OMP_NUM_THREADS": str(compute_threads(settings, worker)), "TOKENIZERS_PARALLELISM": "false"}
    if cores := own_cores(settings, worker):
        own["NEURON_RT_VISIBLE_CORES"] = cores
    return {**os.environ, **own}


@asynccontextmanager
async def started(settings: Settings, worker: int) -> AsyncIterator[Runner]:
    """Yields a new runner. When the block ends, the process has exited and its memory is free."""
    environment = _environment(settings, worker)
    ours, theirs = socket.socketpair()
    with theirs:
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        page = Heartbeat.new_file()
        try:
            heartbeat = Heartbeat(page)
            process = subprocess.Popen(
                child.command("tiffin.runner.main", str(theirs.fileno()), str(page)),
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno(), page],
                env=environment,
                cwd=settings.tiffin_started_in,
                process_group=0,
            )
        finally:
            os.close(page)
    runner = Runner(process, heartbeat, reader, writer)
    with process:
        try:
            runner.send(Load(settings, worker))
            yield runner
        finally:
            writer.transport.abort()
            runner.kill()
            while process.poll() is None:
                await asyncio.sleep(0.005)
