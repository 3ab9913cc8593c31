"""Loads a sentence-transformers model, and puts it on the token path if that gives the library's answers."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sentence_transformers
from transformers import PreTrainedTokenizerBase

from tiffin.engines import probes
from tiffin.engines.architectures.spec import Unsupported
from tiffin.engines.encoder import Encoder, TokenEncoder, run_apart
from tiffin.engines.model import Facts, ModelSource, Recipe, from_pretrained_options, weight_options
from tiffin.engines.tokenization.layouts import require_vocabulary
from tiffin.engines.tokenization.tokens import MAX_CHARACTERS_READ, Text, TokenOptions
from tiffin.engines.torch.network import is_half_precision, settle_batching
from tiffin.engines.torch.sentence_library import LibraryEncoder, has_template, ranks
from tiffin.engines.torch.sentence_modules import keep_route, merge_adapter, modules_of
from tiffin.engines.torch.sentence_tokens import token_path
from tiffin.errors import StartupError, one_line
from tiffin.hub.files import read_json

logger = logging.getLogger(__name__)

_ON_THE_TOKEN_PATH = (
    "Dense", "Dropout", "LayerNorm", "LogitScore", "MLMTransformer", "MultiVectorMask", "Normalize", "Pooling",
    "SpladePooling", "Transformer",
)  # fmt: skip


def load_sentence_model(source: ModelSource, class_name: str, attention: str | None = None) -> Any:
    if not hasattr(sentence_transformers, class_name):
        raise StartupError(f"{source.settings.model_name} is a {class_name}, which needs sentence-transformers 6")
    return getattr(sentence_transformers, class_name)(
        str(source.folder),
        device=None if source.settings.hf_device_map else source.device,
        model_kwargs=weight_options(source, attention),
        **from_pretrained_options(source),
    ).eval()


def take_settings(model: Any, max_tokens: int) -> Facts:
    """Returns the model's own settings. It loses those that the handler applies, since a request may ask for more."""
    prompts = {name: prompt or "" for name, prompt in getattr(model, "prompts", {}).items()}
    facts = Facts(
        max_tokens=max_tokens,
        per_token=type(model).__name__ == "MultiVectorEncoder",
        prompts=prompts,
        default_prompt=prompts.get(getattr(model, "default_prompt_name", ""), ""),
        truncate_dim=getattr(model, "truncate_dim", None),
        max_active_dims=getattr(model, "max_active_dims", None),
        similarity=getattr(model, "similarity_fn_name", None),
    )
    model.truncate_dim = None
    if not any("max_active_dims" in getattr(each, "forward_kwargs", ()) for each in modules_of(model)):
        model.max_active_dims = None
    return facts


def open_sentence_model(source: ModelSource, recipe: Recipe, attention: str | None) -> Encoder:
    if recipe.class_name == "CrossEncoder":
        _require_scoring_head(source)
    model = load_sentence_model(source, recipe.class_name, attention)
    routes = keep_route(model, recipe.role)
    if isinstance(getattr(model, "tokenizer", None), PreTrainedTokenizerBase):
        require_vocabulary(model.tokenizer, source.folder)
    if ranks(model) and has_template(model):
        _require_template_of_pairs(model, source)
    limits = _limits(model)
    facts = replace(take_settings(model, max(limits.values())), routes=routes)
    reference = LibraryEncoder(facts, model, limits if len(set(limits.values())) > 1 else {})

    texts = probes.PAIRS if ranks(model) else probes.TEXTS
    cases: list[tuple[Sequence[Text], TokenOptions]] = [(texts, TokenOptions())]
    wanted = [run_apart(reference, texts)]
    for options in _probe_options(model, facts):
        try:
            wanted.append(run_apart(reference, texts[1:3], options))
            cases.append((texts[1:3], options))
        except ValueError:  # A repository's own module may have other names for its tasks.
            if not options.role:
                raise
            reference.refused_roles.add(options.role)
    width = wanted[0][0].shape[-1]
    widths: dict[str, Any] = {"labels": list(map(str, range(width)))} if ranks(model) else {"dimensions": width}
    reference.facts, half_precision = replace(facts, **widths), is_half_precision(model)
    try:
        if reference.refused_roles:
            raise Unsupported("tasks")
        if source.base:
            merge_adapter(model)
        encoder = token_path(model, reference.facts, reference.limits)
        for case, own in zip(cases, wanted, strict=True):
            if not probes.agree(run_apart(encoder, *case), own, half_precision):
                what = "chat template" if has_template(model) else "way of making tokens"
                _require_same_tokens(model, encoder, *case, what)
                raise Unsupported(f"{type(modules_of(model)[-1]).__name__} module")
            # Such settings may cut a long input in a way of their own.
            if has_template(model) or any(getattr(each, "processing_kwargs", None) for each in modules_of(model)):
                long = probes.longest_text(encoder.facts.max_tokens)
                text: Text = (probes.TEXTS[0], long) if ranks(model) else long
                _require_same_tokens(model, encoder, [text], case[1], "way of cutting a long input")
    except Exception as error:
        logger.debug("The token path does not fit this model", exc_info=True)
        reference.reason = f"only sentence-transformers itself can run this model's {_obstacle(model, error)}"
        settle_batching(reference, texts, half_precision)
        return reference
    return encoder


