// Any number of other operators as one: (inputs...). `results` numbers the values that it gives.
//
// MXNet keeps every input and output of an extension's operator for the backward pass. A region
// keeps only what its members read there, and not even that if a cheap member can make it again.
// It also sums the gradients of its values, in float32. A result may be given several times, so
// that MXNet, which would cut off each sum's digits, never adds two bfloat16 gradients.
//
// The script may overwrite the inputs in `batches` before the backward pass. If it `asks_mode`, a
// last input of zero means train mode. It then keeps values only in that mode and for one backward
// pass, since the buckets of a Module would otherwise each hold their own.
#include "support/arena.h"
#include "support/recipes.h"

struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : recipe(parsed<Recipe>(attrs.text("members"))),
        members(recipe.members),
        results(attrs.integers("results")),
        batches(attrs.integers("batches")),
        inputs(attrs.integer("num_args")),
        asks_mode(attrs.integer("asks_mode")),
        slots(recipe.values) {
    for (int64_t i = 0; i < inputs; ++i) slots.at(i).root = i;
    for (const Member& member : members) {
      ops.emplace_back(member.entry->create(member.attrs));
      for (size_t i = 0; i < member.out.size(); ++i) {
        Slot& slot = slots.at(member.out[i]);
        slot.maker = ops.size() - 1;
        slot.root = ops.back()->is_view() ? slots.at(member.in.at(0)).root : member.out[i];
        slot.dtype = ops.back()->output_type(i, member.attrs.dtype("out_type"));
      }
    }
    for (int64_t value : results) require(root_of(value) >= inputs, "a result is an input");
  }

  Shapes shapes(Shapes& in) override {
    require(int64_t(in.size()) == inputs, "num_args is wrong");
    for (int64_t i = 0; i < inputs; ++i) slots[i].shape = in[i];
    for (size_t m = 0; m < members.size(); ++m) {
      Shapes given = shapes_of(members[m].in);
      const Shapes made = ops[m]->shapes(given);
      require(made.size() == members[m].out.size(), "a member has other results");
      for (size_t i = 0; i < given.size(); ++i) slots[members[m].in[i]].shape = given[i];
      for (size_t i = 0; i < made.size(); ++i) slots[members[m].out[i]].shape = made[i];
    }
    for (int64_t i = 0; i < inputs; ++i) in[i] = slots[i].shape;
    choose_what_to_keep();
    return shapes_of(results);
  }

  bool completes(int input, int) const override {
    return for_all_readers(
        input, [](const Operator& op, int place, int count) { return op.completes(place, count); });
  }

  bool takes(int input, int dtype) const override {
    return for_all_readers(
        input, [&](const Operator& op, int place, int) { return op.takes(place, dtype); });
  }

  int output_type(int output, int) const override { return slots[root_of(results[output])].dtype; }

  void forward(const Tensors& in, const Tensors& out, Generators generators) override {
    Arena arena;
    std::vector<Buffer> values(slots.size());
    kept.clear();
    borrow(in, out, values);
    const bool keeps = !asks_mode || *Values(in.back()).floats() == 0;
    if (keeps) make_room_to_keep(values);
    for (size_t m = 0; m < members.size(); ++m) {
      if (ops[m]->is_view()) continue;
      for (int64_t value : members[m].out) {
        if (!values[value]) values[value] = room_for(value, arena);
      }
      ops[m]->forward(tensors(members[m].in, values), tensors(members[m].out, values), generators);
      for (const Shape* used : {&members[m].in, &members[m].out}) {
        for (int64_t value : *used) {
          const Slot& slot = slots[root_of(value)];
          const bool is_kept = keeps ? slot.is_kept : slot.is_mxnets;
          if (slot.last_use == m && !is_kept) values[root_of(value)] = Buffer();
        }
      }
    }
    for (size_t i = 0; i < out.size(); ++i) {
      const Buffer& result = values[root_of(results[i])];
      if (result.data != out[i].data) copy(result, out[i], size_of(results[i]));
    }
    kept = values;
  }

  // MXNet does not tell whether another pass will follow. That computes again what has been freed.
  void backward(const Tensors& in, const Tensors& out, const Gradients& grads) override {
    Arena arena;
    std::vector<Buffer> values = kept;
    require(!values.empty(), "there has been no forward pass");
    if (asks_mode) kept.assign(kept.size(), Buffer());
    borrow(in, out, values);
    std::vector<GradientSum> sums(slots.size());
    for (size_t i = 0; i < out.size(); ++i) {
      sums[root_of(results[i])].add(Buffer(grads.of_outputs[i]), false, size_of(results[i]));
    }
    Tensors unwritten = grads.of_inputs;
    for (size_t m = members.size(); m-- > 0;) {
      if (!ops[m]->is_view()) differentiate(m, values, sums, unwritten, arena);
      for (int64_t value : members[m].out) values[value] = Buffer();
    }
    for (int64_t i = 0; i < inputs; ++i) {
      if (grads.of_inputs[i].data) sums[i].write(grads.of_inputs[i], size_of(i));
    }
  }

  // The first term of an input's gradient goes straight into MXNet's array, if that can hold a sum.
  void differentiate(size_t m, std::vector<Buffer>& values, std::vector<GradientSum>& sums,
                     Tensors& unwritten, Arena& arena) {
    const Member& member = members[m];
    if (!has_backward_pass(m)) return;
    for (int64_t value : member.out) {
      if (!ops[m]->reads_results()) values[value] = Buffer();
    }
    for (int64_t value : read_in_backward_pass(m)) restore(root_of(value), values, arena);
    std::vector<Buffer> buffers;
    Tensors heads, terms;
    for (size_t i = 0; i < member.in.size(); ++i) {
      const int64_t value = member.in[i], root = root_of(value);
      const int dtype = slots[root].dtype;
      Buffer term;
      if (member.needs_gradient[i] == '1' && (dtype == kFloat32 || dtype == kBfloat16)) {
        const bool can_hold = root < inputs && (dtype == kFloat32 || slots[root].readers == 1);
        term = can_hold && unwritten[root].data ? Buffer(unwritten[root]) : room_for(root, arena);
        if (can_hold) unwritten[root].data = nullptr;
      }
      buffers.push_back(term), terms.push_back({term.data, dtype, slots[value].shape});
    }
    for (int64_t value : member.out) {
      buffers.push_back(sums[value].take(size_of(value), slots[value].dtype));
      heads.push_back({buffers.back().data, slots[value].dtype, slots[value].shape});
    }
    ops[m]->backward(tensors(member.in, values), tensors(member.out, values), {heads, terms});
    buffers.resize(terms.size());
    for (size_t i = 0; i < terms.size(); ++i) {
      if (buffers[i]) sums[root_of(member.in[i])].add(buffers[i], true, size_of(member.in[i]));
    }
  }

  void restore(int64_t value, std::vector<Buffer>& values, Arena& arena) {
    if (values[value]) return;
    const size_t m = slots[value].maker;
    for (int64_t operand : members[m].in) restore(root_of(operand), values, arena);
    std::vector<Buffer> made;
    Tensors out = tensors(members[m].out, values);
    for (size_t i = 0; i < out.size(); ++i) {
      made.push_back(room_for(members[m].out[i], arena));
      out[i].data = made[i].data;
    }
    ops[m]->repeat(tensors(members[m].in, values), out);
    for (size_t i = 0; i < out.size(); ++i) {
      if (!values[members[m].out[i]]) values[members[m].out[i]] = made[i];
    }
  }

  void choose_what_to_keep() {
    std::vector<bool> is_read(slots.size());
    for (size_t m = 0; m < members.size(); ++m) {
      if (ops[m]->is_view()) continue;
      for (int64_t value : members[m].in) ++slots[root_of(value)].readers;
      for (const Shape* values : {&members[m].in, &members[m].out}) {
        for (int64_t value : *values) slots[root_of(value)].last_use = m;
      }
      for (int64_t value : read_in_backward_pass(m)) is_read[root_of(value)] = true;
    }
    for (int64_t i = 0; i < inputs; ++i) slots[i].is_mxnets = true;
    for (int64_t value : results) slots[root_of(value)].is_mxnets = true;
    for (Slot& slot : slots) slot.is_kept = slot.is_mxnets;
    std::vector<int> repeats(slots.size());  // in the longest chain that makes each again
    for (int64_t i : batches) repeats.at(i) = is_read[i] ? 0 : kTooMany;
    for (size_t m = 0; m < members.size(); ++m) {
      int chain = ops[m]->is_cheap() ? 1 : kTooMany;
      for (int64_t value : members[m].in) chain = std::max(chain, 1 + repeats[root_of(value)]);
      for (int64_t value : members[m].out) {
        const bool is_repeated = chain < kTooMany && size_of(value) >= kWorthRepeating;
        slots[value].is_kept |= is_read[value] && !is_repeated;
        repeats[value] = slots[value].is_kept ? 0 : std::min(chain, +kTooMany);
      }
    }
  }

  bool has_backward_pass(size_t m) const {
    return members[m].needs_gradient.find('1') != std::string::npos;
  }

  Shape read_in_backward_pass(size_t m) const {
    if (!has_backward_pass(m)) return {};
    Shape read = ops[m]->reads_results() ? members[m].out : Shape();
    for (size_t i = 0; i < members[m].in.size(); ++i) {
      if (ops[m]->reads_input(i, members[m].needs_gradient)) read.push_back(members[m].in[i]);
    }
    return read;
  }

  // MXNet's arrays may have moved since the forward pass.
  void borrow(const Tensors& in, const Tensors& out, std::vector<Buffer>& values) {
    for (int64_t i = 0; i < inputs; ++i) values[i] = Buffer(in[i]), slots[i].dtype = in[i].dtype;
    for (size_t i = 0; i < out.size(); ++i) values[root_of(results[i])] = Buffer(out[i]);
  }

  template <class Test>
  bool for_all_readers(int64_t value, const Test& test) const {
    for (size_t m = 0; m < members.size(); ++m) {
      const Shape& in = members[m].in;
      for (size_t i = 0; i < in.size(); ++i) {
        if (in[i] == value && !test(*ops[m], i, in.size())) return false;
      }
    }
    return true;
  }

  Tensors tensors(const Shape& numbers, const std::vector<Buffer>& values) const {
    Tensors found;
    for (int64_t i : numbers)
      found.push_back({values[root_of(i)].data, slots[root_of(i)].dtype, slots[i].shape});
    return found;
  }

  Shapes shapes_of(const Shape& numbers) const {
    Shapes found;
    for (int64_t i : numbers) found.push_back(slots[i].shape);
    return found;
  }

  int64_t root_of(int64_t value) const { return slots.at(value).root; }
  int64_t size_of(int64_t value) const { return product_of(slots[value].shape); }
  Buffer room_for(int64_t value, Arena& arena) const {
    return arena.room_for(size_of(value), slots[value].dtype);
  }

  // All that is kept lives equally long, and so shares one block.
  void make_room_to_keep(std::vector<Buffer>& values) const {
    std::map<int64_t, size_t> offsets;
    size_t bytes = 0;
    for (size_t value = inputs; value < slots.size(); ++value) {
      if (!slots[value].is_kept || values[value]) continue;
      offsets[value] = bytes;
      bytes += Arena::aligned(size_of(value) * item_size(slots[value].dtype));
    }
    const std::shared_ptr<void> slab = bytes >= kSmallestSlab ? take_slab(bytes) : nullptr;
    for (const auto& each : offsets) {
      const int dtype = slots[each.first].dtype;
      values[each.first] = slab
                               ? Buffer({static_cast<char*>(slab.get()) + each.second, dtype}, slab)
                               : Buffer(size_of(each.first), dtype);
    }
  }

  struct Slot {
    int64_t root = 0;  // the value that it is a view of, or else itself
    size_t maker = 0, last_use = 0;
    Shape shape;
    int dtype = kFloat32, readers = 0;
    bool is_mxnets = false, is_kept = false;
  };

  // A long chain of repeats would have all its values in memory at once.
  static const int kTooMany = 4;
  static const int64_t kWorthRepeating = 1 << 16;
  static const size_t kSmallestSlab = 1 << 20;  // bytes
  const Recipe& recipe;
  const std::vector<Member>& members;
  const Shape results, batches;
  const int64_t inputs;
  const bool asks_mode;
  std::vector<Slot> slots;
  std::vector<std::unique_ptr<Operator>> ops;
  std::vector<Buffer> kept;
};
