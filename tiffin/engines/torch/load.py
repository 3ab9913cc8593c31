"""Loads an encoder with torch."""

import torch
import transformers

from tiffin.engines.encoder import Encoder
from tiffin.engines.layouts import max_tokens, read_layout, require_vocabulary
from tiffin.engines.model import Facts, ModelSource, Recipe, from_pretrained_options, weight_options
from tiffin.engines.torch.network import Network, torch_encoder
from tiffin.errors import StartupError
from tiffin.hub.files import has_remote_modules


def open_torch(source: ModelSource, recipe: Recipe, attention: str | None = None) -> Encoder:
    settings = source.settings
    torch.set_num_threads(source.threads)
    if settings.log_level != "DEBUG":
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    untrusted = StartupError(
        f"{settings.model_name} runs code from its repository; read it, then set HF_TRUST_REMOTE_CODE=1"
    )
    try:
        if recipe.library == "transformers":
            return _open_transformers(source, recipe, attention)
        # sentence-transformers 5 trusts every local folder, and ours is local by now.
        if has_remote_modules(source.folder) and not settings.hf_trust_remote_code:
            raise untrusted

        from tiffin.engines.torch.sentence import open_sentence_model

        return open_sentence_model(source, recipe, attention)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise untrusted from None
        raise


def _open_transformers(source: ModelSource, recipe: Recipe, attention: str | None) -> Encoder:
    options = from_pretrained_options(source)
    model, report = getattr(transformers, recipe.class_name).from_pretrained(
        source.folder, output_loading_info=True, **options, **weight_options(source, attention)
    )
    # transformers fills these with random numbers. Only a bare model's pooler goes unused.
    if untrained := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise StartupError(
            f"{source.settings.model_name} has no weights for {untrained[0]}, "
            f"so it was not trained as a {type(model).__name__}; check HF_TASK"
        )
    if not source.settings.hf_device_map:
        model.to(source.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, **options)
    require_vocabulary(tokenizer, source.folder)

    config = model.config
    config.use_cache = False
    limit = max_tokens(model, tokenizer)
    facts = Facts(
        max_tokens=limit,
        per_token=recipe.class_name != "AutoModelForSequenceClassification",
        labels=[config.id2label[index] for index in sorted(config.id2label)],
        problem_type=config.problem_type,
    )
    network = Network(model, lambda model, inputs: model(**inputs)[0])
    return torch_encoder(network, tokenizer, read_layout(model, tokenizer, limit), facts)
