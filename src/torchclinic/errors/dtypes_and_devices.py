"""Errors about dtypes, devices and values."""

from torchclinic.errors.known import GPU, TYPES, Known, Sighting


def _about_the_dtypes(seen: Sighting) -> str:
    both = f"{seen.parts['a']} {seen.parts['b']}".lower()
    if "double" in both or "float64" in both:
        return "float64 usually comes from NumPy or pandas, where it is the default."
    if "byte" in both or "unsigned char" in both or "uint8" in both:
        return "Bytes are usually raw pixels, which need scaling too: `x.float() / 255`."
    if "half" in both or "float16" in both:
        return "With 16-bit weights, cast the input as well, or run under `torch.autocast`."
    return ""


ENTRIES = (
    Known(
        "device-mismatch",
        (
            r"on the same device, but found at least two devices, (?P<a>[\w:]+) and (?P<b>[\w:]+)",
            r"on the same device, but got \w+ is on (?P<a>[\w:]+), different from other tensors "
            r"on (?P<b>[\w:]+)",
            r"Tensor on device (?P<a>[\w:]+) is not on the expected device (?P<b>[\w:]+)",
            r"Input type \((?P<a>torch\.cuda\.\w+|MPS\w+)\) and weight type \((?P<b>torch\.\w+)\)",
            r"Input type \((?P<a>torch\.\w+)\) and weight type \((?P<b>torch\.cuda\.\w+|MPS\w+)\)",
            r"not at the same device, found input tensor at (?P<a>[\w:]+) and \w+ tensor at "
            r"(?P<b>[\w:]+)",
        ),
        "One operation got tensors on two devices: {a} and {b}.",
        "Write `x = x.to(device)`: for a tensor, `.to` returns a copy. Inside a module, use "
        "`register_buffer` and `nn.ModuleList`, and make new tensors with `device=x.device`.",
        TYPES,
    ),
    Known(
        "label-dtype",
        (
            r"expected target dtype to be Long or Byte, but got (?P<got>\w+)",
            r"expected scalar type Long but found (?P<got>\w+)",
            r"\"nll_loss\w*\" not implemented for '(?P<got>\w+)'",
        ),
        "Class labels must be 64-bit integers, and these are {got}.",
        "Use `labels.long()`.",
        TYPES,
    ),
    Known(
        "target-dtype",
        (
            r"Found dtype (?P<got>\w+) but expected Float",
            r"result type Float can't be cast to the desired output type (?P<got>\w+)",
            r"Expected floating point type for target with class probabilities, got (?P<got>\w+)",
        ),
        "A tensor is {got} where float32 is needed. It is usually the target of a loss that "
        "compares numbers, such as MSE or BCE, or an integer tensor that is changed in place.",
        "Use `target.float()`.",
        TYPES,
    ),
    Known(
        "index-dtype",
        r"'indices' to have one of the following scalar types: Long, Int; but got (?P<got>[\w.]+)",
        "An embedding needs whole numbers, and was given {got}.",
        "Use `ids.long()`. With `torchinfo.summary`, pass `input_data=` or `dtypes=`.",
        TYPES,
    ),
    Known(
        "dtype-mismatch",
        (
            r"must have the same dtype, but got (?P<a>\w+) and (?P<b>\w+)",
            r"to have the same dtype, but got: (?P<a>[\w: ]{1,30}?) != (?P<b>[\w:]+)",
            r"Input type \((?P<a>[\w.: ]+)\) and (?:bias|weight) type \((?P<b>[\w.: ]+)\) should "
            r"be",
            r"expected scalar type (?P<a>\w+) but found (?P<b>\w+)",
            r"input dtype \((?P<a>[\w.]+)\) does not match weight dtype \((?P<b>[\w.]+)\)",
            r"input must have the type (?P<a>[\w.]+), got type (?P<b>[\w.]+\w)",
        ),
        "A layer's input and its weights differ in dtype: {a} and {b}.",
        "Convert the data once, where it is loaded, as in `x = x.float()`.",
        TYPES,
        _about_the_dtypes,
    ),
    Known(
        "bce-range",
        r"all elements of (?P<which>input|target) should be between 0 and 1",
        "Binary cross-entropy got an {which} outside 0 to 1: logits, raw labels, or NaN.",
        "Give logits to `BCEWithLogitsLoss`. If it came late in training, look for NaN.",
        GPU,
    ),
    Known(
        "numpy-from-device",
        r"can't convert (?P<device>[\w:]+) device type tensor to numpy",
        "NumPy works only on the CPU, and this tensor is on {device}.",
        "Use `tensor.detach().cpu().numpy()`.",
        TYPES,
    ),
    Known(
        "meta-tensor",
        r"Cannot copy out of meta tensor",
        "The tensor is on the meta device, so it has a shape but no values.",
        "Use `model.to_empty(device=...)` and then load weights, or load with `assign=True`.",
        TYPES,
    ),
    Known(
        "not-a-scalar",
        (
            r"a Tensor with \d+ elements cannot be converted to Scalar",
            r"only one element tensors can be converted to Python scalars",
        ),
        "`.item()` or `float()` was used on a tensor that holds more than one number.",
        "Reduce it first, with `.mean()` or `.sum()`, or keep it all with `.tolist()`.",
        ("04", "4. Keep the number and drop the graph"),
    ),
    Known(
        "tensor-as-condition",
        r"Boolean value of Tensor with more than one value is ambiguous",
        "A tensor of several numbers was used as a condition.",
        "Use `.any()`, `.all()` or `is not None`. If this line calls a loss, you may have written "
        "`nn.MSELoss(output, y)` for `nn.MSELoss()(output, y)`.",
        TYPES,
    ),
)
