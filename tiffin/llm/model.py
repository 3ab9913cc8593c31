"""The LLM class, which runs a model offline with vLLM's interface."""

import asyncio
import functools
import itertools
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar

from tqdm.auto import tqdm

from tiffin.config.settings import offline_settings
from tiffin.errors import BadInput, StartupError, TiffinError
from tiffin.jobs.local import ModelThread
from tiffin.llm.meter import Meter
from tiffin.llm.options import check_options, task_named, with_dtype
from tiffin.llm.translation import ImageInput, image_file, inputs_of, model_sampling, output_of, parameters_of
from tiffin.llm_types import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    RequestOutput,
    SamplingParams,
    ScoringOutput,
    ScoringRequestOutput,
    SparseEmbeddingOutput,
)
from tiffin.messages import Reply, Request, TokenIds

PromptInput = str | dict[str, Any] | list[int]
Conversation = list[dict[str, Any]]
SamplingInput = SamplingParams | Sequence[SamplingParams] | None
Output = TypeVar("Output")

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
        check_options(options, dtype)
        if max_model_len is not None and max_model_len < 1 and max_model_len != -1:
            raise ValueError("max_model_len must be at least 1, or -1 for the model's own")
        hf_task = task_named(runner if task == "auto" else task)
        given = {
            "hf_revision": revision,
            "hf_trust_remote_code": trust_remote_code,
            "hf_hub_token": hf_token if isinstance(hf_token, str) else None,
            "tiffin_max_batch_size": max_num_seqs,
            "tiffin_kv_cache_mb": kv_cache_memory_bytes and kv_cache_memory_bytes / 2**20,
        }
        chosen = {name: value for name, value in given.items() if value is not None}
        try:
            settings = offline_settings(hf_model_id=str(model), hf_model_dir=None, hf_task=hf_task, **chosen)
        except StartupError as error:
            raise ValueError(str(error)) from None
        self._meter = Meter()
        try:
            self._thread = ModelThread(with_dtype(settings, dtype), self._meter.observe)
        except TiffinError as error:
            raise RuntimeError(str(error)) from None
        weakref.finalize(self, self._thread.close)
        folder, trusted = self._thread.model.description["model_dir"], settings.hf_trust_remote_code
        self._tokenizer = functools.cache(functools.partial(_load_tokenizer, folder, trusted))
        self._max_context = None if max_model_len == -1 else max_model_len
        self._seeds = None if seed is None else random.Random(seed)
        self._ids = itertools.count()

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: SamplingInput = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Returns each prompt's output, in order. A prompt is a text, `{"prompt": …}` or `{"prompt_token_ids": …}`."""
        return self._generate(inputs_of(prompts), sampling_params, use_tqdm, {})

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: SamplingInput = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Returns a list with one output for each conversation. `messages` is one conversation or several."""
        if add_generation_prompt == continue_final_message:
            raise ValueError("exactly one of add_generation_prompt and continue_final_message must be true")
        given: list[Any] = list(messages)
        conversations = [given] if given and isinstance(given[0], dict) else given
        if not all(isinstance(each, list) and each and isinstance(each[0], dict) for each in conversations):
            raise ValueError("a conversation must be a list of messages, each with a role and content")
        options = {"continue_final_message": continue_final_message, "chat_template_kwargs": chat_template_kwargs}
        return self._generate(conversations, sampling_params, use_tqdm, {**options, "tools": tools})

    def embed(
        self,
        prompts: PromptInput | ImageInput | Iterable[PromptInput | ImageInput],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **parameters: Any,
    ) -> list[EmbeddingRequestOutput[EmbeddingOutput]]:
        """Returns the model's own vectors, as sentence-transformers gives them.

        A text past the limit raises ValueError, unless `truncate_prompt_tokens` cuts it: -1 cuts at that limit.
        `parameters` are the task's, such as `input_type="query"`.
        """

        def output(vector: Any) -> EmbeddingOutput:
            return EmbeddingOutput(vector.tolist())

        return self._embed("sentence-embeddings", output, prompts, truncate_prompt_tokens, use_tqdm, parameters)

    def embed_sparse(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **parameters: Any,
    ) -> list[EmbeddingRequestOutput[SparseEmbeddingOutput]]:
        """Returns a sparse model's vectors. The arguments are those of `embed`."""

        def output(vector: Any) -> SparseEmbeddingOutput:
            return SparseEmbeddingOutput(vector["indices"].tolist(), vector["values"].tolist())

        return self._embed("sparse-embeddings", output, prompts, truncate_prompt_tokens, use_tqdm, parameters)

    def encode(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        *,
        pooling_task: Literal["token_embed"] = "token_embed",
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **parameters: Any,
    ) -> list[EmbeddingRequestOutput[PoolingOutput]]:
        """Returns a multi-vector model's vectors, one for each token. The other arguments are those of `embed`."""
        if pooling_task != "token_embed":
            raise ValueError('pooling_task must be "token_embed"; embed and embed_sparse give the other kinds')

        def output(vectors: Any) -> PoolingOutput:
            return PoolingOutput(vectors.copy())  # A reply's arrays are read-only.

        return self._embed("multi-vector-embeddings", output, prompts, truncate_prompt_tokens, use_tqdm, parameters)

    def score(
        self,
        text_1: str | Sequence[str],
        text_2: str | Sequence[str],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **parameters: Any,
    ) -> list[ScoringRequestOutput]:
        """Returns the model's own score for each pair. `text_1` is one query, or one for each of `text_2`."""
        firsts, seconds = ([each] if isinstance(each, str) else list(each) for each in (text_1, text_2))
        if len(firsts) not in (1, len(seconds)):
            raise ValueError("text_1 must be one text, or as many as text_2")
        pairs = [[first, second] for first, second in zip(itertools.cycle(firsts), seconds)]
        groups = [pairs[at : at + _TEXTS_PER_REQUEST] for at in range(0, len(pairs), _TEXTS_PER_REQUEST)]
        cut, check = self._cutting(truncate_prompt_tokens)
        requests = ((Request(group, cut | parameters, "sentence-ranking"), len(group)) for group in groups)
        replies = self._send_all(requests, len(pairs), _EMBEDDING_WINDOW, use_tqdm, lambda _: "score", check)
        scores = (score for reply in replies for score in reply.result["scores"])
        return [ScoringRequestOutput(str(next(self._ids)), ScoringOutput(score)) for score in scores]

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns what `generate` and `chat` use if they are given none: the model's own defaults, and then vLLM's."""
        model = self._thread.model.description
        return model_sampling([Path(folder) for folder in (model["model_dir"], model["base_dir"]) if folder])

    def get_tokenizer(self) -> Any:
        return self._tokenizer()

    def _embed(
        self,
        task: str,
        output: Callable[[Any], Output],
        prompts: Any,
        cut_at: int | None,
        use_tqdm: bool,
        parameters: dict[str, Any],
    ) -> list[EmbeddingRequestOutput[Output]]:
        if "int8" in str(parameters.get("precision")):
            raise ValueError("int8 vectors are calibrated on one request, and a list of prompts may be several")
        (cut, check), inputs = self._cutting(cut_at), inputs_of(prompts, takes_images=True)
        images = {at for at, each in enumerate(inputs) if isinstance(each, ImageInput)}
        # Texts of similar length need little padding. An image goes alone, so that few are in memory at a time.
        texts = sorted({*range(len(inputs))} - images, key=lambda at: -len(getattr(inputs[at], "ids", inputs[at])))
        groups = [texts[at : at + _TEXTS_PER_REQUEST] for at in range(0, len(texts), _TEXTS_PER_REQUEST)]
        groups += [[at] for at in sorted(images)]

        def request(group: list[int]) -> tuple[Request, int]:
            own = [image_file(inputs[at]) if at in images else inputs[at] for at in group]
            return Request(own, cut | parameters, task), len(group)

        def name(at: int) -> str:
            return f"prompt {groups[at][0]}" if groups[at][0] in images else "embed"

        window = self._thread.model.window if images else _EMBEDDING_WINDOW
        replies = self._send_all(map(request, groups), len(inputs), window, use_tqdm, name, check)
        found = (each for reply in replies for each in reply.result["embeddings"])
        vectors = dict(zip(itertools.chain(*groups), found, strict=True))
        return [
            EmbeddingRequestOutput(
                str(next(self._ids)),
                output(vectors[at]),
                list if at in images else functools.partial(_ids, self._tokenizer, each, cut.get("max_length")),
            )
            for at, each in enumerate(inputs)
        ]

    def _cutting(self, cut_at: int | None) -> tuple[dict[str, Any], Callable[[Reply], None]]:
        """Returns the parameters that cut long texts, and a check that raises for a cut that nobody asked for."""
        limit = self._embedded_tokens(cut_at)

        def require_whole(reply: Reply) -> None:
            if reply.truncated and cut_at is None:
                # A multi-vector model has a lower limit for queries.
                most = "the limit of" if "similarity" in self._thread.model.description else limit
                raise ValueError(f"a text has more than {most} tokens; truncate_prompt_tokens=-1 would cut it")

        return {"truncation": True, "max_length": limit} if limit else {}, require_whole

    def _embedded_tokens(self, cut_at: int | None) -> int | None:
        limits = (self._max_context, self._thread.model.description.get("max_input_length"))
        limit = min(filter(None, limits), default=None)
        if cut_at is None or cut_at == -1:
            return limit
        if not 0 < cut_at <= (limit or cut_at):
            raise ValueError(f"truncate_prompt_tokens must be -1, or from 1 to {limit}")
        return cut_at

    def _generate(
        self, inputs: list[Any], given: SamplingInput, use_tqdm: bool, options: dict[str, Any]
    ) -> list[RequestOutput]:
        sampling = (
            list(given) if isinstance(given, Sequence) else [given or self.get_default_sampling_params()] * len(inputs)
        )
        if len(sampling) != len(inputs):
            raise ValueError(f"there are {len(inputs)} prompts, but {len(sampling)} sampling parameters")
        requests = ((self._request(*pair, options), 1) for pair in zip(inputs, sampling, strict=True))
        replies = self._send_all(requests, len(inputs), self._thread.model.window, use_tqdm, "prompt {}".format)
        return [
            output_of(str(next(self._ids)), prompt, own, reply.result)
            for prompt, own, reply in zip(inputs, sampling, replies, strict=True)
        ]

    def _request(self, inputs: Any, sampling: SamplingParams, options: dict[str, Any]) -> Request:
        if sampling.seed is None and self._seeds:
            sampling = replace(sampling, seed=self._seeds.getrandbits(53))
        request = Request(inputs, parameters_of(sampling, inputs) | options, "text-generation", detailed=True)
        request.model_defaults = request.reads_tool_calls = False
        request.max_context = self._max_context
        return request

    def _send_all(
        self,
        requests: Iterator[tuple[Request, int]],
        total: int,
        window: int,
        use_tqdm: bool,
        name: Callable[[int], str],
        check: Callable[[Reply], None] = lambda _: None,
    ) -> list[Reply]:
        """Sends the requests, `window` at a time, and returns their replies. Each comes with its count of prompts."""
        model, numbered = self._thread.model, enumerate(requests)
        replies: dict[int, Reply] = {}

        async def keep_sending() -> None:
            for at, (request, count) in numbered:
                reply = replies[at] = await model.gateway.default.ask(request)
                if isinstance(reply.error, BadInput):
                    raise ValueError(f"{name(at)}: {reply.error}")
                if reply.error:
                    raise RuntimeError(f"{name(at)}: {reply.error}")
                check(reply)
                bar.update(count)

        async def run_senders() -> None:
            senders = [asyncio.create_task(keep_sending()) for _ in range(window)]
            try:
                await asyncio.gather(*senders)
            finally:
                for sender in senders:
                    sender.cancel()

        with tqdm(total=total, desc="Processed prompts", disable=not use_tqdm, dynamic_ncols=True) as bar:
            self._meter.start(bar)
            try:
                self._thread.run(run_senders())
            finally:
                self._meter.stop()
        return [replies[at] for at in range(len(replies))]


def _load_tokenizer(folder: str, trusted: bool) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)


def _ids(tokenizer: Callable[[], Any], prompt: str | TokenIds, limit: int | None) -> list[int]:
    if isinstance(prompt, TokenIds):
        return prompt.ids[:limit]
    return tokenizer().encode(prompt, truncation=bool(limit), max_length=limit)
