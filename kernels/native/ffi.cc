// The kernels as XLA custom calls. cpu/ makes the shapes agree; what depends on the data is checked here.
#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Buffer<ffi::S32>;
using Output = ffi::ResultBuffer<ffi::F32>;
using Numbers = ffi::Span<const int64_t>;

void Require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

template <class Work>
ffi::Error With(int64_t instruction_set, const Work& work) {
  try {
    const k3::InstructionSet* isa = k3::Supported(instruction_set);
    Require(isa, "this CPU lacks the instruction set");
    work(*isa);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "no memory for a kernel's intermediate values");
  }
}

k3::Values ValuesOf(ffi::AnyBuffer& buffer) { return {buffer.untyped_data(), buffer.element_type() == ffi::BF16}; }

// A result that XLA was asked to put in its argument's place, as it nearly always does.
float* InPlaceOf(Floats& argument, Output& result) {
  if (result->typed_data() != argument.typed_data()) {
    std::copy_n(argument.typed_data(), argument.element_count(), result->typed_data());
  }
  return result->typed_data();
}

const uint8_t* Locate(const ffi::RemainingArgs& buffers, int64_t number, int64_t offset, int64_t bytes) {
  const ffi::AnyBuffer buffer = buffers.get<ffi::AnyBuffer>(number).value();
  Require(offset >= 0 && offset + bytes <= static_cast<int64_t>(buffer.size_bytes()),
          "the weights lie outside their buffer");
  return static_cast<const uint8_t*>(buffer.untyped_data()) + offset;
}

// A matrix is five numbers: its format, rows and columns, and the buffers that hold its codes and its scales.
// It has two offsets into those, which are data.
constexpr int kMatrixNumbers = 5;

std::vector<k3::Matrix> Matrices(Numbers described, Integers& offsets, const ffi::RemainingArgs& buffers) {
  std::vector<k3::Matrix> matrices;
  for (size_t n = 0; n * kMatrixNumbers < described.size(); ++n) {
    const int64_t* numbers = described.begin() + n * kMatrixNumbers;
    k3::Matrix w = {static_cast<k3::Format>(numbers[0]), nullptr, nullptr, numbers[1], numbers[2]};
    w.codes = Locate(buffers, numbers[3], offsets.typed_data()[2 * n], k3::CodeBytes(w));
    w.scales = Locate(buffers, numbers[4], offsets.typed_data()[2 * n + 1], k3::ScaleBytes(w));
    matrices.push_back(w);
  }
  return matrices;
}

ffi::Error Multiply(Floats x, Integers offsets, ffi::RemainingArgs buffers, ffi::RemainingRets results,
                    Numbers matrices, bool rounded, int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    const std::vector<k3::Matrix> w = Matrices(matrices, offsets, buffers);
    std::vector<float*> y;
    for (size_t n = 0; n < w.size(); ++n) y.push_back(results.get<Floats>(n).value()->typed_data());
    k3::Multiply(isa, x.typed_data(), x.dimensions()[0], rounded, w.data(), y.data(), w.size());
  });
}

ffi::Error MultiplyTransposed(Floats x, Integers offsets, ffi::RemainingArgs buffers, Output y, Numbers matrices,
                              bool rounded, int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    const k3::Matrix w = Matrices(matrices, offsets, buffers)[0];
    k3::MultiplyTransposed(isa, x.typed_data(), x.dimensions()[0], rounded, w, y->typed_data());
  });
}

ffi::Error MultiplyByHead(Floats x, Integers offsets, ffi::RemainingArgs buffers, Output y, Numbers matrices,
                          int64_t first, int64_t count, bool transposed, int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    const k3::Matrix w = Matrices(matrices, offsets, buffers)[0];
    k3::MultiplyByHead(isa, x.typed_data(), x.dimensions()[0], w, {x.dimensions()[1], first, count}, transposed,
                       y->typed_data());
  });
}

k3::Grid GridOf(Numbers grid) { return {static_cast<k3::Grid::Codes>(grid[0]), grid[1], grid[2]}; }

