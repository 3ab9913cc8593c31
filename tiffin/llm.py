"""vLLM's offline interface, over a runner of our own."""

import asyncio
import functools
import itertools
import random
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from os import PathLike
from typing import Any

from tqdm.auto import tqdm

from tiffin.choices import Choice, Token
from tiffin.errors import BadInput, StartupError, TiffinError, quoted
from tiffin.jobs.local import ModelThread
from tiffin.llm_types import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    SamplingParams,
)
from tiffin.messages import Reply, Request, TokenIds
from tiffin.runner.wire import Progress
from tiffin.settings import offline_settings

Prompt = str | dict[str, Any] | list[int]
Conversation = list[dict[str, Any]]
Sampling = SamplingParams | Sequence[SamplingParams] | None

# They tune vLLM's own machinery, and change no answer.
_UNUSED_OPTIONS = frozenset({
    "block_size", "compilation_config", "disable_custom_all_reduce", "disable_log_stats", "enable_chunked_prefill",
    "enable_prefix_caching", "enforce_eager", "gpu_memory_utilization", "max_num_batched_tokens", "swap_space",
})  # fmt: skip
_ONLY_VALUES = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "quantization": None, "tokenizer_mode": "auto"}
_TASKS = {"generate": "text-generation", "embed": "sentence-embeddings", "pooling": "sentence-embeddings"}
_DTYPES = ("auto", "bfloat16", "float16", "half", "float32", "float")
_TEXTS_PER_REQUEST = 128
_EMBEDDING_WINDOW = 4


