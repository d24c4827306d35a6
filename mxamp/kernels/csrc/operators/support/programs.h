// A fused program, and reading it from the text that compiler/programs/schedule.py describes.

// Each dimension of a tensor is the product of some axes, and is 1 if it has none.
using Layout = std::vector<Shape>;

struct ProgramTensor {
  std::string kind;
  Layout layout;
  Shape detail;
  bool has_gradient = false;  // the backward pass reads or writes one
  bool is_read_in_backward = false;
};

struct Instruction {
  enum Kind { kLoad, kApply, kStore, kSum, kMax } kind;
  Loop loop;
  int operands[3], count;  // the instructions whose results it reads
  int slot;                // its tile of scratch memory
  int store = -1;          // a later instruction that stores its result
  int tensor, is_gradient, part_axis, part;
};

// One pass over all places of some axes.
struct Stage {
  Shape axes;
  std::vector<Instruction> code;
  int slots = 0;
  bool writes_output = false;
};

struct Program {
  explicit Program(const std::string& text) {
    std::istringstream words(text);
    words.imbue(std::locale::classic());
    const auto number = [&] {
      int64_t value;
      require(bool(words >> value), "the program is damaged");
      return value;
    };
    const auto list = [&] {
      Shape values(number());
      for (int64_t& value : values) value = number();
      return values;
    };
    std::vector<Stage>* stages = &forward;
    for (std::string word; words >> word;) {
      if (word == "extents") {
        extents = list();
      } else if (word == "tensor") {
        words >> word;
        Layout layout(number());
        for (Shape& axes : layout) axes = list();
        tensors.push_back({word, layout, list()});
        inputs += word == "input", outputs += word == "output";
      } else if (word == "backward") {
        stages = &backward;
      } else if (word == "stage") {
        stages->push_back({list()});
      } else {
        require(!stages->empty(), "the program is damaged");
        const Instruction made = instruction(word, number);
        if (made.kind != Instruction::kApply) {
          ProgramTensor& tensor = tensors.at(made.tensor);
          tensor.has_gradient |= bool(made.is_gradient);
          tensor.is_read_in_backward |= stages == &backward && !made.is_gradient;
          stages->back().writes_output |= tensor.kind == "output";
        }
        stages->back().code.push_back(made);
      }
    }
    for (auto* each : {&forward, &backward})
      std::for_each(each->begin(), each->end(), assign_slots);
  }

  template <class Number>
  static Instruction instruction(const std::string& word, const Number& number) {
    Instruction made = {};
    const char* const kinds[] = {"load", "", "store", "sum", "max"};
    const int kind = std::find(kinds, kinds + 5, word) - kinds;
    if (kind == 5) {
      const Primitive primitive = primitive_named(word);
      made.kind = Instruction::kApply, made.loop = primitive.loop, made.count = primitive.operands;
    } else {
      made.kind = Instruction::Kind(kind), made.count = kind != Instruction::kLoad;
      for (int* field : {&made.tensor, &made.is_gradient, &made.part_axis, &made.part}) {
        *field = number();
      }
    }
    for (int i = 0; i < made.count; ++i) made.operands[i] = number();
    return made;
  }

  // Loads and reductions keep their tiles from round to round. The others reuse those that are
  // free.
  static void assign_slots(Stage& stage) {
    std::vector<Instruction>& code = stage.code;
    std::vector<int> last_use(code.size()), unused;
    for (size_t at = 0; at < code.size(); ++at) {
      for (int i = 0; i < code[at].count; ++i) last_use[code[at].operands[i]] = at;
      if (code[at].kind == Instruction::kStore) code[code[at].operands[0]].store = at;
    }
    for (int at = 0; at < int(code.size()); ++at) {
      for (int i = 0; i < code[at].count; ++i) {
        const int source = code[at].operands[i];
        if (code[source].kind == Instruction::kApply && last_use[source] == at) {
          unused.push_back(code[source].slot), last_use[source] = -1;
        }
      }
      if (code[at].kind == Instruction::kApply && !unused.empty()) {
        code[at].slot = unused.back(), unused.pop_back();
      } else if (code[at].kind != Instruction::kStore) {
        code[at].slot = stage.slots++;
      }
    }
  }

  Shape extents;                       // of the axes; 0 for one that follows the inputs
  std::vector<ProgramTensor> tensors;  // the inputs, the outputs, and then the others
  size_t inputs = 0, outputs = 0;
  std::vector<Stage> forward, backward;
};
