"""These are real architectures with random weights, for the tasks whose trained models are too large for a test."""

import json
import string

import torch
import transformers as t

from tests.helpers.tiny_models import CHARACTERS

LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = {**LAYERS, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[MASK]", "[EMPTY]", *CHARACTERS, *("##" + x for x in CHARACTERS), "[SEP]"]
TEXT = {**LAYERS, "vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": len(WORDS) - 1}
LABELS = {"id2label": dict(enumerate(["ant", "bee", "cat", "dog", "eel", "fox"]))}
WAVES = {**LAYERS, "conv_dim": (16,) * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
MASKED_WAVES = {**WAVES, "feat_extract_norm": "layer", "do_stable_layer_norm": True}
BUILDERS = {}


def builder(function):
    BUILDERS[function.__name__] = function
    return function


def build(name, folder):
    torch.manual_seed(0)
    for part in BUILDERS[name](folder):
        if isinstance(part, torch.nn.Module) and name not in ("vits", "swin2sr"):
            for weights in part.parameters():  # Larger weights make inputs move outputs by more than the tolerance.
                if weights.ndim > 1:
                    torch.nn.init.normal_(weights, std=(len(weights) / weights.numel()) ** 0.5)
        part.save_pretrained(folder)
    # Both majors of transformers read these, whichever wrote the rest.
    for file in folder.glob("tokenizer_config.json"):
        config = json.loads(file.read_text())
        file.write_text(json.dumps({key: value for key, value in config.items() if key != "extra_special_tokens"}))
    return folder


def word_pieces(folder, kind=t.BertTokenizer, **options):
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return kind.from_pretrained(folder, **{"model_max_length": 128, **options})


def untyped_pieces(folder):
    return word_pieces(folder, model_input_names=["input_ids", "attention_mask"])


@builder
def bart_nli(folder):
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 64))}
    labels = dict(enumerate(["contradiction", "neutral", "entailment"]))
    ids = {name: TEXT[name] for name in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")}
    config = t.BartConfig(d_model=32, max_position_embeddings=128, id2label=labels, **sizes, **ids)
    config.label2id = {label: at for at, label in labels.items()}
    return t.BartForSequenceClassification(config), untyped_pieces(folder)


@builder
def m2m100(folder):
    letters = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", *CHARACTERS]
    tokenizer = t.NllbTokenizer({token: at for at, token in enumerate(letters)}, [], model_max_length=128)
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 64))}
    config = t.M2M100Config(d_model=32, vocab_size=len(tokenizer), tie_word_embeddings=False, **sizes)
    return t.M2M100ForConditionalGeneration(config), tokenizer


@builder
def tapas(folder):
    labels = dict(enumerate(["NONE", "SUM", "AVERAGE", "COUNT"]))
    config = t.TapasConfig(**TEXT, num_aggregation_labels=4, aggregation_labels=labels, no_aggregation_label_index=0)
    model = t.TapasForQuestionAnswering(config)
    torch.nn.init.normal_(model.output_weights)
    torch.nn.init.normal_(model.column_output_weights)
    return model, word_pieces(folder, t.TapasTokenizer)


@builder
def resnet(folder):
    config = t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **LABELS)
    return t.ResNetForImageClassification(config), t.ConvNextImageProcessor(size={"shortest_edge": 32})


@builder
def clip(folder):
    heads = {"num_attention_heads": 2}  # The native engine needs heads of 16.
    config = t.CLIPConfig(text_config=TEXT | heads, vision_config=VISION | heads, projection_dim=16)
    return (
        t.CLIPModel(config),
        untyped_pieces(folder),
        t.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE),
    )


@builder
def owlvit(folder):
    text = {**TEXT, "max_position_embeddings": 16}
    config = t.OwlViTConfig(text_config=text, vision_config=VISION, projection_dim=32)
    return t.OwlViTForObjectDetection(config), untyped_pieces(folder), t.OwlViTImageProcessor(size=SQUARE)


@builder
def segformer(folder):
    config = t.SegformerConfig(hidden_sizes=[8, 16, 20, 32], depths=[1] * 4, decoder_hidden_size=16, **LABELS)
    return t.SegformerForSemanticSegmentation(config), t.SegformerImageProcessor(size={"height": 64, "width": 64})


@builder
def dpt(folder):
    sizes = {"neck_hidden_sizes": [8, 8, 16, 16], "fusion_hidden_size": 16, "backbone_out_indices": [0, 1, 2, 3]}
    config = t.DPTConfig(**{**VISION, "num_hidden_layers": 4, "patch_size": 16}, **sizes)
    return t.DPTForDepthEstimation(config), t.DPTImageProcessor(size=SQUARE)


def _blip(kind, folder):
    text = {**TEXT, "sep_token_id": TEXT["eos_token_id"], "encoder_hidden_size": 32}
    config = t.BlipConfig(text_config=text, vision_config=VISION, projection_dim=32)
    return kind(config), untyped_pieces(folder), t.BlipImageProcessor(size=SQUARE)


@builder
def blip_captions(folder):
    return _blip(t.BlipForConditionalGeneration, folder)


@builder
def blip_answers(folder):
    return _blip(t.BlipForQuestionAnswering, folder)


@builder
def vilt(folder):
    config = t.ViltConfig(**VISION, vocab_size=len(WORDS), **LABELS)
    processor = t.ViltImageProcessor(size={"shortest_edge": 32}, size_divisor=8)
    return t.ViltForQuestionAnswering(config), word_pieces(folder), processor