class LLM:
    """A model in a child process, which ends when this object does.

    Bad arguments and prompts raise ValueError, and a model that fails raises RuntimeError.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        task: str = "auto",
        runner: str = "auto",
        dtype: Any = "auto",
        revision: str | None = None,
        trust_remote_code: bool | None = None,
        hf_token: str | bool | None = None,
        seed: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        kv_cache_memory_bytes: int | None = None,
        **options: Any,
    ) -> None:
        for name, value in options.items():
            if name not in _UNUSED_OPTIONS and name not in _ONLY_VALUES:
                raise TypeError(f"Tiffin's LLM has no option {name!r}")
            if _ONLY_VALUES.get(name, value) != value:
                raise ValueError(f"Tiffin supports only {name}={_ONLY_VALUES[name]!r}")
        if str(dtype).removeprefix("torch.") not in _DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}")
        kind = runner if task == "auto" else task
        if kind != "auto" and kind not in _TASKS:
            raise ValueError(f"task and runner must be auto, or one of {', '.join(_TASKS)}")
        given = {
            "hf_revision": revision,
            "hf_trust_remote_code": trust_remote_code,
            "hf_hub_token": hf_token if isinstance(hf_token, str) else None,
            "tiffin_max_batch_size": max_num_seqs,
            "tiffin_kv_cache_mb": kv_cache_memory_bytes and kv_cache_memory_bytes / 2**20,
        }
        chosen = {name: value for name, value in given.items() if value is not None}
        try:
            settings = offline_settings(hf_model_id=str(model), hf_model_dir=None, hf_task=_TASKS.get(kind), **chosen)
        except StartupError as error:
            raise ValueError(str(error)) from None
        self._meter = _Meter()
        try:
            self._thread = ModelThread(settings, self._meter.observe)
        except TiffinError as error:
            raise RuntimeError(str(error)) from None
        weakref.finalize(self, self._thread.close)
        self._tokenizer = functools.cache(
            functools.partial(
                _load_tokenizer, self._thread.model.description["model_dir"], settings.hf_trust_remote_code
            )
        )
        self._max_context = max_model_len
        self._seeds = None if seed is None else random.Random(seed)
        self._ids = itertools.count()

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Sampling = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. A prompt is a text, `{"prompt": …}` or `{"prompt_token_ids": …}`."""
        return self._write(_inputs(prompts), sampling_params, use_tqdm, {})

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output for each conversation, or for the only one."""
        if add_generation_prompt == continue_final_message:
            raise ValueError("exactly one of add_generation_prompt and continue_final_message must be true")
        given: list[Any] = list(messages)
        conversations = [given] if given and isinstance(given[0], dict) else given
        if not all(isinstance(each, list) and each and isinstance(each[0], dict) for each in conversations):
            raise ValueError("a conversation must be a list of messages, each with a role and content")
        options = {"continue_final_message": continue_final_message, "chat_template_kwargs": chat_template_kwargs}
        return self._write(conversations, sampling_params, use_tqdm, {**options, "tools": tools})

    def embed(self, prompts: Prompt | Iterable[Prompt], *, use_tqdm: bool = True) -> list[EmbeddingRequestOutput]:
        """The model's own vectors, as sentence-transformers gives them. A text that is cut brings a warning."""
        inputs = _inputs(prompts)
        # Texts of like length need little padding.
        order = sorted(range(len(inputs)), key=lambda at: -len(getattr(inputs[at], "ids", inputs[at])))
        groups = [order[at : at + _TEXTS_PER_REQUEST] for at in range(0, len(order), _TEXTS_PER_REQUEST)]
        requests = (([inputs[at] for at in group], len(group)) for group in groups)
        asked = ((Request(texts, task="sentence-embeddings"), count) for texts, count in requests)
        replies = self._ask(asked, len(inputs), _EMBEDDING_WINDOW, use_tqdm, lambda _: "embed")
        if cut := sum(reply.truncated for reply in replies):
            warnings.warn(f"{cut} of the texts were longer than the model reads, and were cut", stacklevel=2)
        vectors = dict(zip(order, (each for reply in replies for each in reply.result["embeddings"]), strict=True))
        return [
            EmbeddingRequestOutput(
                str(next(self._ids)),
                EmbeddingOutput(vectors[at].tolist()),
                functools.partial(_ids, self._tokenizer, each),
            )
            for at, each in enumerate(inputs)
        ]

    def get_tokenizer(self) -> Any:
        return self._tokenizer()

    def _write(self, inputs: list[Any], given: Sampling, shown: bool, options: dict[str, Any]) -> list[RequestOutput]:
        sampling = list(given) if isinstance(given, Sequence) else [given or SamplingParams()] * len(inputs)
        if len(sampling) != len(inputs):
            raise ValueError(f"there are {len(inputs)} prompts, but {len(sampling)} sampling parameters")
        requests = ((self._request(*pair, options), 1) for pair in zip(inputs, sampling, strict=True))
        replies = self._ask(requests, len(inputs), self._thread.model.window, shown, "prompt {}".format)
        return [
            _output(str(next(self._ids)), prompt, own, reply.result)
            for prompt, own, reply in zip(inputs, sampling, replies, strict=True)
        ]

    def _request(self, inputs: Any, sampling: SamplingParams, options: dict[str, Any]) -> Request:
        parameters = asdict(sampling)
        if sampling.max_tokens is not None and sampling.max_tokens < 1:
            raise ValueError("max_tokens must be at least 1")
        logprobs, prompt_logprobs = parameters.pop("logprobs"), parameters.pop("prompt_logprobs")
        parameters |= {
            "top_k": max(sampling.top_k, 0),
            "truncate": parameters.pop("truncate_prompt_tokens"),
            "seed": self._seeds.getrandbits(53) if self._seeds and sampling.seed is None else sampling.seed,
            "details": logprobs is not None,
            "decoder_input_details": prompt_logprobs is not None,
            "top_n_tokens": max(logprobs or 0, prompt_logprobs or 0),
            "return_full_text": isinstance(inputs, list),  # for the text that a conversation becomes
        }
        request = Request(inputs, parameters | options, "text-generation", detailed=True, model_defaults=False)
        request.max_context, request.reads_tool_calls = self._max_context, False
        return request

    def _ask(
        self, requests: Iterator[tuple[Request, int]], total: int, window: int, shown: bool, name: Callable[[int], str]
    ) -> list[Reply]:
        """Each request comes with its count of prompts."""
        model, numbered = self._thread.model, enumerate(requests)
        replies: dict[int, Reply] = {}

        async def keep_asking() -> None:
            for at, (request, count) in numbered:
                reply = replies[at] = await model.gateway.default.ask(request)
                if isinstance(reply.error, BadInput):
                    raise ValueError(f"{name(at)}: {reply.error}")
                if reply.error:
                    raise RuntimeError(f"{name(at)}: {reply.error}")
                bar.update(count)

        async def ask_all() -> None:
            askers = [asyncio.create_task(keep_asking()) for _ in range(window)]
            try:
                await asyncio.gather(*askers)
            finally:
                for asker in askers:
                    asker.cancel()

        with tqdm(total=total, desc="Processed prompts", disable=not shown, dynamic_ncols=True) as bar:
            self._meter.start(bar)
            try:
                self._thread.run(ask_all())
            finally:
                self._meter.stop()
        return [replies[at] for at in range(len(replies))]


