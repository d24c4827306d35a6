"""The ways in which a script runs a model. Each takes and gives numpy arrays."""

import mxnet as mx
from programs.model import is_statistic

LEARNING_RATE = 0.01
# Clipping keeps the weights in their range, however large the gradients are.
_SGD = {"learning_rate": LEARNING_RATE, "clip_gradient": 1.0, "rescale_grad": 1.0}


def _array(values):
    return mx.np.array(values) if mx.npx.is_np_array() else mx.nd.array(values)


class GluonScript:
    def __init__(self, program, model, values):
        self.program, self.model, self.params = program, model, model.collect_params()
        self.trained = model.trained_names()
        model.initialize("zeros")
        for name, param in self.params.items():
            param.grad_req = program.grad_req if name in self.trained else "null"
            param.set_data(_array(values[name]))
        self.is_hybridized = not program.form.endswith("calls")
        if program.form == "static_alloc":
            model.hybridize(static_alloc=True, static_shape=program.seed % 2 == 0)
        elif self.is_hybridized:
            model.hybridize()
        self.trainer = mx.gluon.Trainer(self.params, "sgd", dict(_SGD))

    def values(self):
        return {name: param.data().asnumpy() for name, param in self.params.items()}

    def gradients(self):
        return {name: self.params[name].grad().asnumpy() for name in self.trained}

    def zero_gradients(self):
        self.params.zero_grad()

    def forward_backward(self, x, heads):
        x = self._taken(x)
        if self.program.has_input_gradient:
            x.attach_grad()
        with mx.autograd.record():
            outputs = self.model(x)
            losses = [y * _array(head) for y, head in zip(outputs, heads)]
        mx.autograd.backward(losses)
        return outputs, x.grad.asnumpy() if self.program.has_input_gradient else None

    def update(self):
        self.trainer.step(1)

    def predict(self, x):
        return self.model(self._taken(x))

    deploy = predict

    def _taken(self, x):
        # A hybridized block refuses shared and pinned memory.
        x = x.as_in_context(mx.cpu()) if self.is_hybridized else x
        return x.as_np_ndarray() if mx.npx.is_np_array() else x


class ModuleScript:
    def __init__(self, program, model, values):
        self.program, self.model, self.trained = program, model, model.trained_names()
        frozen = [x for x in values if x not in self.trained and not is_statistic(x)]
        if program.form == "Module":
            self.module = mx.mod.Module(self._symbol(), label_names=None, fixed_param_names=frozen)
        else:
            self.module = mx.mod.BucketingModule(
                lambda _: (self._symbol(), ["data"], None), program.shape, fixed_param_names=frozen
            )
        needs = {"inputs_need_grad": program.has_input_gradient, "grad_req": program.grad_req}
        self.module.bind([("data", program.shape)], **needs)
        _set_values(self.module, values)
        self.module.init_optimizer(optimizer_params=dict(_SGD))

    def values(self):
        return {name: x.asnumpy() for each in self.module.get_params() for name, x in each.items()}

    def gradients(self):
        return {name: self._gradient_arrays()[name].asnumpy() for name in self.trained}

    def zero_gradients(self):
        for name in self.trained:
            self._gradient_arrays()[name][:] = 0

    def forward_backward(self, x, heads):
        self.module.forward(_batch(x), is_train=True)
        outputs = [y.copy() for y in self.module.get_outputs()]
        if self.program.has_input_gradient and self.program.grad_req == "add":
            self.module.get_input_grads()[0][:] = 0
        self.module.backward([mx.nd.array(head) for head in heads])
        if not self.program.has_input_gradient:
            return outputs, None
        return outputs, self.module.get_input_grads()[0].asnumpy()

    def update(self):
        self.module.update()

    def predict(self, x):
        self.module.forward(_batch(x), is_train=False)
        return self.module.get_outputs()

    def deploy(self, x):
        module = mx.mod.Module(self._symbol(), label_names=None)
        module.bind([("data", x.shape)], for_training=False)
        _set_values(module, self.values())
        module.forward(_batch(x))
        return module.get_outputs()

    def _symbol(self):
        return mx.sym.Group(self.model(mx.sym.var("data")))

    def _gradient_arrays(self):
        return getattr(self.module, "_curr_module", self.module)._exec_group.execs[0].grad_dict


def _set_values(module, values):
    args, statistics = (
        {name: mx.nd.array(x) for name, x in values.items() if is_statistic(name) == wanted}
        for wanted in (False, True)
    )
    module.init_params(arg_params=args, aux_params=statistics)


def _batch(x):
    return mx.io.DataBatch([x], bucket_key=x.shape, provide_data=[("data", x.shape)])