@builder
def layoutlm(folder):
    return t.LayoutLMForQuestionAnswering(t.LayoutLMConfig(**TEXT)), word_pieces(folder)


@builder
def llava(folder):
    tokenizer = untyped_pieces(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    text = t.LlamaConfig(**{**TEXT, "vocab_size": len(tokenizer)}, max_position_embeddings=256)
    config = t.LlavaConfig(
        vision_config=t.CLIPVisionConfig(**VISION), text_config=text, image_token_index=len(WORDS), image_seq_length=16
    )
    template = (
        "{% for m in messages %}{{ m.role }}: {% for p in m.content %}"
        "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %} {% endfor %}A:"
    )
    pictures = t.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = t.LlavaProcessor(pictures, tokenizer, patch_size=8, chat_template=template, **options)
    return t.LlavaForConditionalGeneration(config), processor


@builder
def swin2sr(folder):
    config = t.Swin2SRConfig(embed_dim=12, depths=[2], num_heads=[2], upscale=2)
    return t.Swin2SRForImageSuperResolution(config), t.Swin2SRImageProcessor()


@builder
def videomae(folder):
    config = t.VideoMAEConfig(**VISION, num_frames=4, **LABELS)
    processor = t.VideoMAEImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    return t.VideoMAEForVideoClassification(config), processor


@builder
def sound_classifier(folder):
    config = t.Wav2Vec2Config(**MASKED_WAVES, classifier_proj_size=16, **LABELS)
    return t.Wav2Vec2ForSequenceClassification(config), t.Wav2Vec2FeatureExtractor(return_attention_mask=True)


@builder
def masked_ctc(folder):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({letter: at for at, letter in enumerate(letters)}))
    model = t.Wav2Vec2ForCTC(t.Wav2Vec2Config(**MASKED_WAVES, vocab_size=len(letters)))
    return model, t.Wav2Vec2CTCTokenizer(folder / "vocab.json"), t.Wav2Vec2FeatureExtractor(return_attention_mask=True)


@builder
def clap(folder):
    sizes = {"depths": [1, 1, 1, 1], "num_attention_heads": [1, 1, 2, 2], "patch_embeds_hidden_size": 8}
    config = t.ClapConfig(text_config=TEXT, audio_config={**sizes, "hidden_size": 64}, projection_dim=16)
    return t.ClapModel(config), untyped_pieces(folder), t.ClapFeatureExtractor(truncation="rand_trunc")


def _vits(folder, noise):
    letters = ["_", "<pad>", " ", *string.ascii_lowercase]
    (folder / "vocab.json").write_text(json.dumps({letter: at for at, letter in enumerate(letters)}))
    config = t.VitsConfig(
        hidden_size=16,
        num_hidden_layers=1,
        ffn_dim=16,
        flow_size=16,
        spectrogram_bins=16,
        upsample_initial_channel=32,
        upsample_rates=[8, 4],
        upsample_kernel_sizes=[16, 8],
        vocab_size=len(letters) + 1,
        noise_scale=noise,
        noise_scale_duration=noise,
        num_speakers=2,
        speaker_embedding_size=4,
    )
    return t.VitsModel(config), t.VitsTokenizer(folder / "vocab.json", phonemize=False)


@builder
def vits(folder):
    return _vits(folder, 0.0)


@builder
def noisy_vits(folder):
    return _vits(folder, 0.6)


@builder
def musicgen(folder):
    text = t.T5Config(vocab_size=len(WORDS), d_model=32, d_ff=32, d_kv=8, num_layers=1, num_heads=4)
    codec = t.EncodecConfig(hidden_size=16, num_filters=2, codebook_size=64, codebook_dim=16, num_lstm_layers=1)
    ids = {"vocab_size": 64, "pad_token_id": 64, "bos_token_id": 64}
    decoder = t.MusicgenDecoderConfig(hidden_size=32, num_hidden_layers=1, ffn_dim=32, num_codebooks=2, **ids)
    parts = {"text_encoder": text.to_dict(), "audio_encoder": codec.to_dict(), "decoder": decoder.to_dict()}
    model = t.MusicgenForConditionalGeneration(t.MusicgenConfig(**parts))
    for layer in model.audio_encoder.quantizer.layers:
        torch.nn.init.normal_(layer.codebook.embed)
    model.generation_config = t.GenerationConfig(
        max_length=20, guidance_scale=3.0, decoder_start_token_id=64, pad_token_id=64, bos_token_id=64
    )
    return model, untyped_pieces(folder)


@builder
def stable_diffusion(folder):
    import diffusers as d

    unet = d.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=32,
    )
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    vae = d.AutoencoderKL(block_out_channels=(8,) * 4, norm_num_groups=4, **blocks)
    letters = [*CHARACTERS, *(x + "</w>" for x in CHARACTERS), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = t.CLIPTokenizer({token: at for at, token in enumerate(letters)}, [], model_max_length=77)
    encoder = t.CLIPTextModel(t.CLIPTextConfig(**LAYERS, vocab_size=len(letters), eos_token_id=len(letters) - 1))
    scheduler = d.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
    return [d.StableDiffusionPipeline(vae, encoder, tokenizer, unet, scheduler, None, None, None, False)]
