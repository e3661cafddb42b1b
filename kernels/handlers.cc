// What XLA calls. Each handler checks its arrays, so that no kernel can read or write past one.
#include <algorithm>
#include <initializer_list>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace fnn {
namespace {

namespace ffi = xla::ffi;
using Shape = std::vector<Index>;

// Strides, dilations and paddings stay below this, so that no index overflows.
constexpr Index kMaxSetting = Index{1} << 31;

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

// XLA maps a large step's memory anew at each call, and faulting in its small pages can take half
// as long as the step. This is only advice, as NumPy gives for its own large arrays.
void ask_for_huge_pages([[maybe_unused]] const ffi::AnyBuffer& array) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kPage = std::size_t{1} << 21;
  if (array.size_bytes() < kPage / 2) return;
  const std::size_t before = reinterpret_cast<std::uintptr_t>(array.untyped_data()) % kPage;
  madvise(static_cast<char*>(array.untyped_data()) - before,
          (before + array.size_bytes() + kPage - 1) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

// A call's arguments and then its results, with a list of integers for its settings.
class Call {
 public:
  Call(ffi::RemainingArgs arguments, ffi::RemainingRets results, ffi::Span<const Index> settings)
      : arguments_(arguments.size()), settings_(settings.begin(), settings.end()) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const auto array = arguments.get<ffi::AnyBuffer>(i);
      require(array.has_value(), "an argument is no array");
      arrays_.push_back(*array);
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      auto array = results.get<ffi::AnyBuffer>(i);
      require(array.has_value(), "a result is no array");
      arrays_.push_back(**array);
      ask_for_huge_pages(**array);
    }
  }

  void expect(std::size_t arguments, std::size_t results) const {
    require(arguments_ == arguments && arrays_.size() == arguments + results,
            "the number of arrays is wrong");
  }

  Index setting(std::size_t i, Index least, Index most = kMaxSetting) const {
    require(i < settings_.size() && least <= settings_[i] && settings_[i] <= most,
            "a setting is missing or out of range");
    return settings_[i];
  }

  std::size_t rank(std::size_t i) const { return arrays_[i].dimensions().size(); }

  Shape shape(std::size_t i, std::size_t axes) const {
    require(rank(i) == axes, "an array has the wrong number of axes");
    require(arrays_[i].element_count() > 0, "an array is empty");
    return {arrays_[i].dimensions().begin(), arrays_[i].dimensions().end()};
  }

  float* floats(std::size_t i, const Shape& expected) const {
    return static_cast<float*>(data(i, expected, ffi::DataType::F32));
  }

  bool* booleans(std::size_t i, const Shape& expected) const {
    return static_cast<bool*>(data(i, expected, ffi::DataType::PRED));
  }

  const std::uint32_t* words(std::size_t i, const Shape& expected) const {
    return static_cast<const std::uint32_t*>(data(i, expected, ffi::DataType::U32));
  }

 private:
  void* data(std::size_t i, const Shape& expected, ffi::DataType type) const {
    require(arrays_[i].element_type() == type, "an array has the wrong type");
    require(shape(i, expected.size()) == expected, "the shapes of the arrays do not agree");
    return arrays_[i].untyped_data();
  }

  std::size_t arguments_;
  std::vector<ffi::AnyBuffer> arrays_;
  Shape settings_;
};

// The arrays at these places are the input and the output. The settings begin with a window, a
// stride, a dilation and the padding before, for each axis.
struct Images {
  Shape x, y;
  Windows windows;

  Images(const Call& call, std::size_t input, std::size_t output)
      : x(call.shape(input, call.rank(input))), y(call.shape(output, x.size())) {
    require(x.size() >= 3 && x.size() <= 5, "expected one to three spatial axes");
    require(x[0] == y[0], "the batches differ");
    windows.batch = x[0];
    for (std::size_t i = 0; i + 2 < x.size(); ++i) {
      const Axis axis{x[i + 1],
                      y[i + 1],
                      call.setting(4 * i, 1),
                      call.setting(4 * i + 1, 1),
                      call.setting(4 * i + 2, 1),
                      call.setting(4 * i + 3, 0)};
      const double reach = static_cast<double>(axis.output) * static_cast<double>(axis.stride) +
                           static_cast<double>(axis.span() + axis.before);
      require(reach * static_cast<double>(x.back()) < 1e18, "the windows reach too far");
      windows.axes[5 - x.size() + i] = axis;
    }
  }

  std::size_t settings() const { return 4 * (x.size() - 2); }
};

