"""The token path of a sentence-transformers model: we make its tokens, and its modules are one exportable network."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from tiffin.engines.architectures.spec import Unsupported
from tiffin.engines.encoder import TokenEncoder
from tiffin.engines.model import Facts
from tiffin.engines.token_weights import TokenWeights
from tiffin.engines.tokenization.layouts import fastest_split, max_tokens, read_layout
from tiffin.engines.tokenization.templates import FIRST_TEXT, PROMPT, SECOND_TEXT, template_key
from tiffin.engines.tokenization.tokens import FIRST, SECOND, Expansion, SkipList, Tokenizer, TokenLayout
from tiffin.engines.torch.network import PaddedNetwork, Tensors, torch_encoder
from tiffin.engines.torch.sentence_library import has_template, ranks, with_scores
from tiffin.engines.torch.sentence_modules import modules_of

_ROLES = ("", "query", "document")


def token_path(model: Any, facts: Facts, limits: dict[str, int]) -> TokenEncoder:
    """Returns the encoder, whose answers the caller must check. Unsupported names what the model has that it lacks."""
    modules = modules_of(model)
    if [type(each).__name__ for each in modules] == ["SparseStaticEmbedding"]:
        return _token_weights(modules[0], facts)
    transformer, tokenizer = getattr(modules[0], "auto_model", None) if modules else model.model, model.tokenizer
    if transformer is None or not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise Unsupported(f"{type(modules[0]).__name__} module")
    most = min(facts.max_tokens, max_tokens(transformer, tokenizer))
    layout = replace(
        read_layout(transformer, tokenizer, most, strips=_strips(model)),
        default_limit=most,
        limits={role: min(limit, most) for role, limit in limits.items()},
        templates=_templates(model) if has_template(model) else {},
    )
    for module in modules:
        layout = _with_options_of(module, layout, tokenizer)
    return torch_encoder(PaddedNetwork(model, _call(model, layout)), tokenizer, layout, replace(facts, max_tokens=most))


def _token_weights(module: Any, facts: Facts) -> TokenWeights:
    weights, tokenizer = module.weight.detach().float().cpu().numpy(), module.tokenizer
    layout = TokenLayout([(FIRST, 0)], [(FIRST, 0), (SECOND, 0)], len(weights), 0, False, facts.max_tokens)
    layout = replace(layout, truncation_side=tokenizer.truncation_side, takes_empty=True)
    return TokenWeights(
        facts, "numpy", Tokenizer(fastest_split(tokenizer), layout, facts.max_tokens), weights, tokenizer
    )


def _with_options_of(module: Any, layout: TokenLayout, tokenizer: Any) -> TokenLayout:
    if expansion := getattr(module, "query_expansion", None):
        token = tokenizer.convert_tokens_to_ids(expansion["token"] or tokenizer.mask_token or tokenizer.eos_token)
        side = layout.padding_side if expansion["strategy"] == "fixed" else "right"
        return replace(layout, expansion=Expansion(expansion["length"], token, expansion["attend"], side))
    if type(module).__name__ == "MultiVectorMask":
        vocabulary = tokenizer.get_vocab()
        skipped = [vocabulary[word] for word in module.skiplist_words if word in vocabulary]
        return replace(layout, skip_list=SkipList(skipped, module.skiplist_tasks, module.keep_only_token_ids or []))
    if not getattr(module, "include_prompt", True) and not layout.templates:
        return replace(layout, pools_prompt=False, special_ids=tokenizer.all_special_ids)
    return layout


def _templates(model: Any) -> dict[str, str]:
    first, texts = model[0], [FIRST_TEXT, SECOND_TEXT] if ranks(model) else [FIRST_TEXT]
    formatter, options = first.input_formatter, first.processing_kwargs.get("chat_template", {})
    plain = formatter.batch_to_message("text", {"text": [tuple(texts) if texts[1:] else FIRST_TEXT]})[1]["message"]
    templates = {}
    for role, prompt in product(_ROLES, ("", PROMPT)):
        (messages,) = formatter.prepend_prompt_to_messages(plain, prompt) if prompt else plain
        task = {"task": role} if role else {}
        rendered = first.processor.apply_chat_template(messages, tokenize=False, **task | options)
        if not all(text in rendered for text in texts):
            raise Unsupported("chat template")
        templates[template_key(role, prompt)] = rendered
    return templates


def _strips(model: Any) -> bool:
    """Says whether the library strips white space from the ends of a text, as some of its versions do."""
    preprocess = getattr(model, "preprocess", None) or getattr(model, "tokenize", None)
    if preprocess is None:
        return False
    texts = ("water", " \n water \n ")
    bare, spaced = (preprocess([(text, text) if ranks(model) else text])["input_ids"].tolist() for text in texts)
    # A tokenizer may ignore white space itself, and still have a marker that ends in a space.
    return bool(bare == spaced and model.tokenizer.encode(texts[0]) != model.tokenizer.encode(texts[1]))


def _call(model: Any, layout: TokenLayout) -> Callable[[Any, Tensors], torch.Tensor]:
    if ranks(model):
        return _rank_by_tokens if any(hasattr(each, "true_token_id") for each in modules_of(model)) else _rank
    if type(model).__name__ == "MultiVectorEncoder":
        return _embed_tokens
    if [type(each).__name__ for each in modules_of(model)[1:]] == ["SpladePooling"]:
        return _embed_sparsely
    return _embed if layout.pools_prompt else _embed_after_prompt


def _embed(model: Any, inputs: Tensors) -> torch.Tensor:
    return model(inputs)["sentence_embedding"]


def _embed_tokens(model: Any, inputs: Tensors) -> torch.Tensor:
    return model(inputs)["token_embeddings"]


def _embed_sparsely(model: Any, inputs: Tensors) -> torch.Tensor:
    """Pools as SPLADE does. The library's own loop over chunks of tokens cannot be exported."""
    first, pooling = model
    weights = (first(inputs)["token_embeddings"] * inputs["attention_mask"][..., None]).relu().log1p()
    if pooling.activation_function == "log1p_relu":
        weights = weights.log1p()
    return weights.amax(1) if pooling.pooling_strategy == "max" else weights.sum(1)


def _embed_after_prompt(model: Any, inputs: Tensors) -> torch.Tensor:
    """Hides each row's own prompt from the pooling, where the library has one length of prompt for a batch."""
    mask, (first, *others) = inputs["attention_mask"], model
    features = first({**inputs, "attention_mask": mask.clamp(max=1)})
    features["attention_mask"] = (mask == 1).long()
    for module in others:
        features = module(features)
    return features["sentence_embedding"]


def _rank(model: Any, inputs: Tensors) -> torch.Tensor:
    logits = model(inputs)["scores"] if modules_of(model) else model.model(**inputs).logits
    return with_scores(model, logits.reshape(logits.shape[0], -1))


def _rank_by_tokens(model: Any, inputs: Tensors) -> torch.Tensor:
    """Scores each row's last token. The library reads the last column, which for us may be padding."""
    first, scorer = modules_of(model)
    states = first.model.base_model(**inputs)[0]
    last = (inputs["attention_mask"].sum(1) - 1).to(states.device)
    logits = first.model.get_output_embeddings()(states.gather(1, last[:, None, None].expand(-1, 1, states.shape[-1])))
    return with_scores(model, scorer({scorer.module_input_name: logits})["scores"])
