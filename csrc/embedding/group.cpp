// From keys to groups of equal addresses. Sorting, unlike hashing, needs no memory that grows with the table,
// fixes the order in which duplicates are summed, and lets the update walk the shard from front to back.
#include <array>
#include <atomic>
#include <numeric>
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

// An entry is an address's low bits above a 32-bit position. Sorts by the former, keeping the latter in
// order, and returns the one of the two buffers that holds the result.
uint64_t* sort_entries(uint64_t* entries, uint64_t* spare, int64_t count, int bits) {
  if (count < 48) {
    std::sort(entries, entries + count);
    return entries;
  }
  const int widest = std::min(kMaxDigitBits, bit_width(count)), passes = (bits + widest - 1) / widest;
  for (int pass = 0; pass < passes; ++pass) {
    const int digit_bits = (bits + passes - 1) / passes, shift = 32 + pass * digit_bits;
    const uint64_t mask = (1u << digit_bits) - 1;
    std::array<uint32_t, 1 << kMaxDigitBits> next;
    std::fill_n(next.begin(), mask + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++next[entries[i] >> shift & mask];
    std::exclusive_scan(next.begin(), next.begin() + mask + 1, next.begin(), 0u);
    for (int64_t i = 0; i < count; ++i) spare[next[entries[i] >> shift & mask]++] = entries[i];
    std::swap(entries, spare);
  }
  return entries;
}

// Deals the entries into `buckets` runs by their high bits, and returns where each run starts.
std::vector<int64_t> deal(const int64_t* addresses, int64_t count, int low_bits, int64_t buckets,
                          uint64_t* entries, int threads) {
  const int64_t grain = std::max(kGrain, (count + threads - 1) / threads), runs = (count + grain - 1) / grain;
  std::vector<int64_t> places(runs * buckets), starts(buckets + 1);
  parallel_for(count, grain, threads, [&, addresses, low_bits](int64_t begin, int64_t end) {
    int64_t* __restrict sizes = &places[begin / grain * buckets];
    for (int64_t i = begin; i < end; ++i)
      if (addresses[i] != kPadding) ++sizes[addresses[i] >> low_bits];
  });
  for (int64_t bucket = 0, total = 0; bucket < buckets; starts[++bucket] = total)
    for (int64_t run = 0; run < runs; ++run) total += std::exchange(places[run * buckets + bucket], total);
  parallel_for(count, grain, threads, [&, addresses, entries, low_bits](int64_t begin, int64_t end) {
    int64_t* __restrict next = &places[begin / grain * buckets];
    const uint64_t low = (uint64_t{1} << low_bits) - 1;
    for (int64_t i = begin; i < end; ++i)
      if (const int64_t address = addresses[i]; address != kPadding)
        entries[next[address >> low_bits]++] = (address & low) << 32 | i;
  });
  return starts;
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
  // One pass over memory deals the entries into buckets; each of those is then sorted within the cache.
  const int bits = bit_width(bound - 1), high_bits = std::clamp(bit_width(count) - 7, 0, 10);
  const int low_bits =
      std::clamp(bits - high_bits, std::min(bits, std::min(kMaxDigitBits, bit_width(count))), 32);
  const int64_t buckets = ((bound - 1) >> low_bits) + 1;
  const std::vector<int64_t> starts = deal(addresses, count, low_bits, buckets, scratch, threads);

  std::vector<const uint64_t*> sorted(buckets);
  std::vector<int64_t> first_group(buckets + 1);
  if (count < kGrain / 4) threads = 1;
  parallel_for(buckets, 4, threads, [&](int64_t begin, int64_t end) {
    for (int64_t bucket = begin; bucket < end; ++bucket) {
      const int64_t start = starts[bucket], size = starts[bucket + 1] - start;
      const uint64_t* entries = sorted[bucket] =
          sort_entries(scratch + start, scratch + count + start, size, low_bits);
      int64_t groups = size > 0;
      for (int64_t i = 1; i < size; ++i) groups += entries[i] >> 32 != entries[i - 1] >> 32;
      first_group[bucket + 1] = groups;
    }
  });
  std::partial_sum(first_group.begin(), first_group.end(), first_group.begin());

  offsets[0] = 0;
  parallel_for(buckets, 4, threads, [&](int64_t begin, int64_t end) {
    for (int64_t bucket = begin; bucket < end; ++bucket) {
      const uint64_t* entries = sorted[bucket];
      const int64_t start = starts[bucket], size = starts[bucket + 1] - start, high = bucket << low_bits;
      int64_t current = first_group[bucket] - 1;
      uint64_t previous = ~uint64_t{0};
      for (int64_t i = 0; i < size; ++i) {  // Every member rewrites its group, which spares a branch.
        const uint64_t low = entries[i] >> 32;
        current += low != std::exchange(previous, low);
        distinct[current] = high | low;
        offsets[current + 1] = start + i + 1;
        positions[start + i] = static_cast<int32_t>(entries[i]);
      }
    }
  });
  return first_group[buckets];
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
