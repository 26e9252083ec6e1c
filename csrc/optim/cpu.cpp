#include "cpu.h"

#include "optim/kernels.h"

namespace roundel::cpu {
namespace {

constexpr int64_t kRun = 1 << 17, kLag = 256;

// A part of one item. They are shared out among the threads.
struct Stretch {
  size_t item;
  int64_t begin, end;
};

template <class Item>
std::vector<Stretch> cut(const std::vector<Item>& items) {
  std::vector<Stretch> stretches;
  for (size_t item = 0; item < items.size(); ++item)
    for (int64_t begin = 0; begin < items[item].count; begin += kRun)
      stretches.push_back({item, begin, std::min(begin + kRun, items[item].count)});
  return stretches;
}

template <class Work>
void each_stretch(Place place, const std::vector<Stretch>& stretches, Work work) {
  int64_t total = 0;
  for (const Stretch& stretch : stretches) total += stretch.end - stretch.begin;
  parallel_for(stretches.size(), 1, threads_for(4 * total, place.threads),
               [&](int64_t number, int64_t) { work(number); });
}

template <class Weight, class Gradient, class Moment>
ROUNDEL_INLINE void step_run(const Adam adam, const Parameter parameter, int64_t begin, uint32_t count) {
  Weight* const weights = static_cast<Weight*>(parameter.weights) + begin;
  const Gradient* const gradient = static_cast<const Gradient*>(parameter.gradient) + begin;
  Moment* const means = static_cast<Moment*>(parameter.mean) + begin;
  Moment* const squares = static_cast<Moment*>(parameter.square) + begin;
  size_t at = 0;
  if (count >= 4 * kLag && adam.limit == INFINITY) {
    // Weights lag behind their moments. Two short chains of operations overlap better than one long one.
    alignas(64) float new_means[kLag], new_squares[kLag];
    const auto advance = [&](auto moves_weights, auto moves_moments) __attribute__((always_inline)) {
      uint32_t draw = adam.draw(begin + at), earlier = adam.draw(begin + at - kLag);
#pragma GCC ivdep
#pragma GCC unroll 1
      for (size_t i = 0; i < kLag; ++i, draw += Adam::kNextDraw, earlier += Adam::kNextDraw) {
        if (moves_weights) adam.move_weight(earlier, {new_means[i], new_squares[i]}, weights[at - kLag + i]);
        if (!moves_moments) continue;
        const Moments now = adam.move_moments(draw, float(gradient[at + i]), means[at + i], squares[at + i]);
        new_means[i] = now.mean, new_squares[i] = now.square;
      }
    };
    advance(std::false_type{}, std::true_type{});
    for (at = kLag; at + kLag <= count; at += kLag) advance(std::true_type{}, std::true_type{});
    advance(std::true_type{}, std::false_type{});
  }
  uint32_t draw = adam.draw(begin + at);
#pragma GCC ivdep
  for (size_t i = at; i < count; ++i, draw += Adam::kNextDraw)
    adam.move_weight(draw, adam.move_moments(draw, adam.held(float(gradient[i])), means[i], squares[i]),
                     weights[i]);
}

template <class Weight, class Gradient, class Moment>
void step_stretch(const Adam& adam, const Parameter& parameter, Stretch stretch) {
  with_widest_vectors([&](auto) __attribute__((always_inline)) {
    for (int64_t at = stretch.begin, end = stretch.end; at < stretch.end; at = end) {
      if (parameter.touched) {
        const int64_t row = at / parameter.row_length;
        end = std::min(stretch.end, (row + 1) * parameter.row_length);
        if (!parameter.touched[row]) continue;
      }
      step_run<Weight, Gradient, Moment>(adam, parameter, at, end - at);
    }
  });
}

template <class Stored>
ROUNDEL_VECTORISED void quantize_run(const Format format, Stored* values, uint32_t position, size_t count) {
  const auto round_all = [&](bool is_stochastic) __attribute__((always_inline)) {
    Format known = format;  // Rounding to the nearest then draws no bits.
    known.is_stochastic = is_stochastic;
    for (size_t i = 0; i < count; ++i) values[i] = Stored(quantized(known, float(values[i]), position++));
  };
  format.is_stochastic ? round_all(true) : round_all(false);
}

// Sizes are compared by their bits, in whose order infinity and NaN come last.
template <class Stored>
ROUNDEL_VECTORISED Tally tally_run(const Stored* values, int64_t count, float smallest, float largest) {
  constexpr int32_t kInfinity = 0x7f800000;
  const int32_t low = bit_cast<int32_t>(smallest), high = bit_cast<int32_t>(largest);
  int32_t within = 0, small = 0, zero = 0, finite = 0, highest = 0;
  uint32_t below_lowest = kInfinity - 1;
  double total = 0;
#pragma omp simd reduction(+ : within, small, zero, finite, total) reduction(min : below_lowest) \
    reduction(max : highest)
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = bit_cast<int32_t>(float(values[i])) & 0x7fffffff, size = bits & -(bits < kInfinity);
    within += bits < high, small += bits < low, zero += bits == 0, finite += bits < kInfinity;
    total += bit_cast<float>(size);
    below_lowest = static_cast<uint32_t>(size - 1) < below_lowest ? size - 1 : below_lowest;
    highest = size > highest ? size : highest;
  }
  return {double(within),          double(small), double(zero),
          double(finite - zero),   total,         bit_cast<float>(below_lowest + 1),
          bit_cast<float>(highest)};
}

// Each lane has its own sum, whatever the width of a vector. A float's sum stays short, and so accurate.
template <class Stored>
std::pair<double, float> measure_run(const Stored* values, int64_t count, float limit) {
  return with_widest_vectors([&](auto width) __attribute__((always_inline)) {
    constexpr int kLanes = 64, kSummed = 512 * kLanes, kVectors = kLanes / width;
    using Floats = typename VectorOf<width>::Type;
    std::pair<double, float> found{0, 0};
    Floats largest[4] = {};
    for (int64_t begin = 0; begin < count; begin += kSummed) {
      Floats sums[kVectors] = {};
      const auto add = [&](const Stored* first, int64_t apart) __attribute__((always_inline)) {
#pragma GCC unroll 16
        for (int vector = 0; vector < kVectors; ++vector) {
          const Stored* some = first + vector * width / 16 * apart + vector * width % 16;
          alignas(64) float wide[width];
#pragma omp simd
          for (int lane = 0; lane < width; ++lane) wide[lane] = fabsf(float(some[lane]));
          const Floats sizes = *reinterpret_cast<typename VectorOf<width>::Loose*>(wide);
          const Floats held = limit < sizes ? limit : sizes;
          largest[vector % 4] = sizes > largest[vector % 4] ? sizes : largest[vector % 4];
          sums[vector] += held * held;
        }
      };
      const int64_t end = std::min(begin + kSummed, count), whole = end / kLanes * kLanes;
      const int64_t quarter = (whole - begin) / 4;  // Memory serves four streams faster than one.
      for (int64_t at = 0; at < quarter; at += 16) add(values + begin + at, quarter);
      if (whole < end) {
        Stored rest[kLanes] = {};
        std::copy(values + whole, values + end, rest);
        add(rest, 16);
      }
      for (int lane = 0; lane < kLanes; ++lane) found.first += sums[lane / width][lane % width];
    }
    for (int lane = 0; lane < 4 * width; ++lane)
      found.second = std::max(found.second, largest[lane / width][lane % width]);
    return found;
  });
}

}  // namespace

