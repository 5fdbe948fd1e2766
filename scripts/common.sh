# shellcheck shell=bash
# Sourced by the commands that set themselves up. Python packages go to .tools/ in the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

step() { echo "==> $* (at $SECONDS s)" >&2; }

# python_with FILE: puts a virtual environment that has FILE's packages first on PATH.
python_with() {
  local venv=$PWD/.tools/venv stamp
  stamp=$venv/$(basename "$1").$(cat requirements*.txt | cksum | cut -d' ' -f1)
  if [[ ! -e $stamp ]]; then
    step "installing $1"
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "JAX needs Python 3.11 or newer as python3")'
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --requirement "$1"
    touch "$stamp"
  fi
  export PATH=$venv/bin:$PATH PYTHONPATH=$PWD/tests/lab
}

# --install-system-packages, as the first argument, allows apt. Nothing else changes the machine outside the checkout.
may_install=
if [[ ${1:-} == --install-system-packages ]]; then may_install=1 && shift; fi

# outside_programs DEBIAN_PACKAGE...: etcd, Kubernetes, MinIO and more. What needs one that cannot be had says so.
outside_programs() {
  step "installing outside programs in .tools"
  local exports
  if exports=$(tests/lab/cluster/tools up); then eval "$exports"; else step "some are missing; what needs them is skipped"; fi
  [[ -z $may_install ]] || tests/lab/cluster/tools system "$@" || step "could not install the system packages"
}

everything=(--locked --workspace --all-features)

# build_for_tests: the binary and the stand-in in target/debug, and the wheel in dist.
build_for_tests() {
  export CARGO_TARGET_DIR=$PWD/target
  step "building"
  cargo build "${everything[@]}" --bins --examples
  maturin build --quiet --profile dev --auditwheel skip --compression-method stored --out dist
}