ffi::Error Simulate(Integers offsets, ffi::RemainingArgs buffers, Output y, Numbers matrices, Numbers grid,
                    int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    k3::Simulate(isa, Matrices(matrices, offsets, buffers)[0], GridOf(grid), y->typed_data());
  });
}

ffi::Error Quantize(Integers offsets, ffi::RemainingArgs buffers, ffi::Result<ffi::AnyBuffer> codes,
                    ffi::Result<ffi::AnyBuffer> scales, Numbers matrices, int64_t format, int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    k3::Quantize(isa, Matrices(matrices, offsets, buffers)[0], static_cast<k3::Format>(format),
                 static_cast<uint8_t*>(codes->untyped_data()), static_cast<uint8_t*>(scales->untyped_data()));
  });
}

// `spans` has each expert's first choice and its number of them.
ffi::Error ApplyExperts(Floats totals, Floats norms, Floats x, Integers sources, Integers targets, Floats weights,
                        Integers spans, Integers offsets, ffi::RemainingArgs buffers, Output new_totals,
                        Output new_norms, Numbers matrices, float gate_cap, float up_cap, bool rounded,
                        Numbers grid, int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    std::vector<k3::Matrix> w = Matrices(matrices, offsets, buffers);
    for (k3::Matrix& matrix : w) matrix.grid = GridOf(grid);
    const k3::Choices choices = {sources.typed_data(), targets.typed_data(), weights.typed_data()};
    std::vector<k3::Expert> experts;
    for (size_t n = 0; 3 * n < w.size(); ++n) {
      const int64_t first = spans.typed_data()[2 * n], count = spans.typed_data()[2 * n + 1];
      Require(first >= 0 && first + count <= sources.dimensions()[0], "an expert's choices lie outside the table");
      for (int64_t i = first; i < first + count; ++i) {
        Require(choices.sources[i] >= 0 && choices.sources[i] < x.dimensions()[0], "a choice's input does not exist");
        Require(choices.targets[i] >= 0 && choices.targets[i] < totals.dimensions()[0],
                "a choice's sum does not exist");
      }
      experts.push_back({w[3 * n], w[3 * n + 1], w[3 * n + 2], first, count});
    }
    k3::ApplyExperts(isa, x.typed_data(), rounded, experts.data(), experts.size(), {gate_cap, up_cap}, choices,
                     InPlaceOf(totals, new_totals), InPlaceOf(norms, new_norms));
  });
}

ffi::Error RmsNorm(Floats x, Floats gain, Output y, float eps, int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    const int64_t width = gain.element_count();
    k3::RmsNorm(isa, x.typed_data(), x.element_count() / width, width, gain.typed_data(), eps, y->typed_data());
  });
}

ffi::Error Blend(ffi::AnyBuffer bank, Integers filled, ffi::AnyBuffer last, Floats query, Output y, float eps,
                 int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    const int64_t count = std::clamp<int64_t>(*filled.typed_data(), 0, bank.dimensions()[0]);
    k3::Blend(isa, ValuesOf(bank), count, ValuesOf(last), last.dimensions()[0], last.dimensions()[1],
              query.typed_data(), eps, y->typed_data());
  });
}

// Consecutive tokens of one sequence, among packed rows.
struct Segment {
  int64_t start, count;
};

std::vector<Segment> SegmentsOf(Integers table, int64_t rows) {
  std::vector<Segment> segments;
  for (int64_t n = 0; n < table.dimensions()[0]; ++n) {
    segments.push_back({table.typed_data()[2 * n], table.typed_data()[2 * n + 1]});
    const auto [start, count] = segments.back();
    Require(start >= 0 && count >= 0 && start + count <= rows, "a segment lies outside the rows");
  }
  return segments;
}

