// The products and the experts: packing the activations, and dividing the weights' rows among the threads.
#include <cmath>
#include <cstring>

#include "instruction_set.h"
#include "rounding.h"
#include "threads.h"

namespace k3 {
namespace {

constexpr int64_t kLeastWork = 1 << 20;   // of a task, in multiply-adds: enough to pay for claiming it
constexpr int64_t kDecodingWork = 4;      // decoding a weight costs about as much as this many rows do
constexpr int64_t kMostBandRows = 1024;
constexpr int64_t kExpertBatchRows = 1024;  // choices whose intermediate values are held at once

// The format in which a method meets the weights.
Format MultipliedAs(const Matrix& w) { return w.grid.codes ? kF32 : w.format; }

// A thread's memory for a band: two outputs, the method's own, and the band's weights if they are to be rounded.
struct BandMemory {
  float *y, *second, *scratch, *weights;

  BandMemory(const Matrix& w, int64_t rows)
      : y(ThreadScratch(2 * kBandFloats + kScratchFloats + (w.grid.codes ? rows * w.columns + kGroup : 0))),
        second(y + kBandFloats),
        scratch(second + kBandFloats),
        weights(scratch + kScratchFloats) {}
};

// Up to kMostRows rows of activations, to be packed for matrices like `like`.
struct Input {
  const InstructionSet* isa;
  const Method* method;
  const Matrix* like;
  std::vector<const float*> rows;
  float* packed = nullptr;

  Input(const InstructionSet& isa, const Method& method, const Matrix& w, std::vector<const float*> rows)
      : isa(&isa), method(&method), like(&w), rows(std::move(rows)) {}

  Input(const InstructionSet& isa, bool rounded, const Matrix& w, std::vector<const float*> rows)
      : Input(isa, (rounded ? isa.rounded : isa.exact)[MultipliedAs(w)], w, std::move(rows)) {}

  int64_t Count() const { return rows.size(); }
  int64_t Tiles() const { return CeilDiv(Count(), method->tile_rows); }
  int64_t TileFloats() const { return method->tile_rows * CeilDiv(like->columns, kGroup) * method->group_bytes / 4; }

  // Writes [rows, end - begin] to y.
  void Multiply(const Matrix& w, int64_t begin, int64_t end, float* y, const BandMemory& memory) const {
    if (!w.grid.codes) return method->multiply(w, packed, Count(), begin, end, y, memory.scratch);
    SimulateRows(*isa, w, w.grid, begin, end, memory.weights);
    const Matrix band = {kF32, reinterpret_cast<const uint8_t*>(memory.weights), nullptr, end - begin, w.columns};
    method->multiply(band, packed, Count(), 0, band.rows, y, memory.scratch);
  }
};

// The inputs can be used for as long as the result lives.
[[nodiscard]] Floats Pack(std::vector<Input>& inputs) {
  int64_t floats = 0;
  std::vector<std::pair<const Input*, int64_t>> tiles;
  for (const Input& input : inputs) {
    floats += input.Tiles() * input.TileFloats();
    for (int64_t tile = 0; tile < input.Tiles(); ++tile) tiles.emplace_back(&input, tile);
  }
  Floats memory = Allocate(floats);
  float* next = memory.get();
  for (Input& input : inputs) input.packed = next, next += input.Tiles() * input.TileFloats();
  ParallelFor(tiles.size(), floats / std::max<int64_t>(1, tiles.size()), [&](int64_t i) {
    const auto [input, tile] = tiles[i];
    const int64_t height = input->method->tile_rows, top = tile * height;
    input->method->pack(MultipliedAs(*input->like), &input->rows[top], Min(height, input->Count() - top),
                        input->like->columns, input->packed + tile * input->TileFloats());
  });
  return memory;
}

struct Job {
  const Input* x;
  const Matrix* w;

