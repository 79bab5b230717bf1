# shellcheck shell=bash
# Finds the programs that tests and checks need. `install_missing` names the rest, and then gets them.

TOOLS=$(realpath -m "${CARGO_TARGET_DIR:-target}/tools")

fail() {
  echo "error: $*" >&2
  exit 1
}

apt_install() {
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  command -v apt-get >/dev/null &&
    "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

missing_programs=() missing_from_apt=() missing_from_pypi=() missing_from_conda=()

# need PROGRAM DEBIAN_PACKAGE
need() {
  command -v "$1" >/dev/null && return
  missing_programs+=("$1")
  missing_from_apt+=("$2")
}

# from_pypi NAME==VERSION is unpacked into $TOOLS/NAME==VERSION
from_pypi() {
  [[ -d $TOOLS/$1 ]] && return
  missing_from_pypi+=("$1")
  python3 -m pip --version >/dev/null 2>&1 || missing_from_apt+=(python3-pip)
}

# from_conda PROGRAM PACKAGE=VERSION is put on PATH
from_conda() {
  PATH=$PATH:$TOOLS/$2/bin
  command -v "$1" >/dev/null || missing_from_conda+=("$2")
}

announce() {
  (($# == 1)) || echo "will install $1: ${*:2}" >&2
}

install_missing() {
  announce "with apt, for the whole machine" "${missing_from_apt[@]}"
  announce "from PyPI, into $TOOLS" "${missing_from_pypi[@]}"
  announce "from conda-forge, into $TOOLS" "${missing_from_conda[@]}"
  local name
  ((${#missing_from_apt[@]} == 0)) || apt_install "${missing_from_apt[@]}" || true
  for name in "${missing_programs[@]}"; do
    command -v "$name" >/dev/null || fail "$name is needed and could not be installed: put it on PATH"
  done
  for name in "${missing_from_pypi[@]}"; do
    python3 -m pip install --quiet --disable-pip-version-check --target "$TOOLS/$name" "$name" ||
      fail "$name is needed and could not be installed with pip"
  done
  for name in "${missing_from_conda[@]}"; do
    micromamba create --yes --quiet --prefix "$TOOLS/$name" --channel conda-forge "$name" ||
      fail "$name is needed: put it on PATH, or install micromamba"
  done
  missing_programs=() missing_from_apt=() missing_from_pypi=() missing_from_conda=()
}

# Debian's are too old for the clients.
need_go_and_node() {
  from_conda go go=1.26
  from_conda node nodejs=22
}

# For the TypeScript client's compiler, tests and linter.
install_node_modules() {
  local client=clients/typescript
  [[ $client/node_modules/.package-lock.json -nt $client/package-lock.json ]] ||
    npm --prefix $client ci --silent --no-audit --no-fund || fail "$client needs its packages from npm"
}
