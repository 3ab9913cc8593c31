"""These are real architectures with random weights, small enough to build in a moment."""

import string

import tokenizers
import torch
import transformers
from tokenizers.processors import TemplateProcessing

POSITIONS = 96
SPECIALS = {"unk_token": "[UNK]", "pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
CHARACTERS = string.ascii_letters + string.digits + string.punctuation
VOCABULARY = [*SPECIALS.values(), *CHARACTERS, *("##" + each for each in CHARACTERS)]


def tokenizer(framed=True, types=True):
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece({t: at for at, t in enumerate(VOCABULARY)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    if not framed:  # A decoder's tokenizer has no special tokens and no padding.
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, unk_token="[UNK]", model_input_names=["input_ids", "attention_mask"]
        )
    core.post_processor = TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    names = ["input_ids", *["token_type_ids"] * types, "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **SPECIALS)


def save(folder, class_name, own_tokenizer=None, seed=0, **changes):
    model_class = getattr(transformers, class_name)
    own_tokenizer = own_tokenizer or tokenizer()
    config = {
        "vocab_size": len(own_tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": POSITIONS,
        "pad_token_id": own_tokenizer.pad_token_id,
        "initializer_range": 0.3,  # Larger weights make inputs move outputs by more than the tolerance.
    }
    torch.manual_seed(seed)
    model_class(model_class.config_class(**{**config, **changes})).save_pretrained(folder)
    own_tokenizer.save_pretrained(folder)
    return folder
