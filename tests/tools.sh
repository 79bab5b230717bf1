# shellcheck shell=bash
# Finds or installs the programs that tests and checks need.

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

# need PROGRAM DEBIAN_PACKAGE
need() {
  command -v "$1" >/dev/null && return
  echo "installing $2" >&2
  apt_install "$2" || true
  command -v "$1" >/dev/null || fail "$1 is needed and could not be installed: put it on PATH"
}

# from_pypi NAME==VERSION unpacks it into $TOOLS/NAME==VERSION
from_pypi() {
  [[ -d $TOOLS/$1 ]] && return
  python3 -m pip --version >/dev/null 2>&1 || apt_install python3-pip || true
  python3 -m pip install --quiet --disable-pip-version-check --target "$TOOLS/$1" "$1" ||
    fail "$1 is needed and could not be installed with pip"
}

# from_conda PROGRAM PACKAGE=VERSION puts it on PATH
from_conda() {
  command -v "$1" >/dev/null && return
  [[ -x $TOOLS/$1/bin/$1 ]] ||
    micromamba create --yes --quiet --prefix "$TOOLS/$1" --channel conda-forge "$2" ||
    fail "$1 is needed: put it on PATH, or install micromamba"
  PATH=$PATH:$TOOLS/$1/bin
}
