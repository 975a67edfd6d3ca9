#!/bin/bash
# A real single-node Kubernetes for tests, in its own network, mount, PID and UTS namespaces. Needs root.
#   cluster.sh up [IMAGE.tar ...]   start, and import `docker save` or OCI archives
#   cluster.sh forward PORT         relay 127.0.0.1:PORT to the API server (foreground; kubeconfig.PORT)
#   cluster.sh down [--purge]       stop everything; imported images are kept unless --purge
# `up` installs Kubernetes and etcd from conda-forge with micromamba, and containerd from Debian. It assumes cgroup v1.
# There is no DNS and no kube-proxy, and a NetworkPolicy is stored but not enforced.
set -euo pipefail
SELF=$(readlink -f "$0")
LAB=${AK_LAB_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/ak-lab}
DIR=$LAB/cluster NAME=ak-lab-cluster
S=$DIR/state CACHE=$DIR/cache IP=10.88.0.1
KPATH=$DIR/env/bin:/usr/sbin:/usr/bin:/sbin:/bin

net() { nsenter --net="/run/netns/$NAME" "$@"; }
k() { net env -i "$DIR/env/bin/kubectl" --kubeconfig "$S/kubeconfig" --cache-dir "$S/kcache" --request-timeout 10s "$@"; }
init_pid() { # the cluster's PID 1, only if that id still is the process that we started
  local p; p=$(cat "$S/init.pid" 2>/dev/null) && grep -qzxF "$SELF" "/proc/$p/cmdline" 2>/dev/null && echo "$p"; }
ctr_() { nsenter -t "$(init_pid)" -m -n -p ctr -a "$S/containerd.sock" -n k8s.io "$@"; }
await() { local what=$1 end=$((SECONDS + 120)); shift
  until "$@" >/dev/null 2>&1; do
    if ((SECONDS > end)) || [[ -e $S/died ]]; then
      echo "no $what; logs: $S/log" >&2; [[ ! -e $S/died ]] || tail -n 5 "$S/log/$(head -1 "$S/died").log" >&2; exit 1
    fi; sleep 0.25
  done; }

configure() {
  mkdir -p "$S"/{log,pki,cni,pause/root/bin} "$CACHE"; chmod 700 "$S"; cd "$S"
  key() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
    -keyout "pki/$1.key" -out "pki/$1.crt" -subj "$2" "${@:3}" 2>/dev/null; }
  local leaf=(-CA pki/ca.crt -CAkey pki/ca.key -addext basicConstraints=critical,CA:FALSE)
  key ca /CN=lab-ca -addext keyUsage=critical,keyCertSign
  key server /CN=lab "${leaf[@]}" -addext "subjectAltName=IP:127.0.0.1,IP:$IP"
  key admin /O=system:masters/CN=admin "${leaf[@]}"
  key sa /CN=sa
  cat >kubeconfig <<E
apiVersion: v1
kind: Config
current-context: lab
clusters: [{name: lab, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $S/pki/ca.crt}}]
users: [{name: admin, user: {client-certificate: $S/pki/admin.crt, client-key: $S/pki/admin.key}}]
contexts: [{name: lab, context: {cluster: lab, user: admin, namespace: default}}]
E
  cat >containerd.toml <<E
version = 2
root = "$CACHE/containerd"
state = "/run/containerd"
grpc.address = "$S/containerd.sock"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true # without CAP_SYS_RESOURCE no pod starts otherwise
disable_apparmor = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$S/cni" }
E
  cat >cni/10-lab.conflist <<E
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
 "ipam": {"type": "host-local", "subnet": "${IP%.1}.0/24"}}]}
E
  cat >kubelet.yaml <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $IP
