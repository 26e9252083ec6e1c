# shellcheck shell=bash
# Part of hack/cluster: builds the images with no registry, and loads them into the nodes.

VERSION=$(sed -n 's/^appVersion: //p' "$ROOT/charts/roundel/Chart.yaml")
STORE=$CACHE/images
PYTHON_VERSION=$(cat "$ROOT/.python-version")
DRIVER=/usr/local/nvidia/lib64
HOST_TORCH=(
  --volume "$STORE/wheels:/run/wheels:ro" --volume "$STORE/cuda:$DRIVER:ro"
  --build-arg "TORCH_SOURCE=--no-index --find-links /run/wheels"
)

# buildah and skopeo write under /var/lib wherever their store is, and leave mounts, so they get a namespace of their own.
apart() {
  mkdir -p "$STORE"/{var,tmp}
  printf '[network]\nnetwork_config_dir = "%s"\n' "$STORE/tmp" >"$STORE/containers.conf"
  # shellcheck disable=SC2016
  TMPDIR=$STORE/tmp CONTAINERS_CONF=$STORE/containers.conf \
    unshare --mount --propagation private sh -ec 'mount --bind "$0" /var/lib; exec "$@"' "$STORE/var" "$@"
}

builder() { apart buildah --root "$STORE/layers" --runroot "$STORE/run" --storage-driver overlay "$@"; }

bud() { logged "image-$1" builder bud --isolation chroot --tag "localhost/$1" "${@:2}"; }

image_id() { builder inspect --type image --format '{{.FromImageID}}' "localhost/$1" 2>/dev/null; }
image_tag() { echo "$VERSION-$(image_id "$1" | cut -c1-12)"; }

# What the kubelet makes of a name with no registry in it.
node_image_name() { echo "docker.io/library/$1:${2:-$VERSION}"; }

build_from_folder() { # NAME FOLDER DOCKERFILE-LINE...
  printf '%s\n' "FROM scratch" "${@:3}" >"$2/Dockerfile"
  bud "$1" "$2"
  rm -r "$2"
}

build_pause() {
  mkdir -p "$STORE/pause"
  gcc -Os -static -s -o "$STORE/pause/pause" -x c - <<'END'
#include <signal.h>
#include <unistd.h>
int main(void) {
  signal(SIGCHLD, SIG_IGN);
  signal(SIGINT, _exit);
  signal(SIGTERM, _exit);
  for (;;) pause();
}
END
  build_from_folder pause "$STORE/pause" "COPY pause /" "USER 65535:65535" 'ENTRYPOINT ["/pause"]'
}

build_base() { # Stands in for Docker's slim Python image, which only a registry could give.
  say "building a base image from Debian's packages and conda-forge's Python"
  require_micromamba
  rm -rf "$STORE/base"
  mkdir -p "$STORE"/{base,tmp}
  TMPDIR=$STORE/tmp logged debootstrap unshare --mount --propagation private mmdebstrap --variant=apt \
    --include=ca-certificates,passwd \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' bookworm "$STORE/base/root.tar"
  HOME=$CACHE/mamba logged python micromamba create --yes --root-prefix "$CACHE/mamba" --prefix "$STORE/base/python" \
    --relocate-prefix /opt/python --always-copy --override-channels --channel conda-forge "python=$PYTHON_VERSION.*=*_cp*[0-9]" pip
  build_from_folder "base-$PYTHON_VERSION" "$STORE/base" "ADD root.tar /" "COPY python /opt/python" \
    "ENV PATH=/opt/python/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8 LD_LIBRARY_PATH=$DRIVER"
}

