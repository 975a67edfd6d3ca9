#!/bin/bash
# A real Docker engine for the tests, in a network namespace of its own. Needs root, on Debian.
#   engine.sh up      install and start it, and print its DOCKER_HOST
#   engine.sh down    stop it; its images are kept
set -euo pipefail
DIR=${AK_LAB_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/ak-lab}/engine NAME=ak-lab-engine
export DOCKER_HOST=unix://$DIR/docker.sock

is_up() { docker info >/dev/null 2>&1; }

up() {
  is_up && return
  "$(dirname "$0")/apt.sh" docker.io iproute2 iptables
  mkdir -p "$DIR"
  nsenter --net="/run/netns/$NAME" true 2>/dev/null || { ip netns del "$NAME" 2>/dev/null || true; ip netns add "$NAME"; }
  ip -n "$NAME" link set lo up
  # An engine that was killed leaves ids that may now be other processes'.
  rm -f "$DIR/pid" "$DIR/exec/containerd/containerd.pid"
  nsenter --net="/run/netns/$NAME" setsid -f dockerd -H "$DOCKER_HOST" --data-root "$DIR/data" \
    --exec-root "$DIR/exec" --pidfile "$DIR/pid" </dev/null >"$DIR/log" 2>&1
  for _ in {1..240}; do is_up && return; sleep 0.25; done
  tail -n 5 "$DIR/log"
  return 1
}

down() {
  if is_up; then
    kill "$(<"$DIR/pid")"
    while [[ -e $DIR/pid ]]; do sleep 0.2; done
  fi
  ip netns del "$NAME" 2>/dev/null || true
}

case ${1:-} in
  up) up >&2; echo "$DOCKER_HOST" ;;
  down) down ;;
  *) sed -n 2,4p "$0"; exit 2 ;;
esac
