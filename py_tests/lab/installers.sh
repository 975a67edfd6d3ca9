#!/bin/bash
# Installs the versions of the installers that the gateway is tested with. Each gets one command, in the lab's
# installers/NAME/bin, or files for tests to serve, in NAME/files. Needs python3 with pip, and micromamba for a Node that the newest npm accepts,
# for a Python that was built for an old C library, and for the oldest that a sandbox may have. Podman comes the same way, and so does the micromamba that tests serve.
set -euo pipefail
dir=${AK_LAB_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/ak-lab}/installers
mkdir -p "$dir"
exec 9>"$dir/lock"
flock 9

node() { micromamba create -q -y -p "$1/package" -c conda-forge "nodejs=$2"; }

python() { micromamba create -q -y -p "$1/package" -c conda-forge "python=$2"; }

mamba() { micromamba create -q -y -p "$1/package" -c conda-forge "micromamba=$2"; }

podman() { micromamba create -q -y -p "$1/package" -c conda-forge "podman=$2"; }

pip() {
  python3 -m pip install -q --disable-pip-version-check --root-user-action=ignore --target "$1/package" "pip==$2"
  # The first `python` on PATH is the sandbox's, so this installs there, as the sandbox's own pip does.
  # Bytecode is turned on, since compiling pip on every run takes longer than a small install.
  wrap "$1/bin/pip" "env PYTHONDONTWRITEBYTECODE= python '$1/package/pip/__pip-runner__.py'"
}

from_npm() {
  PATH=$dir/node/package/bin:$PATH command npm install --silent --global --no-audit --prefix "$1/package" "$2"
}

npm() {
  from_npm "$1" "npm@$2"
  wrap "$1/bin/npm" "'$dir/node/package/bin/node' '$1/package/lib/node_modules/npm/bin/npm-cli.js'"
}

pnpm() {
  from_npm "$1" "pnpm@$2"
  wrap "$1/bin/pnpm" "'$1/package/bin/pnpm'"
}

yarn() {
  from_npm "$1" "$2"
  wrap "$1/bin/yarn" "'$1/package/bin/yarn'"
}

# A tool in an environment of its own.
python_tool() {
  local program=${2%%[[=]*}
  python3 -m venv --without-pip "$1/package"
  python3 -m pip --python "$1/package/bin/python" install -q --disable-pip-version-check "$2"
  wrap "$1/bin/$program" "'$1/package/bin/$program'"
}

# For the Python that the tests run on, which a bubblewrap sandbox has too.
wheels() {
  local interpreter
  interpreter=$("$(dirname "$0")/../../scripts/find-python" 3.12 3.13)
  python3 -m pip --python "$interpreter" download -q --disable-pip-version-check --only-binary :all: --dest "$1/files" ${2//,/ }
}

tarball() {
  mkdir -p "$1/files"
  command npm pack --silent --pack-destination "$1/files" "$2" >/dev/null
}

wrap() {
  mkdir -p "$(dirname "$1")"
  printf '#!/bin/sh\nexec %s "$@"\n' "$2" >"$1"
  chmod +x "$1"
}

while read -r name tool version; do
  [[ $(cat "$dir/$name/version" 2>/dev/null) != "$version" ]] || continue
  rm -rf "${dir:?}/$name"
  "$tool" "$dir/$name" "$version" </dev/null >&2
  echo "$version" >"$dir/$name/version"
done <<END
node node 24.16.0
conda python 3.12
python-oldest python 3.8
pip-oldest pip 23.2.1
pip-newest pip 26.3.1
npm-oldest npm 10.9.11
npm-newest npm 12.2.3
pnpm pnpm 12.30.1
yarn yarn yarn@1.22.22
yarn-later yarn @yarnpkg/cli-dist@4.9.2
poetry python_tool poetry==2.5.4
pdm python_tool pdm[locked]==2.29.3
pipenv python_tool pipenv==2026.14.2
poetry-files wheels poetry==2.5.4
uv-files wheels uv==0.14.0
setuptools-files wheels setuptools==80.9.0,wheel==0.45.1
pnpm-files tarball pnpm@10.34.10
micromamba mamba 2.9.0
micromamba-older mamba 2.8.1
podman podman 5.8.2
END
