# The pip list equals pyproject.toml's dependencies and its onnx and tflite extras.
# MLflow caches the environment by this file's text.
name: eblock-nas
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - beautifulsoup4>=4.15
      - filelock>=4.7
      - gitpython<3.3
      - huggingface-hub>=2.9
      - jinja2>=3.1
      - joblib>=1.6
      - matplotlib>=3.11
      - mlflow>=3.19,<3.20
      - numba>=0.68
      - numpy>=2.5
      - openpyxl>=3.1
      - pandas>=3.1
      - pillow>=13.1
      - platformdirs>=4.16
      - psutil>=7.2
      - pyarrow>=26
      - pydantic>=2.14
      - pyyaml>=6
      - requests>=2.34
      - rich>=15
      - safetensors>=0.8
      - scikit-learn>=1.10
      - scipy>=1.18
      - sqlalchemy>=2.1
      - torch>=2.11
      - torchvision>=0.26
      - typer>=0.37
      - urllib3>=2.8
      - onnx>=1.24
      - onnxruntime>=1.32
      - ai-edge-litert>=2.5
      - flatbuffers>=26