  int64_t RowWork() const { return w->columns * (x->Count() + kDecodingWork); }
};

// Calls work(job's number, begin, end) for bands of each job's rows. They shrink, so that the threads end together.
template <class Work>
void ForEachBand(const std::vector<Job>& jobs, const Work& work) {
  struct Band {
    int64_t job, begin, end;
  };
  std::vector<Band> bands;
  int64_t left = 0;
  for (const Job& job : jobs) left += job.RowWork() * job.w->rows;
  const bool is_small = left < 2 * kLeastWork;
  for (int64_t number = 0; number < static_cast<int64_t>(jobs.size()); ++number) {
    const Job& job = jobs[number];
    const int64_t fitting = Min(kMostBandRows, kBandFloats / (job.x->Tiles() * job.x->method->tile_rows)) / kBandRows;
    const int64_t least = job.x->Count() > 128 ? 4 : 1;        // each band reads all the activations again
    const int64_t most = job.w->grid.codes ? least : fitting;  // rounded weights are to stay in the L2 cache
    for (int64_t begin = 0; begin < job.w->rows; begin = bands.back().end) {
      const int64_t share = std::max(kLeastWork, left / (2 * Threads()));
      const int64_t rows = Min(most, std::max(least, CeilDiv(share, job.RowWork() * kBandRows))) * kBandRows;
      bands.push_back({number, begin, Min(begin + rows, job.w->rows)});
      left -= (bands.back().end - begin) * job.RowWork();
    }
  }
  ParallelFor(bands.size(), is_small ? 1 : kLeastWork,
              [&](int64_t i) { work(bands[i].job, bands[i].begin, bands[i].end); });
}

bool IsZero(const float* row, int64_t count) {
  for (int64_t start = 0; start < count; start += 256) {
    uint32_t any = 0;
    for (int64_t i = start; i < Min(count, start + 256); ++i) any |= BitCast<uint32_t>(row[i]);
    if (any << 1) return false;
  }
  return true;
}

std::vector<const float*> RowsOf(const float* x, int64_t stride, int64_t count) {
  std::vector<const float*> rows(count);
  for (int64_t m = 0; m < count; ++m) rows[m] = x + m * stride;
  return rows;
}

Matrix RowsOf(const Matrix& w, int64_t first, int64_t count) {
  Matrix skipped = w;
  skipped.rows = first;
  return {w.format, w.codes + CodeBytes(skipped), w.scales + ScaleBytes(skipped), count, w.columns};
}

// An input for `w`: an earlier one from `first` on that is packed alike, or a new one. `inputs` must have room.
const Input* InputFor(const InstructionSet& isa, bool rounded, const Matrix& w, const std::vector<const float*>& rows,
                      std::vector<Input>& inputs, size_t first) {
  for (size_t n = first; n < inputs.size(); ++n) {
    if (MultipliedAs(*inputs[n].like) == MultipliedAs(w)) return &inputs[n];
  }
  return &inputs.emplace_back(isa, rounded, w, rows);
}

// Some of an expert's choices, and where they stand among those of their batch.
struct Piece {
  const Expert* expert;
  int64_t first, count, place;
};

struct ExpertCall {
  const InstructionSet& isa;
  const float* x;
  bool rounded;
  Activation activation;
  Choices choices;
  int64_t width, inner;
  float *hidden, *terms;  // for a batch

