"""Given to vLLM as --worker-extension-cls, so that a test can weigh what a rank holds."""

# A step reads single rows of the first, and the second is a view of kv_b_proj.
_UNREAD = ("embed_tokens", "W_U")
_EXPERTS = ("w13_weight", "w2_weight")


class Scales:
    def weight_bytes(self):
        """EXL3 experts are no parameters, and neither are the scales of the drafter's int8 ones."""
        model = _parameters(self.model_runner.get_model())
        drafter = _parameters(self.model_runner.speculator.model)
        shared = {tensor.data_ptr() for tensor in model.values()}
        sizes = {
            "model": sum(tensor.nbytes for tensor in model.values()),
            "drafter": 0,
            "drafter's experts": 0,
        }
        for name, tensor in drafter.items():
            if tensor.data_ptr() not in shared:
                sizes["drafter's experts" if name.endswith(_EXPERTS) else "drafter"] += tensor.nbytes
        return sizes


def _parameters(model):
    return {
        name: tensor for name, tensor in model.named_parameters() if not any(part in name for part in _UNREAD)
    }
