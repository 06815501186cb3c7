// The kernels that have no weight matrix, divided among the threads.
#include <cmath>
#include <numeric>

#include "instruction_set.h"
#include "threads.h"
#include "values.h"

namespace k3 {
namespace {

// A token's keys are cut into runs for different threads. The cuts depend on its position alone, and so do its bits.
constexpr int64_t kLeastRun = 256, kMostRuns = 32;
constexpr int64_t kMostSoftmaxes = 256;  // held at once

// Some of a token's heads over some of its keys.
struct Run {
  int64_t token, head;
  int64_t first_key, begin, end;  // the last two count the token's own keys
};

struct AttentionCall {
  const InstructionSet& isa;
  const Attention& a;
  float* memory;

  static int64_t SoftmaxFloats(const Attention& a) { return kSlab * (2 + a.value_size); }

  Softmax SoftmaxOf(int64_t run) const {
    float* own = memory + run * SoftmaxFloats(a);
    return {own, own + kSlab, own + 2 * kSlab};
  }

  // `count` of a run's keys from `begin`, end to end.
  const float* KeysOf(const Run& run, int64_t begin, int64_t count, float* scratch) const {
    const int32_t* kept = a.kept ? a.kept + run.token * a.most_kept + begin : nullptr;
    if (!kept || kept[count - 1] - kept[0] == count - 1) {
      return Read(a.keys, (run.first_key + (kept ? kept[0] : begin)) * a.key_size, count * a.key_size, scratch);
    }
    for (int64_t n = 0; n < count; ++n) {
      float* place = scratch + n * a.key_size;
      const float* key = Read(a.keys, (run.first_key + kept[n]) * a.key_size, a.key_size, place);
      if (key != place) std::copy_n(key, a.key_size, place);
    }
    return scratch;
  }

  void Walk(const Run& run, Softmax running) const {
    float* query = ThreadScratch((kSlab + kKeyBlock) * a.key_size + kKeyBlock * kSlab);
    float *widened = query + kSlab * a.key_size, *scores = widened + kKeyBlock * a.key_size;
    HeadsToLanes(a.query + run.token * a.heads * a.key_size, run.head, a.heads, a.key_size, query);
    std::fill_n(running.peak, kSlab, -INFINITY);
    std::fill_n(running.mass, kSlab * (1 + a.value_size), 0.0f);
    for (int64_t key = run.begin; key < run.end; key += kKeyBlock) {
      const int64_t count = Min(kKeyBlock, run.end - key);
      isa.rows.include_keys(query, KeysOf(run, key, count, widened), count, a.key_size, a.value_size, running, scores);
    }
  }