  void GateAndUp(const std::vector<Piece>& batch) const {
    std::vector<Input> inputs;
    inputs.reserve(2 * batch.size());
    std::vector<Job> gates, ups;
    for (const Piece& piece : batch) {
      std::vector<const float*> rows(piece.count);
      for (int64_t m = 0; m < piece.count; ++m) rows[m] = x + choices.sources[piece.first + m] * width;
      const size_t first = inputs.size();
      gates.push_back({InputFor(isa, rounded, piece.expert->gate, rows, inputs, first), &piece.expert->gate});
      ups.push_back({InputFor(isa, rounded, piece.expert->up, rows, inputs, first), &piece.expert->up});
    }
    const Floats packed = Pack(inputs);
    ForEachBand(gates, [&](int64_t job, int64_t begin, int64_t end) {
      const BandMemory memory(*gates[job].w, end - begin);
      gates[job].x->Multiply(*gates[job].w, begin, end, memory.y, memory);
      ups[job].x->Multiply(*ups[job].w, begin, end, memory.second, memory);
      for (int64_t m = 0, size = end - begin; m < batch[job].count; ++m) {
        float* row = hidden + (batch[job].place + m) * inner + begin;
        isa.rows.activate(activation, rounded, memory.y + m * size, memory.second + m * size, size, row);
      }
    });
  }

  void Down(const std::vector<Piece>& batch) const {
    std::vector<Input> inputs;
    inputs.reserve(batch.size());
    std::vector<Job> jobs;
    for (const Piece& piece : batch) {
      const Matrix& down = piece.expert->down;
      jobs.push_back(
          {&inputs.emplace_back(isa, rounded, down, RowsOf(hidden + piece.place * inner, inner, piece.count)), &down});
    }
    const Floats packed = Pack(inputs);
    ForEachBand(jobs, [&](int64_t job, int64_t begin, int64_t end) {
      const BandMemory memory(*jobs[job].w, end - begin);
      const Piece& piece = batch[job];
      jobs[job].x->Multiply(*jobs[job].w, begin, end, memory.y, memory);
      for (int64_t m = 0, size = end - begin; m < piece.count; ++m) {
        float *__restrict y = memory.y + m * size, *__restrict term = terms + (piece.place + m) * width + begin;
        const float weight = choices.weights[piece.first + m];
        if (rounded) for (int64_t i = 0; i < size; ++i) y[i] = RoundToBf16(y[i]);
        for (int64_t i = 0; i < size; ++i) term[i] = weight * y[i];
      }
    });
  }

  // A row of the totals belongs to one thread, which adds its terms in order.
  void Add(const std::vector<Piece>& batch, float* totals, float* norms) const {
    const int64_t count = batch.back().place + batch.back().count, shares = Threads();
    ParallelFor(shares, count * width / shares, [&](int64_t share) {
      for (const Piece& piece : batch) {
        for (int64_t m = 0, choice = piece.first; m < piece.count; ++m, ++choice) {
          if (choices.targets[choice] % shares != share) continue;
          const float* __restrict term = terms + (piece.place + m) * width;
          float* __restrict total = totals + choices.targets[choice] * width;
          for (int64_t i = 0; i < width; ++i) total[i] += term[i];
          if (norms) norms[choice] = std::sqrt(isa.rows.dot(term, term, width));
        }
      }
    });
  }
};

// y = x w, for `count` of the rows of x and y.
struct TransposedCall {
  const InstructionSet& isa;
  const float* x;
  const int64_t* rows;
  int64_t count;
  const Matrix& w;
  float* y;

  void InRegisters() const {
    // Rows that lie a multiple of the page size apart would share a few sets of the cache.
    const int64_t x_stride = w.rows + kLanes, y_stride = w.columns + kLanes;
    const Floats inputs = Allocate(count * x_stride), outputs = Allocate(count * y_stride);
    ParallelFor(count, w.rows, [&](int64_t m) { std::copy_n(x + rows[m] * w.rows, w.rows, &inputs[m * x_stride]); });
    ParallelFor(CeilDiv(w.columns, kStripGroups * kGroup), kGroup * w.rows * count, [&](int64_t strip) {
      float* scratch = ThreadScratch(TransposedFloats(count));
      const int64_t first = strip * kStripGroups;
      isa.rows.multiply_transposed(w, first, &inputs[0], x_stride, count, &outputs[0], y_stride, scratch);
    });
    ParallelFor(count, w.columns, [&](int64_t m) {
      std::copy_n(&outputs[m * y_stride], w.columns, y + rows[m] * w.columns);
    });
  }

