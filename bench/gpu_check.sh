#!/usr/bin/env bash
# Usage: bench/gpu_check.sh RESULTS_FOLDER
#
# Builds, tests, sanitizes and benchmarks on a GPU, without the network and in under eight minutes.
# Needs nvcc, compute-sanitizer, a CUDA build of PyTorch, setuptools, CMake, Ninja, pybind11, SciPy,
# pytest and Hypothesis. Every stage runs whatever became of those before it.
set -u
mkdir -p "${1:?usage: bench/gpu_check.sh RESULTS_FOLDER}" || exit
results=$(cd "$1" && pwd)
cd "$(dirname "$0")/.." || exit
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python=${PYTHON:-$(command -v python || command -v python3)}
export PYTHONPATH=$site PYTHONSAFEPATH=1 PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
: >"$results/summary.txt"

# Usage: stage NAME SECONDS COMMAND...
stage() {
  local name=$1 limit=$2 start=$SECONDS verdict=passed
  shift 2
  timeout --signal=INT --kill-after=4 "$limit" "$@" >"$results/$name.log" 2>&1 || verdict="FAILED ($?)"
  echo "$name: $verdict in $((SECONDS - start)) s" | tee -a "$results/summary.txt"
  tail -n 15 "$results/$name.log"
}

SPARSE_LINEAR_CUDA=1 stage build 100 "$python" setup.py \
  build --build-base "$site/build" --build-lib "$site" egg_info --egg-base "$site"
"$python" -m sparse_linear 2>&1 | tee -a "$results/summary.txt"

# Every test and benchmark fails if the kernels fell back.
tests=(env OMP_NUM_THREADS=4 "$python" -m pytest -q --tb=short -p no:cacheprovider)
stage tests 150 "${tests[@]}" -k "cuda and not emulator and not every_width" \
  tests/backends/test_{cuda_streams,cuda_kernels,kernels,properties}.py tests/batch/test_inputs.py \
  tests/ops/test_{addmm,gradients}.py tests/optim tests/training/test_deferred.py &
stage widths 150 "${tests[@]}" -k "cuda and every_width" tests/backends/test_kernels.py &
wait

# Without PyTorch's cache every tensor is its own allocation, whose bounds memcheck can see.
sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode=1)
small_cases=("${tests[@]:2}" tests/backends/test_cuda_kernels.py -k "not emulator and (forward or bad)")
stage memcheck 70 "${sanitizer[@]}" --tool=memcheck --report-api-errors=no "${small_cases[@]}" &
stage racecheck 70 "${sanitizer[@]}" --tool=racecheck --kernel-name kns=sl4cuda "${small_cases[@]}" &
wait

PYTHONSAFEPATH='' stage throughput 135 "$python" bench/throughput.py --device=cuda --rows=16384 \
  text10 text onehot logistic clicks cells chess tags \
  --batches=2 --seconds=0.3 --json="$results/throughput.json"

cat "$results/summary.txt"
! grep -q FAILED "$results/summary.txt"
