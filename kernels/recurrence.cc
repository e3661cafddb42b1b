// Examples do not interact, so each thread takes some of them through all the steps.
#include "exponentials.h"
#include "kernels.h"
#include "product.h"

namespace fnn {
namespace {

// A packed weight, in slices of columns that threads can share when the batch is too small to.
class Weight {
 public:
  Weight(const Threads& threads, Strided from, Index depth, Index columns)
      : depth_(depth),
        columns_(columns),
        slices_(ceil_div(columns, 128)),
        memory_(depth * padded(columns)) {
    threads.worth(16 * depth * columns).each(slices_, [&](Index i) {
      const Range part = slice(i);
      pack({from.data + part.first * from.column, from.row, from.column}, depth, part.size(),
           memory_.data() + part.first * depth);
    });
  }

  void multiply(const Threads& threads, Index rows, Strided left, Result result) const {
    // Reading a weight takes as long as multiplying it by about four rows.
    threads.worth((rows + 1) * depth_ * columns_).each(slices_, [&](Index i) {
      const Range part = slice(i);
      fnn::multiply({rows, depth_, part.size()}, left,
                    Right::packed(memory_.data() + part.first * depth_),
                    {result.data + part.first, result.row, result.add});
    });
  }

 private:
  Range slice(Index i) const { return Range{0, columns_}.part(i, slices_, 16); }