void adam(Place place, Adam adam, const std::vector<Parameter>& parameters) {
  const std::vector<Stretch> stretches = cut(parameters);
  with_types(adam, [&](auto weight, auto gradient, auto moment) {
    each_stretch(place, stretches, [&](size_t number) {
      step_stretch<decltype(weight), decltype(gradient), decltype(moment)>(
          adam, parameters[stretches[number].item], stretches[number]);
    });
  });
}

void quantize(Place place, Format format, Dtype dtype, const std::vector<Values>& tensors) {
  const std::vector<Stretch> stretches = cut(tensors);
  with_stored(dtype, [&](auto stored) {
    each_stretch(place, stretches, [&](size_t number) {
      const auto [item, begin, end] = stretches[number];
      quantize_run(format, static_cast<decltype(stored)*>(tensors[item].data) + begin, begin, end - begin);
    });
  });
}

// It goes from last to first, so that the step which follows finds its first gradients in the cache.
std::pair<double, float> measure(Place place, Dtype dtype, const std::vector<Values>& tensors, float limit) {
  std::vector<Stretch> stretches = cut(tensors);
  std::reverse(stretches.begin(), stretches.end());
  std::vector<std::pair<double, float>> found(stretches.size());
  with_stored(dtype, [&](auto stored) {
    each_stretch(place, stretches, [&](size_t number) {
      const auto [item, begin, end] = stretches[number];
      found[number] =
          measure_run(static_cast<decltype(stored)*>(tensors[item].data) + begin, end - begin, limit);
    });
  });
  std::sort(found.begin(), found.end(), [](auto a, auto b) {  // Ranks may hold their tensors in other orders.
    return bit_cast<uint64_t>(a.first) < bit_cast<uint64_t>(b.first);
  });
  std::pair<double, float> all{0, 0};
  for (const auto& [squares, largest] : found) all = {all.first + squares, std::max(all.second, largest)};
  return all;
}

std::vector<Tally> tally(Place place, Dtype dtype, Values values, float smallest, float largest) {
  const std::vector<Stretch> stretches = cut(std::vector{values});
  std::vector<Tally> found(stretches.size());
  with_stored(dtype, [&](auto stored) {
    each_stretch(place, stretches, [&](size_t number) {
      const auto [item, begin, end] = stretches[number];
      found[number] =
          tally_run(static_cast<decltype(stored)*>(values.data) + begin, end - begin, smallest, largest);
    });
  });
  return found;
}

}  // namespace roundel::cpu
