channels:
- conda-forge
dependencies:
- python=3.14.8
- pip
- pip:
  - mlflow==3.19.0
  - torch
name: mlflow-env