void ClearPadding(const std::vector<Segment>& segments, Floats& result) {
  const int64_t rows = result.dimensions()[0], width = result.element_count() / rows;
  std::vector<bool> is_live(rows);
  for (const auto [start, count] : segments) std::fill_n(is_live.begin() + start, count, true);
  for (int64_t row = 0; row < rows; ++row) {
    if (!is_live[row]) std::fill_n(result.typed_data() + row * width, width, 0.0f);
  }
}

// The histories are the one remaining argument, or else zeros.
ffi::Error Convolve(Floats taps, Floats x, Integers table, ffi::RemainingArgs histories, Output y,
                    int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    const int64_t channels = x.dimensions()[1], size = taps.dimensions().back(), each = (size - 1) * channels;
    const std::vector<float> zeros(histories.empty() ? each : 0);
    const std::vector<Segment> segments = SegmentsOf(table, x.dimensions()[0]);
    for (size_t n = 0; n < segments.size(); ++n) {
      const auto [start, count] = segments[n];
      if (!count) continue;
      const float* history = histories.empty() ? zeros.data() : histories.get<Floats>(0)->typed_data() + n * each;
      k3::Convolve(isa, {taps.typed_data(), history, channels, size}, x.typed_data() + start * channels, count,
                   y->typed_data() + start * channels);
    }
    ClearPadding(segments, *y);
  });
}

ffi::Error Unstack(ffi::AnyBuffer stack, ffi::RemainingRets parts, int64_t /*instruction_set*/) {
  const size_t size = stack.size_bytes() / parts.size();
  const char* first = static_cast<const char*>(stack.untyped_data());
  for (size_t n = 0; n < parts.size(); ++n) {
    std::memcpy((*parts.get<ffi::AnyBuffer>(n))->untyped_data(), first + n * size, size);
  }
  return ffi::Error::Success();
}

// A row whose place is not in the array is dropped.
ffi::Error PutRows(ffi::AnyBuffer before, Integers places, ffi::AnyBuffer rows, ffi::Result<ffi::AnyBuffer> after,
                   int64_t /*instruction_set*/) {
  char* array = static_cast<char*>(after->untyped_data());
  if (array != before.untyped_data()) std::memcpy(array, before.untyped_data(), before.size_bytes());
  const int64_t count = places.element_count(), size = rows.size_bytes() / count;
  for (int64_t row = 0; row < count; ++row) {
    const int64_t start = places.typed_data()[row] * size;
    if (start < 0 || start + size > static_cast<int64_t>(before.size_bytes())) continue;
    std::memcpy(array + start, static_cast<const char*>(rows.untyped_data()) + row * size, size);
  }
  return ffi::Error::Success();
}

// The arguments of the delta rule: a memory for each segment or for none, the five terms, and the table of segments.
class DeltaArguments {
 public:
  static constexpr int kTerms = 5, kKey = 1, kValue = 2;

  DeltaArguments(const ffi::RemainingArgs& arguments, int64_t memories)
      : memories(memories), arguments_(arguments) {
    segments = SegmentsOf(*arguments.get<Integers>(memories + kTerms), Term(kKey).dimensions()[0]);
  }

  Floats Argument(int64_t number) const { return *arguments_.get<Floats>(number); }
  Floats Term(int number) const { return Argument(memories + number); }

  int64_t MemorySize() const {
    return Term(kKey).dimensions()[1] * Term(kKey).dimensions()[2] * Term(kValue).dimensions()[2];
  }

  k3::DeltaTerms TermsOf(Segment segment) const {
    const auto term = [&](int number) { return RowOf(Term(number), segment.start); };
    return {term(0), term(1), term(2), term(3), term(4), segment.count,
            Term(kKey).dimensions()[1], Term(kKey).dimensions()[2], Term(kValue).dimensions()[2]};
  }

  static float* RowOf(Floats array, int64_t row) {
    return array.typed_data() + row * (array.element_count() / array.dimensions()[0]);
  }

  const int64_t memories;
  std::vector<Segment> segments;

 private:
  const ffi::RemainingArgs& arguments_;
};