containerRuntimeEndpoint: unix://$S/containerd.sock
tlsCertFile: $S/pki/server.crt
tlsPrivateKeyFile: $S/pki/server.key
authentication: {x509: {clientCAFile: $S/pki/ca.crt}}
cgroupDriver: cgroupfs
cgroupRoot: /$NAME
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
evictionHard: {memory.available: "0%", nodefs.available: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
makeIPTablesUtilChains: false
volumePluginDir: $S/volume-plugins
resolvConf: ""
E
  # No pod may pull, unless its image names a loopback registry (a test's own mock).
  cat >never-pull.yaml <<'E'
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {name: never-pull}
spec:
  reinvocationPolicy: Never
  matchConstraints: {resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]}
  mutations:
  - patchType: ApplyConfiguration
    applyConfiguration:
      expression: >-
        Object{spec: Object.spec{containers: object.spec.containers.filter(c, !c.image.startsWith("127.0.0.1:"))
        .map(c, Object.spec.containers{name: c.name, imagePullPolicy: "Never"})}}
  - patchType: ApplyConfiguration
    applyConfiguration:
      expression: >-
        Object{spec: Object.spec{initContainers: object.spec.?initContainers.orValue([])
        .map(c, Object.spec.initContainers{name: c.name, imagePullPolicy: "Never"})}}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: never-pull}
spec: {policyName: never-pull}
E
  # The pause image: static busybox, in `docker save` layout.
  cd pause; cp "$(command -v busybox)" root/bin/; ln -s busybox root/bin/sh; ln -s busybox root/bin/sleep
  tar --mtime=@0 --sort=name -C root -cf layer.tar .
  printf '{"architecture":"%s","os":"linux","config":{"Env":["PATH=/bin"],"Cmd":["sleep","2147483647"]},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$(dpkg --print-architecture)" "$(sha256sum <layer.tar | cut -c-64)" >config.json
  echo '[{"Config":"config.json","RepoTags":["localhost/pause:1"],"Layers":["layer.tar"]}]' >manifest.json
  tar -cf ../pause.tar manifest.json config.json layer.tar
}

init() { # PID 1 of the cluster: when it ends, the kernel ends every pod and drops every mount.
  local pid _; read -r pid _ </proc/self/stat; echo "$pid" >"$S/init.pid" # /proc is still the host's
  mount -t proc proc /proc; hostname "$NAME"; cd "$S"
  for d in /run /var/lib /var/log; do mount -t tmpfs tmpfs $d; done # paths that are hard-coded
  # The kubelet writes these host-wide sysctls; give it files of its own instead.
  for f in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    cat "/proc/sys/$f" >"/run/sysctl.${f##*/}"; mount --bind "/run/sysctl.${f##*/}" "/proc/sys/$f"
  done
  mount --make-rshared /
  start() { { "$@" >"log/$1.log" 2>&1 || true; echo "$1" >>died; } & }
  start containerd --config containerd.toml
  start etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380
  start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $IP --service-cluster-ip-range 10.89.0.0/24 \
    --tls-cert-file pki/server.crt --tls-private-key-file pki/server.key --client-ca-file pki/ca.crt --authorization-mode RBAC \
    --service-account-issuer lab --service-account-key-file pki/sa.crt --service-account-signing-key-file pki/sa.key \
    --kubelet-client-certificate pki/admin.crt --kubelet-client-key pki/admin.key --kubelet-certificate-authority pki/ca.crt \
    --kubelet-preferred-address-types InternalIP \
    --feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true
  until [[ -e api-ready ]]; do sleep 0.1; done
  start kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 --root-ca-file pki/ca.crt \
    --controllers serviceaccount,root-ca-cert-publisher,garbagecollector,podgc,namespace,nodelifecycle,resourcequota,job,clusterrole-aggregation
  start kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
  start kubelet --config kubelet.yaml --kubeconfig kubeconfig --root-dir "$S/kubelet" --node-ip $IP
  wait
}

install_packages() {
  "$(dirname "$SELF")/apt.sh" containerd runc containernetworking-plugins busybox-static iproute2 openssl
  [[ -x $DIR/env/bin/kubelet ]] || micromamba create -q -y -p "$DIR/env" -c conda-forge kubernetes-{server,node,client}=1.34.3 etcd
}

