// From keys to groups of equal addresses. Sorting, unlike hashing, needs no memory that grows with the table,
// fixes the order in which duplicates are summed, and lets the update walk the shard from front to back.
#include <atomic>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cpu.h"
#include "embedding/arithmetic.h"
#include "embedding/kernels.h"

namespace roundel {
namespace {

constexpr int64_t kGrain = 1 << 16;
constexpr int kMaxDigitBits = 11;

int bit_width(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

template <class Place>
bool locate_samples(Layout layout, const int64_t* keys, int64_t begin, int64_t end, int64_t bag,
                    int64_t* addresses, Place place) {
  bool valid = true;
  const auto locate_one = [&](int64_t at, int64_t slot) {
    const int64_t key = keys[at];
    valid &= key >= kPadding && key < layout.rows[slot];
    addresses[at] = key < 0 ? kPadding : layout.starts[slot] + place(static_cast<uint64_t>(key));
  };
  for (int64_t sample = begin; sample < end; ++sample) {
    const int64_t first = sample * layout.slots;
    if (bag == 1)
      for (int64_t slot = 0; slot < layout.slots; ++slot) locate_one(first + slot, slot);
    else
      for (int64_t slot = 0; slot < layout.slots; ++slot)
        for (int64_t member = 0; member < bag; ++member) locate_one((first + slot) * bag + member, slot);
  }
  return valid;
}

// One pass of a radix sort: deals the entries that `entry(i)` gives into `out` by one digit, keeping their
// order within it, and dropping padding. Returns how many there are.
template <class Entry>
int64_t deal(int64_t count, Entry entry, int shift, int digit_bits, uint64_t* out, int threads) {
  const int64_t grain = std::max(kGrain / 2, (count + threads - 1) / threads),
                runs = (count + grain - 1) / grain;
  const uint64_t digits = 1u << digit_bits;
  std::vector<uint32_t> places(runs * digits);
  const auto each_entry = [&](auto visit) {
    parallel_for(count, grain, threads, [=, &places](int64_t begin, int64_t end) {
      uint32_t* place = &places[begin / grain * digits];
      for (int64_t i = begin; i < end; ++i)
        if (const int64_t value = entry(i); value >= 0) visit(place[value >> shift & (digits - 1)], value);
    });
  };
  each_entry([](uint32_t& size, int64_t) { ++size; });
  uint32_t total = 0;
  for (uint64_t digit = 0; digit < digits; ++digit)
    for (int64_t run = 0; run < runs; ++run) total += std::exchange(places[run * digits + digit], total);
  each_entry([out](uint32_t& next, int64_t value) { out[next++] = value; });
  return total;
}

}  // namespace

int64_t locate(Layout layout, const int64_t* keys, int64_t batch, int64_t bag, int64_t* addresses,
               int threads) {
  const uint64_t ranks = layout.ranks, capacity = layout.capacity();
  const int64_t per_sample = layout.slots * bag;
  const auto divide = [=](uint64_t key) { return key % ranks * capacity + key / ranks; };
  const auto shift = [=, bits = bit_width(ranks - 1)](uint64_t key) {
    return (key & (ranks - 1)) * capacity + (key >> bits);
  };
  std::atomic<bool> valid{true};
  parallel_for(batch, kGrain / (per_sample + 1) + 1, threads, [&](int64_t begin, int64_t end) {
    if (!(ranks & (ranks - 1) ? locate_samples(layout, keys, begin, end, bag, addresses, divide)
                              : locate_samples(layout, keys, begin, end, bag, addresses, shift)))
      valid = false;
  });
  for (int64_t at = 0; !valid && at < batch * per_sample; ++at)
    if (keys[at] < kPadding || keys[at] >= layout.rows[at / bag % layout.slots]) return at;
  return -1;
}

int64_t group(const int64_t* addresses, int64_t count, int64_t bound, int64_t* distinct, int32_t* offsets,
              int32_t* positions, uint64_t* scratch, int threads) {
  // An entry is an address above its position, so padding is negative.
  const int bits = std::max(1, bit_width(bound - 1)), position_bits = bit_width(count);
  if (bits + position_bits > 63 || position_bits > 31) throw std::length_error("too many keys for one table");
  const int widest = std::clamp(position_bits, 6, kMaxDigitBits), passes = (bits + widest - 1) / widest;
  const int digit_bits = (bits + passes - 1) / passes;
  uint64_t *sorted = scratch, *spare = scratch + count;
  const auto pack = [=](int64_t i) { return static_cast<uint64_t>(addresses[i]) << position_bits | i; };
  const int64_t real = deal(count, pack, position_bits, digit_bits, sorted, threads);
  for (int pass = 1; pass < passes; ++pass) {
    const auto entry = [sorted](int64_t i) { return sorted[i] & INT64_MAX; };
    deal(real, entry, position_bits + pass * digit_bits, digit_bits, spare, threads);
    std::swap(sorted, spare);
  }

  // Each thread takes a run that starts where a group does, and must know how many groups come before it.
  const int64_t runs = real < kGrain ? 1 : threads;
  std::vector<int64_t> starts(runs + 1, real), first_group(runs + 1);
  for (int64_t run = 0; run < runs; ++run) {
    const uint64_t boundary = run ? sorted[real / runs * run] >> position_bits << position_bits : 0;
    starts[run] = std::lower_bound(sorted, sorted + real, boundary) - sorted;
  }
  parallel_for(runs - 1, 1, threads, [&, sorted, position_bits](int64_t run, int64_t) {
    int64_t groups = starts[run] < starts[run + 1];
    for (int64_t i = starts[run] + 1, end = starts[run + 1]; i < end; ++i)
      groups += (sorted[i] ^ sorted[i - 1]) >> position_bits != 0;
    first_group[run + 1] = groups;
  });
  std::partial_sum(first_group.begin(), first_group.end() - 1, first_group.begin());

  offsets[0] = 0;
  parallel_for(runs, 1, threads, [=, &starts, &first_group](int64_t run, int64_t) {
    int64_t current = first_group[run] - 1, previous = kPadding;
    for (int64_t i = starts[run], end = starts[run + 1]; i < end; ++i) {
      const uint64_t entry = sorted[i];
      const int64_t address = entry >> position_bits;
      current += address != std::exchange(previous, address);
      distinct[current] = address;  // Every member rewrites its group, which spares a branch.
      offsets[current + 1] = i + 1;
      positions[i] = entry & ((uint64_t{1} << position_bits) - 1);
    }
    if (run == runs - 1) first_group[runs] = current + 1;
  });
  return first_group[runs];
}

void number_positions(const int32_t* offsets, const int32_t* positions, int64_t groups, int64_t* index,
                      int64_t count) {
  if (offsets[groups] < count) std::fill_n(index, count, kPadding);
  for (int64_t at = 0, current = 0; at < offsets[groups]; ++at) {
    current += at == offsets[current + 1];
    index[positions[at]] = current;
  }
}

}  // namespace roundel