// The results are the memories and what the tokens read.
ffi::Error DeltaRule(ffi::RemainingArgs arguments, ffi::RemainingRets results, int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    const DeltaArguments given(arguments, results.size() - 1);
    Floats read = **results.get<Floats>(given.memories);
    for (size_t n = 0; n < given.segments.size(); ++n) {
      float* memory = nullptr;
      if (given.memories) {
        Floats before = given.Argument(n);
        Output after = *results.get<Floats>(n);
        memory = InPlaceOf(before, after);
      }
      const Segment segment = given.segments[n];
      if (segment.count) k3::DeltaRule(isa, given.TermsOf(segment), memory, memory, given.RowOf(read, segment.start));
    }
    ClearPadding(given.segments, read);
  });
}

// After the arguments of `DeltaRule` come its results' gradients. The results are those of the memories and terms.
ffi::Error DeltaRuleGradient(ffi::RemainingArgs arguments, ffi::RemainingRets results, int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    const DeltaArguments given(arguments, results.size() - DeltaArguments::kTerms);
    const auto result = [&](int64_t number) { return **results.get<Floats>(number); };
    const std::vector<float> zeros(given.memories ? 0 : given.MemorySize());
    std::vector<float> unwanted(zeros.size());
    for (size_t n = 0; n < given.segments.size(); ++n) {
      const Segment segment = given.segments[n];
      const float* before = given.memories ? given.Argument(n).typed_data() : zeros.data();
      const float* of_after = given.memories ? given.Argument(results.size() + 1 + n).typed_data() : zeros.data();
      float* of_before = given.memories ? result(n).typed_data() : unwanted.data();
      if (!segment.count) {
        if (given.memories) std::copy_n(of_after, given.MemorySize(), of_before);
        continue;
      }
      const auto of_term = [&](int number) { return given.RowOf(result(given.memories + number), segment.start); };
      const float* of_read = given.RowOf(given.Argument(arguments.size() - 1), segment.start);
      k3::DeltaRuleGradient(isa, given.TermsOf(segment), before,
                            {of_after, of_read, of_before, of_term(0), of_term(1), of_term(2), of_term(3), of_term(4)});
    }
    for (int number = 0; number < DeltaArguments::kTerms; ++number) {
      Floats gradient = result(given.memories + number);
      ClearPadding(given.segments, gradient);
    }
  });
}

// The one remaining argument, if there is one, has the keys that each token keeps.
ffi::Error Attend(Floats query, ffi::AnyBuffer keys, Integers spans, ffi::RemainingArgs kept, Output y,
                  int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    const auto sizes = y->dimensions();
    const int64_t positions = keys.dimensions()[0] * keys.dimensions()[1];
    const std::vector<Segment> checked = SegmentsOf(spans, positions);
    k3::Attention attention = {query.typed_data(), ValuesOf(keys), sizes[1], keys.dimensions()[2], sizes[2]};
    if (!kept.empty()) {
      attention.kept = kept.get<Integers>(0)->typed_data();
      attention.most_kept = kept.get<Integers>(0)->dimensions()[1];
      for (size_t token = 0; token < checked.size(); ++token) {
        const auto [first, count] = checked[token];
        if (!count) continue;
        const int32_t* row = attention.kept + token * attention.most_kept;
        Require(count <= attention.most_kept && row[0] >= 0 && first + row[count - 1] < positions &&
                    std::is_sorted(row, row + count),
                "a token keeps keys that do not exist");
      }
    }
    k3::Attend(isa, attention, spans.typed_data(), sizes[0], y->typed_data());
  });
}

ffi::Error ChooseKeys(Floats query, Floats weights, ffi::AnyBuffer keys, Integers spans,
                      ffi::ResultBuffer<ffi::S32> kept, int64_t instruction_set) {
  return With(instruction_set, [&](const k3::InstructionSet& isa) {
    const auto sizes = query.dimensions();
    SegmentsOf(spans, keys.dimensions()[0] * keys.dimensions()[1]);  // which checks them
    k3::ChooseKeys(isa, {query.typed_data(), weights.typed_data(), ValuesOf(keys), sizes[1], sizes[2]},
                   spans.typed_data(), sizes[0], kept->dimensions()[1], kept->typed_data());
  });
}

