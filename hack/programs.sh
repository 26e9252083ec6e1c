# shellcheck shell=bash
# Part of hack/cluster: the programs that it needs.

CONDA_PACKAGES=(
  kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 kubernetes-helm=4.2.0
  etcd=3.4.16 coredns=1.8.4 prometheus=2.34.0
)
# These are unpacked into the cache. Installed, they would start a service, or displace Docker's own.
UNPACKED_PACKAGES=(containerd runc containernetworking-plugins)
declare -A PACKAGE_OF=(
  [buildah]=buildah [mmdebstrap]=mmdebstrap [iptables]=iptables [ip]=iproute2 [openssl]=openssl [pgrep]=procps
  [gcc]=gcc [skopeo]=skopeo [zip]=zip [unzip]=unzip
)

check() {
  [[ $(uname -s) == Linux ]] || die "the local cluster needs Linux"
  ((EUID == 0)) || die "the local cluster needs root, for its namespaces and cgroups"
  command -v apt-get >/dev/null || die "the local cluster needs apt-get, for Debian's containerd and buildah"
  [[ -x $CACHE/conda/bin/kubelet ]] || require_micromamba
  unshare --net --mount --pid --cgroup --fork true 2>/dev/null ||
    die "the local cluster needs to create namespaces, which this machine or container forbids"
}

require_micromamba() {
  command -v micromamba >/dev/null || die "micromamba is not on PATH; it fetches Kubernetes and Helm from conda-forge"
}

install_from_conda() {
  local stamp=$CACHE/conda/.packages
  [[ $(cat "$stamp" 2>/dev/null) != "${CONDA_PACKAGES[*]}" ]] || return 0
  require_micromamba
  say "fetching Kubernetes, Helm and Prometheus"
  rm -rf "$CACHE/conda"
  # With a home of its own, micromamba registers nothing in the user's.
  HOME=$CACHE/mamba logged conda micromamba create --yes --root-prefix "$CACHE/mamba" --prefix "$CACHE/conda" \
    --override-channels --channel conda-forge "${CONDA_PACKAGES[@]}"
  echo "${CONDA_PACKAGES[*]}" >"$stamp"
}

install_programs() {
  local program package missing=()
  install_from_conda
  for program in "${!PACKAGE_OF[@]}"; do
    command -v "$program" >/dev/null || missing+=("${PACKAGE_OF[$program]}")
  done
  [[ ${#missing[@]} -gt 0 || ! -d $CACHE/debian ]] || return 0
  say "fetching Debian's packages: ${UNPACKED_PACKAGES[*]} ${missing[*]}"
  logged apt-update apt-get update
  if ((${#missing[@]})); then
    DEBIAN_FRONTEND=noninteractive logged apt-install apt-get install --yes --no-install-recommends "${missing[@]}"
  fi
  rm -rf "$CACHE/debian" "$CACHE/debian.new"
  mkdir "$CACHE/debian.new"
  (cd "$CACHE/debian.new" && logged apt-download apt-get download "${UNPACKED_PACKAGES[@]}")
  for package in "$CACHE"/debian.new/*.deb; do
    dpkg-deb --extract "$package" "$CACHE/debian.new"
    rm "$package"
  done
  mv "$CACHE/debian.new" "$CACHE/debian"
}
