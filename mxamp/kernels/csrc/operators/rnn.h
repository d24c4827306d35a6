// RNN: (data, parameters..., hidden[, cell]) -> (output[, hidden[, cell]]). The parameters are
// MXNet's one vector, or the weights and biases that it is joined from.
//
// A layer takes one large product for all its inputs, then a product with packed weights and a loop
// over the gates for each step. Gates and states are float32; only the products' operands are low.
#include "support/cells.h"

struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : cell(cell_of(attrs.text("mode"))),
        width(attrs.integer("state_size")),
        layers(attrs.integer("num_layers")),
        directions(1 + attrs.integer("bidirectional")),
        gates(cell.gates * width),
        has_state_outputs(attrs.integer("num_outputs") > 1),
        is_recorded(attrs.integer("is_recorded")),
        type(attrs.dtype("product_type")),
        masks(std::max<int64_t>(layers - 1, 0), DropoutMask(attrs.number("p"))) {}

  Shapes shapes(Shapes& in) override {
    require(in[0].size() == 3 && layers > 0, "the data must be (steps, batch, features)");
    steps = in[0][0], batch = in[0][1], features = in[0][2], rows = steps * batch;
    first_state = in.size() - cell.states;
    starts = {0};
    for (int64_t piece = 0; piece < 4 * passes(); ++piece) {
      const int64_t columns = piece % 2 ? width : input_width(piece / 2 / directions);
      const int64_t size = gates * (piece < 2 * passes() ? columns : 1);
      starts.push_back(starts.back() + size);
      require(first_state == 2 ||
                  (first_state == 1 + 4 * passes() && product_of(in[1 + piece]) == size),
              "a weight or bias has the wrong size");
    }
    require(first_state > 2 || product_of(in[1]) == starts.back(),
            "the parameters have the wrong size");
    const Shape state = {passes(), batch, width};
    std::fill(in.begin() + first_state, in.end(), state);
    Shapes out(has_state_outputs ? 1 + cell.states : 1, state);
    out[0] = {steps, batch, directions * width};
    return out;
  }

  // Gluon leaves the batch size of a first state to be inferred.
  bool completes(int input, int inputs) const override { return input >= inputs - cell.states; }
  int output_type(int output, int out_type) const override { return output ? kFloat32 : out_type; }

  void forward(const Tensors& in, const Tensors& out, Generators generators) override {
    saved.assign(passes(), Pass());
    Buffer data = converted(in[0], type);
    for (int64_t layer = 0; layer < layers; ++layer) {
      const int64_t size = rows * directions * width;
      const bool is_last = layer == layers - 1;
      const Buffer result = is_last ? converted(out[0], out[0].dtype) : Buffer(size, type);
      for (int64_t pass = layer * directions; pass < (layer + 1) * directions; ++pass) {
        const Pass kept = run(pass, in, data, result, out);
        if (is_recorded) saved[pass] = kept;
      }
      if (!is_last && masks[layer].drops()) {
        masks[layer].draw(size, generators);
        masks[layer].apply(result, result, size);
      }
      data = result;
    }
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    require(is_recorded, "the forward pass was not recorded");
    Buffer heads = converted(grads.of_outputs[0], grads.of_outputs[0].dtype);
    for (int64_t layer = layers - 1; layer >= 0; --layer) {
      const int64_t size = rows * input_width(layer);
      const bool is_needed = layer > 0 || grads.of_inputs[0].data;
      const Buffer data = layer ? saved[layer * directions].data : converted(in[0], type);
      const Buffer sum = is_needed ? Buffer(size) : Buffer();
      for (int64_t direction = 0; direction < directions; ++direction) {
        const Buffer term = direction && is_needed ? Buffer(size) : sum;
        run_backward(layer * directions + direction, in, data, heads, term, grads);
        if (term.data != sum.data) add_to(sum.floats(), term.floats(), size);
      }
      if (layer > 0 && masks[layer - 1].drops()) masks[layer - 1].apply(sum, sum, size);
      heads = sum;
    }
    if (heads) copy(heads, grads.of_inputs[0], rows * features);
  }

  // What one direction of one layer keeps. Each array is indexed by time.
  struct Pass {
    Buffer data, gates, memory;
    Buffer hidden;  // as each step found it
    Buffer first_memory;
  };

  Pass run(int64_t pass, const Tensors& in, Buffer data, Values result, const Tensors& out) const {
    const int64_t size = batch * width;
    const Pass p = {data, Buffer(rows * gates), Buffer(rows * width), Buffer(rows * width, type),
                    state_copy(in, first_state + 1, pass)};
    const Buffer hidden = state_copy(in, first_state, pass), recurrent(batch * gates);
    const Buffer weight = piece(in, 2 * pass + 1, type),
                 bias = piece(in, bias_of(pass) + 1, kFloat32);
    multiply(input_extents(pass), plain(data), transposed(piece(in, 2 * pass, type)), p.gates,
             piece(in, bias_of(pass), kFloat32).floats());
    const Product from_state({1, batch, gates, width}, plain(p.hidden), transposed(weight),
                             kFloat32,
                             /*has_bias=*/true, /*packs_b=*/steps > 2);
    Values memory = p.first_memory;
    if (steps > 0) copy(hidden, p.hidden + time(pass, 0) * size, size);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t t = time(pass, step);
      from_state(p.hidden + t * size, recurrent, bias.floats());
      in_parallel(batch, 4 * gates, [&](int64_t sample, int64_t end) {
        for (; sample < end; ++sample) {
          const int64_t row = t * batch + sample, at = sample * width;
          float* h = hidden.floats() + at;
          cell.step({width, p.gates.floats() + row * gates, recurrent.floats() + sample * gates, h,
                     memory.floats() + at, p.memory.floats() + row * width});
          (result + (row * directions + pass % directions) * width).write(h, width);
          if (step + 1 < steps) (p.hidden + (time(pass, step + 1) * size + at)).write(h, width);
        }
      });
      memory = p.memory + t * size;
    }
    if (out.size() > 1) copy(hidden, Values(out[1]) + pass * size, size);
    if (out.size() > 2) copy(memory, Values(out[2]) + pass * size, size);
    return p;
  }

  void run_backward(int64_t pass, const Tensors& in, Values data, Values heads, Values data_grad,
                    const Gradients& grads) const {
    const Pass& p = saved[pass];
    const int64_t size = batch * width;
    const bool is_gru = cell.gates == 3;
    const Buffer gate_grads(rows * gates, type), through_weight(size);
    const Buffer recurrent_grads = is_gru ? Buffer(rows * gates, type) : gate_grads;
    const Buffer hidden_grad = state_copy(grads.of_outputs, 1, pass);
    const Buffer memory_grad = state_copy(grads.of_outputs, 2, pass);
    const Buffer weight = piece(in, 2 * pass + 1, type);
    const Product to_state({1, batch, width, gates}, plain(recurrent_grads), plain(weight),
                           kFloat32,
                           /*has_bias=*/false, /*packs_b=*/steps > 2);
    for (int64_t step = steps - 1; step >= 0; --step) {
      const int64_t t = time(pass, step);
      const Values memory = step ? p.memory + time(pass, step - 1) * size : Values(p.first_memory);
      in_parallel(batch, 2 * gates, [&](int64_t sample, int64_t end) {
        std::vector<float> scratch(2 * gates + width);
        for (float *first = scratch.data(), *second = first + gates, *third = second + gates;
             sample < end; ++sample) {
          const int64_t row = t * batch + sample, at = sample * width;
          const Values to_gates = gate_grads + row * gates,
                       to_recurrent = recurrent_grads + row * gates;
          float* h = hidden_grad.floats() + at;
          add_to(h, (heads + (row * directions + pass % directions) * width).read(width, third),
                 width);
          cell.gradient({width, p.gates.floats() + row * gates,
                         is_gru ? (p.hidden + row * width).read(width, third) : nullptr,
                         memory.floats() + at, p.memory.floats() + row * width, h,
                         memory_grad.floats() + at, to_gates.target(first),
                         to_recurrent.target(second)});
          to_gates.write(to_gates.target(first), gates);
          if (is_gru) to_recurrent.write(to_recurrent.target(second), gates);
        }
      });
      to_state(recurrent_grads + t * batch * gates, through_weight);
      add_to(hidden_grad.floats(), through_weight.floats(), size);
    }
    const Tensors& to = grads.of_inputs;
    const Buffer input_weight = data_grad ? piece(in, 2 * pass, type) : Buffer();
    multiply_backward(input_extents(pass), plain(data), transposed(input_weight), gate_grads,
                      data_grad, place(to, 2 * pass));
    multiply({1, gates, width, rows}, transposed(recurrent_grads), plain(p.hidden),
             place(to, 2 * pass + 1));
    sum_rows(gate_grads, rows, gates, place(to, bias_of(pass)));
    sum_rows(recurrent_grads, rows, gates, place(to, bias_of(pass) + 1));
    for (int64_t i = 0; i < cell.states; ++i) {
      const Values state_grad = to[first_state + i];
      if (state_grad) copy(i ? memory_grad : hidden_grad, state_grad + pass * size, size);
    }
  }

  int64_t passes() const { return layers * directions; }
  int64_t input_width(int64_t layer) const { return layer ? directions * width : features; }
  int64_t time(int64_t pass, int64_t step) const {
    return pass % directions ? steps - 1 - step : step;
  }
  Extents input_extents(int64_t pass) const {
    return {1, rows, gates, input_width(pass / directions)};
  }

  // The pieces are each pass's input and state weights, and then their biases in the same order.
  int64_t bias_of(int64_t pass) const { return 2 * (passes() + pass); }
  Values place(const Tensors& inputs, int64_t piece) const {
    return first_state == 2 ? Values(inputs[1]) + starts[piece] : Values(inputs[1 + piece]);
  }
  Buffer piece(const Tensors& in, int64_t number, int dtype) const {
    return converted(place(in, number), starts[number + 1] - starts[number], dtype);
  }

  // A float32 copy of one pass's part of a state, or zeros if there is no such state.
  Buffer state_copy(const Tensors& tensors, size_t index, int64_t pass) const {
    const Buffer state(batch * width);
    if (index < tensors.size()) {
      copy(Values(tensors[index]) + pass * batch * width, state, batch * width);
    } else {
      fill_zeros(state, batch * width);
    }
    return state;
  }

  const Cell cell;
  const int64_t width, layers, directions, gates;
  const bool has_state_outputs, is_recorded;
  const int type;
  std::vector<DropoutMask> masks;  // between layers
  std::vector<Pass> saved;
  Shape starts;  // of the pieces in the one vector
  int64_t steps, batch, features, rows, first_state;
};
