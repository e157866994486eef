"""Extract a structured value from an image.  Usage: python picture.py [MODEL]"""

import base64
import io
import sys
from typing import Literal

from PIL import Image, ImageDraw
from pydantic import BaseModel

import constrain


class Drawing(BaseModel):
    colour: Literal["red", "green", "blue"]
    shape: Literal["circle", "square", "triangle"]


image = Image.new("RGB", (512, 512), "white")
ImageDraw.Draw(image).ellipse((100, 100, 412, 412), fill="blue")
png_buffer = io.BytesIO()
image.save(png_buffer, "PNG")
url = "data:image/png;base64," + base64.b64encode(png_buffer.getvalue()).decode()

model_name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolVLM-256M-Instruct"
llm = constrain.load(model_name, backend="transformers", dtype="float32")
# One tile is sufficient for a small image, and is ten times as fast.
llm.processor.image_processor.do_image_splitting = False

content = [
    {"type": "image_url", "image_url": {"url": url}},
    {"type": "text", "text": "What colour and shape is this? Answer in JSON."},
]
result = constrain.generate(llm, Drawing, [{"role": "user", "content": content}], temperature=0)
print(repr(result.value))
