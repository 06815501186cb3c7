// Kernels that are called without XLA, on NumPy's memory. Beside a GPU, a call through XLA would hold up each layer.
#include <new>
#include <vector>

#include "kernels.h"
#include "threads.h"

namespace {

// As in direct.py.
struct Located {
  int64_t first, count;  // its choices
  struct {
    int64_t format, rows, columns;
    const uint8_t *codes, *scales;
  } matrices[3];

  k3::Matrix operator[](int n) const {
    const auto& w = matrices[n];
    return {static_cast<k3::Format>(w.format), w.codes, w.scales, w.rows, w.columns};
  }
};

}  // namespace

// The choices are sorted by expert. Each has a row of `terms`, which is its target. Returns false if memory ran out.
extern "C" __attribute__((visibility("default"))) bool k3_add_terms(
    int instruction_set, const Located* located, int count, const float* x, bool rounded, const int32_t* sources,
    const int32_t* targets, const float* weights, float gate_cap, float up_cap, float* terms, float* norms) try {
  std::vector<k3::Expert> experts;
  for (const Located* expert = located; expert < located + count; ++expert) {
    experts.push_back({(*expert)[0], (*expert)[1], (*expert)[2], expert->first, expert->count});
  }
  k3::ApplyExperts(*k3::Supported(instruction_set), x, rounded, experts.data(), count, {gate_cap, up_cap},
                   {sources, targets, weights}, terms, norms);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// Adds to each row of `totals` the terms from its start to the next row's, one by one.
extern "C" __attribute__((visibility("default"))) void k3_sum_terms(const float* terms, const int32_t* starts, int rows,
                                                                    int width, float* totals) {
  k3::ParallelFor(rows, int64_t{width} * starts[rows] / rows, [&](int64_t row) {
    float* __restrict total = totals + row * width;
    for (int64_t term = starts[row]; term < starts[row + 1]; ++term) {
      for (int64_t i = 0; i < width; ++i) total[i] += terms[term * width + i];
    }
  });
}