  // Runs [first, stop) belong to the same heads of one token.
  void Merge(const Run& run, int64_t first, int64_t stop, float* y) const {
    float peak[kSlab], mass[kSlab] = {}, share[kSlab], *__restrict total = SoftmaxOf(first).weighted;
    std::fill_n(peak, kSlab, -INFINITY);
    for (int64_t n = first; n < stop; ++n) {
      for (int h = 0; h < kSlab; ++h) peak[h] = std::max(peak[h], SoftmaxOf(n).peak[h]);
    }
    for (int64_t n = first; n < stop; ++n) {
      const Softmax own = SoftmaxOf(n);
      for (int h = 0; h < kSlab; ++h) share[h] = isa.rows.exp(own.peak[h] - peak[h]), mass[h] += share[h] * own.mass[h];
      for (int64_t i = 0; i < a.value_size * kSlab; i += kSlab) {
        if (n == first) for (int h = 0; h < kSlab; ++h) total[i + h] *= share[h];
        else for (int h = 0; h < kSlab; ++h) total[i + h] += share[h] * own.weighted[i + h];
      }
    }
    for (int64_t h = 0; h < Min(kSlab, a.heads - run.head); ++h) {
      float* row = y + (run.token * a.heads + run.head + h) * a.value_size;
      const float scale = 1 / mass[h];
      for (int64_t i = 0; i < a.value_size; ++i) row[i] = total[i * kSlab + h] * scale;
    }
  }
};

}  // namespace

void RmsNorm(const InstructionSet& isa, const float* x, int64_t rows, int64_t width, const float* gain, float eps,
             float* y) {
  PreferHugePages(y, rows * width * sizeof(float));
  ParallelFor(rows, width, [&](int64_t m) { isa.rows.rms_norm(x + m * width, width, gain, eps, y + m * width); });
}

void Blend(const InstructionSet& isa, Values bank, int64_t filled, Values last, int64_t rows, int64_t width,
           const float* query, float eps, float* y) {
  PreferHugePages(y, rows * width * sizeof(float));
  ParallelFor(rows, (filled + 1) * width, [&](int64_t m) {
    float* scratch = ThreadScratch((filled + 1) * (width + 1));
    std::vector<const float*> entries;
    for (int64_t n = 0; n < filled; ++n)
      entries.push_back(Read(bank, (n * rows + m) * width, width, scratch + n * width));
    entries.push_back(Read(last, m * width, width, scratch + filled * width));
    isa.rows.blend(entries.data(), filled + 1, width, query, eps, y + m * width, scratch + (filled + 1) * width);
  });
}

void Convolve(const InstructionSet& isa, const Convolution& c, const float* x, int64_t tokens, float* y) {
  constexpr int64_t kEach = 256;
  PreferHugePages(y, tokens * c.channels * sizeof(float));
  ParallelFor(CeilDiv(c.channels, kEach), (1 + tokens) * kEach * c.count, [&](int64_t n) {
    isa.rows.convolve(c, x, tokens, n * kEach, Min(c.channels, (n + 1) * kEach), y, ThreadScratch(kEach * c.count));
  });
}

void DeltaRule(const InstructionSet& isa, const DeltaTerms& terms, const float* before, float* after, float* read) {
  PreferHugePages(read, terms.tokens * terms.heads * terms.value_size * sizeof(float));
  ParallelFor(terms.heads, (1 + terms.tokens) * terms.key_size * terms.value_size, [&](int64_t head) {
    isa.rows.delta_rule(terms, head, before, after, read, ThreadScratch((kSlab + 1) * terms.key_size));
  });
}

void DeltaRuleGradient(const InstructionSet& isa, const DeltaTerms& terms, const float* before,
                       const DeltaGradients& gradients) {
  ParallelFor(terms.heads, (1 + terms.tokens) * terms.key_size * terms.value_size, [&](int64_t head) {
    float* scratch = ThreadScratch((terms.tokens + 1) * (kSlab + 1) * (terms.key_size + 1));
    isa.rows.delta_rule_gradient(terms, head, before, gradients, scratch);
  });
}

void Attend(const InstructionSet& isa, const Attention& a, const int32_t* spans, int64_t tokens, float* y) {
  const int64_t most_for_token = kMostRuns * CeilDiv(a.heads, kSlab);
  const Floats memory = Allocate((kMostSoftmaxes + most_for_token) * AttentionCall::SoftmaxFloats(a));
  const AttentionCall call = {isa, a, memory.get()};
  PreferHugePages(y, tokens * a.heads * a.value_size * sizeof(float));
  for (int64_t token = 0; token < tokens;) {
    std::vector<Run> runs;
    std::vector<int64_t> edges = {0};
    for (; token < tokens && runs.size() < kMostSoftmaxes; ++token) {
      const int64_t first = spans[2 * token], keys = spans[2 * token + 1];
      const int64_t size = CeilDiv(keys, kMostRuns * kLeastRun) * kLeastRun;
      if (!keys) std::fill_n(y + token * a.heads * a.value_size, a.heads * a.value_size, 0.0f);
      for (int64_t head = 0; keys && head < a.heads; head += kSlab) {
        for (int64_t key = 0; key < keys; key += size) runs.push_back({token, head, first, key, Min(keys, key + size)});
        edges.push_back(runs.size());
      }
    }
    if (runs.empty()) break;
    const int64_t walked = (kSlab + runs.front().end - runs.front().begin) * a.key_size * 4;
    ParallelFor(runs.size(), walked, [&](int64_t n) { call.Walk(runs[n], call.SoftmaxOf(n)); });
    ParallelFor(edges.size() - 1, 4 * kSlab * a.value_size, [&](int64_t n) {
      call.Merge(runs[edges[n]], edges[n], edges[n + 1], y);
    });
  }
}

float SumSquares(const InstructionSet& isa, const float* values, int64_t count) {
  constexpr int64_t kEach = 1 << 19;
  std::vector<float> sums(CeilDiv(count, kEach));
  ParallelFor(sums.size(), [&](int64_t n) {
    sums[n] = isa.rows.sum_squares(values + n * kEach, Min(kEach, count - n * kEach));
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0f);
}

}  // namespace k3