// `input`, `weight` and `output` are the places of those arrays, or of their gradients.
template <auto Kernel, int input, int weight, int output>
void on_convolution(const Threads& threads, const Call& call) {
  call.expect(2, 1);
  const Images images(call, input, output);
  const Index groups = call.setting(images.settings(), 1);
  require(images.x.back() % groups == 0 && images.y.back() % groups == 0,
          "the groups do not divide the channels");
  const Convolution conv{images.windows, groups, images.x.back() / groups, images.y.back() / groups,
                         static_cast<Algorithm>(call.setting(images.settings() + 1, 0, 2))};
  Shape w;
  for (std::size_t i = 0; i < images.settings(); i += 4) w.push_back(call.setting(i, 1));
  w.insert(w.end(), {conv.inputs, conv.width()});
  std::array<float*, 3> arrays{};
  arrays[input] = call.floats(input, images.x);
  arrays[weight] = call.floats(weight, w);
  arrays[output] = call.floats(output, images.y);
  Kernel(threads, conv, arrays[0], arrays[1], arrays[2]);
}

void on_max_pool(const Threads& threads, const Call& call) {
  call.expect(1, 1);
  const Images images(call, 0, 1);
  require(images.x.back() == images.y.back(), "the channels differ");
  max_pool(threads, images.windows, images.x.back(), call.floats(0, images.x),
           call.floats(1, images.y));
}

void on_max_pool_gradient(const Threads& threads, const Call& call) {
  call.expect(3, 1);
  const Images images(call, 0, 1);
  require(images.x.back() == images.y.back(), "the channels differ");
  max_pool_gradient(threads, images.windows, images.x.back(), call.floats(0, images.x),
                    call.floats(1, images.y), call.floats(2, images.y), call.floats(3, images.x));
}

// The first array, with its last axis as the columns.
struct Rows {
  Shape x;
  Table table;

  explicit Rows(const Call& call) : x(call.shape(0, call.rank(0))) {
    require(!x.empty(), "expected at least one axis");
    table.columns = x.back();
    for (std::size_t i = 0; i + 1 < x.size(); ++i) table.rows *= x[i];
  }
};

void on_column_moments(const Threads& threads, const Call& call) {
  call.expect(1, 1);
  const auto [x, table] = Rows(call);
  column_moments(threads, table, call.floats(0, x), call.floats(1, {2, table.columns}));
}

void on_column_sums(const Threads& threads, const Call& call) {
  call.expect(3, 1);
  const auto [x, table] = Rows(call);
  column_sums(threads, table, call.floats(0, x), call.floats(1, {table.columns}), call.floats(2, x),
              call.floats(3, {2, table.columns}));
}

void on_layer_norm(const Threads& threads, const Call& call) {
  call.expect(4, 1);
  const auto [x, table] = Rows(call);
  layer_norm(threads, table, *call.floats(3, {}), call.floats(0, x),
             call.floats(1, {table.columns}), call.floats(2, {table.columns}), call.floats(4, x));
}

void on_layer_norm_gradient(const Threads& threads, const Call& call) {
  call.expect(4, 2);
  const auto [x, table] = Rows(call);
  layer_norm_gradient(threads, table, *call.floats(3, {}), call.floats(0, x),
                      call.floats(1, {table.columns}), call.floats(2, x), call.floats(4, x),
                      call.floats(5, {2, table.columns}));
}

// The arrays begin with q, k, v and the two masks. The settings say whether it is causal, and
// whether each mask counts.
struct Heads {
  Shape q, k;
  Attention attention;

  explicit Heads(const Call& call) : q(call.shape(0, 4)), k(call.shape(1, 4)) {
    const bool causal = call.setting(0, 0, 1) == 1;
    const Index window = call.setting(3, 0);
    const bool aligned = q[1] == k[1] || (!causal && window == 0);
    require(q[0] == k[0] && q[3] == k[3] && q[2] % k[2] == 0 && aligned,
            "the queries do not fit the keys");
    attention = {q[0], q[1], k[1], q[2], k[2], q[3], causal, mask(call, 0), mask(call, 1)};
    attention.q = call.floats(0, q);
    attention.k = call.floats(1, k);
    attention.v = call.floats(2, k);
    attention.window = window;
  }

  Mask mask(const Call& call, std::size_t which) const {
    if (call.setting(1 + which, 0, 1) == 0) return {};
    const Shape shape = call.shape(3 + which, 4), scores{q[0], q[2], q[1], k[1]};
    Mask found{call.booleans(3 + which, shape)};
    Index stride = 1;
    for (const std::size_t i : {3, 2, 1, 0}) {
      require(shape[i] == 1 || shape[i] == scores[i], "a mask does not fit the scores");
      found.strides[i] = shape[i] == 1 ? 0 : stride;
      stride *= shape[i];
    }
    return found;
  }
};

void on_attention(const Threads& threads, const Call& call) {
  call.expect(5, 1);
  const auto [q, k, attention] = Heads(call);
  attend(threads, attention, call.floats(5, q));
}

