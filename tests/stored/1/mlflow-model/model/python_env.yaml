python: 3.14.8
build_dependencies:
- pip
- setuptools==84.2.1
- wheel
dependencies:
- -r requirements.txt
