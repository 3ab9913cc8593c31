"""This builds tiny sentence-transformers models of each kind, in the layout that their publishers use."""

import json
import string
from pathlib import Path

import sentence_transformers as st
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import models
from tokenizers.processors import TemplateProcessing

from tests.helpers import encoders, tiny_models

BUILDERS = {}
PROMPTS = {"query": "Find: ", "document": "Text: "}
TEMPLATE = (
    '{%- set said = messages | selectattr("role", "eq", "system") | map(attribute="content") | first %}'
    '<|im_start|>{{ said | default("Fit?") }}\n'
    'Q: {{ messages | selectattr("role", "eq", "query") | map(attribute="content") | first }}\n'
    'D: {{ messages | selectattr("role", "eq", "document") | map(attribute="content") | first }}'
    '<|im_end|>\n<|im_start|>A:{{ "\\n\\n" }}'
)


def builder(function):
    BUILDERS[function.__name__] = function
    return function


def build(name, folder):
    """Returns the folder of the model, which lies inside the given one."""
    torch.manual_seed(0)
    base, saved = Path(folder, "base"), Path(folder, "model")
    model = BUILDERS[name](base)
    if isinstance(model, str):
        return model
    model.save(str(saved), create_model_card=False)
    return str(saved)


def byte_pieces(ends=False):
    """Returns a tokenizer like Qwen's, which pads on the left and has merges that join a space to the next word."""
    pieces = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    merges = [("Ġ", letter) for letter in string.ascii_letters] + [("y", "e"), ("ye", "s"), ("n", "o"), (".", "Ċ")]
    words = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pieces.alphabet()), *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: at for at, word in enumerate(words)}, merges))
    core.pre_tokenizer, core.decoder = pieces, tokenizers.decoders.ByteLevel()
    core.add_special_tokens(words[:3])
    if ends:
        core.post_processor = TemplateProcessing("$A <|endoftext|>", "$A $B <|endoftext|>", [(words[0], 0)])
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=words[0], eos_token=words[2], padding_side="left", model_input_names=names
    )


def decoder(base, class_name, tokenizer, **changes):
    encoders.saved(base, class_name, vocab_size=len(tokenizer), pad_token_id=0, **changes)
    tokenizer.save_pretrained(base)
    return str(base)


def words(base, class_name="BertModel", **changes):
    return models.Transformer(encoders.saved(base, class_name, **changes))


def chain(*modules, kind=st.SentenceTransformer, **options):
    return kind(modules=list(modules), device="cpu", **{"prompts": PROMPTS} | options)


@builder
def qwen3_embedding(base):
    first = models.Transformer(decoder(base, "Qwen3Model", byte_pieces(ends=True)))
    return chain(first, models.Pooling(48, "lasttoken"), models.Normalize())


@builder
def embedding_gemma(base):
    first = words(base, "Gemma3TextModel", use_bidirectional_attention=True)
    dense = (models.Dense(*sizes, bias=False, activation_function=None) for sizes in ((48, 96), (96, 48)))
    return chain(first, models.Pooling(48, "mean"), *dense, models.Normalize())


@builder
def nomic(base):
    return chain(words(base, "NomicBertModel"), models.Pooling(48, "mean"), models.LayerNorm(48))


@builder
def unpooled_prompt(base):
    return chain(words(base, "ModernBertModel"), models.Pooling(48, "mean", include_prompt=False))


@builder
def templated_embedder(base):
    tokenizer = byte_pieces()
    tokenizer.chat_template = "{{ task }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    return chain(models.Transformer(decoder(base, "Qwen3Model", tokenizer)), models.Pooling(48, "lasttoken"))


@builder
def router(base):
    query = [words(base / "query", "GteModel"), models.Pooling(48, "cls")]
    document = [words(base / "document", "EuroBertModel"), models.Pooling(48, "mean"), models.Dense(48, 48)]
    return chain(models.Router.for_query_document(query, document), models.Normalize())


@builder
def adapter(base):
    from peft import LoraConfig

    model = chain(words(base), models.Pooling(48, "mean"))
    model.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    return model


@builder
def qwen3_reranker(base):
    tokenizer = byte_pieces()
    tokenizer.chat_template = TEMPLATE
    return st.CrossEncoder(decoder(base, "Qwen3ForCausalLM", tokenizer, tie_word_embeddings=True), device="cpu")


@builder
def masked_lm(base, class_name="BertForMaskedLM"):
    model = getattr(transformers, class_name).from_pretrained(encoders.saved(base, class_name))
    model.get_output_embeddings().bias.data -= 3  # Most logits are then below zero, so the vectors are sparse.
    model.save_pretrained(base)
    return str(base)


