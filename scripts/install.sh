#!/usr/bin/env bash
# Usage, from the repository root: scripts/install.sh VENV ARGUMENT...
# Runs `uv pip install ARGUMENT...` in VENV at the pinned versions. Installs uv, Python and VENV if they are missing.
set -euo pipefail

venv=$1
shift
python_version=$(<.python-version)
# Like pip, trust the system's certificates, which a site's proxy needs.
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-true}
# A search starts dozens of processes. Where they cannot write bytecode, each would compile all of its imports.
export UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE:-true}

exit_with_error() {
    echo "Error: $*" >&2
    exit 1
}

install_uv() {
    local root=$PWD
    # In the repository, pyenv's python3 follows .python-version, and fails if pyenv lacks that version.
    (cd / && python3 -m venv --clear "$root/.uv") &&
        .uv/bin/python -m pip install --quiet --constraint constraints.txt uv
}

has_required_python() {
    [[ $("$venv/bin/python" --version 2>/dev/null) == "Python $python_version."* ]]
}

create_venv() {
    if [[ -e $venv/pyvenv.cfg ]]; then
        [[ $venv == .venv ]] ||
            exit_with_error "VENV=$venv does not have Python $python_version. Delete it, or set another VENV."
        echo "Replacing .venv, which does not have Python $python_version." >&2
        set -- --clear
    fi
    "$uv" venv --quiet --seed --python "$python_version" "$@" "$venv" ||
        exit_with_error \
            "cannot create $venv. If uv cannot download Python $python_version, put python$python_version on PATH."
}

install_packages() {
    "$uv" pip install --python "$venv/bin/python" --constraint constraints.txt "$@"
}

if ! uv=$(command -v uv); then
    uv=.uv/bin/uv
    [[ -x $uv ]] || install_uv || exit_with_error "cannot install uv with python3's venv and pip. Put uv on PATH."
fi
has_required_python || create_venv

# PyPI's torch for Linux requires gigabytes of CUDA libraries. PyTorch's index has CPU and driver-specific builds.
if [[ -z ${UV_TORCH_BACKEND:-} && " $* " != *" --no-deps "* ]]; then
    # With --reinstall, uv queries the index even if torch is installed.
    if UV_HTTP_RETRIES=1 install_packages --dry-run --reinstall --torch-backend auto torch &>/dev/null; then
        export UV_TORCH_BACKEND=auto
    else
        echo "PyTorch's index is unreachable or has no matching build. Installing torch from the default index." >&2
    fi
fi
install_packages "$@"
