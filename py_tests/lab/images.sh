#!/bin/bash
# Builds the test images in the current Docker engine, with no image registry.
#   ak-lab/full      python, pip, node and npm; no ps or pkill, like the slim python images
#   ak-lab/busybox   a shell and no python
#   ak-lab/noshell, ak-lab/nonroot, ak-lab/seeded   variants of full
#   ak-lab/managed   has PEP 668's marker, as stock Debian does; ak-lab/unlocked overrides it in pip.conf
#   ak-lab/venv      its python is a virtual environment
#   ak-lab/preset    has installer settings and a /node_modules of its own
# The first two need root, on Debian. Elsewhere, tag images of your own with those names.
set -euo pipefail
has() { docker image inspect "ak-lab/$1" >/dev/null 2>&1; }
import() { tar -C "$root" -c . | docker import -c 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' - "ak-lab/$1"; }

variant() { # name, a command that makes it from full, and changes to its config
  has "$1" && return
  local container
  container=$(docker create --network none ak-lab/full /bin/sh -c "$2")
  docker start --attach "$container"
  docker commit "${@:3}" "$container" "ak-lab/$1"
  docker rm "$container"
}

if ! has full || ! has busybox; then
  "$(dirname "$0")/apt.sh" debootstrap busybox-static
  scratch=$(mktemp -d)
  trap 'rm -rf --one-file-system "$scratch"' EXIT
  root=$scratch/full
  debootstrap --variant=minbase --include=python3,python3-pip,python3-venv,python-is-python3,ca-certificates bookworm "$root" >/dev/null
  rm -f "$root"/usr/lib/python3*/EXTERNALLY-MANAGED "$root"/var/cache/apt/archives/*.deb
  cp "$(node -p process.execPath)" "$root/usr/local/bin/node"
  mkdir -p "$root/usr/local/lib/node_modules"
  cp -r "$(dirname "$(dirname "$(readlink -f "$(command -v npm)")")")" "$root/usr/local/lib/node_modules/npm"
  ln -s ../lib/node_modules/npm/bin/npm-cli.js "$root/usr/local/bin/npm"
  import full
  root=$scratch/busybox
  mkdir -p "$root"/{bin,tmp}
  cp "$(command -v busybox)" "$root/bin/"
  chroot "$root" /bin/busybox --install -s /bin
  import busybox
fi
variant noshell 'rm -f /usr/bin/sh /usr/bin/dash /usr/bin/bash /usr/bin/rbash /usr/bin/sleep'
variant nonroot : --change 'USER 1234:1234'
variant seeded 'mkdir /workspace && echo shipped >/workspace/file'
mark='printf "[externally-managed]\nError=Use apt.\n" >"$(python -c "import sysconfig; print(sysconfig.get_path(\"stdlib\"))")/EXTERNALLY-MANAGED"'
variant managed "$mark"
variant unlocked "$mark"' && printf "[global]\nbreak-system-packages = true\n" >/etc/pip.conf'
variant venv 'python -m venv /opt/venv' --change 'ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin'
variant preset 'mkdir -p /node_modules/shipped /usr/local/etc && echo "module.exports = 7" >/node_modules/shipped/index.js &&
  echo @lab:registry=http://127.0.0.1:1/ >/root/.npmrc && echo @other:registry=http://127.0.0.1:1/ >/usr/local/etc/npmrc' \
  --change 'ENV PIP_NO_INDEX=1 UV_OFFLINE=1 NPM_CONFIG_OFFLINE=true'