up() {
  local images=() f; for f; do images+=("$(readlink -e "$f")"); done
  if init_pid >/dev/null; then echo "already up" >&2; exit 1; fi
  install_packages >&2; down; configure
  ip netns add "$NAME"; touch "$S/netns"
  net sh -ec "ip link set lo up; ip link add cni0 type bridge; ip addr add $IP/24 dev cni0; ip link set cni0 up"
  for f in /sys/fs/cgroup/*/cgroup.procs; do mkdir -p "${f%/*}/$NAME"; done # cgroup v1: one per controller
  for f in cpus mems; do cat "/sys/fs/cgroup/cpuset/cpuset.$f" >"/sys/fs/cgroup/cpuset/$NAME/cpuset.$f"; done
  echo "${K8S_PODS_MEMORY:-4G}" >"/sys/fs/cgroup/memory/$NAME/memory.limit_in_bytes"
  net env -i PATH="$KPATH" AK_LAB_DIR="$LAB" \
    setsid -f unshare --mount --pid --uts --fork --kill-child bash "$SELF" _init </dev/null >"$S/log/init.log" 2>&1
  await containerd ctr_ version
  for f in "$S/pause.tar" "${images[@]}"; do ctr_ images import - <"$f" >/dev/null; done
  await "API server" k get --raw /readyz; touch "$S/api-ready"
  k apply --validate=false -f "$S/never-pull.yaml" >/dev/null
  ready() { # a schedulable node, the default service account, and the policy in force
    [[ $(k get node "$NAME" -o 'jsonpath={.spec.taints}{.status.conditions[?(@.type=="Ready")].status}') == True ]] &&
    [[ $(k run p --image localhost/pause:1 --dry-run=server -o 'jsonpath={..imagePullPolicy}') == Never ]] &&
    k get configmap kube-root-ca.crt; }
  await "ready node" ready
  echo "up in ${SECONDS}s: $S/kubeconfig"
}

down() {
  local p c
  if p=$(init_pid); then
    kill -KILL "$p"; while [[ -e /proc/$p ]]; do sleep 0.1; done
  fi
  if [[ -e $S/netns ]]; then
    ip netns del "$NAME" 2>/dev/null || true
    for c in /sys/fs/cgroup/*/"$NAME"; do [[ ! -d $c ]] || find "$c" -depth -type d -delete; done
  fi
  rm -rf --one-file-system "$S"
  [[ ${1:-} != --purge ]] || rm -rf --one-file-system "$CACHE"
}

forward() { # listen in this namespace, connect from the cluster's
  sed "s/:6443/:$1/" "$S/kubeconfig" >"$S/kubeconfig.$1"
  exec python3 - "$1" "/run/netns/$NAME" <<'E'
import contextlib, ctypes, os, socket, sys, threading
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
assert ctypes.CDLL(None).setns(os.open(sys.argv[2], os.O_RDONLY), 0) == 0
def carry(source, target):
    # The kernel moves the bytes. No real cluster has this hop, so it must cost the benchmarks little.
    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    reader, writer = os.pipe()
    with contextlib.suppress(OSError):
        while count := os.splice(source.fileno(), writer, 1 << 20):
            while count: count -= os.splice(reader, target.fileno(), count)
    os.close(reader); os.close(writer)
    with contextlib.suppress(OSError): target.shutdown(socket.SHUT_RDWR)
def serve(client):
    with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", 6443)) as server:
        back = threading.Thread(target=carry, args=(server, client))
        back.start(); carry(client, server); back.join()
while True: threading.Thread(target=serve, args=(listener.accept()[0],)).start()
E
}

case ${1:-} in
  up | down | forward) "$@" ;;
  _init) init ;;
  *) sed -n 2,7p "$SELF"; exit 2 ;;
esac
