service: "service:Front"
# Not "tiffin": BentoML first tries a tag as a module, and would serve any installed copy instead of the bento's.
name: tiffin-server
description: "file: ./README.md"
# Listed and anchored: the default would ship .env, tests and virtual environments.
include:
  - /service.py
  - /tiffin/
  - /handlers/
  - /env/*.env
  - /examples/prompts/prompts.yaml
  - /LICENSE
exclude:
  - __pycache__/
python:
  # Locking would record the builder's package index in the bento.
  lock_packages: false
  packages:
    - "accelerate>=1.8"
    - "aiohttp>=3.9"
    - "av>=14"
    - "bentoml==1.4.40"
    - "click>=8"
    - "defusedxml>=0.7"
    - "diffusers>=0.39"
    - "filelock>=3.13"
    - "gguf>=0.19"
    - "greenlet>=3.1"
    - "httptools>=0.6.3"
    - "huggingface-hub>=0.36"
    - "jinja2>=3.1.6"
    - "llguidance>=1.3"
    - "llvmlite>=0.44"
    - "ml-dtypes>=0.5"
    - "msgpack>=1.1"
    - "numba>=0.61"
    - "numpy>=1.26"
    - "onnx>=1.18"
    - "onnxruntime>=1.23"
    - "onnxscript>=0.5"
    - "openpyxl>=3.1"
    - "opentelemetry-api>=1.20"
    - "opentelemetry-instrumentation-asgi>=0.41b0"
    - "orjson>=3.10"
    - "pandas>=2.2"
    - "peft>=0.17"
    - "pillow>=11"
    - "pillow-heif>=1.1"
    - "prometheus-client>=0.20"
    - "protobuf>=4.25"
    - "psutil>=6"
    - "pyarrow>=17"
    - "pydantic>=2.9"
    - "pydantic-settings>=2.6"
    - "python-dotenv>=1"
    - "python-multipart>=0.0.18"
    - "pyyaml>=6"
    - "safetensors>=0.4.3"
    - "scipy>=1.12"
    - "sentence-transformers>=5.1"
    - "sentencepiece>=0.2"
    - "starlette>=0.40"
    - "timm>=1.0.19"
    - "tokenizers>=0.22"
    - "torch>=2.8"
    - "torchvision>=0.23"
    - "tqdm>=4.66"
    - "transformers>=4.57.1,<6"
    - "uvicorn>=0.35"
    - "uvloop>=0.21; sys_platform != 'win32'"
    - "webencodings>=0.5"
    - "yarl>=1.9"