void on_attention_gradient(const Threads& threads, const Call& call) {
  call.expect(6, 3);
  const auto [q, k, attention] = Heads(call);
  attention_gradient(threads, attention, call.floats(5, q), call.floats(6, q), call.floats(7, k),
                     call.floats(8, k));
}

// The arrays begin with `real`, the weight and the first state. The setting is the direction.
struct Steps {
  Shape state, outputs, gates;
  Recurrence recurrence;

  explicit Steps(const Call& call) : state(call.shape(2, 3)) {
    require(state[0] <= 2, "a state has one part or two");
    const Index steps = call.shape(0, 2)[0];
    recurrence = {steps, state[1], state[2], state[0] == 2, call.setting(0, 0, 1) == 1};
    recurrence.real = call.booleans(0, {steps, state[1]});
    recurrence.weight = call.floats(1, {state[2], recurrence.width()});
    recurrence.start = call.floats(2, state);
    outputs = {steps, state[1], state[2]};
    gates = {steps, state[1], recurrence.width()};
  }
};

void on_recurrence(const Threads& threads, const Call& call) {
  call.expect(5, 4);
  const auto [state, outputs, gates, recurrence] = Steps(call);
  recur(threads, recurrence, call.floats(3, gates), call.floats(4, {gates[2]}),
        {call.floats(5, outputs), call.floats(7, gates), call.floats(8, outputs)},
        call.floats(6, state));
}

void on_recurrence_gradient(const Threads& threads, const Call& call) {
  call.expect(8, 3);
  const auto [state, outputs, gates, recurrence] = Steps(call);
  recurrence_gradient(threads, recurrence,
                      {call.floats(3, outputs), call.floats(4, gates), call.floats(5, outputs)},
                      call.floats(6, outputs), call.floats(7, state), call.floats(8, gates),
                      call.floats(9, recurrence.lstm ? Shape{} : gates), call.floats(10, state));
}

void on_thin_product(const Threads& threads, const Call& call) {
  call.expect(2, 1);
  const Shape x = call.shape(0, 2), y{x[0], call.shape(2, 2)[1]};
  const bool transposed = call.setting(0, 0, 1) != 0;
  const float* matrix = call.floats(1, transposed ? Shape{y[1], x[1]} : Shape{x[1], y[1]});
  thin_product(threads, {x[0], x[1], y[1], transposed, call.floats(0, x), matrix},
               call.floats(2, y));
}

void on_bernoulli(const Threads& threads, const Call& call) {
  call.expect(1, 1);
  const Shape drawn = call.shape(1, 1);
  require(drawn[0] <= kMaxSetting, "there are too many draws");
  bernoulli(threads, call.words(0, {2}), call.setting(0, 0, Index{1} << 23), drawn[0],
            call.booleans(1, drawn));
}

struct Handler {
  std::string_view name;
  void (*run)(const Threads&, const Call&);
};

constexpr std::array kHandlers = {
    Handler{"convolution", on_convolution<convolve, 0, 1, 2>},
    Handler{"input_gradient", on_convolution<input_gradient, 2, 1, 0>},
    Handler{"weight_gradient", on_convolution<weight_gradient, 0, 2, 1>},
    Handler{"max_pool", on_max_pool},
    Handler{"max_pool_gradient", on_max_pool_gradient},
    Handler{"column_moments", on_column_moments},
    Handler{"column_sums", on_column_sums},
    Handler{"layer_norm", on_layer_norm},
    Handler{"layer_norm_gradient", on_layer_norm_gradient},
    Handler{"attention", on_attention},
    Handler{"attention_gradient", on_attention_gradient},
    Handler{"recurrence", on_recurrence},
    Handler{"recurrence_gradient", on_recurrence_gradient},
    Handler{"thin_product", on_thin_product},
    Handler{"bernoulli", on_bernoulli},
};

ffi::Error handle(ffi::ThreadPool pool, std::string_view kernel, ffi::Span<const Index> settings,
                  ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  const auto failure = [&](ffi::ErrorCode code, const char* reason) {
    return ffi::Error(code, "fnn's " + std::string(kernel) + " kernel: " + reason);
  };
  try {
    const auto* handler = std::find_if(kHandlers.begin(), kHandlers.end(),
                                       [&](const Handler& each) { return each.name == kernel; });
    require(handler != kHandlers.end(), "there is none");
    const Threads threads(std::max<Index>(pool.num_threads(), 1),
                          [&](std::function<void()> task) { pool.Schedule(std::move(task)); });
    handler->run(threads, Call(arguments, results, settings));
  } catch (const std::invalid_argument& error) {
    return failure(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    return failure(ffi::ErrorCode::kResourceExhausted, "out of memory");
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace fnn

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnn_kernel, fnn::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<xla::ffi::Span<const fnn::Index>>("settings")
                                  .RemainingArgs()
                                  .RemainingRets());
#pragma GCC visibility pop
