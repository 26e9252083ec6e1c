# shellcheck shell=bash
# Part of hack/cluster. A box (control, node1, node2) is a process tree with namespaces and cgroups of its own.
# Killing its first process takes every process, mount and link in it along: that is both teardown and node loss.

start_time() { awk '$3 != "Z" {print $22}' "/proc/$1/stat" 2>/dev/null; }

box_pid() { # The start time guards against a process ID that has been given out again.
  local pid started
  [[ -f $STATE/$1/pid ]] && read -r pid started <"$STATE/$1/pid" && [[ $(start_time "$pid") == "$started" ]] &&
    echo "$pid"
}

box_gone() { ! box_pid "$1"; }

in_box() {
  local pid
  pid=$(box_pid "$1") || die "$1 is not running"
  nsenter --target "$pid" --net --mount --pid --uts --ipc --cgroup -- "${@:2}" 9>&-
}

unified_cgroups() { [[ -f /sys/fs/cgroup/cgroup.controllers ]]; }

make_cgroup() {
  mkdir -p "$1"
  if ! unified_cgroups && [[ -f $1/cpuset.cpus ]]; then
    cat "$1/../cpuset.cpus" >"$1/cpuset.cpus"
    cat "$1/../cpuset.mems" >"$1/cpuset.mems"
  fi
}

delegate_controllers() { sed 's/[^ ]\+/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"; }

make_cgroups() {
  local name controller path cgroup
  name=roundel-$(cksum <<<"$ROOT" | cut -d' ' -f1)
  if unified_cgroups; then
    # Under cgroup v2, a cgroup with processes in it, as the caller's is, cannot hand controllers down.
    echo "/sys/fs/cgroup/$name"
  else
    # Below the caller's own, so that the caller's limits still hold.
    while IFS=: read -r _ controller path; do
      controller=${controller#name=}
      [[ ! -d /sys/fs/cgroup/${controller:=unified} ]] || echo "/sys/fs/cgroup/$controller${path%/}/$name"
    done </proc/self/cgroup
  fi >"$STATE/cgroups"
  while read -r cgroup; do
    make_cgroup "$cgroup"
    ! unified_cgroups || delegate_controllers "$cgroup"
  done <"$STATE/cgroups"
}

remove_cgroup() { [[ ! -d $1 ]] || find "$1" -depth -type d -exec rmdir {} +; }

remove_cgroups() { # [BOX]
  local cgroup
  [[ -f $STATE/cgroups ]] || return 0
  while read -r cgroup; do retry 30 remove_cgroup "$cgroup/${1:-}"; done <"$STATE/cgroups"
}

start_box() { # Its services wait for release_box, so that it can be given a network first.
  local box=$1 cgroup parent pid
  mkdir -p "$STATE/$box"/{lib,log} "$LOGS"
  rm -f "$STATE/$box"/{ready,released} "$LOGS/$box"-*.log
  (
    while read -r cgroup; do
      make_cgroup "$cgroup/$box"
      echo "$BASHPID" >"$cgroup/$box/cgroup.procs"
    done <"$STATE/cgroups"
    exec setsid env -i PATH=/usr/bin:/bin unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child \
      --propagation private "$SELF" _box "$box"
  ) </dev/null >"$LOGS/$box-init.log" 2>&1 9>&- &
  parent=$!
  disown
  retry 10 pgrep --parent "$parent" --full _box
  pid=$(pgrep --parent "$parent" --full _box)
  echo "$pid $(start_time "$pid")" >"$STATE/$box/pid"
  retry 20 test -e "$STATE/$box/ready"
  ! unified_cgroups || echo "$parent" >"$(<"$STATE/cgroups")/$box/init/cgroup.procs"
}

release_box() { touch "$STATE/$1/released"; }

stop_box() {
  local pid
  if pid=$(box_pid "$1"); then
    kill -KILL "$pid"
    retry 60 box_gone "$1"
  fi
  remove_cgroups "$1"
  rm -f "$STATE/$1/pid"
}

mount_own_cgroups() { # Mounted afresh, so that each kubelet sees its box as the root.
  local unified=false hierarchies hierarchy
  ! unified_cgroups || unified=true
  mapfile -t hierarchies < <(cut -d/ -f5 "$STATE/cgroups")
  umount --recursive /sys
  mount -t sysfs -o ro sysfs /sys
  if $unified; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir -p /sys/fs/cgroup/init
    echo 0 >/sys/fs/cgroup/init/cgroup.procs
    return
  fi
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for hierarchy in "${hierarchies[@]}"; do
    mkdir "/sys/fs/cgroup/$hierarchy"
    case $hierarchy in
      unified) mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified ;;
      systemd) mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd ;;
      *) mount -t cgroup -o "$hierarchy" cgroup "/sys/fs/cgroup/$hierarchy" ;;
    esac
  done
}

shield_host_settings() {
  local setting file
  # Only net/ belongs to the box. The rest of /proc/sys is the host's, and becomes read-only.
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,ro /proc/sys
  # The kubelet insists on these values, so it is shown plain files that hold them.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind -o ro "$file" "/proc/sys/${setting%=*}"
  done
}

be_box() { # The first process of a box.
  BOX=$1
  (($$ == 1)) || die "_box is for the script's own use"
  hostname "$BOX"
  ip link set lo up
  mount -t proc proc /proc
  mount --bind "$STATE/resolv.conf" /etc/resolv.conf
  mount -t tmpfs tmpfs /run
  mount --bind "$STATE/$BOX/lib" /var/lib
  mount --bind "$STATE/$BOX/log" /var/log
  mount_own_cgroups
  shield_host_settings
  mount --make-rshared / # In new peer groups: nothing propagates to the host.
  sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.default.send_redirects=0
  touch "$STATE/$BOX/ready"
  until [[ -e $STATE/$BOX/released ]]; do sleep 0.1; done
  ! unified_cgroups || retry 10 delegate_controllers /sys/fs/cgroup # Once every process has moved down to init/.
  if [[ $BOX == control ]]; then run_control_plane; else run_node; fi
  while :; do sleep 3600 & wait $! || true; done # Waiting also reaps orphans.
}

daemon() { "$@" >>"$LOGS/$BOX-$1.log" 2>&1 & }
