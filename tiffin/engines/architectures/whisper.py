"""Whisper has mBART's layers, and embeds audio with two convolutions."""

from tiffin.engines.architectures import bart
from tiffin.engines.architectures.spec import Config, Dense, Embeddings, Head, Spec

MODEL_TYPES = ("whisper",)


def seq2seq(config: Config) -> tuple[Spec, Spec]:
    sound = Embeddings(None, "encoder.embed_positions.weight", convolutions=("encoder.conv1", "encoder.conv2"))
    text = Embeddings("decoder.embed_tokens", "decoder.embed_positions.weight")
    encoder = bart.stack(config, "encoder", sound, pre_norm=True, head=Head())
    return encoder, bart.stack(config, "decoder", text, pre_norm=True, head=Head(steps=(Dense("proj_out"),)))