  Index depth_, columns_, slices_;
  Scratch memory_;
};

// Calls `run(examples, threads for their products)`.
template <class Run>
void over_examples(const Threads& threads, const Recurrence& r, const Run& run) {
  const Index blocks = ceil_div(r.batch, 48);
  const Index tasks = std::min(round_up(blocks, threads.count()), ceil_div(r.batch, 4));
  threads.worth(r.steps * r.batch * r.features * r.width()).each(tasks, [&](Index task) {
    run(Range{0, r.batch}.part(task, tasks), tasks == 1 ? threads : Threads());
  });
}

// The first row of the step that is taken `order`th.
Index row_of(const Recurrence& r, Index order) {
  return (r.reverse ? r.steps - 1 - order : order) * r.batch;
}

// A part of the state before that step, for the whole batch. `stack` has it after each step.
const float* before(const Recurrence& r, Index order, Index part, const float* stack) {
  return order == 0 ? r.start + part * r.batch * r.features
                    : stack + row_of(r, order - 1) * r.features;
}

// One example's step. `carried` is an LSTM's cell before it, or a GRU's output.
template <class Float>
struct Step {
  Index features;
  const float* carried;
  Float *output, *gates, *memory;
};

template <class Float>
Step<Float> step_of(const Recurrence& r, Trail<Float> trail, Index order, Index example) {
  const Index row = row_of(r, order) + example, n = r.features;
  const float* carried = before(r, order, r.parts() - 1, r.lstm ? trail.memory : trail.outputs);
  return {n, carried + example * n, trail.outputs + row * n, trail.gates + row * r.width(),
          trail.memory + row * n};
}

void lstm_step(Step<float> step, const float* given, const float* held, const float* bias) {
  const Index n = step.features;
  // Each loop is short enough for the processor to overlap its turns.
  for (Index gate = 0; gate < 4; ++gate) {
    each_vector(n, [&](Index c, auto lanes) {
      const Index at = gate * n + c;
      const Vec sum = lanes.load(given + at) + (lanes.load(held + at) + lanes.load(bias + at));
      lanes.store(step.gates + at, gate == 2 ? tanh(sum) : sigmoid(sum));
    });
  }
  each_vector(n, [&](Index c, auto lanes) {
    const auto gate = [&](Index i) { return lanes.load(step.gates + i * n + c); };
    const Vec cell = gate(1) * lanes.load(step.carried + c) + gate(0) * gate(2);
    lanes.store(step.memory + c, cell);
    lanes.store(step.output + c, gate(3) * tanh(cell));
  });
}

void gru_step(Step<float> step, const float* given, const float* held, const float* bias) {
  const Index n = step.features;
  each_vector(2 * n, [&](Index c, auto lanes) {
    const Vec sum = lanes.load(given + c) + (lanes.load(held + c) + lanes.load(bias + c));
    lanes.store(step.gates + c, sigmoid(sum));
  });
  each_vector(n, [&](Index c, auto lanes) {
    const Vec reset = lanes.load(step.gates + c), keep = lanes.load(step.gates + n + c);
    const Vec share = lanes.load(held + 2 * n + c) + lanes.load(bias + 2 * n + c);
    const Vec candidate = tanh(lanes.load(given + 2 * n + c) + reset * share);
    lanes.store(step.gates + 2 * n + c, candidate);
    lanes.store(step.memory + c, share);
    lanes.store(step.output + c, keep * lanes.load(step.carried + c) + (1.0F - keep) * candidate);
  });
}

// Both turn the state's gradient after the step into that before it, less the weight's share.
void lstm_back(Step<const float> step, float* d_output, float* d_cell, float* d_gates) {
  const Index n = step.features;
  each_vector(n, [&](Index c, auto lanes) {
    const auto gate = [&](Index i) { return lanes.load(step.gates + i * n + c); };
    const Vec write = gate(0), keep = gate(1), fresh = gate(2), read = gate(3);
    const Vec shown = tanh(lanes.load(step.memory + c)), dh = lanes.load(d_output + c);
    const Vec dc = lanes.load(d_cell + c) + dh * read * (1.0F - shown * shown);
    lanes.store(d_gates + c, dc * fresh * write * (1.0F - write));
    lanes.store(d_gates + n + c, dc * lanes.load(step.carried + c) * keep * (1.0F - keep));
    lanes.store(d_gates + 2 * n + c, dc * write * (1.0F - fresh * fresh));
    lanes.store(d_gates + 3 * n + c, dh * shown * read * (1.0F - read));
    lanes.store(d_cell + c, dc * keep);
    lanes.store(d_output + c, Vec{});
  });
}

void gru_back(Step<const float> step, float* d_output, float* d_given, float* d_held) {
  const Index n = step.features;
  each_vector(n, [&](Index c, auto lanes) {
    const auto gate = [&](Index i) { return lanes.load(step.gates + i * n + c); };
    const Vec reset = gate(0), keep = gate(1), candidate = gate(2), dh = lanes.load(d_output + c);
    const Vec d_candidate = dh * (1.0F - keep) * (1.0F - candidate * candidate);
    const Vec d_reset = d_candidate * lanes.load(step.memory + c) * reset * (1.0F - reset);
    const Vec d_keep = dh * (lanes.load(step.carried + c) - candidate) * keep * (1.0F - keep);
    for (float* to : {d_given, d_held}) {
      lanes.store(to + c, d_reset);
      lanes.store(to + n + c, d_keep);
    }
    lanes.store(d_given + 2 * n + c, d_candidate);
    lanes.store(d_held + 2 * n + c, d_candidate * reset);
    lanes.store(d_output + c, dh * keep);
  });
}

}  // namespace

void recur(const Threads& threads, const Recurrence& recurrence, const float* given,
           const float* bias, Trail<float> trail, float* last) {
  const Recurrence& r = recurrence;
  const Index n = r.features, width = r.width(), held_row = spaced(width);
  const Weight weight(threads, {r.weight, width, 1}, n, width);
  over_examples(threads, r, [&](Range examples, const Threads& helpers) {
    const Scratch held(examples.size() * held_row);
    for (Index order = 0; order < r.steps; ++order) {
      const float* outputs = before(r, order, 0, trail.outputs);
      weight.multiply(helpers, examples.size(), {outputs + examples.first * n, n, 1},
                      {held.data(), held_row});
      for (Index example = examples.first; example < examples.last; ++example) {
        const Index row = row_of(r, order) + example;
        const Step step = step_of(r, trail, order, example);
        if (r.real[row]) {
          const float* share = held.data() + (example - examples.first) * held_row;
          (r.lstm ? lstm_step : gru_step)(step, given + row * width, share, bias);
        } else {
          std::copy_n(outputs + example * n, n, step.output);
          std::copy_n(step.carried, n, step.memory);
          std::fill_n(step.gates, width, 0.0F);
        }
      }
    }
  });
  for (Index part = 0; part < r.parts(); ++part) {
    const float* state = before(r, r.steps, part, part == 0 ? trail.outputs : trail.memory);
    std::copy_n(state, r.batch * n, last + part * r.batch * n);
  }
}

void recurrence_gradient(const Threads& threads, const Recurrence& recurrence,
                         Trail<const float> trail, const float* d_outputs, const float* d_last,
                         float* d_given, float* d_held, float* d_start) {
  const Recurrence& r = recurrence;
  const Index n = r.features, width = r.width();
  if (r.lstm) d_held = d_given;
  const Weight weight(threads, {r.weight, 1, width}, width, n);
  std::copy_n(d_last, r.parts() * r.batch * n, d_start);
  over_examples(threads, r, [&](Range examples, const Threads& helpers) {
    for (Index order = r.steps - 1; order >= 0; --order) {
      for (Index example = examples.first; example < examples.last; ++example) {
        const Index row = row_of(r, order) + example;
        float* d_output = d_start + example * n;
        each_vector(n, [&](Index c, auto lanes) {
          add_to(lanes, d_output + c, lanes.load(d_outputs + row * n + c));
        });
        const Step step = step_of(r, trail, order, example);
        if (!r.real[row]) {
          for (float* to : {d_given, d_held}) std::fill_n(to + row * width, width, 0.0F);
        } else if (r.lstm) {
          lstm_back(step, d_output, d_output + r.batch * n, d_given + row * width);
        } else {
          gru_back(step, d_output, d_given + row * width, d_held + row * width);
        }
      }
      const float* left = d_held + (row_of(r, order) + examples.first) * width;
      weight.multiply(helpers, examples.size(), {left, width, 1},
                      {d_start + examples.first * n, n, true});
    }
  });
}

}  // namespace fnn
