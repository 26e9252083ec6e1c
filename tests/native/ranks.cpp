// Runs seeded random collectives on threads, for the sanitizers to watch, and checks every value. Each tensor
// is an allocation of its exact size, so that a step past its end is seen.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>
#include <thread>

#include "collective/mesh.h"
#include "collective/pack_tiles.h"
#include "collective/pod.h"

using namespace roundel;

#define CHECK(condition) \
  ((condition) ? (void)0 : (std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)))

// The sanitizer knows memory by its address, so all ranks must get one mapping. And threads share their
// process' record locks, so presence is a flag.
namespace {
char* window_memory;
std::atomic<int> absent_rank{-1};
}  // namespace

extern "C" void* __wrap_mmap(void*, size_t, int, int, int, off_t) { return window_memory; }
extern "C" int __wrap_munmap(void*, size_t) { return 0; }
extern "C" int __wrap_fcntl(int, int command, flock* lock) {
  if (command == F_GETLK && lock->l_start == absent_rank) lock->l_type = F_UNLCK;
  return 0;
}

namespace {

using Random = std::mt19937;
using Sizes = std::vector<size_t>;
constexpr Reduction kSum{Dtype::float32, Combine::sum, 1};

float value(int rank, size_t position) { return position % 251 * (rank + 1); }

struct Tensors {
  explicit Tensors(const Sizes& sizes) {
    for (size_t size : sizes) {
      memory.emplace_back(new float[size]());
      spans.push_back({reinterpret_cast<char*>(memory.back().get()), 4 * size});
    }
  }
  template <class Visit>
  void each(Visit visit) {
    size_t position = 0;
    for (size_t index = 0; index < spans.size(); ++index)
      for (size_t i = 0; i < spans[index].bytes / 4; ++i) visit(memory[index][i], position++);
  }
  Tensors& fill(int rank) {
    each([&](float& x, size_t position) { x = value(rank, position); });
    return *this;
  }
  void expect(int rank) {
    each([&](float x, size_t position) { CHECK(x == value(rank, position)); });
  }