  void OnTiles(bool rounded) const {
    // An int8 matrix's scales lie along the sum, so they go into x, which is then no longer bf16.
    const bool is_scaled = w.format == kInt8;
    const Floats scaled = is_scaled ? Scaled() : nullptr;
    std::vector<const float*> sources(count);
    for (int64_t m = 0; m < count; ++m) sources[m] = is_scaled ? &scaled[m * w.rows] : x + rows[m] * w.rows;
    const Method& method = rounded && !is_scaled ? isa.rounded_transposed : isa.exact_transposed;
    const Matrix transposed = {w.format, nullptr, nullptr, w.columns, w.rows};
    std::vector<Input> inputs = {Input(isa, method, transposed, std::move(sources))};
    const Floats packed = Pack(inputs);

    // Each strip reads all of x, so they are as wide as gives each thread an equal number of them.
    const int64_t groups = CeilDiv(w.columns, kGroup), strips = CeilDiv(groups, kStripGroups * Threads()) * Threads();
    const int64_t width = CeilDiv(groups, strips) * kGroup;
    ParallelFor(CeilDiv(w.columns, width), width * w.rows * count / kLanes, [&](int64_t strip) {
      const int64_t begin = strip * width, size = Min(width, w.columns - begin);
      const BandMemory memory(w, 0);
      inputs[0].Multiply(w, begin, begin + size, memory.y, memory);
      for (int64_t m = 0; m < count; ++m) std::copy_n(memory.y + m * size, size, y + rows[m] * w.columns + begin);
    });
  }

