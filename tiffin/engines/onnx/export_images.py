"""Writes an image classifier as ONNX, for the one size that its processor makes, and checks it against torch."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image

from tiffin.engines import probes
from tiffin.engines.exports.cache import NoExport
from tiffin.engines.model import ModelSource
from tiffin.engines.onnx import session


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=pixel_values).logits


def write_checked(pipeline: Any, source: ModelSource, folder: Path) -> str:
    pictures = (
        Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 50),
        Image.linear_gradient("L").resize((200, 500)),
        Image.radial_gradient("L"),
    )
    inputs = [pipeline.preprocess(picture.convert("RGB")) for picture in pictures]
    if any(
        list(each) != ["pixel_values"] or each["pixel_values"].shape != inputs[0]["pixel_values"].shape
        for each in inputs
    ):
        raise NoExport("the model's inputs vary with the image")
    pixels = torch.cat([each["pixel_values"] for each in inputs])
    network = _Logits(pipeline.model).eval()
    with torch.no_grad():
        wanted = [network(row[None])[0].numpy() for row in pixels]
    program = torch.onnx.export(
        network, (pixels[:2],), input_names=["pixel_values"], dynamic_shapes=[{0: "batch"}], dynamo=True, verbose=False
    )
    assert program is not None
    program.save(folder / session.GRAPH, external_data=True)
    export = session.open_graph(folder, source)
    for rows in (1, len(pixels)):
        if not probes.agree(list(export.run(None, {"pixel_values": pixels[:rows].numpy()})[0]), wanted[:rows]):
            raise NoExport("the ONNX export's answers differ from torch's")
    return "plain"