def _limits(model: Any) -> dict[str, int]:
    """Returns the most tokens that the library keeps for each role."""
    stated = getattr(model, "max_seq_length", None) or getattr(model, "max_length", None)
    limit, first = int(min(stated or MAX_CHARACTERS_READ, MAX_CHARACTERS_READ)), next(iter(modules_of(model)), None)
    own = getattr(first, "processing_kwargs", None) or {}
    limit = {**own.get("common", {}), **own.get("text", {})}.get("max_length") or limit
    limits = {role: getattr(first, f"{role}_length", None) or limit for role in ("query", "document")}
    if (expansion := getattr(first, "query_expansion", None)) and expansion["strategy"] == "fixed":
        limits["query"] = expansion["length"]
    return {"": limit, **limits}


def _probe_options(model: Any, facts: Facts) -> list[TokenOptions]:
    if ranks(model):
        return [TokenOptions(prompt="Topic: ")] if hasattr(model, "prompts") else []
    return [
        TokenOptions(prompt=facts.prompt_of("query") or "Topic: ", role="query"),
        TokenOptions(prompt=facts.prompt_of("document"), role="document"),
    ]


def _require_same_tokens(
    model: Any, encoder: TokenEncoder, texts: Sequence[Text], options: TokenOptions, obstacle: str
) -> None:
    for text in texts:
        wanted = model.preprocess([text], prompt=options.prompt, task=options.role)["input_ids"][0].tolist()
        if encoder.tokenizer.encode(text, options).ids != wanted:
            raise Unsupported(obstacle)


def _obstacle(model: Any, error: Exception) -> str:
    names = (type(each).__name__ for each in modules_of(model))
    if unknown := [name for name in names if name not in _ON_THE_TOKEN_PATH]:
        return f"{unknown[0]} module"
    return str(error) if isinstance(error, Unsupported) else f"modules, as ours fail with {one_line(error, 200)}"


def _require_scoring_head(source: ModelSource) -> None:
    """Refuses a model that has no scoring head, to which the library would give one of random numbers."""
    architectures = read_json(source.folder / "config.json", {}).get("architectures") or []
    saved_as = read_json(source.folder / "config_sentence_transformers.json", {}).get("model_type")
    heads = ("ForSequenceClassification", "ForCausalLM")
    if architectures and not architectures[0].endswith(heads) and saved_as != "CrossEncoder":
        raise StartupError(f"{source.settings.model_name} is a {architectures[0]}, not a cross-encoder; check HF_TASK")


def _require_template_of_pairs(model: Any, source: ModelSource) -> None:
    first = model[0]
    if not hasattr(first.input_formatter, "pair_roles_failure"):  # Older versions do not check it.
        return
    if first.input_formatter.pair_roles_failure(first.processing_kwargs.get("chat_template")):
        raise StartupError(
            f'the chat template of {source.settings.model_name} leaves out the roles "query" and "document", so it '
            "cannot rank. Serve the model's newest revision, or give it a chat_template.jinja that writes both"
        )
