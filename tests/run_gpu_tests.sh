#!/usr/bin/env bash
# Runs the GPU tests. `make test-gpu` calls it.
#
# If the installed llama.cpp cannot offload, a separate build with GPU support is created: for CUDA
# if it is installed, otherwise for Vulkan. Without a GPU, Vulkan runs on the Mesa software device.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$PWD/.venv
build_directory=$venv/llama.cpp-gpu

can_offload() {
    "$venv/bin/python" -c 'import llama_cpp; exit(not llama_cpp.llama_supports_gpu_offload())' 2>/dev/null
}

install_vulkan() {
    local packages=(glslc libvulkan-dev mesa-vulkan-drivers spirv-headers)
    local sudo_prefix=()
    [ "$(id -u)" = 0 ] || sudo_prefix=(sudo)
    if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
        "${sudo_prefix[@]}" apt-get update -qq
        "${sudo_prefix[@]}" apt-get install -y -qq "${packages[@]}"
    fi
}

build_llama_cpp() {
    local flags=(-DBUILD_SHARED_LIBS=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF)
    flags+=(-DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF)
    if command -v nvcc >/dev/null && nvidia-smi --list-gpus >/dev/null 2>&1; then
        flags+=(-DGGML_CUDA=ON)
    else
        install_vulkan
        flags+=(-DGGML_VULKAN=ON)
        if ! grep -qs 'define VK_VERSION_1_4' /usr/include/vulkan/vulkan_core.h; then
            echo "This system's Vulkan headers are too old, so micromamba fetches newer ones."
            micromamba create --yes --quiet --prefix "$build_directory-headers" -c conda-forge libvulkan-headers
            flags+=("-DVulkan_INCLUDE_DIR=$build_directory-headers/include")
        fi
    fi
    echo "Building llama.cpp for the GPU. That takes about 15 minutes on one core."
    "$venv/bin/pip" install --quiet cmake ninja
    export PATH=$venv/bin:$PATH
    cmake -S "$venv/llama.cpp" -B "$build_directory" -G Ninja "${flags[@]}" >/dev/null
    cmake --build "$build_directory" --target llama mtmd --parallel "${JOBS:-$(nproc)}" >/dev/null
    touch "$build_directory/built"
}

if ! can_offload; then
    [ -e "$build_directory/built" ] || build_llama_cpp
    export LLAMA_CPP_LIB_PATH=$build_directory/bin MTMD_CPP_LIB=$build_directory/bin
fi
# llama.cpp ignores a software device unless it is selected explicitly.
can_offload || export GGML_VK_VISIBLE_DEVICES=0
can_offload || { echo "llama.cpp finds no device to offload to." >&2; exit 1; }
"$venv/bin/constrain" info
exec "$venv/bin/pytest" -m gpu "$@"
