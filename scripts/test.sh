#!/usr/bin/env bash
# Installs what the tests need, then runs the linters and the tests.
#   scripts/test.sh            every kind of test, and a sample of the longest
#   scripts/test.sh --all      with every family in vLLM and every GPU's compilation
#   scripts/test.sh --quick    without downloads, vLLM, Ray, llama.cpp or the compilation for GPUs
# Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
TORCH=torch==2.13.0
VLLM=${VLLM:-vllm==0.33.0}

environment() {
    [[ -x $1/bin/uv ]] || { python3 -m venv "$1" && "$1/bin/pip" install --quiet --no-compile "$TORCH" uv; }
}

# vLLM's official wheel on a CPU: without the packages and libraries that only a GPU needs.
vllm_environment() {
    [[ -e .venv-vllm/$VLLM ]] && return
    rm -rf .venv-vllm
    environment .venv-vllm
    local install=(.venv-vllm/bin/uv pip install --quiet --python .venv-vllm)
    "${install[@]}" --no-deps "$VLLM"
    sed -n 's/^Requires-Dist: //p' .venv-vllm/lib/python3*/site-packages/vllm-*.dist-info/METADATA |
        grep -viE 'extra ==|^(torch|pynv|nvidia|nvtx|flashinfer|apache-tvm|tilelang|fastsafe|instanttensor|quack|tokenspeed|humming)' |
        "${install[@]}" --requirements - "$TORCH"
    # Models with a vision tower import torchvision, whose compiled part does not load beside a CPU build of torch.
    "${install[@]}" --no-deps 'torchvision==0.28.*'
    find .venv-vllm/lib/python3*/site-packages/torchvision -name _meta_registrations.py -exec sh -c 'rm "$0" && touch "$0"' {} \;
    find .venv-vllm/lib/python3*/site-packages/vllm -name '*.so' -delete
    touch ".venv-vllm/$VLLM"
}

# Without micromamba, the one test that runs llama.cpp's tools looks for them on the PATH.
llama_cpp() {
    [[ -d .venv-llama ]] || ! command -v micromamba >/dev/null ||
        micromamba create --quiet --yes --prefix "$PWD/.venv-llama" --channel conda-forge 'llama.cpp=*=cpu*' >/dev/null
}

unset PYTHONDONTWRITEBYTECODE
environment .venv-test
.venv-test/bin/uv pip install --quiet --python .venv-test --editable '.[test]' "$TORCH"
if [[ ${1:-} == --quick ]]; then
    set -- -m 'not slow and not sweep' "${@:2}"
else
    vllm_environment
    llama_cpp
    if [[ ${1:-} == --all ]]; then shift; else set -- -m 'not sweep' "$@"; fi
fi
export PATH="$PWD/.venv-test/bin:$PATH:$PWD/.venv-llama/bin"
# Tracked files only: a clone may also hold quantized models, whose cards and code are not ours.
git ls-files -z '*.py' '*.md' pyproject.toml | xargs -0 ruff check
git ls-files -z '*.py' '*.md' | xargs -0 ruff format --check
mypy
lint-imports
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadgroup "$@"
