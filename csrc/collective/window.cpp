#include "collective/window.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <system_error>

#include "collective/clock.h"
#include "cpu.h"

namespace roundel {

struct alignas(4096) Window::Seat {
  std::atomic<uint32_t> turn;
  alignas(128) std::atomic<uint32_t> sleepers;
  std::atomic<bool> abandoned;
  char reason[2048];
};

namespace {

constexpr int kSpins = 64;
constexpr timespec kNap{0, 20'000'000};

// A rank holds a record lock on its own byte. The kernel drops it however the process ends, and a forked
// child (a DataLoader worker) does not inherit it.
flock presence(int rank) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

size_t Window::file_bytes(int size) { return size * (sizeof(Seat) + 2 * kBufferBytes); }

Window::Window(int fd, int rank, std::vector<int> names, size_t chunk_bytes, double timeout_seconds)
    : fd_(fd),
      rank_(rank),
      size_(names.size()),
      names_(std::move(names)),
      chunk_bytes_(std::min(chunk_bytes, kBufferBytes)),
      timeout_seconds_(timeout_seconds) {
  flock lock = presence(rank);
  void* memory = fcntl(fd, F_SETLK, &lock)
                     ? MAP_FAILED
                     : mmap(nullptr, file_bytes(size_), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (memory == MAP_FAILED) {
    const int error = errno;
    close(fd);
    throw std::system_error(error, std::generic_category(), "cannot attach to the pod's shared memory");
  }
  memory_ = static_cast<char*>(memory);
}

Window::~Window() {
  munmap(memory_, file_bytes(size_));
  close(fd_);
}

Window::Seat& Window::seat(int rank) const { return reinterpret_cast<Seat*>(memory_)[rank]; }

char* Window::buffer(int rank, uint32_t turn) const {
  return memory_ + size_ * sizeof(Seat) + (2 * rank + turn % 2) * kBufferBytes;
}

void Window::arrive() {
  Seat& mine = seat(rank_);
  mine.turn.store(++turn_);
  if (mine.sleepers.load()) syscall(SYS_futex, &mine.turn, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

bool Window::has_arrived(int rank) const { return static_cast<int32_t>(seat(rank).turn.load() - turn_) >= 0; }

void Window::check_present(int rank) const {
  flock lock = presence(rank);
  const bool gone = fcntl(fd_, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
  const bool abandoned = seat(rank).abandoned.load();
  if (has_arrived(rank)) return;  // It did its part before it left.
  if (abandoned) throw PeerLost(seat(rank).reason);
  if (gone) throw PeerLost("rank " + std::to_string(names_[rank]) + " has exited");
}

bool Window::wait_for(int rank, double seconds) {
  for (int spin = 0; spin < kSpins; ++spin) {
    if (has_arrived(rank)) return true;
    spin_once();
  }
  Seat& theirs = seat(rank);
  const double start = now();
  while (!has_arrived(rank)) {
    const double waited = now() - start;
    if (waited < kYieldSeconds) {
      sched_yield();
      continue;
    }
    for (int peer = 0; peer < size_; ++peer)
      if (peer != rank_) check_present(peer);
    if (waited > seconds) return false;
    ++theirs.sleepers;
    syscall(SYS_futex, &theirs.turn, FUTEX_WAIT, turn_ - 1, &kNap, nullptr, 0);
    --theirs.sleepers;
  }
  return true;
}

bool Window::wait(double seconds) {
  for (int rank = 0; rank < size_; ++rank)
    if (!wait_for(rank, seconds)) return false;
  return true;
}

void Window::barrier() {
  arrive();
  for (int rank = 0; rank < size_; ++rank)
    if (!wait_for(rank, timeout_seconds_))
      throw PeerLost("rank " + std::to_string(names_[rank]) + " stopped in the middle of a collective");
  stores_.note_barrier();
}

void Window::abandon(const std::string& reason) {
  Seat& mine = seat(rank_);
  if (mine.abandoned.load()) return;
  reason.copy(mine.reason, sizeof mine.reason - 1);
  mine.abandoned.store(true);
}

}  // namespace roundel