# The images get the host's build of torch. One for CUDA needs 4 GB of libraries that no pod here would use, so they stay
# out of the images, and the nodes lend them where a GPU's runtime puts the driver.
fetch_torch() {
  local installed
  [[ -x $ROOT/.venv/bin/pip ]] || die "there is no .venv: run make cluster-up"
  mkdir -p "$STORE/cuda"
  installed=$(echo "$ROOT"/.venv/lib/python*/site-packages/torch-*.dist-info)
  [[ $(cat "$STORE/torch" 2>/dev/null) != "$installed" ]] || return 0
  rm -rf "$STORE/wheels" "$STORE"/cuda/*
  logged torch-wheel "$ROOT/.venv/bin/pip" download --no-deps --dest "$STORE/wheels" --constraint "$ROOT/constraints.txt" torch
  (
    cd "$STORE/wheels" || exit
    unzip -q torch-*.whl 'torch-*.dist-info/METADATA'
    sed -i -E '/^Requires-Dist: (nvidia-|cuda-|triton)/d' torch-*.dist-info/METADATA
    zip -q torch-*.whl torch-*.dist-info/METADATA
    rm -r torch-*.dist-info
    zip -q -d torch-*.whl torch/lib/libtorch_cuda.so || (($? == 12)) # A build for the CPU has none.
  )
  find "$ROOT/.venv/lib" \( -path '*/site-packages/nvidia/*.so*' -o -name libtorch_cuda.so \) -type f \
    -exec sh -c 'ln -f -t "$0" "$@" || cp -f -t "$0" "$@"' "$STORE/cuda" {} +
  echo "$installed" >"$STORE/torch"
}

build() { # NAME FOLDER [OPTION...]
  local certificates=/etc/ssl/certs/ca-certificates.crt
  bud "$1" --pull-never --layers --build-arg BASE="localhost/base-$PYTHON_VERSION" \
    --volume "$certificates:/run/host-ca.crt:ro" --volume "$STORE/pip.conf:/etc/pip.conf:ro" \
    --file "$ROOT/images/$2/Dockerfile" "${@:3}" "$ROOT"
}

sources_digest() {
  (cd "$ROOT" && find images hack/images.sh .dockerignore .python-version constraints.txt pyproject.toml CMakeLists.txt csrc examples \
    operator runtime -type f -not -name '*.pyc' -print0 | sort -z | xargs -0 sha256sum | sha256sum)
}

build_without_torch() {
  image_id pause >/dev/null || build_pause
  image_id "base-$PYTHON_VERSION" >/dev/null || build_base
  say "building the images' changed layers"
  # The builds trust what the host trusts.
  printf '[global]\ncert = /run/host-ca.crt\n' >"$STORE/pip.conf"
  build roundel-operator operator
}

build_images() {
  local digest
  digest=$(sources_digest)
  [[ $(cat "$STORE/built" 2>/dev/null) != "$digest" ]] || return 0
  build_without_torch
  fetch_torch
  build plain-torch runtime "${HOST_TORCH[@]}" --target dependencies
  build roundel-runtime runtime "${HOST_TORCH[@]}"
  echo "$digest" >"$STORE/built"
}

build_horovod() { # On the image that has both frameworks already, which spares the disk a second copy of them.
  build_tensorflow
  say "building the Horovod image, which takes some minutes the first time"
  build roundel-horovod horovod "${HOST_TORCH[@]}" --build-arg BASE=localhost/roundel-tensorflow --build-arg OPTIMISE=-O0
}

build_tensorflow() {
  say "building the runtime image with TensorFlow"
  build roundel-tensorflow runtime "${HOST_TORCH[@]}" --build-arg TENSORFLOW=yes
}

build_trainers() {
  say "building the runtime image with Hugging Face's Trainer and Lightning"
  build roundel-trainers runtime "${HOST_TORCH[@]}" --build-arg "PACKAGES=transformers accelerate lightning"
}

build_for_tests() {
  local image
  build_images
  build_trainers
  build_horovod
  for image in "${IMAGES[@]}" roundel-{trainers,tensorflow,horovod}; do export_image "$image"; done
}

# To an OCI folder, with its layers in one that all share. buildah would compress them, and so write each again every time.
export_image() { # NAME
  rm -rf "$STORE/oci/$1"
  mkdir -p "$STORE"/{oci,blobs}
  logged "export-$1" apart skopeo copy --dest-oci-accept-uncompressed-layers --dest-shared-blob-dir "$STORE/blobs" \
    "containers-storage:[overlay@$STORE/layers+$STORE/run]localhost/$1" "oci:$STORE/oci/$1:$(node_image_name "$1")"
}

blobs_in() { grep -oP '"digest":"\Ksha256:\w+' "$STORE/$1" | sed 's|sha256:|blobs/sha256/|'; }

load_into() { # NODE NAME: sends only the layers that the node lacks.
  local have manifest
  have=$(in_box "node$1" ctr --namespace k8s.io content list --quiet | cut -d: -f2)
  manifest=$(blobs_in "oci/$2/index.json")
  { echo "$manifest"; blobs_in "$manifest" | sort -u | grep -vFf <(echo "${have:-none}") || true; } |
    tar -c -C "$STORE/oci/$2" oci-layout index.json -C "$STORE" -T - |
    in_box "node$1" ctr --namespace k8s.io images import -
}

load_images() { # NAME...
  local image node loads
  say "loading into the nodes: $*"
  for image; do
    export_image "$image"
    loads=()
    for node in "${NODES[@]}"; do
      logged "load-node$node" load_into "$node" "$image" &
      loads+=($!)
    done
    for node in "${loads[@]}"; do wait "$node"; done
  done
}

tag_operator_build() { # A tag for each build makes Helm replace a running operator.
  local node tag
  tag=$(image_tag roundel-operator)
  for node in "${NODES[@]}"; do
    in_box "node$node" ctr --namespace k8s.io images tag --force "$(node_image_name roundel-operator)" \
      "$(node_image_name roundel-operator "$tag")" >/dev/null
  done
  echo "$tag"
}
