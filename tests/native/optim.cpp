// Runs the dense kernels on exactly sized buffers, for the address sanitizer. The CPU's and the GPU's must
// agree.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>

#include "optim/kernels.h"

using namespace roundel;
using Bytes = std::vector<char>;

static Bytes fill(std::mt19937& random, int64_t count, Dtype dtype) {
  Bytes bytes(count * (dtype == Dtype::float32 ? 4 : 2));
  with_stored(dtype, [&](auto stored) {
    using Stored = decltype(stored);
    for (int64_t i = 0; i < count; ++i)
      reinterpret_cast<Stored*>(bytes.data())[i] = Stored(random() % 999 / 64.0f);
  });
  return bytes;
}

int main() {
  std::mt19937 random(0);
  const Dtype dtypes[] = {Dtype::float32, Dtype::float16, Dtype::bfloat16};
  for (int round = 0; round < 120; ++round) {
    const Dtype stored = dtypes[round % 3], moments = dtypes[round / 3 % 2 * 2];
    const Adam rule{
        round % 5 ? INFINITY : 9, 0.5, 0.01, 1e-8, 0.1, 0.001, 1, random(), stored, stored, moments};
    const int64_t rows = random() % 70, length = 1 + random() % (round % 10 ? 90 : 5000),
                  count = rows * length;
    const auto touched = std::make_unique<bool[]>(rows);
    for (int64_t row = 0; row < rows; ++row) touched[row] = random() % 2;
    const Bytes gradient = fill(random, count, stored);
    std::vector<Bytes> ours{fill(random, count, stored), fill(random, count, moments),
                            fill(random, count, moments)};
    std::vector<Bytes> theirs = ours;
    const Format format{round % 8, 127, 0x1p-3, 12, round % 2 == 0, random()};
    const auto run = [&](std::vector<Bytes>& state, auto adam, auto quantize) {
      const bool* some = round % 4 ? nullptr : touched.get();
      adam({1, 0, 0}, rule,
           {{state[0].data(), count, gradient.data(), state[1].data(), state[2].data(), some, length}});
      quantize({1, 0, 0}, format, stored, {{state[0].data(), count}});
    };
    run(ours, cpu::adam, cpu::quantize);
    run(theirs, simulated::adam, simulated::quantize);
    if (ours != theirs || cpu::measure({1, 0, 0}, stored, {{ours[0].data(), count}}, INFINITY).second > 12)
      return std::printf("round %d differs\n", round), EXIT_FAILURE;
    int64_t counted = 0;
    for (const Tally& run : cpu::tally({1, 0, 0}, stored, {ours[0].data(), count}, 1, 13)) counted += run[0];
    if (counted != count) return std::printf("round %d miscounts\n", round), EXIT_FAILURE;
  }
}