@builder
def splade(base):
    return st.SparseEncoder(masked_lm(base, "ModernBertForMaskedLM"), device="cpu", prompts=PROMPTS)


@builder
def summed_splade(base):
    from sentence_transformers.sparse_encoder.models import MLMTransformer, SpladePooling

    pooling = SpladePooling("sum", "log1p_relu")
    return chain(MLMTransformer(masked_lm(base)), pooling, kind=st.SparseEncoder, max_active_dims=9)


@builder
def inference_free(base):
    from sentence_transformers.sparse_encoder.models import MLMTransformer, SparseStaticEmbedding, SpladePooling

    first = MLMTransformer(masked_lm(base))
    table = SparseStaticEmbedding(first.tokenizer, torch.rand(len(first.tokenizer)))
    return chain(models.Router.for_query_document([table], [first, SpladePooling()]), kind=st.SparseEncoder, prompts={})


def marked(base, class_name, *markers):
    encoders.saved(base, class_name, vocab_size=len(tiny_models.VOCABULARY) + 2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(list(markers))
    tokenizer.save_pretrained(base)
    return str(base)


def rewrite(file, **changes):
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


@builder
def pylate(base):
    first = models.Transformer(marked(base / "first", "ModernBertModel", "[Q] ", "[D] "))
    chain(first, models.Dense(48, 16, bias=False, activation_function=None), prompts={}).save(str(base))
    listed = json.loads((base / "modules.json").read_text())
    (base / "modules.json").write_text(json.dumps([listed[0], {**listed[1], "type": "pylate.models.Dense.Dense"}]))
    dense = {"in_features": 48, "out_features": 16, "bias": False}
    (base / "1_Dense/config.json").write_text(json.dumps({**dense, "activation_function": "torch.nn.Identity"}))
    own = {"query_prefix": "[Q] ", "document_prefix": "[D] ", "query_length": 16, "document_length": 60}
    rewrite(base / "config_sentence_transformers.json", model_type="ColBERT", attend_to_expansion_tokens=False, **own)
    return str(base)


@builder
def stanford_colbert(base):
    marked(base, "BertModel", "[unused0]", "[unused1]")
    weights = {f"bert.{name}": each for name, each in load_file(base / "model.safetensors").items()}
    save_file({**weights, "linear.weight": torch.randn(16, 48)}, base / "model.safetensors", {"format": "pt"})
    rewrite(base / "config.json", architectures=["HF_ColBERT"])
    (base / "artifact.metadata").write_text('{"query_maxlen": 24, "doc_maxlen": 90, "attend_to_mask_tokens": true}')
    return str(base)


@builder
def multi_vector(base):
    from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask

    first = words(base)
    first.query_expansion = {"strategy": "min", "length": 12}
    dense = models.Dense(48, 16, module_input_name="token_embeddings")
    modules = (first, dense, MultiVectorMask(list(".,")), models.Normalize("token_embeddings"))
    return chain(*modules, kind=st.MultiVectorEncoder, similarity_fn_name="meanmaxsim")


def image_text(base, family):
    tokenizer = tiny_models.tokenizer(types=False)
    tokenizer.model_max_length = 64
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
    text = {**sizes, **ids, "vocab_size": len(tokenizer), "max_position_embeddings": 64}
    model_class, square = getattr(transformers, f"{family}Model"), {"height": 32, "width": 32}
    vision = sizes if family == "Siglip2" else {**sizes, "patch_size": 8, "image_size": 32}
    model = model_class(model_class.config_class(text_config=text, vision_config=vision))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    options = {} if family == "Siglip2" else {"size": square, "crop_size": square}
    if family == "Siglip":
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
    for part in (model, tokenizer, getattr(transformers, f"{family}ImageProcessor")(**options)):
        part.save_pretrained(base)
    return str(base)


@builder
def clip(base):
    return image_text(base, "CLIP")


@builder
def siglip(base):
    return image_text(base, "Siglip")


@builder
def siglip2(base):
    return image_text(base, "Siglip2")


@builder
def clip_in_a_subfolder(base):
    clip(base / "0_CLIPModel")
    listed = [{"idx": 0, "name": "0", "path": "0_CLIPModel", "type": "sentence_transformers.models.CLIPModel"}]
    (base / "modules.json").write_text(json.dumps(listed))
    return str(base)


@builder
def saved_clip(base):
    return chain(models.Transformer(clip(base)), models.Dense(512, 8))