  Floats Scaled() const {
    std::vector<float> scales(w.rows);
    std::memcpy(scales.data(), w.scales, ScaleBytes(w));
    Floats scaled = Allocate(count * w.rows);
    ParallelFor(count, w.rows, [&](int64_t m) {
      for (int64_t r = 0; r < w.rows; ++r) scaled[m * w.rows + r] = x[rows[m] * w.rows + r] * scales[r];
    });
    return scaled;
  }
};

}  // namespace

void Multiply(const InstructionSet& isa, const float* x, int64_t rows, bool rounded, const Matrix* w, float* const* y,
              int64_t count) {
  const int64_t columns = w->columns;
  std::vector<const float*> live;
  std::vector<int64_t> padding;
  for (int64_t m = 0; m < rows; ++m) {
    IsZero(x + m * columns, columns) ? padding.push_back(m) : live.push_back(x + m * columns);
  }
  for (int64_t n = 0; n < count; ++n) {
    PreferHugePages(y[n], rows * w[n].rows * sizeof(float));
    ParallelFor(padding.size(), w[n].rows,
                [&](int64_t i) { std::fill_n(y[n] + padding[i] * w[n].rows, w[n].rows, 0.0f); });
  }
  for (auto top = live.begin(); top != live.end();) {
    const std::vector<const float*> block(top, top + Min(kMostRows, live.end() - top));
    top += block.size();
    std::vector<Input> inputs;
    inputs.reserve(count);
    std::vector<Job> jobs;
    for (int64_t n = 0; n < count; ++n) jobs.push_back({InputFor(isa, rounded, w[n], block, inputs, 0), &w[n]});
    const Floats packed = Pack(inputs);
    ForEachBand(jobs, [&](int64_t n, int64_t begin, int64_t end) {
      const BandMemory memory(w[n], end - begin);
      jobs[n].x->Multiply(w[n], begin, end, memory.y, memory);
      for (size_t m = 0; m < block.size(); ++m) {
        std::copy_n(memory.y + m * (end - begin), end - begin, y[n] + (block[m] - x) / columns * w[n].rows + begin);
      }
    });
  }
}

void MultiplyTransposed(const InstructionSet& isa, const float* x, int64_t rows, bool rounded, const Matrix& w,
                        float* y) {
  PreferHugePages(y, rows * w.columns * sizeof(float));
  std::vector<int64_t> live;
  for (int64_t m = 0; m < rows; ++m) {
    if (!IsZero(x + m * w.rows, w.rows)) live.push_back(m);
    else std::fill_n(y + m * w.columns, w.columns, 0.0f);
  }
  // Float32 weights would take the tiles three times the products, which leaves them no faster than the registers.
  const bool on_tiles = isa.exact_transposed.multiply && w.format != kF32;
  for (size_t top = 0; top < live.size(); top += kTransposedRows) {
    const TransposedCall call = {isa, x, &live[top], Min(kTransposedRows, live.size() - top), w, y};
    on_tiles ? call.OnTiles(rounded) : call.InRegisters();
  }
}

void MultiplyByHead(const InstructionSet& isa, const float* x, int64_t rows, const Matrix& w, HeadRows part,
                    bool transposed, float* y) {
  const int64_t inputs = transposed ? part.count : w.columns, outputs = transposed ? w.columns : part.count;
  const int64_t x_stride = part.heads * inputs, y_stride = part.heads * outputs;
  PreferHugePages(y, rows * y_stride * sizeof(float));
  ParallelFor(part.heads, inputs * outputs * (1 + rows) / kLanes, [&](int64_t head) {
    const Matrix own = RowsOf(w, head * (w.rows / part.heads) + part.first, part.count);
    const float* own_x = x + head * inputs;
    float* own_y = y + head * outputs;
    if (transposed) {
      float* scratch = ThreadScratch(TransposedFloats(rows));
      for (int64_t group = 0; group * kGroup < own.columns; group += kStripGroups) {
        isa.rows.multiply_transposed(own, group, own_x, x_stride, rows, own_y, y_stride, scratch);
      }
      return;
    }
    const Method& method = isa.exact[kF32];  // in registers, which serve any format and waste no rows
    const int64_t height = method.tile_rows, tile_floats = height * CeilDiv(inputs, kGroup) * kGroup;
    float *scratch = ThreadScratch(kScratchFloats + tile_floats + height * outputs), *tile = scratch + kScratchFloats;
    for (int64_t top = 0; top < rows; top += height) {
      const int64_t count = Min(height, rows - top);
      method.pack(w.format, RowsOf(own_x + top * x_stride, x_stride, count).data(), count, inputs, tile);
      method.multiply(own, tile, count, 0, outputs, tile + tile_floats, scratch);
      for (int64_t m = 0; m < count; ++m)
        std::copy_n(tile + tile_floats + m * outputs, outputs, own_y + (top + m) * y_stride);
    }
  });
}

void ApplyExperts(const InstructionSet& isa, const float* x, bool rounded, const Expert* experts, int64_t count,
                  Activation activation, Choices choices, float* totals, float* norms) {
  std::vector<std::vector<Piece>> batches;
  int64_t held = kExpertBatchRows, most = 0;
  for (const Expert* expert = experts; expert < experts + count; ++expert) {
    for (int64_t done = 0; done < expert->count; done += kMostRows) {
      const int64_t rows = Min(kMostRows, expert->count - done);
      if (held + rows > kExpertBatchRows) batches.emplace_back(), held = 0;
      batches.back().push_back({expert, expert->first + done, rows, held});
      most = std::max(most, held += rows);
    }
  }
  if (batches.empty()) return;
  const int64_t width = experts->gate.columns, inner = experts->gate.rows;
  const Floats hidden = Allocate(most * inner), terms = Allocate(most * width);
  const ExpertCall call = {isa, x, rounded, activation, choices, width, inner, hidden.get(), terms.get()};
  for (const std::vector<Piece>& batch : batches) {
    call.GateAndUp(batch);
    call.Down(batch);
    call.Add(batch, totals, norms);
  }
}

}  // namespace k3
