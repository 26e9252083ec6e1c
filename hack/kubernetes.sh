# shellcheck shell=bash
# Part of hack/cluster: what runs in the boxes. The control box is the hub. It has no link to the host's network.

PKI=$STATE/pki
VOLUMES=64

new_key_pair() { # NAME SUBJECT [OPTION...]
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 90 -subj "$2" \
    -keyout "$PKI/$1.key" -out "$PKI/$1.crt" "${@:3}" 2>/dev/null
}

certificate() { new_key_pair "$@" -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -addext basicConstraints=CA:FALSE; }

kubeconfig() { # NAME SUBJECT
  certificate "$1" "$2"
  cat >"$STATE/$1.kubeconfig" <<END
apiVersion: v1
kind: Config
current-context: roundel-local
clusters: [{name: local, cluster: {server: "https://$CONTROL:6443", certificate-authority: "$PKI/ca.crt"}}]
users: [{name: user, user: {client-certificate: "$PKI/$1.crt", client-key: "$PKI/$1.key"}}]
contexts: [{name: roundel-local, context: {cluster: local, user: user, namespace: default}}]
END
  chmod 600 "$STATE/$1.kubeconfig"
}

start_control_plane() {
  mkdir -p "$PKI"
  chmod 700 "$STATE"
  new_key_pair ca /CN=roundel-local -addext keyUsage=critical,keyCertSign,cRLSign
  openssl genrsa -out "$PKI/service-accounts.key" 2048 2>/dev/null
  certificate apiserver /CN=kube-apiserver \
    -addext "subjectAltName=IP:$CONTROL,IP:10.96.0.1,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
  kubeconfig admin /O=system:masters/CN=admin
  kubeconfig controller-manager /CN=system:kube-controller-manager
  kubeconfig scheduler /CN=system:kube-scheduler
  kubeconfig proxy /CN=system:kube-proxy
  echo "nameserver $CONTROL" >"$STATE/resolv.conf"
  cat >"$STATE/Corefile" <<END
.:53 {
  bind $CONTROL
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig "$KUBECONFIG"
    pods insecure
    ttl 30
  }
  cache 30
}
END
  sed "s|KUBECONFIG|$KUBECONFIG|" "$ROOT/hack/prometheus.yaml" >"$STATE/prometheus.yaml"
  make_cgroups
  start_box control
  inside ip link add hub address 02:77:00:00:00:fe type bridge
  inside ip address add "$CONTROL/24" dev hub
  inside ip link set hub up
  release_box control
  retry 120 inside kubectl get --raw /readyz
}

run_control_plane() {
  local etcd=http://127.0.0.1:2379 accounts=$PKI/service-accounts.key
  daemon etcd --data-dir /var/lib/etcd --unsafe-no-fsync --listen-client-urls $etcd --advertise-client-urls $etcd
  daemon kube-apiserver --etcd-servers $etcd --advertise-address "$CONTROL" --bind-address "$CONTROL" \
    --service-cluster-ip-range 10.96.0.0/16 --authorization-mode Node,RBAC \
    --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
    --tls-cert-file "$PKI/apiserver.crt" --tls-private-key-file "$PKI/apiserver.key" --client-ca-file "$PKI/ca.crt" \
    --service-account-key-file "$accounts" --service-account-signing-key-file "$accounts" \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --kubelet-client-certificate "$PKI/admin.crt" --kubelet-client-key "$PKI/admin.key" \
    --kubelet-preferred-address-types InternalIP
  retry 120 kubectl get --raw /readyz
  keep_controllers_running &
  daemon kube-scheduler --kubeconfig "$STATE/scheduler.kubeconfig" --leader-elect=false --secure-port 0
  daemon coredns -conf "$STATE/Corefile"
  daemon prometheus --config.file "$STATE/prometheus.yaml" --storage.tsdb.path /var/lib/prometheus \
    --web.enable-lifecycle --web.listen-address "$CONTROL:9090"
}

