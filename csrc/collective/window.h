// The memory that the ranks of one pod share, and the barrier that orders their use of it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "collective/stores.h"

namespace roundel {

// A rank died, gave up or stopped answering. The message names it.
struct PeerLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Each rank owns two buffers and uses them in turn: fill `outgoing()`, pass the barrier, read anyone's
// `incoming()`. A buffer is filled again only two barriers later, when every reader has left it.
class Window {
 public:
  static constexpr size_t kBufferBytes = 1 << 20;

  static size_t file_bytes(int size);

  // Takes over `fd`, a zeroed file of `file_bytes(size)`. `names` are the ranks' numbers in the job.
  // Each rank must know that all have attached before its first barrier.
  Window(int fd, int rank, std::vector<int> names, size_t chunk_bytes, double timeout_seconds);
  ~Window();
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  // How much of a buffer to use between two barriers.
  size_t chunk_bytes() const { return chunk_bytes_; }

  char* outgoing() const { return buffer(rank_, turn_ + 1); }
  char* incoming(int rank) const { return buffer(rank, turn_); }

  Stores& stores() { return stores_; }

  void arrive();
  // False when some rank has still not arrived after `seconds`.
  bool wait(double seconds);
  void barrier();

  // Makes every wait for this rank, now and later, throw `reason`.
  void abandon(const std::string& reason);

 private:
  struct Seat;

  Seat& seat(int rank) const;
  char* buffer(int rank, uint32_t turn) const;
  bool has_arrived(int rank) const;
  bool wait_for(int rank, double seconds);
  void check_present(int rank) const;

  int fd_, rank_, size_;
  std::vector<int> names_;
  size_t chunk_bytes_;
  double timeout_seconds_;
  char* memory_;
  uint32_t turn_ = 0;
  Stores stores_;
};

}  // namespace roundel