class _Meter:
    """Shows the tokens a second beside a progress bar."""

    def __init__(self) -> None:
        self._bar: Any = None

    def start(self, bar: Any) -> None:
        self._started = self._shown = time.monotonic()
        self._read = self._written = 0
        self._bar = bar

    def stop(self) -> None:
        self._bar = None

    def observe(self, progress: Progress) -> None:
        if (bar := self._bar) is None:
            return
        report, now = progress.generation, time.monotonic()
        self._read += report.prompt_tokens if report else sum(each.tokens for each in progress.passes)
        self._written += report.output_tokens if report else 0
        read, written = (count / max(now - self._started, 1e-3) for count in (self._read, self._written))
        if due := now > self._shown + 0.5:
            self._shown = now
        bar.set_postfix_str(f"input: {read:.0f} tokens/s, output: {written:.0f} tokens/s", refresh=due)


def _load_tokenizer(folder: str, trusted: bool) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)


def _ids(tokenizer: Callable[[], Any], prompt: str | TokenIds) -> list[int]:
    return prompt.ids if isinstance(prompt, TokenIds) else tokenizer().encode(prompt)


def _inputs(prompts: Any) -> list[Any]:
    given = [prompts] if isinstance(prompts, str | dict) else list(prompts)
    return list(map(_input, [given] if given and isinstance(given[0], int) else given))


def _input(prompt: Any) -> str | TokenIds:
    if isinstance(prompt, dict) and prompt and prompt.keys() <= {"prompt", "prompt_token_ids"}:
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if isinstance(prompt, str):
        return str(prompt)
    if isinstance(prompt, list) and all(type(each) is int for each in prompt):
        return TokenIds(prompt)
    raise ValueError(f"a prompt must be a text or a list of token ids, not {quoted(prompt)}")


def _output(request_id: str, prompt: Any, sampling: SamplingParams, choices: list[Choice]) -> RequestOutput:
    def completion(choice: Choice) -> CompletionOutput:
        count, stop = sampling.logprobs, choice.stopped_by
        return CompletionOutput(
            choice.index,
            choice.text,
            choice.ids,
            None if count is None else sum(token.logprob or 0 for token in choice.tokens),
            None if count is None else [_logprobs(token, count) for token in choice.tokens],
            choice.finish,
            stop if isinstance(stop, str) or stop in (sampling.stop_token_ids or ()) else None,
        )

    first, count = choices[0], sampling.prompt_logprobs
    scored = None if count is None else [None, *(_logprobs(token, count) for token in first.prompt[1:])]
    text = prompt if isinstance(prompt, str) else first.echo or None
    return RequestOutput(
        request_id, text, first.prompt_ids, scored, list(map(completion, choices)), first.cached_tokens
    )


def _logprobs(token: Token, count: int) -> dict[int, Logprob]:
    return {
        each.id: Logprob(each.logprob or 0, each.rank, each.raw.decode(errors="replace"))
        for each in (token, *token.top[:count])
    }