keep_controllers_running() {
  local flags
  while :; do
    mapfile -t flags < <(cat "$STATE/controller-flags" 2>/dev/null)
    daemon kube-controller-manager --kubeconfig "$STATE/controller-manager.kubeconfig" --leader-elect=false \
      --secure-port 0 --use-service-account-credentials --root-ca-file "$PKI/ca.crt" \
      --service-account-private-key-file "$PKI/service-accounts.key" --flex-volume-plugin-dir /run/flex "${flags[@]}"
    echo $! >"$STATE/controllers.pid"
    wait $! || sleep 0.2
  done
}

restart_controllers() {
  local pid
  pid=$(<"$STATE/controllers.pid")
  rm "$STATE/controllers.pid"
  if (($#)); then printf '%s\n' "$@"; fi >"$STATE/controller-flags"
  in_box control kill -KILL "$pid"
  retry 10 test -s "$STATE/controllers.pid"
}

configure_node() {
  local folder=$STATE/node$1
  mkdir -p "$folder/cni"
  kubeconfig "node$1" "/O=system:nodes/CN=system:node:node$1"
  cat >"$folder/cni/pods.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "pods", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "dataDir": "/run/addresses", "ranges": [[{"subnet": "$PODS.$1.0/24"}]]}}]}
END
  ctr oci spec | "$ROOT/.venv/bin/python" -c 'import json, sys
spec = json.load(sys.stdin)
del spec["process"]["rlimits"]
spec["mounts"].append({"source": sys.argv[1], "destination": sys.argv[2], "type": "bind", "options": ["rbind", "ro"]})
json.dump(spec, sys.stdout)' "$STORE/cuda" "$DRIVER" >"$folder/container.json"
  cat >"$folder/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.zfs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$(node_image_name pause)"
  restrict_oom_score_adj = true # Or no pod starts where the caller may not lower its own score.
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  base_runtime_spec = "$folder/container.json" # See fetch_torch in images.sh.
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "$CACHE/debian/usr/lib/cni"
  conf_dir = "$folder/cni"
END
  cat >"$folder/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: "$PKI/ca.crt"}}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
protectKernelDefaults: true # It checks the host's settings, and never writes them.
clusterDNS: [$CONTROL]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /run/flex
imageGCHighThresholdPercent: 100 # An image that was collected could not be pulled again.
evictionHard: {memory.available: 100Mi, nodefs.available: 200Mi, imagefs.available: 200Mi}
END
}

start_node() {
  local box=node$1 address=$NET.$((10 + $1))
  ! box_pid "$box" >/dev/null || return 0
  stop_box "$box"
  configure_node "$1"
  start_box "$box"
  inside ip link delete "$box" 2>/dev/null || true
  inside ip link add "$box" type veth peer name eth0 address "02:77:00:00:00:0$1" netns "$(box_pid "$box")"
  inside ip link set "$box" master hub up
  inside ip route replace "$PODS.$1.0/24" via "$address"
  in_box "$box" sh -ec "ip address add $address/24 dev eth0; ip link set eth0 up; ip route add default via $CONTROL"
  release_box "$box"
  retry 30 in_box "$box" ctr version
}

run_node() {
  daemon containerd --config "$STATE/$BOX/containerd.toml"
  retry 30 ctr version
  daemon kubelet --config "$STATE/$BOX/kubelet.yaml" --kubeconfig "$STATE/$BOX.kubeconfig" \
    --node-ip "$NET.$((10 + ${BOX#node}))"
  # The conntrack settings are the host's, so it is told to leave them.
  daemon kube-proxy --kubeconfig "$STATE/proxy.kubeconfig" --proxy-mode iptables --cluster-cidr "$PODS.0.0/16" \
    --oom-score-adj 0 --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 \
    --conntrack-tcp-timeout-close-wait 0
}

wait_for_node() { retry 120 inside kubectl wait --for=condition=Ready "node/node$1" --timeout=5s; }

provide_volumes() { # Each belongs to root, like a new disk, and is the same folder on both nodes.
  local number
  [[ ! -d $STATE/volumes ]] || return 0
  for number in $(seq "$VOLUMES"); do
    mkdir -p "$STATE/volumes/$number"
    cat <<END
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: volume-$number}
spec:
  capacity: {storage: 100Gi}
  accessModes: [ReadWriteOnce, ReadWriteMany]
  local: {path: "$STATE/volumes/$number"}
  nodeAffinity:
    required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}
END
  done | inside kubectl create -f - >/dev/null
}
