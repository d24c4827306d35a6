// One time step of each kind of recurrent cell, for one sample. The gates are in MXNet's order.

struct CellStep {
  int64_t width;
  float* gates;            // the input's share on entry; the activations afterwards
  const float* recurrent;  // the state's share, with its bias
  float* hidden;           // the previous one on entry
  const float* previous_memory;
  float* memory;  // an LSTM's cell; a GRU keeps the state's share of its candidate here
};

struct CellGradient {
  int64_t width;
  const float *gates, *previous_hidden, *previous_memory, *memory;
  float* hidden_grad;  // afterwards, what reaches the previous one other than through the weights
  float* memory_grad;
  float* gate_grad;       // of the input's share
  float* recurrent_grad;  // of the state's share, which differs in a GRU alone
};

void lstm_step(const CellStep s) {
  const int64_t n = s.width;
  MXAMP_EACH(i, 2 * n) s.gates[i] = sigmoid(s.gates[i] + s.recurrent[i]);
  float *input = s.gates, *forget = input + n, *candidate = forget + n, *output = candidate + n;
  MXAMP_EACH(i, n) {
    candidate[i] = hyperbolic_tangent(candidate[i] + s.recurrent[2 * n + i]);
    s.memory[i] = forget[i] * s.previous_memory[i] + input[i] * candidate[i];
  }
  MXAMP_EACH(i, n) {
    output[i] = sigmoid(output[i] + s.recurrent[3 * n + i]);
    s.hidden[i] = output[i] * hyperbolic_tangent(s.memory[i]);
  }
}

void lstm_gradient(const CellGradient s) {
  const int64_t n = s.width;
  MXAMP_EACH(i, n) {
    const float input = s.gates[i], forget = s.gates[n + i];
    const float candidate = s.gates[2 * n + i], output = s.gates[3 * n + i];
    const float squashed = hyperbolic_tangent(s.memory[i]), head = s.hidden_grad[i];
    const float cell = s.memory_grad[i] + head * output * (1.f - squashed * squashed);
    s.gate_grad[i] = cell * candidate * input * (1.f - input);
    s.gate_grad[n + i] = cell * s.previous_memory[i] * forget * (1.f - forget);
    s.gate_grad[2 * n + i] = cell * input * (1.f - candidate * candidate);
    s.gate_grad[3 * n + i] = head * squashed * output * (1.f - output);
    s.memory_grad[i] = cell * forget;
    s.hidden_grad[i] = 0.f;
  }
}

void gru_step(const CellStep s) {
  const int64_t n = s.width;
  MXAMP_EACH(i, 2 * n) s.gates[i] = sigmoid(s.gates[i] + s.recurrent[i]);
  float *reset = s.gates, *update = reset + n, *candidate = update + n;
  MXAMP_EACH(i, n) {
    s.memory[i] = s.recurrent[2 * n + i];
    candidate[i] = hyperbolic_tangent(candidate[i] + reset[i] * s.memory[i]);
    s.hidden[i] = (1.f - update[i]) * candidate[i] + update[i] * s.hidden[i];
  }
}

void gru_gradient(const CellGradient s) {
  const int64_t n = s.width;
  MXAMP_EACH(i, n) {
    const float reset = s.gates[i], update = s.gates[n + i], candidate = s.gates[2 * n + i];
    const float head = s.hidden_grad[i];
    const float inner = head * (1.f - update) * (1.f - candidate * candidate);
    s.recurrent_grad[i] = s.gate_grad[i] = inner * s.memory[i] * reset * (1.f - reset);
    s.recurrent_grad[n + i] = s.gate_grad[n + i] =
        head * (s.previous_hidden[i] - candidate) * update * (1.f - update);
    s.gate_grad[2 * n + i] = inner;
    s.recurrent_grad[2 * n + i] = inner * reset;
    s.hidden_grad[i] = head * update;
  }
}

void tanh_step(const CellStep s) {
  MXAMP_EACH(i, s.width) s.hidden[i] = s.gates[i] = hyperbolic_tangent(s.gates[i] + s.recurrent[i]);
}

void tanh_gradient(const CellGradient s) {
  MXAMP_EACH(i, s.width) s.gate_grad[i] = s.hidden_grad[i] * (1.f - s.gates[i] * s.gates[i]);
  fill_zeros(s.hidden_grad, s.width);
}

void relu_step(const CellStep s) {
  MXAMP_EACH(i, s.width) s.hidden[i] = s.gates[i] = rectified(s.gates[i] + s.recurrent[i]);
}

void relu_gradient(const CellGradient s) {
  MXAMP_EACH(i, s.width) s.gate_grad[i] = s.hidden_grad[i] * (s.gates[i] > 0.f ? 1.f : s.gates[i]);
  fill_zeros(s.hidden_grad, s.width);
}

struct Cell {
  int64_t gates, states;
  void (*step)(CellStep);
  void (*gradient)(CellGradient);
};

Cell cell_of(const std::string& mode) {
  if (mode == "lstm") return {4, 2, lstm_step, lstm_gradient};
  if (mode == "gru") return {3, 1, gru_step, gru_gradient};
  if (mode == "rnn_tanh") return {1, 1, tanh_step, tanh_gradient};
  require(mode == "rnn_relu", "there is no such mode");
  return {1, 1, relu_step, relu_gradient};
}