  std::vector<std::unique_ptr<float[]>> memory;
  Spans spans;
};

Sizes draw(Random& random, size_t count, size_t largest) {
  Sizes sizes(count);
  for (size_t& size : sizes) size = random() % (random() % 3 ? 40 : largest);
  return sizes;
}

// Every rank has the same generator, and so makes the same calls.
template <class Medium>
void run_case(Medium& medium, Random& random, size_t largest) {
  const int me = medium.rank(), size = medium.size(), total = size * (size + 1) / 2 - 1;
  std::vector<Sizes> sizes;
  for (int rank = 0; rank < size; ++rank) sizes.push_back(draw(random, size, largest));
  std::vector<Tensors> parts(sizes.begin(), sizes.end());
  std::vector<Spans> part_spans;
  for (Tensors& part : parts) part_spans.push_back(part.fill(me).spans);
  const bool in_place = random() % 2;
  const int kind = random() % 5, root = random() % size;
  Tensors& own = parts[kind < 2 ? 0 : me];
  Tensors apart(sizes[kind < 2 ? 0 : me]);
  Tensors& other = in_place ? own : apart;
  if (kind == 0) {
    allreduce(medium, own.spans, other.spans, kSum);
    other.expect(total);
  } else if (kind == 1) {
    broadcast(medium, own.spans, root);
    own.expect(root);
  } else if (kind == 2) {
    reducescatter(medium, part_spans, other.spans, kSum);
    other.expect(total);
  } else if (kind == 3) {
    allgather(medium, other.fill(me).spans, part_spans);
    for (int rank = 0; rank < size; ++rank) parts[rank].expect(rank);
  } else {
    Sizes incoming;
    for (const Sizes& theirs : sizes) incoming.push_back(theirs[me]);
    Tensors received(incoming);
    alltoall(medium, own.spans, received.spans);
    for (int rank = 0; rank < size; ++rank)
      for (size_t i = 0, at = std::accumulate(&sizes[rank][0], &sizes[rank][me], 0); i < incoming[rank]; ++i)
        CHECK(received.memory[rank][i] == value(rank, at + i));
  }
}

void trade_messages(Window& window, Random& random) {
  const size_t length = random() % 50 ? random() % 100 : 1'500'000;
  const bool alike = random() % 2;
  const auto message = [&](int rank) {
    return std::string(alike ? length : length + rank, 'a' + !alike * rank);
  };
  post_message(window, message(window.rank()));
  CHECK(window.wait(60));
  const std::vector<std::string> messages = collect_messages(window, message(window.rank()));
  CHECK(alike || !messages.empty());
  for (size_t rank = 0; rank < messages.size(); ++rank) CHECK(messages[rank] == message(rank));
}

template <class Rank>
void on_ranks(int size, Rank rank) {
  std::vector<int> names(size);
  std::iota(names.begin(), names.end(), 0);
  std::vector<std::thread> threads;
  for (int me : names) threads.emplace_back(rank, me, names);
  for (std::thread& thread : threads) thread.join();
}

// The last rank then leaves: it gives a reason, or just vanishes.
void test_pod(int size, bool gives_reason) {
  window_memory = static_cast<char*>(std::aligned_alloc(4096, Window::file_bytes(size)));
  std::memset(window_memory, 0, Window::file_bytes(size));
  absent_rank = -1;
  on_ranks(size, [&](int me, const std::vector<int>& names) {
    Window window(dup(2), me, names, 16 << 10, 60);
    Random random(size);
    for (int call = 0; call < 300; ++call) {
      if (random() % 2) trade_messages(window, random);
      run_case(window, random, call % 30 ? 20'000 : 200'000);  // Both kinds of store are tried on a long one.
    }
    if (me == size - 1) return gives_reason ? window.abandon("tired") : absent_rank.store(me);
    try {
      window.barrier();
      CHECK(!"the barrier was passed");
    } catch (const PeerLost& lost) {
      CHECK(lost.what() == (gives_reason ? "tired" : "rank " + std::to_string(size - 1) + " has exited"));
    }
  });
  std::free(window_memory);
}

void test_mesh(int size) {
  std::vector<std::vector<int>> fds(size, std::vector<int>(size, -1));
  for (int a = 0; a < size; ++a)
    for (int b = 0, pair[2]; b < a; ++b) {
      CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
      fds[a][b] = pair[0], fds[b][a] = pair[1];
    }
  on_ranks(size, [&](int me, const std::vector<int>& names) {
    Links links(fds[me], me, names, 60);
    Random random(size);
    for (int call = 0; call < 40; ++call) run_case(links, random, size == 2 ? 600'000 : 150'000);
  });
}

// Every thread of every block of the CUDA kernel, one after another, against the CPU's kernel.
void test_tiles() {
  Random random(0);
  const Sizes sizes = draw(random, 300, 3 * kTile);
  Tensors tensors(sizes);
  tensors.fill(0);
  for (size_t first : {0, 1}) {
    std::vector<Float16> tiled(std::accumulate(sizes.begin(), sizes.end(), first)), plain(tiled);
    std::vector<Copy> to_tiled, to_plain;
    for (size_t index = 0, at = first; index < sizes.size(); at += sizes[index++]) {
      to_tiled.push_back({tensors.spans[index].data, tiled.data() + at, static_cast<int64_t>(sizes[index])});
      to_plain.push_back({tensors.spans[index].data, plain.data() + at, static_cast<int64_t>(sizes[index])});
    }
    convert(to_plain, {Dtype::float32, Dtype::float16, 0.3});
    for_each_batch(to_tiled, [](const Batch<Copy>& batch) {
      for (uint32_t tile = 0; tile < batch.tiles(); ++tile)
        for (int thread = 0; thread < kTileThreads; ++thread)
          convert_tile<float, Float16>(batch, tile, thread, 0.3);
    });
    CHECK(std::memcmp(tiled.data(), plain.data(), 2 * plain.size()) == 0);
  }
}

}  // namespace

int main() {
  for (int size : {2, 3, 5}) {
    test_pod(size, size == 3);
    test_mesh(size);
  }
  test_tiles();
  std::puts("The collective kernels are clean.");
}