ffi::Error SumSquares(Floats values, Output sum) {
  return With(0, [&](const k3::InstructionSet& isa) {
    *sum->typed_data() = k3::SumSquares(isa, values.typed_data(), values.element_count());
  });
}

}  // namespace

#pragma GCC visibility push(default)

#define K3_KERNEL(name, function, binding) \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, function, ffi::Ffi::Bind() binding.Attr<int64_t>("instruction_set"))

K3_KERNEL(
    k3_multiply, Multiply,
    .Arg<Floats>().Arg<Integers>().RemainingArgs().RemainingRets().Attr<Numbers>("matrices").Attr<bool>("rounded"));

K3_KERNEL(k3_multiply_transposed, MultiplyTransposed,
          .Arg<Floats>().Arg<Integers>().RemainingArgs().Ret<Floats>().Attr<Numbers>("matrices").Attr<bool>("rounded"));

K3_KERNEL(k3_multiply_by_head, MultiplyByHead,
          .Arg<Floats>().Arg<Integers>().RemainingArgs().Ret<Floats>()
          .Attr<Numbers>("matrices").Attr<int64_t>("first").Attr<int64_t>("count").Attr<bool>("transposed"));

K3_KERNEL(k3_simulate, Simulate,
          .Arg<Integers>().RemainingArgs().Ret<Floats>().Attr<Numbers>("matrices").Attr<Numbers>("grid"));

K3_KERNEL(k3_quantize, Quantize,
          .Arg<Integers>().RemainingArgs().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>()
          .Attr<Numbers>("matrices").Attr<int64_t>("format"));

K3_KERNEL(k3_apply_experts, ApplyExperts,
          .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Integers>().Arg<Integers>().Arg<Floats>().Arg<Integers>()
          .Arg<Integers>().RemainingArgs().Ret<Floats>().Ret<Floats>()
          .Attr<Numbers>("matrices").Attr<float>("gate_cap").Attr<float>("up_cap").Attr<bool>("rounded")
          .Attr<Numbers>("grid"));

K3_KERNEL(k3_rms_norm, RmsNorm, .Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<float>("eps"));

K3_KERNEL(k3_blend, Blend,
          .Arg<ffi::AnyBuffer>().Arg<Integers>().Arg<ffi::AnyBuffer>().Arg<Floats>().Ret<Floats>().Attr<float>("eps"));

K3_KERNEL(k3_convolve, Convolve, .Arg<Floats>().Arg<Floats>().Arg<Integers>().RemainingArgs().Ret<Floats>());

K3_KERNEL(k3_delta_rule, DeltaRule, .RemainingArgs().RemainingRets());

K3_KERNEL(k3_delta_rule_gradient, DeltaRuleGradient, .RemainingArgs().RemainingRets());

K3_KERNEL(k3_attend, Attend, .Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Integers>().RemainingArgs().Ret<Floats>());

K3_KERNEL(k3_choose_keys, ChooseKeys,
          .Arg<Floats>().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Integers>().Ret<Integers>());

K3_KERNEL(k3_unstack, Unstack, .Arg<ffi::AnyBuffer>().RemainingRets());

K3_KERNEL(k3_put_rows, PutRows, .Arg<ffi::AnyBuffer>().Arg<Integers>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(k3_sum_squares, SumSquares, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());

extern "C" int k3_ffi_major() { return XLA_FFI_API_MAJOR; }
extern "C" int k3_ffi_minor() { return XLA_FFI_API_MINOR; }

extern "C" void k3_set_threads(int count) { k3::SetThreads(count); }

extern "C" const char* k3_instruction_set(int index) {
  const k3::InstructionSet* isa = k3::Supported(index);
  return isa ? k3::NameOf(*isa) : nullptr;
}

#pragma GCC visibility pop
